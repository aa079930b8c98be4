"""How the branches' images become one velocity, by the model's own time: from 0, noise, to 1, the image."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from flowtick.errors import invalid, quote
from flowtick.models.inputs import SampleStep

EXTRA_ARGS: dict[str, Any] = {
    "cfg_norm": "none",
    "cfg_interval": [0.0, 1.0],
    "timestep_shift": 3.0,
    "t_eps": 0.02,
    "do_resize": True,
}
_NORMS = ("none", "global", "channel", "cfg_zero_star")


class Guidance:
    """One request's. Building it checks the request's `extra_args`."""

    def __init__(self, parameters: Mapping[str, Any], editing: bool) -> None:
        extra = EXTRA_ARGS | parameters.get("extra_args", {})
        self.scale = parameters["true_cfg_scale"]
        self.image_scale = parameters["img_cfg_scale"]
        self.norm = extra["cfg_norm"]
        self.t_eps = extra["t_eps"]
        self._editing = editing
        self._interval = interval = extra["cfg_interval"]
        if self.norm not in _NORMS:
            raise invalid("extra_args", f"cfg_norm must be one of {', '.join(_NORMS)}, not {quote(self.norm)}")
        if self.norm == "cfg_zero_star" and editing:
            raise invalid("extra_args", "cfg_norm cfg_zero_star does not apply to an edit; use global or channel")
        if not 0 <= self.t_eps <= 1:
            raise invalid("extra_args", f"t_eps must be from 0 to 1, not {self.t_eps}")
        numbers = len(interval) == 2 and all(type(end) in (int, float) for end in interval)
        if not (numbers and 0 <= interval[0] <= interval[1] <= 1):
            raise invalid("extra_args", f"cfg_interval must be [low, high] within [0, 1], not {quote(interval)}")
        if self.image_scale != 1 and not editing:
            raise invalid("img_cfg_scale", "guides towards an input image; give image, or leave it unset")

    def guides(self, step: SampleStep) -> bool:
        low, high = map(np.float32, self._interval)
        if self._editing:  # As in vllm-omni, edits exclude both endpoints, and a start of 0 guides every step.
            return bool(low < _time(step) < high or low == 0)
        return bool(low <= _time(step) <= high)

    def velocity(self, step: SampleStep, predictions: Sequence[torch.Tensor]) -> torch.Tensor:
        """d(latents)/dt, from each branch's prediction of the clean latents, the full prompt's first."""
        full, *others = ((x - step.state) / max(1 - float(_time(step)), self.t_eps) for x in predictions)
        if not others:
            return full
        base = others[-1]
        if self.norm == "cfg_zero_star":  # Fan et al., arXiv:2503.18886
            if step.index == 0:
                return full * 0
            base = base * (_total(full * base) / (_total(base.square()) + 1e-8))
        if len(others) == 1:
            guided = base + self.scale * (full - base)
        else:
            guided = base + self.scale * (full - others[0]) + self.image_scale * (others[0] - base)
        if self.norm in ("global", "channel") and max(self.scale, self.image_scale) > 1:
            return guided * (self._length(full) / (self._length(guided) + 1e-8)).clamp(max=1)
        return guided

    def _length(self, velocity: torch.Tensor) -> torch.Tensor:
        return _total(velocity.square()).sqrt() if self.norm == "global" else velocity.norm(dim=-1, keepdim=True)


def _time(step: SampleStep) -> np.float32:
    return np.float32(1) - np.float32(step.sigma)


def _total(x: torch.Tensor) -> torch.Tensor:
    """Row by row, since one sum over all would depend on a CPU's number of threads."""
    return x.sum(-1).sum()
