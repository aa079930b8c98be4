"""A sample on its way to the transformer: its step, and then the inputs of each of that step's guidance branches."""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from flowtick import sde
from flowtick.device.placement import upload
from flowtick.nn.adapters import Lora
from flowtick.protocol.adapter_keys import FIRST


class Scales(NamedTuple):
    """A request's guidance settings."""

    true_cfg_scale: float
    guidance_scale: Any  # None if the family takes no such parameter
    cfg_normalize: bool


@dataclass(frozen=True)
class Inputs:
    """One call of the transformer, on N samples of one shape. The floats are on its device."""

    latents: Tensor  # [N, ...], in the model's dtype
    timesteps: Tensor  # [N], 1000·σ in fp32
    # What `encode` made, [N, ...]. Floats are in the model's dtype; whole numbers stay on the host, and rows agree.
    prompt: Mapping[str, Tensor]
    guidance_scale: Tensor | None  # [N] in fp32; None if the model takes no such parameter
    height: int
    width: int
    # [N, L], true for the rows of `prompt_embeds` that are not padding. None unless the family `takes_padding`.
    mask: Tensor | None = None
    # The state's other parts, by name, as `latents` is.
    parts: Mapping[str, Tensor] = field(default_factory=dict)
    # What else the family tells its transformer, such as a clip's frame rate.
    options: Mapping[str, Hashable] = field(default_factory=dict)
    # Which of the family's transformers is called.
    transformer: str = FIRST
    # A denoiser's: the request's adapters, and what the pass may keep of this branch from step to step.
    lora: Lora = ()
    cache: dict[Any, Any] | None = None

    @property
    def sigmas(self) -> Tensor:
        """Rounded to the model's dtype, as trainers do."""
        return (self.timesteps / 1000).to(self.latents.dtype)

    @property
    def state(self) -> sde.Parts:
        """The layout of one sample's state, and so of its velocity."""
        return sde.Parts({name: tuple(part.shape[1:]) for name, part in {"": self.latents, **self.parts}.items()})

    def grid(self) -> tuple[int, int]:
        """The rows and columns of latents that are [N, T, C]."""
        rows = math.isqrt(self.latents.shape[1] * self.height // self.width)
        return rows, self.latents.shape[1] // rows

    def form(self, padded: bool) -> Hashable:
        """Equal for inputs that diffusers can take in one batch; with `padded`, whatever their prompts' lengths."""
        shapes = []
        for name, tensor in sorted(self.prompt.items()):
            if not tensor.is_floating_point():
                shapes.append((name, tensor.shape, *tensor.flatten().tolist()))
            elif not (padded and name == "prompt_embeds"):
                shapes.append((name, tensor.shape))
        return self.lora, self.height, self.width, *self.options.items(), *self.state.shapes.values(), *shapes

    @classmethod
    def join(cls, rows: Sequence["Inputs"]) -> "Inputs":
        """Samples of one form as a batch. Every tensor is new, since torch's CPU kernels round by its address."""
        first = rows[0]
        lengths = [row.prompt["prompt_embeds"].shape[1] for row in rows]
        mask = None
        if len(set(lengths)) > 1:
            mask = upload(torch.arange(max(lengths)) < torch.tensor(lengths)[:, None], first.latents.device)
        scales = [row.guidance_scale for row in rows if row.guidance_scale is not None]
        return dataclasses.replace(
            first,
            latents=torch.cat([row.latents for row in rows]),
            timesteps=torch.cat([row.timesteps for row in rows]),
            prompt={name: pad_sequence([row.prompt[name][0] for row in rows], True) for name in first.prompt},
            guidance_scale=torch.cat(scales) if scales else None,
            mask=mask,
            parts={name: torch.cat([row.parts[name] for row in rows]) for name in first.parts},
        )


@dataclass(frozen=True)
class SampleStep:
    """One sample at one step of its schedule. Its family says which branches that has, and how they combine."""

    state: Tensor  # fp32, on the transformer's device
    parts: sde.Parts
    index: int
    sigma: float
    timestep: float
    # The request's named tensors, each [1, ...]: its prompt's, its negative prompt's and its images'.
    prompts: Mapping[str, Tensor]
    # The request's parameters, by the names of their keywords.
    parameters: Mapping[str, Any]
    # The model's.
    dtype: torch.dtype
    # A denoiser's: the request's adapters, and a cache for each of its branches.
    lora: Lora = ()
    caches: dict[Hashable, dict[Any, Any]] | None = None

    @property
    def scales(self) -> Scales:
        given = self.parameters
        return Scales(given.get("true_cfg_scale", 1.0), given.get("guidance_scale"), given.get("cfg_normalize", False))

    def inputs(self, branch: Hashable, prompt: Mapping[str, Tensor], transformer: str = FIRST) -> Inputs:
        """The transformer's inputs for one branch. `branch` tells its cache from the others'."""
        device = self.state.device
        parts = dict(self._served_parts)
        scale = self.scales.guidance_scale
        return Inputs(
            latents=parts.pop(""),
            timesteps=self._timesteps,
            prompt={name: x.to(device, self.dtype) if x.is_floating_point() else x for name, x in prompt.items()},
            guidance_scale=None if scale is None else upload(torch.tensor([scale], dtype=torch.float32), device),
            height=self.parameters["height"],
            width=self.parameters["width"],
            parts=parts,
            transformer=transformer,
            lora=self.lora,
            cache=None if self.caches is None else self.caches.setdefault((transformer, branch), {}),
        )

    @cached_property
    def _served_parts(self) -> dict[str, Tensor]:
        return self.parts.split(self.state.to(self.dtype)[None])

    @cached_property
    def _timesteps(self) -> Tensor:
        return upload(torch.tensor([self.timestep], dtype=torch.float32), self.state.device)
