"""verl-omni's sampling dict as the keywords of a rollout."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

from flowtick import v1 as pb
from flowtick.errors import invalid, quote

# Those that train on finished latents sample without noise.
NOISELESS = ("diffusion_nft", "dpo")
ALGORITHMS = ("flow_grpo", "mix_grpo", "dance_grpo", *NOISELESS)
_EXPLORING = ("noise_level", "sde_type", "sde_window_size", "sde_window_range", "logprobs")
_SAME = (
    *("height", "width", "num_inference_steps", "sigmas", "true_cfg_scale", "guidance_scale", "max_sequence_length"),
    *("seed", "lora_scale", *_EXPLORING),
)
_MIX_GRPO = ("sample_strategy", "iters_per_group", "sde_window_seed")
# Its configs send every key with every request. These are v0.2's defaults, at which a key asks for nothing.
_IDLE = {
    "num_frames": 1,
    "frame_rate": 24.0,
    "video_flow_shift": 12.0,
    "sde_contiguous": True,
    "sample_strategy": "random",
    "iters_per_group": 1,
    "sde_window_seed": 0,
    "num_outputs_per_prompt": 1,
}
_OUTPUT_TYPES = {"image": "np", "pil": "np", "np": "np", "pt": "np", "both": "np", "latent": "latent"}


def check_algorithm(algorithm: Any) -> None:
    if algorithm not in ALGORITHMS:
        remedy = f"use one of {', '.join(ALGORITHMS)}"
        raise invalid("algorithm", f"{quote(algorithm)} needs rollouts of another kind; {remedy}")


def keywords(
    sampling_params: Mapping[str, Any],
    algorithm: str = "flow_grpo",
    defaults: Mapping[str, Any] | None = None,
    later: Sequence[str] = (),
) -> dict[str, Any]:
    """`defaults` are those of the installed verl-omni's configs. The caller reads the keys in `later`."""
    if not isinstance(sampling_params, Mapping):
        raise invalid("sampling_params", f"must be a dict, not {quote(sampling_params)}")
    given = {name: _plain(value) for name, value in sampling_params.items() if value is not None}
    # The trainer's step says when the request was made, and only MixGRPO and DanceGRPO sample by it.
    step = given.pop("global_steps", 0)
    if algorithm == "mix_grpo":
        _place_window(given, step)
    given.pop("requested_outputs", None)  # see `media`
    output_type = str(given.pop("output_type", "image"))
    if output_type not in _OUTPUT_TYPES:
        raise invalid("output_type", f'must be "image", "latent" or "both", not {quote(output_type)}')
    found: dict[str, Any] = {"output_type": _OUTPUT_TYPES[output_type], "logprobs": False, "max_sequence_length": 512}
    if algorithm == "dance_grpo":
        given.pop("frame_rate", None)  # which is only for the files that the trainer writes
        found["num_frames"] = given.pop("num_frames", None)
    idle = _IDLE | {name: _plain(value) for name, value in (defaults or {}).items() if value is not None}
    for name, value in given.items():
        if name in _SAME:
            found[name] = value
        elif name in later:
            continue
        elif name not in idle:
            raise invalid(name, "is not supported by flowtick's rollouts; leave it unset")
        elif value != idle[name]:
            raise invalid(name, f"is not supported by flowtick's rollouts; leave it at its default, {idle[name]!r}")
    if "sde_window_size" not in found:  # its configs always have a range, which it reads only beside a size
        found.pop("sde_window_range", None)
    if algorithm in NOISELESS:
        found = {name: value for name, value in found.items() if name not in _EXPLORING}
        found |= {"noise_level": 0.0, "logprobs": False, "sde_steps": [0]}
    return found


def scales(asked: Mapping[str, Any], capabilities: pb.Capabilities) -> dict[str, Any]:
    """What to change of the two guidance scales, which verl-omni sends whatever the model. 1 is no guidance."""
    changes: dict[str, Any] = {}
    for name in ("true_cfg_scale", "guidance_scale"):
        if name not in capabilities.parameters and asked.get(name) == 1:
            changes[name] = None
    if capabilities.guidance.scale == "guidance_scale" and "guidance_scale" not in asked:
        changes["guidance_scale"] = capabilities.guidance.above  # its trainer then runs one branch
    return changes


def _plain(value: Any) -> Any:
    """Hydra's lists are not lists."""
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else value


def _place_window(given: dict[str, Any], step: Any) -> None:
    """MixGRPO gives all the rollouts of a trainer's step one window: narrow the range to it."""
    strategy, every, seed = (given.pop(name, None) for name in _MIX_GRPO)
    size = given.get("sde_window_size")
    span = given.get("sde_window_range", [0, 5])
    if strategy not in (None, "random", "progressive"):
        raise invalid("sample_strategy", f'must be "random" or "progressive", not {quote(strategy)}')
    if size is None or (strategy != "progressive" and seed is None):
        return
    numbers = {"global_steps": step, "iters_per_group": every, "sde_window_seed": seed, "sde_window_size": size}
    for name, value in numbers.items():
        if not isinstance(value, int | None):
            raise invalid(name, f"must be a whole number, not {quote(value)}")
    if not (isinstance(span, list) and len(span) == 2 and all(isinstance(end, int) for end in span)):
        raise invalid("sde_window_range", f"must be two whole numbers, not {quote(span)}")
    first = span[0]
    last = span[1] - size
    if last < first:
        raise invalid("sde_window_size", f"{size} does not fit in steps {span}; widen sde_window_range")
    if strategy == "progressive":
        start = min(first + max(step, 0) // max(every or 1, 1) * size, last)
    else:
        start = random.Random(seed + step).randint(first, last)
    given["sde_window_range"] = [start, start + size]
