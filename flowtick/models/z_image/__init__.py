"""Z-Image and its Turbo. Its time runs from 0 at noise to 1, so its output is the velocity's opposite."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flowtick import v1 as pb
from flowtick.models.base import FlowModel, prompt_fields
from flowtick.models.inputs import Inputs, Scales
from flowtick.models.prompt import Prompt
from flowtick.models.z_image.transformer import ZImageTransformer
from flowtick.nn.architecture import unpadded

# The only value in which Turbo's configs differ from those of the base model, whose shift is 6.
_SHIFT_OF_TURBO = 3


class ZImage(FlowModel):
    pipeline = "ZImagePipeline"
    architecture = ZImageTransformer
    takes_padding = True

    def describe(self) -> pb.Capabilities:
        stride = self.vae_stride
        steps, scale = (8, 0.0) if self.scheduler_config.get("shift") == _SHIFT_OF_TURBO else (50, 4.0)
        return pb.Capabilities(
            parameters=[*prompt_fields("prompt_ids"), "max_sequence_length", "guidance_scale"],
            remedies={"true_cfg_scale": "guidance_scale is this model's classifier-free guidance, less 1"},
            guidance=pb.Guidance(scale="guidance_scale", above=0, implies_negative=True),
            size_multiple=2 * stride,
            max_side=2 * stride * min(self.config["axes_lens"][1:]),
            latent_stride=stride,
            latent_channels=self.config["in_channels"],
            channels_first=True,
            embedding_width=self.config["cap_feat_dim"],
            max_sequence_length=512,
            defaults=pb.Request(
                height=1024, width=1024, num_inference_steps=steps, guidance_scale=scale, max_sequence_length=512
            ),
        )

    def tokenize(self, prompt: Prompt) -> tuple[int, ...]:
        tokenizer = self.parts["tokenizer"]
        text = prompt.chat(tokenizer, enable_thinking=True)
        return tuple(prompt.tokens(tokenizer, self.parts["text_encoder"], prompt.max_length, "tokenizer", text))

    def encode(self, tokens: tuple[int, ...], device: torch.device) -> dict[str, Tensor]:
        model = self.parts["text_encoder"].base_model
        output = model(input_ids=torch.tensor([tokens], device=device), output_hidden_states=True, use_cache=False)
        return {"prompt_embeds": output.hidden_states[-2]}

    def plain_sigmas(self, steps: int) -> Sequence[float]:
        return torch.linspace(1, 1 / steps, steps).tolist()

    @classmethod
    def arguments(cls, inputs: Inputs) -> dict[str, Any]:
        prompts = unpadded(inputs.prompt["prompt_embeds"], inputs.mask)
        return {"x": list(inputs.latents[:, :, None]), "t": (1000 - inputs.timesteps) / 1000, "cap_feats": prompts}

    @classmethod
    def read_output(cls, output: Any, inputs: Inputs) -> Tensor:
        return -torch.stack(output)[:, :, 0]

    @classmethod
    def guide(cls, positive: Tensor, negative: Tensor, scales: Scales) -> Tensor:
        return positive + (positive - negative) * scales.guidance_scale
