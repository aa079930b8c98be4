"""A batch's steps under the trainer's own copy of the model."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flowtick.client.result import Result
from flowtick.errors import invalid, quote
from flowtick.training import running, teaching
from flowtick.training.batch import Batch
from flowtick.training.collating import collate


class Step(NamedTuple):
    """Each row's step, in fp32 and with gradients."""

    log_prob: Tensor  # [N]
    mean: Tensor  # [N, ...]
    std: Tensor  # [N]
    velocity: Tensor  # [N, ...], after guidance
    numbers: Tensor  # [N]: how many of a row's numbers its log-prob averages over
    # For a state of several parts: each one's own log-prob, [N], as "video" and "audio".
    part_log_probs: Mapping[str, Tensor] = MappingProxyType({})


def velocity(
    model: Any,
    batch: Batch,
    latents: Tensor | None = None,
    sigma: Tensor | float | None = None,
    exact: bool = True,
    *,
    guidance: Mapping[str, Any] | None = None,
    prompts: Sequence[Result] | None = None,
) -> Tensor:
    """The guided velocity of the family's diffusers transformer, under any of peft, DDP and FSDP2: [N, ...] in fp32.

    It is taken at each row's own latents and σ, or at those given. With `exact=False`, the model runs as it is.

    For a model with two transformers, give a dict or a `ModuleDict` of "transformer" and "transformer_2".

    A teacher may have its own `guidance`, such as {"true_cfg_scale": 4}, and its own `prompts`: a result of
    `client.encode` for each of the batch's rollouts, with the negative prompt that the guidance needs.
    """
    _check(batch)
    if (latents is None) != (sigma is None) or (batch.clean and latents is None):
        raise invalid("sigma" if sigma is None else "latents", "is missing; give the noisy latents and their sigma")
    if latents is not None and sigma is not None:
        batch = _at(batch, latents, sigma)
    if guidance is not None or prompts is not None:
        batch = teaching.as_teacher_sees(model, batch, guidance or {}, prompts)
    if not exact or batch.latents.requires_grad:
        return running.velocities(model, batch, exact)
    distinct, position = _distinct_states(batch)
    return running.velocities(model, batch[distinct], exact)[position]


Velocity = Callable[[Any, Batch], Tensor]
_OWN_VELOCITY = velocity


def step(model: Any, batch: Batch, velocity: Velocity = velocity, exact: bool = True) -> Step:
    """One forward pass of each row's step under `model`.

    A trainer that calls its model in its own way passes `velocity`, which must include the guidance.
    """
    _check(batch)
    if batch.clean:
        raise invalid("batch", "holds finished images, and no steps; use collate, not collate_clean")
    _require_known_steps(batch)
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
    of_parts: dict[str, list[Tensor]] = {}
    for one, latents, own, after in zip(batch.settings, batch.latents, velocities, batch.next_latents, strict=True):
        parts = one.parts
        mean = parts.with_given(one.transition.mean(latents, own), parts.split(latents)[""])
        means.append(mean)
        log_probs.append(parts.log_prob(one.transition, mean, after))
        if len(parts.shapes) > 1:
            for part, own_log_prob in parts.log_probs(one.transition, mean, after).items():
                of_parts.setdefault(part or "video", []).append(own_log_prob)
        counts.append(sum(part.numel() for part in parts.counted(mean)))
    stds = velocities.new_tensor([one.transition.std for one in batch.settings])
    stacked = {part: torch.stack(rows) for part, rows in of_parts.items()}
    return Step(torch.stack(log_probs), torch.stack(means), stds, velocities, velocities.new_tensor(counts), stacked)


def log_prob(model: Any, batch: Batch, velocity: Velocity = velocity, exact: bool = True) -> Tensor:
    """The log-prob of each row's step under `model`: [N] in fp32, with gradients."""
    _check(batch)
    if not batch.clean and not all(setting.transition.std for setting in batch.settings):
        raise invalid("batch", "has steps without noise, which have no log-prob; give a noise_level, or use velocity")
    return step(model, batch, velocity, exact).log_prob


def kl(step: Step, reference: Step) -> Tensor:
    """[N]: the KL divergence of each row's step from the reference's, averaged over its numbers as a log-prob is."""
    if step.mean.shape != reference.mean.shape or not torch.equal(step.std, reference.std):
        raise invalid("reference", "is of other rows; call training.step on the same batch for both")
    if not step.std.all():
        raise invalid("step", "has rows without noise, whose KL divergence is infinite; compare the velocities")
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
    A step without noise has no ratio. Its drift is the largest difference between the two sides' next states.
    """
    batch = rollouts if isinstance(rollouts, Batch) else collate(rollouts)
    parts = [batch] if size is None else batch.split(size)
    gaps = []
    for part in parts:
        own = step(model, part, velocity, exact)
        part = part.to(own.mean.device)
        of_ratio = (own.log_prob - part.log_probs).expm1().abs()
        of_state = (own.mean - part.next_latents).abs().flatten(1).amax(1)
        gaps.append(torch.where(own.std > 0, of_ratio, of_state))
    worst = float(torch.cat(gaps).max())
    return math.inf if math.isnan(worst) else worst


def _require_known_steps(batch: Batch) -> None:
    """Without noise, a multistep solver also takes the window's steps. dpm2's first one is Euler's."""
    for setting, index in zip(batch.settings, batch.step.tolist(), strict=True):
        solver = setting.parameters.get("solver", "euler")
        if not setting.transition.std and solver != "euler" and (solver, index) != ("dpm2", 0):
            problem = f"has steps of {solver}, which depend on earlier steps"
            raise invalid("batch", f'{problem}; use velocity, or roll out with solver="euler"')


def _check(batch: Any) -> None:
    if not isinstance(batch, Batch) or not len(batch):
        raise invalid("batch", f"must be one or more rows of collate(rollouts), not {quote(batch)}")


def _distinct_states(batch: Batch) -> tuple[list[int], list[int]]:
    """The rows that need a forward pass, and each row's position among them.

    Moves that branch from one state, as in a tree or from shared noise, have one velocity.
    """
    beginnings = batch.latents.flatten(1)[:, :8].tolist()
    distinct: list[int] = []
    position = []
    seen: dict[tuple[Any, ...], int] = {}
    for row, (setting, sigma) in enumerate(zip(batch.settings, batch.sigmas.tolist(), strict=True)):
        key = setting, sigma, *beginnings[row]
        if key not in seen or not torch.equal(batch.latents[row], batch.latents[distinct[seen[key]]]):
            seen[key] = len(distinct)
            distinct.append(row)
        position.append(seen[key])
    return distinct, position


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
