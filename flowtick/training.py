"""The trainer's side of FlowGRPO: rollouts as one batch, their log-probs with gradients, and a check of the ratio.

The maths is `flowtick.sde`, which the denoiser runs too, and every setting is read from the rollouts themselves.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from flowtick import sde
from flowtick.client.result import Result
from flowtick.device import to_torch
from flowtick.errors import Error, invalid, quote
from flowtick.parameters import has_gaps

__all__ = ["Batch", "collate", "drift", "log_prob", "velocity"]

_PIXELS_PER_TOKEN_SIDE = 16


@dataclass(frozen=True, eq=False)
class Setting:
    """What a row was sampled under. Rows share the embeddings, which are padded only when a model needs them."""

    transition: sde.Transition
    prompt_embeds: Tensor  # [L, D]
    negative_prompt_embeds: Tensor | None  # None without guidance
    true_cfg_scale: float
    cfg_normalize: bool


@dataclass(frozen=True, eq=False, repr=False)
class Batch:
    """N rows, each one SDE step of one picture, in the order rollout, output, step. Index it as you would a tensor."""

    latents: Tensor  # [N, T, C], before the step
    next_latents: Tensor  # [N, T, C]
    timesteps: Tensor  # [N], 1000·σ
    log_probs: Tensor  # [N], the service's
    # [N]: the row's picture, counting through all the rollouts' outputs. `advantages[batch.sample]` is each row's.
    sample: Tensor
    step: Tensor  # [N], the index in the row's own schedule
    weights_version: Tensor  # [N]
    settings: tuple[Setting, ...]
    height: int
    width: int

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
        rows = [
            one.negative_prompt_embeds if negative and one.negative_prompt_embeds is not None else one.prompt_embeds
            for one in self.settings
        ]
        embeds, lengths = pad_sequence(rows, batch_first=True), torch.tensor([len(row) for row in rows])
        mask = torch.arange(embeds.shape[1]) < lengths[:, None]
        return embeds.to(self.latents.device), mask.to(self.latents.device)

    def _with(self, change: Callable[[Tensor], Tensor], **others: Any) -> "Batch":
        others |= {name: change(value) for name, value in vars(self).items() if isinstance(value, Tensor)}
        return dataclasses.replace(self, **others)

    def __repr__(self) -> str:
        return f"Batch({len(self)} rows of {self.width}×{self.height}, steps {self.step.unique().tolist()})"


def collate(rollouts: Result | Iterable[Result]) -> Batch:
    """One batch from rollouts of one image size. Prompts, schedules, windows, guidance and SDE types may differ."""
    parts: list[Batch] = []
    for index, rollout in enumerate(rollouts if isinstance(rollouts, Iterable) else [rollouts]):
        _check(rollout, index)
        parts.append(part := _rows(rollout, first_sample=int(parts[-1].sample[-1]) + 1 if parts else 0))
        first = parts[0]
        if (part.width, part.height) != (first.width, first.height):
            sizes = f"is {part.width}×{part.height}, and number 0 is {first.width}×{first.height}"
            raise invalid("rollouts", f"number {index} {sizes}; collate each size on its own")
        ours, theirs = (one.settings[0].prompt_embeds for one in (part, first))
        if (ours.dtype, ours.shape[1]) != (theirs.dtype, theirs.shape[1]):
            problem = f"the embeddings of numbers 0 and {index} differ in width or dtype"
            raise invalid("rollouts", f"{problem}; collate each stack's rollouts on their own")
    if not parts:
        raise invalid("rollouts", "is empty; give one or more results of rollout()")
    names = [name for name, value in vars(parts[0]).items() if isinstance(value, Tensor)]
    joined: dict[str, Any] = {name: torch.cat([getattr(part, name) for part in parts]) for name in names}
    return dataclasses.replace(parts[0], **joined, settings=tuple(one for part in parts for one in part.settings))


def velocity(model: Any, batch: Batch) -> Tensor:
    """The guided velocity, [N, T, C] in fp32, of a diffusers Qwen-Image transformer, plain or wrapped by peft."""
    dtype = next(model.parameters()).dtype
    grid = (1, batch.height // _PIXELS_PER_TOKEN_SIDE, batch.width // _PIXELS_PER_TOKEN_SIDE)

    def branch(negative: bool) -> Tensor:
        embeds, mask = batch.prompts(negative)
        return model(
            hidden_states=batch.latents.to(dtype),
            timestep=(batch.timesteps / 1000).to(dtype),
            encoder_hidden_states=embeds.to(dtype),
            encoder_hidden_states_mask=mask,
            img_shapes=[[grid]] * len(batch),
            return_dict=False,
        )[0].float()

    positive = branch(negative=False)
    if all(one.negative_prompt_embeds is None for one in batch.settings):
        return positive
    return torch.stack(
        [
            own if one.negative_prompt_embeds is None else sde.guide(own, other, one.true_cfg_scale, one.cfg_normalize)
            for one, own, other in zip(batch.settings, positive, branch(negative=True), strict=True)
        ]
    )


Velocity = Callable[[Any, Batch], Tensor]


def log_prob(model: Any, batch: Batch, velocity: Velocity = velocity) -> Tensor:
    """The log-prob of each row's step under `model`: [N] in fp32, with gradients.

    A trainer that calls its model in its own way passes `velocity`, which must include the guidance.
    """
    if not isinstance(batch, Batch) or not len(batch):
        raise invalid("batch", f"must be one or more rows of collate(rollouts), not {quote(batch)}")
    if (velocities := velocity(model, batch)).shape != batch.latents.shape:
        shapes = f"returned {list(velocities.shape)}; return the shape of batch.latents, {list(batch.latents.shape)}"
        raise invalid("velocity", shapes)
    rows = zip(batch.settings, batch.latents, velocities.float(), batch.next_latents, strict=True)
    return torch.stack([one.transition.log_prob(one.transition.mean(x, v), after) for one, x, v, after in rows])


@torch.no_grad()
def drift(
    model: Any, rollouts: Batch | Result | Iterable[Result], velocity: Velocity = velocity, size: int | None = None
) -> float:
    """The largest |ratio − 1| of `model` against the service, on weights that should be the same.

    `size` is the rows in one pass, all of them by default. NaN comes back as infinity, so that `drift > limit` sees it.
    """
    batch = rollouts if isinstance(rollouts, Batch) else collate(rollouts)
    parts = [batch] if size is None else batch.split(size)
    gaps = torch.cat([log_prob(model, part, velocity) - part.log_probs for part in parts])
    worst = float(gaps.expm1().abs().max())
    return math.inf if math.isnan(worst) else worst


def _check(rollout: Any, index: int) -> None:
    if isinstance(rollout, Error):
        raise invalid("rollouts", f"number {index} failed ({rollout}); send it again, or leave it out") from rollout
    if not isinstance(rollout, Result) or not rollout.sde_steps:
        remedy = "give results of rollout(), without the indices that rollout_many adds"
        raise invalid("rollouts", f"number {index} is not a rollout, but {quote(rollout)}; {remedy}")
    if not rollout.parameters["logprobs"]:
        raise invalid("logprobs", f"rollout {index} was made without log-probs; leave logprobs on to train")
    needed = ["all_latents", "all_log_probs", "prompt_embeds"]
    if has_gaps(rollout.sde_steps):
        needed.append("all_next_latents")
    # Only when they were asked for does their absence show that no guidance ran.
    if rollout.parameters["true_cfg_scale"] > 1:
        needed.append("negative_prompt_embeds")
    if missing := [name for name in needed if name not in rollout.parameters.get("outputs", needed)]:
        raise invalid("outputs", f"rollout {index} left out {', '.join(missing)}; add that, or leave outputs unset")


def _rows(rollout: Result, first_sample: int) -> Batch:
    asked, steps, outputs = rollout.parameters, rollout.sde_steps, len(rollout.seeds)
    states = to_torch(rollout.all_latents)
    if rollout.all_next_latents is None:
        before, after = states[:, :-1], states[:, 1:]
    else:
        before, after = states, to_torch(rollout.all_next_latents)
    positive, negative = (rollout.tensors.get(f"{side}_embeds") for side in ("prompt", "negative_prompt"))
    assert positive is not None
    guidance = (None if negative is None else to_torch(negative[0]), asked["true_cfg_scale"], asked["cfg_normalize"])
    noise = (asked["sde_type"], asked["noise_level"], asked["include_logprob_normalizer"])
    embeds, sigmas = to_torch(positive[0]), rollout.sigmas.tolist()
    return Batch(
        latents=before.flatten(0, 1),
        next_latents=after.flatten(0, 1),
        timesteps=(torch.tensor(sigmas, dtype=torch.float32)[steps] * 1000).repeat(outputs),
        log_probs=to_torch(rollout.all_log_probs).flatten(),
        sample=torch.arange(first_sample, first_sample + outputs).repeat_interleave(len(steps)),
        step=torch.tensor(steps).repeat(outputs),
        weights_version=torch.full((outputs * len(steps),), rollout.weights_version),
        settings=tuple(Setting(sde.Transition.noisy(sigmas, at, *noise), embeds, *guidance) for at in steps) * outputs,
        height=asked["height"],
        width=asked["width"],
    )
