"""What the model takes over HTTP, and the state that the stack is in. The playground is built from these."""

from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from flowtick import v1 as pb
from flowtick.http import fields
from flowtick.protocol import parameters

_TYPES = {
    FieldDescriptor.TYPE_STRING: "string",
    FieldDescriptor.TYPE_BOOL: "boolean",
    FieldDescriptor.TYPE_INT32: "integer",
    FieldDescriptor.TYPE_INT64: "integer",
    FieldDescriptor.TYPE_DOUBLE: "number",
    FieldDescriptor.TYPE_BYTES: "file",
    FieldDescriptor.TYPE_MESSAGE: "object",
}
_OUTPUTS = {"": "image", "num_frames": "clip", "layers": "layers"}


def describe(served: pb.Capabilities) -> dict[str, Any]:
    defaults = fields.defaults(served, edit=False)
    choices = {"sde_type": parameters.SDE_TYPES, "solver": parameters.SOLVERS}
    rollout_defaults: dict[str, Any] = {}
    if served.guidance.HasField("negative_prompt") and "negative_prompt" not in defaults:
        defaults["negative_prompt"] = served.guidance.negative_prompt
        rollout_defaults["negative_prompt"] = "" if served.guidance.implies_negative else None
    elif served.guidance.implies_negative:
        defaults.setdefault("negative_prompt", "")
    if "solver" in served.parameters:
        defaults.setdefault("solver", "euler")
    if defaults.get("solver") == "unipc":  # which has no log-probs
        choices["solver"] = (*parameters.SOLVERS, "unipc")
        rollout_defaults["solver"] = "euler"
    taken = {}
    for name in (*fields.OWN, "image", "mask_image"):
        # `adapter` and `lora_scale` take the lists too.
        if name in (*served.parameters, *defaults) and name not in parameters.PLURALS.values():
            taken[name] = _parameter(name, defaults.get(name), choices.get(name))
    mask_defaults = {}
    if "mask_image" in served.parameters:
        mask_defaults["strength"] = parameters.inpainting_strength(served)
    unguided_defaults = {}
    if served.HasField("guidance"):
        unguided_defaults[served.guidance.scale] = served.guidance.above
    rule = served.input_images
    return {
        "model": served.model,
        "fingerprint": served.fingerprint,
        "pipeline": served.pipeline,
        "dtype": served.dtype,
        "description": served.description,
        "methods": list(served.methods),
        "output": _OUTPUTS[served.frames.count],
        "output_formats": fields.output_formats(served),
        "size_multiple": served.size_multiple,
        "needs_image": rule.fewest > 0,
        "needs_prompt": not rule.captions,
        "max_images": rule.most or None,
        "parameters": taken,
        "edit_defaults": parameters.keywords(rule.defaults),
        "mask_defaults": mask_defaults,
        "unguided_defaults": unguided_defaults,
        "rollout_defaults": rollout_defaults,
        "limits": dict(sorted(served.limits.items())),
    }


def summarise(status: pb.Status) -> dict[str, Any]:
    """What a caller may need to know of the stack. The stages' addresses are left out."""
    roles = {stage.role for stage in status.stages}
    healthy = {stage.role for stage in status.stages if stage.healthy}
    return {
        "asleep": status.asleep,
        "down": sorted(roles - healthy),
        "active_requests": status.active_requests,
        "queued_requests": status.queued_requests,
        "weights_version": status.weights_version,
        "base_version": status.base_version,
        "adapters": list(status.adapters),
    }


def _parameter(name: str, default: Any, choices: tuple[str, ...] | None) -> dict[str, Any]:
    return {
        "type": _TYPES[parameters.FIELDS[name].type],
        "list": parameters.is_list(name),
        "role": parameters.TABLE[name].role.name.lower(),
        "default": default,
        "choices": choices,
        "help": parameters.descriptions()[name],
    }
