"""verl-omni's FlowGRPO for LTX-2, which has a schedule, a window and a form of state of its own."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowtick import v1 as pb
from flowtick.client.request import build
from flowtick.client.result import Result
from flowtick.errors import invalid, quote
from flowtick.models.ltx2 import audio_tokens, recipes, video_tokens
from flowtick.protocol import parameters
from flowtick.sde import part_name

# The keys of the sampling dict that only `changes` reads.
KEYS = ("num_frames", "frame_rate", "sde_contiguous", "sde_window_seed")


def changes(request: Mapping[str, Any], theirs: Mapping[str, Any], served: pb.Capabilities) -> dict[str, Any]:
    """To the keywords of a rollout. `theirs` is the sampling dict."""
    if served.defaults.sigmas:
        raise invalid("model", "is distilled, and verl-omni's schedule is the base model's; train that one")
    found: dict[str, Any] = {"num_frames": theirs.get("num_frames"), "fps": theirs.get("frame_rate")}
    if isinstance(found["fps"], float) and found["fps"].is_integer():
        found["fps"] = int(found["fps"])
    whole = parameters.without(served.defaults, "sde_window_range")
    whole.MergeFrom(build({**request, **found}))
    steps = whole.num_inference_steps
    if not 0 < steps <= (served.limits.get("max_steps") or steps):
        return found  # for the gateway to refuse
    found |= recipes.plain_guidance(max(whole.guidance_scale, 1))
    tokens = int(np.prod(parameters.latent_shape(served, whole)[1:]))
    found |= {"sigmas": request.get("sigmas") or _sigmas(steps, tokens), "flow_shift": 1.0}
    if whole.HasField("sde_window_size"):
        found |= {"sde_steps": _window(whole, theirs), "sde_window_size": None, "sde_window_range": None}
    return found


@functools.lru_cache(maxsize=16)
def _sigmas(steps: int, tokens: int) -> list[float]:
    """The trainer looks each timestep up in the published scheduler's, with a shift that follows the clip's size."""
    from diffusers import FlowMatchEulerDiscreteScheduler
    from diffusers.pipelines.ltx2.pipeline_ltx2 import calculate_shift

    make: Any = FlowMatchEulerDiscreteScheduler
    scheduler = make(use_dynamic_shifting=True, shift_terminal=0.1)
    scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=calculate_shift(tokens, 1024, 4096, 0.95, 2.05))
    return scheduler.sigmas[:-1].tolist()


def _window(whole: pb.Request, theirs: Mapping[str, Any]) -> list[int]:
    """All the rollouts of a trainer's step have the same one."""
    size, steps = whole.sde_window_size, whole.num_inference_steps
    span = list(whole.sde_window_range) or [0, steps]
    allowed = range(span[0], min(span[-1], steps))
    if len(span) != 2 or not 0 < size <= len(allowed):
        raise invalid("sde_window_size", f"{size} does not fit in steps {span} of {steps}; widen sde_window_range")
    seed, step = theirs.get("sde_window_seed", 42), theirs.get("global_steps") or 1
    if not isinstance(seed, int) or not isinstance(step, int):
        raise invalid("sde_window_seed", f"and global_steps must be whole numbers, not {quote((seed, step))}")
    generator = torch.Generator().manual_seed(seed + max(step - 1, 0))
    if theirs.get("sde_contiguous", True):
        start = int(torch.randint(len(allowed) - size + 1, (1,), generator=generator))
        return list(allowed[start : start + size])
    return sorted(allowed[index] for index in torch.randperm(len(allowed), generator=generator)[:size].tolist())


def extra(result: Result, own: Mapping[str, Tensor]) -> dict[str, Any]:
    """A state is the video's tokens and then the sound's, and each step has the state before it and the one after."""

    def states(name: str) -> Tensor:
        return torch.cat([video_tokens(own[name]), audio_tokens(own[part_name(name, "audio")])], 1)

    before = states("all_latents")
    before, after = (before, states("all_next_latents")) if "all_next_latents" in own else (before[:-1], before[1:])
    video = torch.tensor(own["all_latents"][0, 0].numel())
    fields = {"all_latents": before, "all_next_latents": after, "video_seq_len": video}
    return fields | ({"audio": own["audio"], "audio_sample_rate": result.audio_sample_rate} if "audio" in own else {})
