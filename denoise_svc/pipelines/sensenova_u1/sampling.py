"""The schedule and the guidance. The model's time t runs from 0, noise, to 1, the image: σ = 1 − t."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from google.protobuf.json_format import MessageToDict

from flowtick import v1 as pb
from flowtick.errors import invalid, quote

EXTRA_ARGS: dict[str, Any] = {"cfg_norm": "none", "cfg_interval": [0.0, 1.0], "timestep_shift": 3.0, "t_eps": 0.02}
_NORMS = ("none", "global", "channel", "cfg_zero_star")


def noise_scale(config: Mapping[str, Any], tokens: int) -> tuple[float, float]:
    """The initial noise's deviation for an image of so many tokens, and its share of the largest."""
    scale, mode = config.get("noise_scale", 1.0), config.get("noise_scale_mode")
    if mode in ("resolution", "dynamic", "dynamic_sqrt"):
        scale *= math.sqrt(tokens / config.get("noise_scale_base_image_seq_len", 256))
    most = config.get("noise_scale_max_value", 10.0)
    scale = min(math.sqrt(scale) if mode == "dynamic_sqrt" else scale, most)
    return scale, scale / most


class Sampler:
    """One request's Euler steps. Building it checks the request's `extra_args`."""

    def __init__(self, request: pb.Request) -> None:
        extra = EXTRA_ARGS | MessageToDict(request.extra_args)
        self.scale, self.image_scale, editing = request.true_cfg_scale, request.img_cfg_scale, bool(request.image)
        self.norm, self.t_eps, shift = extra["cfg_norm"], extra["t_eps"], extra["timestep_shift"]
        interval = extra["cfg_interval"]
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

        sigmas = 1 - torch.linspace(0, 1, request.num_inference_steps + 1)
        times = 1 - shift * sigmas / (1 + (shift - 1) * sigmas)
        if not (shift > 0 and times.isfinite().all() and (times.diff() > 0).all()):
            raise invalid("extra_args", f"timestep_shift {shift} gives no falling schedule; use one nearer the default")
        self.times: list[float] = times.tolist()
        low, high = interval
        # As in vllm-omni, an edit's interval is open, and one that starts at 0 has no end.
        guided = ((times > low) & (times < high)) | (low == 0) if editing else (times >= low) & (times <= high)
        self.guided: list[bool] = guided.tolist()

    def velocity(self, step: int, latents: torch.Tensor, predictions: Sequence[torch.Tensor]) -> torch.Tensor:
        """The guided velocity, from each branch's prediction of the clean latents, the full prompt's first."""
        full, *others = ((x.float() - latents) / max(1 - self.times[step], self.t_eps) for x in predictions)
        if not others:
            return full
        base = others[-1]
        if self.norm == "cfg_zero_star":  # Fan et al., arXiv:2503.18886
            if step == 0:
                return full * 0
            base = base * ((full * base).sum() / (base.square().sum() + 1e-8))
        if len(others) == 1:
            guided = base + self.scale * (full - base)
        else:
            guided = base + self.scale * (full - others[0]) + self.image_scale * (others[0] - base)
        if self.norm in ("global", "channel") and max(self.scale, self.image_scale) > 1:
            axis = None if self.norm == "global" else -1
            limit, length = (torch.linalg.vector_norm(v, dim=axis, keepdim=True) for v in (full, guided))
            return guided * (limit / (length + 1e-8)).clamp(max=1)
        return guided
