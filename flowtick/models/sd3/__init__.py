"""Stable Diffusion 3 and 3.5: two CLIP encoders and, unless the checkpoint leaves it out, T5."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flowtick import v1 as pb
from flowtick.checkpoint import Checkpoint, parts
from flowtick.models.base import FlowModel, img2img, prompt_fields
from flowtick.models.inputs import Inputs
from flowtick.models.prompt import Prompt
from flowtick.models.sd3.transformer import Sd3Transformer

_CLIPS = (("tokenizer", "text_encoder"), ("tokenizer_2", "text_encoder_2"))
_T5 = ("tokenizer_3", "text_encoder_3")
_CLIP_TOKENS = 77
_LAYERS_OF_LARGE = 38


class Tokens(NamedTuple):
    clips: list[tuple[int, ...]]
    # Without T5, zeros take its rows.
    t5: tuple[int, ...] | None
    t5_rows: int


class StableDiffusion3(FlowModel):
    pipeline = "StableDiffusion3Pipeline"
    architecture = Sd3Transformer

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.has_t5 = parts.present(checkpoint, "text_encoder_3")
        self.encoder_parts = (*_CLIPS[0], *_CLIPS[1], *(_T5 if self.has_t5 else ()))

    def describe(self) -> pb.Capabilities:
        config = self.config
        stride = self.vae_stride
        side = config["sample_size"] * stride
        steps, scale = (40, 4.5) if config["num_layers"] >= _LAYERS_OF_LARGE else (50, 5.0)
        forms = prompt_fields("prompt_ids", "pooled_prompt_embeds", *(["t5_prompt_ids"] if self.has_t5 else []))
        return pb.Capabilities(
            parameters=[*forms, "max_sequence_length", "guidance_scale"],
            remedies={"true_cfg_scale": "guidance_scale is this model's classifier-free guidance"},
            guidance=pb.Guidance(scale="guidance_scale", above=1, implies_negative=True),
            input_images=img2img(strength=0.8),
            size_multiple=stride * config["patch_size"],
            max_side=stride * config["patch_size"] * (config.get("pos_embed_max_size") or 0),
            latent_stride=stride,
            latent_channels=config["in_channels"],
            channels_first=True,
            embedding_width=config["joint_attention_dim"],
            conditioning={"pooled_prompt_embeds": config["pooled_projection_dim"]},
            uncounted_rows=_CLIP_TOKENS,
            max_sequence_length=512,
            defaults=pb.Request(
                height=side, width=side, num_inference_steps=steps, guidance_scale=scale, max_sequence_length=256
            ),
        )

    def tokenize(self, prompt: Prompt) -> Tokens:
        length = self.parts["tokenizer"].model_max_length
        clips = [prompt.padded(self.parts[words], self.parts[model], length, words) for words, model in _CLIPS]
        if not self.has_t5:
            return Tokens(clips, None, prompt.max_length)
        words, model = _T5
        t5 = prompt.for_t5().padded(self.parts[words], self.parts[model], prompt.max_length, words)
        return Tokens(clips, t5, prompt.max_length)

    def encode(self, tokens: Tokens, device: torch.device) -> dict[str, Tensor]:
        outputs = [
            self.parts[model](torch.tensor([ids], device=device), output_hidden_states=True)
            for (_, model), ids in zip(_CLIPS, tokens.clips, strict=True)
        ]
        clip = torch.cat([output.hidden_states[-2] for output in outputs], -1)
        if tokens.t5 is None:
            t5 = clip.new_zeros(1, tokens.t5_rows, self.config["joint_attention_dim"])
        else:
            t5 = self.parts["text_encoder_3"](torch.tensor([tokens.t5], device=device))[0]
        clip = F.pad(clip, (0, t5.shape[-1] - clip.shape[-1]))
        return {
            "prompt_embeds": torch.cat([clip, t5], 1),
            "pooled_prompt_embeds": torch.cat([output.text_embeds for output in outputs], -1),
        }

    def plain_sigmas(self, steps: int) -> None:
        return None

    @classmethod
    def arguments(cls, inputs: Inputs) -> dict[str, Any]:
        return {
            "hidden_states": inputs.latents,
            "timestep": inputs.timesteps,
            "encoder_hidden_states": inputs.prompt["prompt_embeds"],
            "pooled_projections": inputs.prompt["pooled_prompt_embeds"],
        }
