"""What the client, the gateway and the stages must agree on about a request's fields."""

from collections.abc import Sequence
from typing import Any

from google.protobuf.json_format import MessageToDict

from flowtick import v1 as pb

FIELDS = pb.Request.DESCRIPTOR.fields_by_name
TENSORS = tuple(name for name, field in FIELDS.items() if field.message_type is pb.Tensor.DESCRIPTOR)
PROMPTS = tuple(name for name in FIELDS if name.removeprefix("negative_").startswith("prompt"))
EMBEDDINGS = tuple(name for name in PROMPTS if name in TENSORS)
ROLLOUT_ONLY = (
    "noise_level",
    "sde_type",
    "sde_window_size",
    "sde_window_range",
    "sde_steps",
    "share_initial_noise",
    "logprobs",
    "include_logprob_normalizer",
    "outputs",
)
# These change how a result arrives, and not the result.
DELIVERY = ("timeout", "progress", "preview_every", "cache_salt")
WRITING = ("think", "max_tokens", "temperature")
IMAGE_FORMATS = ("PNG", "JPEG", "WEBP")
SDE_TYPES = ("sde", "cps", "dance_sde")
# The names that `outputs` may hold.
OUTPUTS = ("all_latents", "all_next_latents", "all_log_probs", "all_timesteps", *EMBEDDINGS, "pixels", "latents")
_BLANK = pb.Request()


def is_list(name: str) -> bool:
    # The descriptor's word for this differs between protobuf releases.
    return hasattr(getattr(_BLANK, name), "extend")


def given(request: pb.Request) -> list[str]:
    """The names of the fields that are set."""
    return [field.name for field, _ in request.ListFields()]


def without(request: pb.Request, *names: str) -> pb.Request:
    """A copy, which holds none of those fields' memory."""
    return pb.Request(**{field.name: value for field, value in request.ListFields() if field.name not in names})


def keywords(request: pb.Request) -> dict[str, Any]:
    """A request without tensors or images, as the Python keywords that would make it."""
    values = {}
    for field, value in request.ListFields():
        if field.name == "extra_args":
            value = MessageToDict(value)
        values[field.name] = value if isinstance(value, str | int | float | dict) else list(value)
    return values


def has_negative(request: pb.Request) -> bool:
    return not {"negative_prompt", "negative_prompt_ids", "negative_prompt_embeds"}.isdisjoint(given(request))


def takes_token_ids(capabilities: pb.Capabilities) -> bool:
    """Only an explicit False refuses `prompt_ids` and `negative_prompt_ids`."""
    declared = capabilities.HasField("supports_pre_tokenized_prompt_ids")
    return not declared or capabilities.supports_pre_tokenized_prompt_ids


def timeout(request: pb.Request) -> float | None:
    """The seconds to set a timer to. None if unset, or too wild for a timer: admission refuses those."""
    return request.timeout if 0 < request.timeout < 1e9 else None


def stop_step(request: pb.Request) -> int:
    return request.stop_step if request.HasField("stop_step") else request.num_inference_steps


def window(request: pb.Request, start: int = 0) -> list[int]:
    """A rollout's SDE steps, given the start that was drawn."""
    if request.HasField("sde_window_size"):
        return list(range(start, start + request.sde_window_size))
    return list(request.sde_steps or range(request.num_inference_steps - 1))


def has_gaps(steps: Sequence[int]) -> bool:
    return bool(steps) and steps[-1] - steps[0] >= len(steps)


def wanted(request: pb.Request, method: str) -> set[str]:
    """The tensors that an admitted request returns; the negative embeddings only where it has them."""
    names = {"latents" if request.output_type == "latent" else "pixels"}
    if method == "encode":
        return set(EMBEDDINGS)
    if method == "rollout":
        names |= {"all_latents", "all_timesteps", *EMBEDDINGS}
        if request.logprobs:
            names.add("all_log_probs")
        if has_gaps(request.sde_steps):
            names.add("all_next_latents")
        if request.outputs:
            names = (names | {"latents", "pixels"}) & set(request.outputs)
    if stop_step(request) < request.num_inference_steps:
        names.add("latents")
    if request.return_trajectory_latents:
        names |= {"trajectory_latents", "trajectory_timesteps"}
    if request.return_trajectory_decoded:
        names.add("trajectory_decoded")
    return names
