"""Rows to train on."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from flowtick import sde
from flowtick.errors import invalid, quote
from flowtick.models import FlowModel, SampleStep, Scales
from flowtick.protocol.parameters import branches


class UsedAdapter(NamedTuple):
    name: str
    # What `load_adapter` returned for it; 0 if the rollout does not say.
    version: int
    scale: float


@dataclass(frozen=True, eq=False)
class Setting:
    """What a row was sampled under. Rows share the embeddings, which are padded only when a model needs them."""

    transition: sde.Transition
    prompt_embeds: Tensor  # [L, D]
    negative_prompt_embeds: Tensor | None  # None without guidance
    true_cfg_scale: float
    cfg_normalize: bool
    # None for a model that takes no such parameter.
    guidance_scale: float | None
    # The prompts' other tensors, such as `pooled_prompt_embeds`, without a batch's dimension.
    others: Mapping[str, Tensor]
    # How the denoiser computed. None for a rollout that does not say.
    numerics: Mapping[str, Any] | None
    # The rollout's `parameters`. The three scales above take the place of theirs.
    parameters: Mapping[str, Any]
    adapters: tuple[UsedAdapter, ...]
    # The layout of its states.
    parts: sde.Parts
    # The step's change of σ, which is negative.
    dt: float = 0.0

    def tensors(self) -> dict[str, Tensor]:
        """Its prompts' named tensors. The negative prompt's are there only if the row is guided."""
        named = {"prompt_embeds": self.prompt_embeds}
        if self.negative_prompt_embeds is None:
            named |= branches(self.others)[0]
        else:
            named |= {"negative_prompt_embeds": self.negative_prompt_embeds, **self.others}
        return named


@dataclass(frozen=True, eq=False, repr=False)
class Batch:
    """N rows, each one SDE step of one image, in the order rollout, output, step. Index it as you would a tensor.

    In a tree, a move that several images share is one row.
    """

    latents: Tensor  # [N, ...], before the step
    next_latents: Tensor  # [N, ...]
    sigmas: Tensor  # [N]
    timesteps: Tensor  # [N], 1000·σ
    log_probs: Tensor  # [N], the service's; NaN for a step without noise
    # [N]: the row's first image, counting through all the rollouts' outputs.
    sample: Tensor
    step: Tensor  # [N], the index in the row's own schedule
    weights_version: Tensor  # [N]
    # [N]: what `load_adapter` returned for the row's adapter; the latest of several, and 0 without one.
    adapter_version: Tensor
    settings: tuple[Setting, ...]
    height: int
    width: int
    # [N]: the row's rollout.
    group: Tensor
    # [N, images]: true where an image descends from the row's move.
    leaves: Tensor
    family: type[FlowModel]
    # Whether the rows are finished images, from `collate_clean`, and no moves.
    clean: bool = False

    def __len__(self) -> int:
        return len(self.settings)

    def __getitem__(self, rows: int | slice | Sequence[int] | np.ndarray | Tensor) -> "Batch":
        index = torch.arange(len(self), device=self.latents.device)[rows].reshape(-1)
        return self._with(lambda tensor: tensor[index], settings=tuple(self.settings[row] for row in index.tolist()))

    def split(self, size: int) -> "list[Batch]":
        """Parts of up to `size` rows. To shuffle, split `batch[torch.randperm(len(batch))]`."""
        if type(size) is not int or size < 1:
            raise invalid("size", f"must be a whole number of at least 1, not {quote(size)}")
        return [self[start : start + size] for start in range(0, len(self), size)]

    def to(self, device: torch.device | str) -> "Batch":
        """The dtypes stay: latents rounded to a model's would no longer be the states that were sampled."""
        return self._with(lambda tensor: tensor.to(device=device))

    def prompts(self, negative: bool = False) -> tuple[Tensor, Tensor]:
        """Embeddings [N, L, D], padded on the right to this batch's longest, and their mask [N, L].

        A row without guidance has its own prompt as its negative one, which any guidance scale leaves unchanged.
        """
        rows = [branches(one.tensors())[-1 if negative else 0]["prompt_embeds"] for one in self.settings]
        embeds = pad_sequence(rows, batch_first=True)
        mask = torch.arange(embeds.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
        return embeds.to(self.latents.device), mask.to(self.latents.device)

    def sample_steps(self, dtype: torch.dtype) -> list[SampleStep]:
        """The rows as their family takes them, for a model that computes in `dtype`."""
        device = self.latents.device
        uploaded: dict[int, Tensor] = {}  # a rollout's rows share their prompts
        numbers = zip(self.step.tolist(), self.sigmas.tolist(), self.timesteps.tolist(), strict=True)
        steps = []
        for one, latents, (index, sigma, timestep) in zip(self.settings, self.latents, numbers, strict=True):
            prompts = {}
            for name, tensor in one.tensors().items():
                if id(tensor) not in uploaded:
                    uploaded[id(tensor)] = tensor.to(device, dtype) if tensor.is_floating_point() else tensor
                prompts[name] = uploaded[id(tensor)][None]
            scales = {name: getattr(one, name) for name in Scales._fields}
            steps.append(
                SampleStep(latents, one.parts, index, sigma, timestep, prompts, {**one.parameters, **scales}, dtype)
            )
        return steps

    def _with(self, change: Callable[[Tensor], Tensor], **others: Any) -> "Batch":
        others |= {name: change(value) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return dataclasses.replace(self, **others)

    def __repr__(self) -> str:
        return f"Batch({len(self)} rows of {self.width}×{self.height}, steps {self.step.unique().tolist()})"
