"""FLUX.1. dev takes `guidance_scale` as an embedding, and schnell has none; both take true guidance too."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowtick import sde
from flowtick import v1 as pb
from flowtick.device.placement import upload
from flowtick.models.base import FlowModel, img2img, pack, prompt_fields, unpack
from flowtick.models.flux.transformer import FluxTransformer
from flowtick.models.inputs import Inputs, Scales
from flowtick.models.prompt import Prompt
from flowtick.nn import embeddings


class Tokens(NamedTuple):
    clip: tuple[int, ...]
    t5: tuple[int, ...]


class Flux(FlowModel):
    pipeline = "FluxPipeline"
    architecture = FluxTransformer
    encoder_parts: Sequence[str] = ("tokenizer", "text_encoder", "tokenizer_2", "text_encoder_2")

    def describe(self) -> pb.Capabilities:
        side = 128 * self.vae_stride
        forms = prompt_fields("prompt_ids", "t5_prompt_ids", "pooled_prompt_embeds")
        served = pb.Capabilities(
            parameters=[*forms, "max_sequence_length", "true_cfg_scale"],
            guidance=pb.Guidance(scale="true_cfg_scale", above=1, negative_prompt=""),
            input_images=img2img(strength=0.8),
            size_multiple=2 * self.vae_stride,
            latent_channels=self.config["in_channels"],
            embedding_width=self.config["joint_attention_dim"],
            conditioning={"pooled_prompt_embeds": self.config["pooled_projection_dim"]},
            max_sequence_length=512,
            defaults=pb.Request(height=side, width=side, true_cfg_scale=1.0),
        )
        if self.config.get("guidance_embeds"):
            served.parameters.append("guidance_scale")
            served.defaults.MergeFrom(pb.Request(num_inference_steps=50, guidance_scale=3.5, max_sequence_length=512))
        else:  # schnell
            served.defaults.MergeFrom(pb.Request(num_inference_steps=4, max_sequence_length=256))
            served.remedies["guidance_scale"] = "this checkpoint has no guidance embedding; use true_cfg_scale"
            served.idle_up_to["guidance_scale"] = 1
        return served

    def tokenize(self, prompt: Prompt) -> Tokens:
        clip = self.parts["tokenizer"]
        t5 = self.parts["tokenizer_2"]
        return Tokens(
            prompt.padded(clip, self.parts["text_encoder"], clip.model_max_length, "tokenizer"),
            prompt.for_t5().padded(t5, self.parts["text_encoder_2"], prompt.max_length, "tokenizer_2"),
        )

    def encode(self, tokens: Tokens, device: torch.device) -> dict[str, Tensor]:
        return {
            "prompt_embeds": self.parts["text_encoder_2"](torch.tensor([tokens.t5], device=device))[0],
            "pooled_prompt_embeds": self.parts["text_encoder"](
                torch.tensor([tokens.clip], device=device)
            ).pooler_output,
        }

    def noise(self, generator: torch.Generator, shape: tuple[int, ...], height: int, width: int) -> Tensor:
        stride = self.vae_stride
        return pack(torch.randn(shape[1] // 4, height // stride, width // stride, generator=generator))

    def as_sample(self, latents: Tensor) -> Tensor:
        return pack(latents)

    @classmethod
    def arguments(cls, inputs: Inputs) -> dict[str, Any]:
        return cls._arguments_at(inputs, inputs.latents, embeddings.grid([0], *map(range, inputs.grid())))

    @classmethod
    def _arguments_at(cls, inputs: Inputs, latents: Tensor, grid: np.ndarray) -> dict[str, Any]:
        embeds = inputs.prompt["prompt_embeds"]
        positions = upload(torch.from_numpy(grid), latents.device)
        return {
            "hidden_states": latents,
            "timestep": inputs.sigmas,
            "guidance": inputs.guidance_scale,
            "encoder_hidden_states": embeds,
            "pooled_projections": inputs.prompt["pooled_prompt_embeds"],
            "txt_ids": positions.new_zeros(embeds.shape[1], 3),
            "img_ids": positions,
        }

    @classmethod
    def guide(cls, positive: Tensor, negative: Tensor, scales: Scales) -> Tensor:
        return sde.guide(positive, negative, scales.true_cfg_scale, normalize=False)

    def decode(self, latents: Tensor, height: int, width: int) -> Tensor:
        side = 2 * self.vae_stride
        return super().decode(unpack(latents, height // side, width // side), height, width)
