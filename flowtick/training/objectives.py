"""The advantages and losses of Flow-GRPO (arXiv:2505.05470) and DiffusionNFT (arXiv:2509.16117).

They have the scale of the authors' code, so that the authors' weights carry over. Each loss is [N], one for each row.
"""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from flowtick.errors import invalid
from flowtick.training import policy, ranks
from flowtick.training.batch import Batch
from flowtick.training.policy import Step

_LEAST_STD = 1e-4
_LEAST_ERROR = 1e-5


def advantages(rewards: Sequence[Tensor], global_std: bool = False, clip: float = 5.0) -> list[Tensor]:
    """For each group, its rewards less their mean, over their standard deviation, and within ±`clip`.

    With `global_std`, the deviation is that of every rank's rewards together, so call it on every rank.
    """
    groups = [torch.as_tensor(group).to("cpu", torch.float64) for group in rewards]
    if any(group.ndim != 1 for group in groups):
        raise invalid("rewards", "must hold a vector for each group, with one number for each output")
    everyone = [group for own in ranks.of_each(groups) for group in own] if global_std else []
    shared_std = torch.cat(everyone).std(correction=0) if everyone else None
    found = []
    for group in groups:
        std = group.std(correction=0) if shared_std is None else shared_std
        found.append(((group - group.mean()) / (std + _LEAST_STD)).clamp(-clip, clip).float())
    return found


def clipped_loss(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """PPO's, which gives no gradient once a ratio has moved by `clip` in its advantage's favour."""
    return -torch.minimum(advantage * ratio, advantage * ratio.clamp(1 - clip, 1 + clip))


def flow_grpo_kl(step: Step, reference: Step, batch: Batch) -> Tensor:
    """The term that flow_grpo's `beta` multiplies. It is `kl` times |dt|, except in `cps` steps, where it is `kl`."""
    scales = [1.0 if one.parameters["sde_type"] == "cps" else -one.dt for one in batch.settings]
    return policy.kl(step, reference) * step.mean.new_tensor(scales)


def add_noise(batch: Batch, sigma: Tensor, generator: torch.Generator | None = None) -> Batch:
    """Rows of `collate_clean` at a σ each. Their `latents` are then noisy, and their `next_latents` are the images'."""
    if not batch.clean:
        raise invalid("batch", "holds steps, and no finished images; use collate_clean, not collate")
    if sigma.shape != (len(batch),):
        raise invalid("sigma", f"has shape {list(sigma.shape)}; give one for each of the {len(batch)} rows")
    clean = batch.next_latents
    sigma = sigma.to(clean)
    noise = torch.randn(clean.shape, generator=generator).to(clean)
    noisy = torch.lerp(clean, noise, _as_column(sigma, clean))
    return dataclasses.replace(batch, latents=_with_given(batch, noisy), sigmas=sigma, timesteps=sigma * 1000)


def nft_loss(batch: Batch, velocity: Tensor, old: Tensor, advantage: Tensor, clip: float, beta: float) -> Tensor:
    """DiffusionNFT's, for rows of `add_noise`. `old` is the velocity of the policy that made the images.

    An advantage of `clip` makes an image wholly a good example, and one of −`clip` wholly a bad one.
    """
    change = beta * (velocity - old.detach())
    good = (advantage / clip).clamp(-1, 1) / 2 + 0.5
    towards = _weighted_error(batch, old.detach() + change)
    away = _weighted_error(batch, old.detach() - change)
    return (good * towards + (1 - good) * away) * clip / beta


def _weighted_error(batch: Batch, velocity: Tensor) -> Tensor:
    """The mean square error of the image that a velocity points at, over its mean absolute error."""
    image = _with_given(batch, batch.latents - _as_column(batch.sigmas, velocity) * velocity)
    error = (image - batch.next_latents).flatten(1)
    return error.square().mean(1) / error.detach().abs().mean(1).clamp(min=_LEAST_ERROR)


def _with_given(batch: Batch, states: Tensor) -> Tensor:
    """A clip's given frames stay clean."""
    rows = []
    for setting, state, clean in zip(batch.settings, states, batch.next_latents, strict=True):
        rows.append(setting.parts.with_given(state, setting.parts.split(clean)[""]))
    return torch.stack(rows)


def _as_column(numbers: Tensor, like: Tensor) -> Tensor:
    return numbers.view(-1, *[1] * (like.ndim - 1))
