"""Krea-2, base and distilled. Its embeddings are twelve of Qwen3-VL's layers side by side, and its VAE Qwen-Image's."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowtick import v1 as pb
from flowtick.checkpoint import Checkpoint
from flowtick.device.placement import Placement, upload
from flowtick.errors import invalid
from flowtick.models.base import FlowModel, denormalised, pack, prompt_fields, unpack
from flowtick.models.inputs import Inputs, Scales
from flowtick.models.krea2.transformer import Krea2Transformer
from flowtick.models.prompt import Prompt
from flowtick.models.qwen_image import TEMPLATE, vae
from flowtick.nn import embeddings
from flowtick.nn.kernels import Kernels

_PREFIX, _SUFFIX = TEMPLATE.split("{}")
# The transformer does not read the prefix's rows.
_PREFIX_TOKENS = 34
_SUFFIX_TOKENS = 5
_LAYERS = tuple(range(2, 36, 3))
_DISTILLED_MU = 1.15


class Krea2(FlowModel):
    pipeline = "Krea2Pipeline"
    architecture = Krea2Transformer
    takes_padding = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        index = checkpoint.config("model_index.json")
        self._is_distilled = index.get("is_distilled")
        self._layers = index.get("text_encoder_select_layers") or _LAYERS
        if len(self._layers) != len(_LAYERS) or index.get("patch_size", 2) != 2:
            raise invalid("model", "it does not read twelve layers and 2×2 patches; give Krea-2 Raw or Turbo")

    def describe(self) -> pb.Capabilities:
        side = 128 * self.vae_stride
        steps, scale = (8, 0.0) if self._is_distilled else (52, 3.5)
        return pb.Capabilities(
            parameters=[*prompt_fields("prompt_ids"), "max_sequence_length", "guidance_scale"],
            remedies={"true_cfg_scale": "guidance_scale is this model's classifier-free guidance, which runs above 0"},
            guidance=pb.Guidance(scale="guidance_scale", above=0, implies_negative=True),
            size_multiple=2 * self.vae_stride,
            latent_channels=self.config["in_channels"],
            embedding_width=len(_LAYERS) * self.config["text_hidden_dim"],
            max_sequence_length=1024,
            defaults=pb.Request(
                height=side, width=side, num_inference_steps=steps, guidance_scale=scale, max_sequence_length=512
            ),
        )

    @property
    def vae_stride(self) -> int:
        return 2 ** len(self.vae_config["temperal_downsample"])

    def load_part(self, name: str, placement: Placement) -> Any:
        part = super().load_part(name, placement)
        return part.base_model.language_model if name == "text_encoder" else part

    def prepare_vae(self, kernels: Kernels) -> None:
        vae.keep_image_decoder(self.parts["vae"], kernels)

    def tokenize(self, prompt: Prompt) -> list[int]:
        """A text that is cut keeps the template's end."""
        tokenizer, encoder = self.parts["tokenizer"], self.parts["text_encoder"]
        most = _PREFIX_TOKENS + prompt.max_length
        if prompt.text is not None:
            ids = prompt.tokens(tokenizer, encoder, most - _SUFFIX_TOKENS, "the model", _PREFIX + prompt.text)
            ids = ids + tokenizer.encode(_SUFFIX)
        else:
            ids = prompt.tokens(tokenizer, encoder, most, "the model")
        if len(ids) <= _PREFIX_TOKENS:
            problem = f"has {len(ids)} tokens, and the first {_PREFIX_TOKENS} are the template's"
            raise invalid(prompt.field, f"{problem}; give the IDs of the whole template, or send text")
        return ids

    def encode(self, tokens: list[int], device: torch.device) -> dict[str, Tensor]:
        ids = torch.tensor([tokens], device=device)
        states = self.parts["text_encoder"](input_ids=ids, output_hidden_states=True, use_cache=False).hidden_states
        return {"prompt_embeds": torch.cat([states[layer][:, _PREFIX_TOKENS:] for layer in self._layers], -1)}

    def noise(self, generator: torch.Generator, shape: tuple[int, ...], height: int, width: int) -> Tensor:
        return pack(
            torch.randn(shape[1] // 4, height // self.vae_stride, width // self.vae_stride, generator=generator)
        )

    def mu(self, tokens: int, steps: int) -> float:
        return _DISTILLED_MU if self._is_distilled else super().mu(tokens, steps)

    @classmethod
    def arguments(cls, inputs: Inputs) -> dict[str, Any]:
        embeds = inputs.prompt["prompt_embeds"]
        of_image = embeddings.grid([0], *map(range, inputs.grid()))
        positions = np.pad(of_image, ((embeds.shape[1], 0), (0, 0)))
        return {
            "hidden_states": inputs.latents,
            "encoder_hidden_states": embeds.unflatten(2, (len(_LAYERS), -1)),
            "timestep": inputs.sigmas,
            "position_ids": upload(torch.from_numpy(positions), embeds.device),
            "encoder_attention_mask": inputs.mask,
        }

    @classmethod
    def guide(cls, positive: Tensor, negative: Tensor, scales: Scales) -> Tensor:
        return positive + (positive - negative) * scales.guidance_scale

    def decode(self, latents: Tensor, height: int, width: int) -> Tensor:
        decoder = self.parts["vae"]
        side = 2 * self.vae_stride
        frame = unpack(latents, height // side, width // side)[None, :, None].to(decoder.dtype)
        return decoder.decode(denormalised(decoder, frame)).sample[0, :, 0]
