"""verl-omni's sampling dict as the keywords of a rollout."""

from collections.abc import Mapping, Sequence
from typing import Any

from flowtick.errors import invalid, quote

_SAME = (
    *("height", "width", "num_inference_steps", "sigmas", "true_cfg_scale", "guidance_scale", "max_sequence_length"),
    *("seed", "noise_level", "sde_type", "sde_window_size", "sde_window_range", "logprobs", "lora_scale"),
)
# Its configs send these with every request. They belong to video and to MixGRPO, and ask for nothing at these values.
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
_OUTPUT_TYPES = {"image": "np", "pil": "np", "latent": "latent"}


def keywords(sampling_params: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(sampling_params, Mapping):
        raise invalid("sampling_params", f"must be a dict, not {quote(sampling_params)}")
    # The trainer's step says when the request was made, and only MixGRPO samples by it.
    given = {name: value for name, value in sampling_params.items() if value is not None and name != "global_steps"}
    if (output_type := str(given.pop("output_type", "image"))) not in _OUTPUT_TYPES:
        raise invalid("output_type", f'must be "image" or "latent", not {quote(output_type)}')
    found: dict[str, Any] = {"output_type": _OUTPUT_TYPES[output_type], "logprobs": False, "max_sequence_length": 512}
    for name, value in given.items():
        if name in _SAME:  # Hydra's lists are not lists
            found[name] = list(value) if isinstance(value, Sequence) and not isinstance(value, str) else value
        elif name not in _IDLE:
            raise invalid(name, "is not supported by flowtick's rollouts; leave it unset")
        elif value != _IDLE[name]:
            raise invalid(name, f"is not supported by flowtick's rollouts; leave it at its default, {_IDLE[name]!r}")
    if found.get("guidance_scale") == 1:  # no guidance
        del found["guidance_scale"]
    return found
