"""A batch's steps under the trainer's own copy of the model."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flowtick import sde
from flowtick.client.result import Result
from flowtick.errors import invalid, quote
from flowtick.models import calls, experts
from flowtick.training.batch import Batch
from flowtick.training.collating import collate


class Step(NamedTuple):
    """Each row's step, in fp32 and with gradients."""

    log_prob: Tensor  # [N]
    mean: Tensor  # [N, ...]
    std: Tensor  # [N]
    velocity: Tensor  # [N, ...], after guidance


def velocity(
    model: Any, batch: Batch, latents: Tensor | None = None, sigma: Tensor | float | None = None, exact: bool = False
) -> Tensor:
    """The guided velocity of the family's diffusers transformer, plain or wrapped by peft: [N, ...] in fp32.

    It is taken at each row's own latents and σ, or at those given. Rows share a call where they can, and prompts are
    padded only to the longest in theirs. With `exact`, each branch of each row has a call to itself, as in a denoiser
    with --exact.

    For a model with two transformers, give a dict or a `ModuleDict` of "transformer" and "transformer_2".
    """
    _check(batch)
    if (latents is None) != (sigma is None) or (batch.clean and latents is None):
        raise invalid("sigma" if sigma is None else "latents", "is missing; give the noisy latents and their sigma")
    if latents is not None and sigma is not None:
        batch = _at(batch, latents, sigma)
    timesteps = batch.timesteps.tolist()
    rows: dict[tuple[int, int], calls.Row] = {}
    passes: dict[Hashable, list[tuple[int, int]]] = {}
    for index, (one, timestep) in enumerate(zip(batch.settings, timesteps, strict=True)):
        name = experts.NAMES[experts.is_second(timestep, one.boundary_ratio)]
        for branch, prompt in enumerate(one.branches()):
            row = calls.Row(batch.latents[index], timestep, prompt, one.guidance_scale, batch.height, batch.width, name)
            rows[index, branch] = row
            key = index if exact else row.form(padded=batch.family.takes_padding)
            passes.setdefault((branch, key), []).append((index, branch))
    found: dict[tuple[int, int], Tensor] = {}
    for places in passes.values():
        together = [rows[place] for place in places]
        transformer = _transformer(model, together[0].transformer)
        velocities = calls.velocities(batch.family, transformer, together, _dtype(transformer))
        found.update(zip(places, velocities, strict=True))
    guided = [
        batch.family.guide(found[index, 0], found[index, 1], one.scales(timesteps[index]))
        if (index, 1) in found
        else found[index, 0]
        for index, one in enumerate(batch.settings)
    ]
    return torch.stack(guided)


Velocity = Callable[[Any, Batch], Tensor]
_OWN_VELOCITY = velocity


def step(model: Any, batch: Batch, velocity: Velocity = velocity, exact: bool = False) -> Step:
    """One forward pass of each row's step under `model`.

    A trainer that calls its model in its own way passes `velocity`, which must include the guidance.
    """
    _check(batch)
    if batch.clean:
        raise invalid("batch", "holds finished pictures, and no steps; use collate, not collate_clean")
    if exact and velocity is not _OWN_VELOCITY:
        raise invalid("exact", "calls the model as the denoiser does; leave `velocity` out")
    velocities = _OWN_VELOCITY(model, batch, exact=True) if exact else velocity(model, batch).float()
    if velocities.shape != batch.latents.shape:
        shapes = f"returned {list(velocities.shape)}; return the shape of batch.latents, {list(batch.latents.shape)}"
        raise invalid("velocity", shapes)
    means = []
    log_probs = []
    for one, latents, own, after in zip(batch.settings, batch.latents, velocities, batch.next_latents, strict=True):
        means.append(one.transition.mean(latents, own))
        log_probs.append(one.transition.log_prob(sde.as_matrix(means[-1]), sde.as_matrix(after)))
    stds = velocities.new_tensor([one.transition.std for one in batch.settings])
    return Step(torch.stack(log_probs), torch.stack(means), stds, velocities)


def log_prob(model: Any, batch: Batch, velocity: Velocity = velocity, exact: bool = False) -> Tensor:
    """The log-prob of each row's step under `model`: [N] in fp32, with gradients."""
    return step(model, batch, velocity, exact).log_prob


def kl(step: Step, reference: Step) -> Tensor:
    """[N]: the KL divergence of each row's step from the reference's, averaged over its numbers as a log-prob is."""
    if step.mean.shape != reference.mean.shape or not torch.equal(step.std, reference.std):
        raise invalid("reference", "is of other rows; call training.step on the same batch for both")
    return (step.mean - reference.mean).square().flatten(1).mean(1) / (2 * step.std**2)


@torch.no_grad()
def drift(
    model: Any,
    rollouts: Batch | Result | Iterable[Result],
    velocity: Velocity = velocity,
    size: int | None = None,
    exact: bool = False,
) -> float:
    """The largest |ratio − 1| of `model` against the service, on weights that should be the same.

    `size` is the rows in one pass, all of them by default. NaN comes back as infinity, so that `drift > limit` sees it.
    """
    batch = rollouts if isinstance(rollouts, Batch) else collate(rollouts)
    parts = [batch] if size is None else batch.split(size)
    gaps = torch.cat([log_prob(model, part, velocity, exact) - part.log_probs for part in parts])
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
    return dataclasses.replace(batch, latents=latents, timesteps=(sigmas * 1000).expand(len(batch)))


def _transformer(model: Any, name: str) -> Any:
    holder = model.get_base_model() if hasattr(model, "get_base_model") else model
    both = holder if isinstance(holder, Mapping | torch.nn.ModuleDict) else {"transformer": model}
    if name not in both:
        raise invalid("model", f'some rows are steps of {name}; give a dict that holds it as "{name}"')
    return both[name]


def _dtype(model: Any) -> torch.dtype:
    """That of the base weights: peft keeps a LoRA in fp32 beside them, and diffusers a few of some models' layers."""
    apart = ("lora_", *(getattr(model, "_keep_in_fp32_modules", None) or ()))
    return next(weight.dtype for name, weight in model.named_parameters() if not any(part in name for part in apart))
