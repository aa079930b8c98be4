"""A batch's steps under the trainer's own copy of the model."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flowtick.client.result import Result
from flowtick.errors import invalid, quote
from flowtick.training import running
from flowtick.training.batch import Batch
from flowtick.training.collating import collate


class Step(NamedTuple):
    """Each row's step, in fp32 and with gradients."""

    log_prob: Tensor  # [N]
    mean: Tensor  # [N, ...]
    std: Tensor  # [N]
    velocity: Tensor  # [N, ...], after guidance
    numbers: Tensor  # [N]: how many of a row's numbers its log-prob averages over


def velocity(
    model: Any, batch: Batch, latents: Tensor | None = None, sigma: Tensor | float | None = None, exact: bool = True
) -> Tensor:
    """The guided velocity of the family's diffusers transformer, under any of peft, DDP and FSDP2: [N, ...] in fp32.

    It is taken at each row's own latents and σ, or at those given. With `exact=False`, the model runs as it is.

    For a model with two transformers, give a dict or a `ModuleDict` of "transformer" and "transformer_2".
    """
    _check(batch)
    if (latents is None) != (sigma is None) or (batch.clean and latents is None):
        raise invalid("sigma" if sigma is None else "latents", "is missing; give the noisy latents and their sigma")
    if latents is not None and sigma is not None:
        batch = _at(batch, latents, sigma)
    return running.velocities(model, batch, exact)


Velocity = Callable[[Any, Batch], Tensor]
_OWN_VELOCITY = velocity


def step(model: Any, batch: Batch, velocity: Velocity = velocity, exact: bool = True) -> Step:
    """One forward pass of each row's step under `model`.

    A trainer that calls its model in its own way passes `velocity`, which must include the guidance.
    """
    _check(batch)
    if batch.clean:
        raise invalid("batch", "holds finished images, and no steps; use collate, not collate_clean")
    if velocity is _OWN_VELOCITY:
        velocities = _OWN_VELOCITY(model, batch, exact=exact)
    else:
        call = partial(velocity, model, batch)
        velocities = (running.as_served(model, batch, call) if exact else call()).float()
    batch = batch.to(velocities.device)
    if velocities.shape != batch.latents.shape:
        shapes = f"returned {list(velocities.shape)}; return the shape of batch.latents, {list(batch.latents.shape)}"
        raise invalid("velocity", shapes)
    means = []
    log_probs = []
    counts = []
    for one, latents, own, after in zip(batch.settings, batch.latents, velocities, batch.next_latents, strict=True):
        parts = one.parts
        mean = parts.with_given(one.transition.mean(latents, own), parts.split(latents)[""])
        means.append(mean)
        log_probs.append(parts.log_prob(one.transition, mean, after))
        counts.append(sum(part.numel() for part in parts.counted(mean)))
    stds = velocities.new_tensor([one.transition.std for one in batch.settings])
    return Step(torch.stack(log_probs), torch.stack(means), stds, velocities, velocities.new_tensor(counts))


def log_prob(model: Any, batch: Batch, velocity: Velocity = velocity, exact: bool = True) -> Tensor:
    """The log-prob of each row's step under `model`: [N] in fp32, with gradients."""
    return step(model, batch, velocity, exact).log_prob


def kl(step: Step, reference: Step) -> Tensor:
    """[N]: the KL divergence of each row's step from the reference's, averaged over its numbers as a log-prob is."""
    if step.mean.shape != reference.mean.shape or not torch.equal(step.std, reference.std):
        raise invalid("reference", "is of other rows; call training.step on the same batch for both")
    return (step.mean - reference.mean).square().flatten(1).sum(1) / step.numbers / (2 * step.std**2)


@torch.no_grad()
def drift(
    model: Any,
    rollouts: Batch | Result | Iterable[Result],
    velocity: Velocity = velocity,
    size: int | None = None,
    exact: bool = True,
) -> float:
    """The largest |ratio − 1| of `model` against the service, on weights that should be the same.

    `size` is the rows in one pass, all of them by default. NaN comes back as infinity, so that `drift > limit` sees it.
    """
    batch = rollouts if isinstance(rollouts, Batch) else collate(rollouts)
    parts = [batch] if size is None else batch.split(size)
    gaps = torch.cat([log_prob(model, part, velocity, exact).cpu() - part.log_probs.cpu() for part in parts])
    worst = float(gaps.expm1().abs().max())
    return math.inf if math.isnan(worst) else worst


def _check(batch: Any) -> None:
    if not isinstance(batch, Batch) or not len(batch):
        raise invalid("batch", f"must be one or more rows of collate(rollouts), not {quote(batch)}")


def _at(batch: Batch, latents: Tensor, sigma: Tensor | float) -> Batch:
    if latents.shape != batch.latents.shape:
        raise invalid(
            "latents", f"has shape {list(latents.shape)}; give that of batch.latents, {list(batch.latents.shape)}"
        )
    sigmas = torch.as_tensor(sigma, dtype=torch.float32).flatten()
    if len(sigmas) not in (1, len(batch)) or not ((sigmas >= 0) & (sigmas <= 1)).all():
        raise invalid("sigma", f"must be one number from 0 to 1, or one for each of the {len(batch)} rows")
    sigmas = sigmas.expand(len(batch))
    return dataclasses.replace(batch, latents=latents, sigmas=sigmas, timesteps=sigmas * 1000)
