"""LTX-2's guidance: away from a negative prompt, from a pass that skips some attention, and from a pass in which the
video and the audio do not meet. Each part has its own scales.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from flowtick import sde
from flowtick.models.inputs import SampleStep
from flowtick.protocol.parameters import NEGATIVE

PROMPTED, UNPROMPTED, PERTURBED, ISOLATED = "prompted", "unprompted", "perturbed", "isolated"
# Each further branch's parameter, and its value at which the branch does nothing.
_SCALES = {UNPROMPTED: ("guidance_scale", 1.0), PERTURBED: ("stg_scale", 0.0), ISOLATED: ("modality_scale", 1.0)}
_PREFIXES = {"": "", "audio": "audio_"}


def running(settings: Mapping[str, Any], prompts: Mapping[str, Tensor]) -> list[str]:
    """The branches that count for either part."""
    branches = [PROMPTED]
    if f"{NEGATIVE}prompt_embeds" in prompts:
        branches.append(UNPROMPTED)
    for branch in (PERTURBED, ISOLATED):
        if any(_weight(settings, branch, part) for part in _PREFIXES):
            branches.append(branch)
    return branches


def combine(step: SampleStep, velocities: Sequence[Tensor]) -> Tensor:
    branches = running(step.parameters, step.prompts)
    prompted, *others = map(step.parts.split, velocities)
    guided = {}
    for part, state in step.parts.split(step.state).items():
        velocity = prompted[part]
        for branch, other in zip(branches[1:], others, strict=True):
            velocity = velocity + (prompted[part] - other[part]) * _weight(step.parameters, branch, part)
        share = step.parameters[f"{_PREFIXES[part]}guidance_rescale"]
        if others and share:
            velocity = _rescaled(state, prompted[part], velocity, step.sigma, share)
        guided[part] = velocity
    return step.parts.with_given(step.parts.join(guided), torch.zeros_like(guided[""]))


def _weight(settings: Mapping[str, Any], branch: str, part: str) -> float:
    name, idle = _SCALES[branch]
    return settings[_PREFIXES[part] + name] - idle


def _rescaled(state: Tensor, prompted: Tensor, guided: Tensor, sigma: float, share: float) -> Tensor:
    """The clean latents that guidance predicts get back some of the prompted ones' deviation."""
    clean = state - guided * sigma
    factor = share * (_variance(state - prompted * sigma) / _variance(clean)).sqrt() + (1 - share)
    return guided + clean * ((1 - factor) / sigma)


def _variance(latents: Tensor) -> Tensor:
    matrix = latents.flatten(0, -2)
    return sde.average((matrix - sde.average(matrix)).square())
