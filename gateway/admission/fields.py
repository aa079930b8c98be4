"""Each field on its own: whether the pipeline takes it, and its range."""

import dataclasses
import math

from google.protobuf import struct_pb2
from google.protobuf.unknown_fields import UnknownFieldSet

from flowtick import v1 as pb
from flowtick.errors import invalid, quote
from flowtick.options import Limits
from flowtick.protocol.parameters import (
    AUDIO,
    FIELDS,
    OUTPUTS,
    PLURALS,
    SDE_TYPES,
    SOLVERS,
    TABLE,
    TEXT_GENERATION,
    UNIVERSAL,
    conditioning_names,
    given,
    takes_token_ids,
    without,
)

# False, or no adapter, asks for nothing, so any pipeline can honour it.
_SWITCHES = ("think", "text_logprobs", "return_kv", "return_trajectory_latents", "return_trajectory_decoded", "adapter")
_REMEDIES = {"think": "start the stack with --thinker", "modalities": "text needs a stack with --thinker"}
_KEYWORDS = {plural: keyword for keyword, plural in PLURALS.items()}
# Far above any use, and far below where fp32 overflows.
_LARGEST_SCALE = 1e6
_MOST_FPS = 240
_YEAR = 366 * 24 * 3600


def published(pipeline: pb.Capabilities, thinker: pb.Capabilities | None, limits: Limits) -> pb.Capabilities:
    """What the stack as a whole takes."""
    stack = pb.Capabilities()
    stack.CopyFrom(pipeline)
    taken = {*pipeline.parameters, *UNIVERSAL, *(TEXT_GENERATION if thinker else ())}
    stack.parameters[:] = [name for name in FIELDS if name in taken]
    if thinker:
        stack.modalities[:] = sorted({*pipeline.modalities, "text"})
        stack.thinker_fingerprint = thinker.fingerprint
        stack.thinker_sampled_fingerprint = thinker.sampled_fingerprint
        stack.thinker_earlier_sampled_fingerprints[:] = thinker.earlier_sampled_fingerprints
        stack.defaults.max_tokens = thinker.defaults.max_tokens
        stack.defaults.MergeFrom(without(pipeline.server_defaults, *TABLE.keys() - set(TEXT_GENERATION)))
    stack.limits.update(dataclasses.asdict(limits))
    return stack


def check_known(request: pb.Request) -> None:
    if len(unknown := UnknownFieldSet(request)):
        raise invalid(f"field {unknown[0].field_number}", "is unknown to this server, or of another type; leave it out")


def idle(request: pb.Request, capabilities: pb.Capabilities) -> list[str]:
    """The fields that this pipeline has no use for, and that are set to a value which asks for nothing."""
    bounds = capabilities.idle_up_to
    return [name for name in given(request) if name in bounds and 0 <= getattr(request, name) <= bounds[name]]


def check_supported(method: str, request: pb.Request, capabilities: pb.Capabilities) -> None:
    pipeline = f"the {capabilities.pipeline} pipeline"
    check_method(method, capabilities)
    gated = not takes_token_ids(capabilities)
    taken = {*capabilities.parameters, *UNIVERSAL}
    if not gated:
        taken |= {"prompt_ids", "negative_prompt_ids"}
    if capabilities.input_images.sets_size:  # a result's parameters have them, and may be sent again
        taken |= {"height", "width"}
    for name in given(request):
        if gated and name in ("prompt_ids", "negative_prompt_ids"):
            raise invalid(name, f"{pipeline} takes no token IDs; give text as {name.removesuffix('_ids')}")
        if name == "extra_args" or (name in _SWITCHES and not getattr(request, name)):
            continue
        if name not in taken:
            remedy = capabilities.remedies.get(name) or _REMEDIES.get(name, "leave it out")
            raise invalid(_KEYWORDS.get(name, name), f"is not supported by {pipeline}; {remedy}")
        if method not in TABLE[name].methods:
            raise invalid(
                name, f"has no part in {method}; {'call rollout' if method == 'generate' else 'leave it out'}"
            )
    offered = [[name] for name in capabilities.modalities if method == "generate" or name == "image"]
    if request.modalities and list(request.modalities) not in offered:
        remedy = "" if "text" in capabilities.modalities else f"; {_REMEDIES['modalities']}"
        raise invalid(
            "modalities", f"must be {' or '.join(map(str, offered))}, not {quote(request.modalities)}{remedy}"
        )
    _check_adapters(request, capabilities.defaults)
    _check_extra_args(request.extra_args, capabilities.defaults.extra_args)


def check_method(method: str, capabilities: pb.Capabilities) -> None:
    if method not in capabilities.methods:
        offered = ", ".join(capabilities.methods)
        raise invalid("method", f"the {capabilities.pipeline} pipeline has no {method}; it offers {offered}")


def _check_adapters(request: pb.Request, defaults: pb.Request) -> None:
    names = request.adapters
    scales = request.lora_scales
    if names and request.HasField("adapter"):
        raise invalid("adapters", "was given with adapter; give one of them")
    if len(set(names)) < len(names):
        raise invalid("adapter", f"{quote(list(names))} names one twice; name it once, with the sum of its scales")
    if not (names or request.HasField("adapter")):
        names = defaults.adapters
    one = request.adapter if request.HasField("adapter") else defaults.adapter
    for name in ("lora_scale", "adapter_version"):
        listed = getattr(request, PLURALS[name])
        if not (listed or request.HasField(name)):
            continue
        if not (names or one):
            raise invalid(name, "is for an adapter; give `adapter` too")
        if len(listed) != len(names) or (names and request.HasField(name)):
            remedy = f"give a list of {len(names)}, one for each" if names else "give one number for the one adapter"
            raise invalid(name, f"does not match `adapter`; {remedy}")
    if not all(abs(scale) <= _LARGEST_SCALE for scale in scales):
        raise invalid("lora_scale", f"must each be from {-_LARGEST_SCALE:g} to {_LARGEST_SCALE:g}")


