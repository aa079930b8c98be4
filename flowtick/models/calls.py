"""Samples as one call of a family's transformer. The denoiser and the trainer kit both go through here."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from flowtick.models.base import FlowModel, Inputs


class Row(NamedTuple):
    """One guidance branch of one sample."""

    latents: Tensor  # on the transformer's device
    timestep: float
    prompt: Mapping[str, Tensor]  # each [1, ...]
    guidance_scale: float | None
    height: int
    width: int
    transformer: str = "transformer"

    def form(self, padded: bool = False) -> Hashable:
        """Equal for rows that can share a call; with `padded`, whatever their prompts' lengths."""
        shapes = tuple(
            (name, tensor.shape if tensor.is_floating_point() else (tensor.shape, *tensor.flatten().tolist()))
            for name, tensor in sorted(self.prompt.items())
            if not (padded and name == "prompt_embeds")
        )
        return self.transformer, self.height, self.width, self.latents.shape, shapes


def velocities(family: type[FlowModel], transformer: Any, rows: Sequence[Row], dtype: torch.dtype) -> Tensor:
    """[N, ...] in fp32, for rows of one form. Every input is a fresh tensor: a kernel may round by its address."""
    first = rows[0]
    device = rows[0].latents.device
    prompt: dict[str, Tensor] = {}
    for name, tensor in first.prompt.items():
        joined = pad_sequence([row.prompt[name][0] for row in rows], batch_first=True)
        prompt[name] = joined.to(device, dtype) if tensor.is_floating_point() else joined
    lengths = [row.prompt["prompt_embeds"].shape[1] for row in rows]
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None] if len(set(lengths)) > 1 else None

    def numbers(values: list[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32).to(device, non_blocking=True)

    inputs = Inputs(
        latents=torch.stack([row.latents for row in rows]).to(dtype),
        timesteps=numbers([row.timestep for row in rows]),
        prompt=prompt,
        guidance_scale=None if first.guidance_scale is None else numbers([row.guidance_scale for row in rows]),
        height=first.height,
        width=first.width,
        mask=None if mask is None else mask.to(device),
    )
    return family.velocity(transformer, inputs).float()
