"""A model of your own: this description of AuraFlow gives it rollouts, trees, LoRAs, hand-offs and the trainer kit.

flowtick serve --model fal/AuraFlow-v0.3 --pipeline examples.custom_model:AuraFlow

A trainer imports this module too, so that `flowtick.training` calls the transformer in the same way.
"""

import math
from typing import Any

import torch
from torch import Tensor

from flowtick import v1 as pb
from flowtick.models import FlowModel, Inputs, Prompt


class AuraFlow(FlowModel):
    # The defaults do for the rest: a tokenizer and a text encoder, plain guidance, and an AutoencoderKL.

    def describe(self) -> pb.Capabilities:
        patch = self.vae_stride * self.config["patch_size"]
        return pb.Capabilities(
            parameters=["guidance_scale", "max_sequence_length"],
            guidance=pb.Guidance(scale="guidance_scale", above=1, implies_negative=True),
            size_multiple=patch,
            max_side=patch * math.isqrt(self.config["pos_embed_max_size"]),
            latent_stride=self.vae_stride,
            latent_channels=self.config["in_channels"],
            channels_first=True,
            embedding_width=self.config["joint_attention_dim"],
            max_sequence_length=512,
            defaults=pb.Request(
                height=1024, width=1024, num_inference_steps=50, guidance_scale=3.5, max_sequence_length=256
            ),
        )

    def tokenize(self, prompt: Prompt) -> tuple[list[int], int]:
        ids = prompt.tokens(self.parts["tokenizer"], self.parts["text_encoder"], prompt.max_length, "tokenizer")
        return ids, prompt.max_length

    def encode(self, tokens: tuple[list[int], int], device: torch.device) -> dict[str, Tensor]:
        ids, length = tokens
        padded = torch.tensor([ids + [0] * (length - len(ids))], device=device)
        mask = torch.arange(length, device=device)[None] < len(ids)
        embeds = self.parts["text_encoder"](padded, attention_mask=mask)[0]
        return {"prompt_embeds": embeds * mask[..., None]}

    def plain_sigmas(self, steps: int) -> None:
        """The scheduler's own."""

    @classmethod
    def velocity(cls, transformer: Any, inputs: Inputs) -> Tensor:
        embeds = inputs.prompt["prompt_embeds"]
        return transformer(inputs.latents, encoder_hidden_states=embeds, timestep=inputs.sigmas).sample