def _check_extra_args(asked: struct_pb2.Struct, declared: struct_pb2.Struct) -> None:
    def finite(value: struct_pb2.Value) -> bool:
        inner = (*value.list_value.values, *value.struct_value.fields.values())
        return math.isfinite(value.number_value) and all(map(finite, inner))

    for key, value in asked.fields.items():
        if key not in declared.fields:
            remedy = f"give {key} as a parameter of its own" if key in FIELDS else f"it takes {sorted(declared.fields)}"
            raise invalid("extra_args", f"the pipeline has no {quote(key)}; {remedy}")
        kind = declared.fields[key].WhichOneof("kind") or "null_value"
        if kind not in ("null_value", value.WhichOneof("kind")):
            raise invalid("extra_args", f"{key} must be a {kind.removesuffix('_value')}, as its default is")
        if not finite(value):
            raise invalid("extra_args", f"{key} holds NaN or infinity; give finite numbers")


def check_ranges(request: pb.Request, capabilities: pb.Capabilities, limits: Limits) -> None:
    # The least and the most, and the flag that sets the most.
    ranges: dict[str, tuple[float, float, str]] = {
        "height": (1, limits.max_pixels, "--max-pixels"),
        "width": (1, limits.max_pixels, "--max-pixels"),
        "num_inference_steps": (1, limits.max_steps, "--max-steps"),
        "num_outputs_per_prompt": (1, limits.max_outputs, "--max-outputs"),
        "max_tokens": (0, limits.max_text_tokens, "--max-text-tokens"),
        "max_sequence_length": (1, capabilities.max_sequence_length or math.inf, ""),
        "seed": (0, math.inf, ""),
        "start_step": (0, math.inf, ""),
        "stop_step": (1, math.inf, ""),
        "sde_window_size": (1, math.inf, ""),
        "tail_steps": (1, math.inf, ""),
        "flow_shift": (1 / _LARGEST_SCALE, _LARGEST_SCALE, ""),
        "num_frames": (1, capabilities.frames.most or math.inf, ""),
        "layers": (1, capabilities.frames.most or math.inf, ""),
        "resolution": (capabilities.input_images.size_multiple, math.isqrt(limits.max_pixels), "--max-pixels"),
        "strength": (1 / _LARGEST_SCALE, 1, ""),
        "fps": (1, _MOST_FPS, ""),
        "boundary_ratio": (0, 1, ""),
        "guidance_scale_2": (0, _LARGEST_SCALE, ""),
        **dict.fromkeys(("guidance_rescale", "audio_guidance_rescale"), (0, 1, "")),
        **dict.fromkeys(
            ("audio_guidance_scale", "stg_scale", "audio_stg_scale", "modality_scale", "audio_modality_scale"),
            (0, _LARGEST_SCALE, ""),
        ),
        "preview_every": (1, math.inf, ""),
        "timeout": (1e-9, _YEAR, ""),
        "lora_scale": (-_LARGEST_SCALE, _LARGEST_SCALE, ""),
        **dict.fromkeys(
            ("true_cfg_scale", "guidance_scale", "img_cfg_scale", "temperature", "noise_level"), (0, _LARGEST_SCALE, "")
        ),
    }
    latent = ("latent",) if capabilities.latent_channels else ()
    clip = ("mp4",) if "fps" in capabilities.parameters else ()
    audio = (AUDIO,) if capabilities.HasField("audio") else ()
    for block in request.spatio_temporal_guidance_blocks:
        if not 0 <= block < capabilities.blocks:
            raise invalid(
                "spatio_temporal_guidance_blocks", f"must each be from 0 to {capabilities.blocks - 1}, not {block}"
            )
    own_solver = ("unipc",) if capabilities.scheduler_shift else ()
    choices = {
        "sde_type": SDE_TYPES,
        "output_type": ("png", "jpeg", "webp", "pil", "np", *latent, *clip),
        "solver": (*SOLVERS, *own_solver),
        "outputs": (*OUTPUTS, *audio, *conditioning_names(capabilities)),
    }
    for field, value in request.ListFields():
        name = field.name
        if name in ranges and not ranges[name][0] <= value <= ranges[name][1]:
            least, most, flag = ranges[name]
            span = f"at least {least:g}" if most == math.inf else f"from {least:g} to {most:.10g}"
            remedy = f"; the server's {flag} sets the limit" if value > most and flag else ""
            raise invalid(name, f"must be {span}, not {value}{remedy}")
        if name not in choices:
            continue
        items = [value] if isinstance(value, str) else value
        for item in items:
            if item not in choices[name]:
                raise invalid(name, f"must be one of {', '.join(choices[name])}, not {quote(item)}")


def idle_text_generation(asked: pb.Request) -> list[str]:
    idle = [name for name in given(asked) if name in TEXT_GENERATION and name != "think"]
    return [f'{name} has no effect without think=True or modalities=["text"]' for name in idle]
