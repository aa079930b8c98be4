"""Binding a trainer's model so that it computes as the denoiser did, or saying why it cannot."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from flowtick.errors import Error, invalid, quote
from flowtick.models import FlowModel
from flowtick.nn import numerics as own_numerics
from flowtick.nn import quantized
from flowtick.nn.binding import BoundModel
from flowtick.nn.ops import Ops
from flowtick.training.batch import Batch
from flowtick.training.wrappers import Wrapped

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
Numerics = Mapping[str, Any]


def served_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    name = str(dtype).removeprefix("torch.")
    if dtype is not None and name not in DTYPES:
        raise invalid("dtype", f"must be one of {', '.join(DTYPES)}, as the stack serves, not {quote(dtype)}")
    return DTYPES.get(name)


def numerics_of(batch: Batch) -> Numerics | None:
    """How the batch's rollouts were computed. None if they do not say, as the oldest stored files do not."""
    # A fallback that changes the bits changes the digest too.
    said = [{**setting.numerics, "fallbacks": ()} for setting in batch.settings if setting.numerics]
    if any(numerics != said[0] for numerics in said):
        raise _inexact("mixes rollouts of stacks that compute in different ways", "collate each stack's on their own")
    return said[0] if said else None


def bound_as_served(wrapped: Wrapped, family: type[FlowModel], numerics: Numerics) -> BoundModel:
    """Call it under `served_threads`."""
    device = wrapped.device
    if not numerics["exact"]:
        raise _inexact("is from a stack with --no-exact", "serve without that flag")
    if device.type != numerics["device"]:
        problem = f"was computed on {numerics['device']}, and the model is on {device.type}"
        raise _inexact(problem, "run both on one kind of device")
    if "structure" not in numerics:
        raise _inexact("was computed by an earlier flowtick", "make the rollouts again")
    require_same_structure(wrapped, family, numerics["structure"], "pass exact=False")
    dtype = DTYPES[numerics["dtype"]]
    flags = True, numerics["kernels"] == "eager", numerics["attention"] if device.type == "cuda" else None
    quantization = numerics.get("quantization") or None
    follow_quantization(wrapped, quantization, dtype)
    kernels = own_numerics.kernels_for(wrapped.model, family.architecture, device, dtype, *flags, quantization)
    if kernels.name != numerics["kernels"]:
        problem = f"was computed with the {numerics['kernels']} kernels, which do not run in this process"
        raise _inexact(problem, "install a C compiler (and Triton, for a GPU) here, or serve with --eager")
    bound = wrapped.tracked.bound(family.architecture, Ops(kernels, device, dtype))
    match = bound, family, numerics["digest"]
    if match not in wrapped.tracked.matched and own_numerics.digest(family, bound) not in numerics["digest"].split():
        problem = "was computed by code or kernels that give other bits than this process's"
        raise _inexact(problem, "use the same kind of GPU, and the same flowtick, torch and diffusers, on both sides")
    wrapped.tracked.matched.add(match)
    return bound


def require_same_structure(
    wrapped: Wrapped, family: type[FlowModel], served: Mapping[str, str], otherwise: str
) -> None:
    """`served` is the structure in a stack's numerics. `otherwise` is the remedy for one who accepts the difference."""
    ours = wrapped.tracked.structure(family.architecture).described(wrapped.name)
    theirs = {name: words for name, words in served.items() if name.partition(".")[0] == wrapped.name}
    differing = sorted(name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name))
    if not differing:
        return
    require_floats(wrapped, otherwise)
    config = f"{wrapped.name}.config."
    name = min(differing, key=lambda name: (not name.startswith(config), name not in ours))
    if name == f"{config}_class_name":
        problem = (
            f"is a {type(wrapped.model).__name__}, and the stack's {wrapped.name} {theirs.get(name, 'is missing')}"
        )
        raise invalid("model", f"{problem}; load the model in the stack's class, or give log_prob your own velocity=")
    if name.startswith(config):
        values = (side.get(name, "is the default") for side in (ours, theirs))
        problem = "{} {} here, and {} in the stack".format(name, *values)
        raise invalid("model", f"{problem}; load the checkpoint that the stack serves, or {otherwise}")
    if name not in theirs:
        problem = f"{name} {ours[name]}, unlike the stack's"
        remedy = "make that change in a function, before you add a LoRA, and serve with --patch module:function"
    else:
        problem = f"the stack's {name} {theirs[name]}, and this model's {ours.get(name, 'is unchanged')}"
        remedy = "call the stack's --patch function on this model before you add a LoRA, and change nothing else"
    raise invalid("model", f"{problem}; {remedy}, or {otherwise}")


def follow_quantization(wrapped: Wrapped, quantization: str | None, dtype: torch.dtype) -> None:
    """Note how the stack computes, for a prepared model's own calls. A model without its floats must agree."""
    for rounded_from in wrapped.tracked.rounded_from:
        if not quantization:
            remedy = "serve with --quantization int8, or leave out training.quantize"
            raise invalid("model", f"holds its weights in int8 alone, and the stack computes in floats; {remedy}")
        if rounded_from != dtype:
            problem = f"was quantised from {rounded_from}, and the stack serves {dtype}"
            raise invalid("model", f"{problem}; call training.quantize(model, {dtype})")
    wrapped.tracked.notes.quantization = quantization


def require_floats(wrapped: Wrapped, otherwise: str) -> None:
    if name := quantized.foreign_weight(wrapped.model):
        problem = f"{wrapped.name}.{name} is quantised, in another way than the stack's"
        raise invalid("model", f"{problem}; load the model in floats of 16 or 32 bits, or {otherwise}")


@contextlib.contextmanager
def served_threads(numerics: Numerics | None) -> Iterator[None]:
    """Where torch's own CPU kernels take part, the bits depend on the number of threads."""
    own = torch.get_num_threads()
    wanted = (numerics or {}).get("threads") or own
    if wanted == own:
        yield
        return
    torch.set_num_threads(wanted)
    try:
        yield
    finally:
        torch.set_num_threads(own)


def _inexact(problem: str, remedy: str) -> Error:
    return invalid("batch", f"{problem}, so the ratio cannot be exactly 1; {remedy}, or pass exact=False")
