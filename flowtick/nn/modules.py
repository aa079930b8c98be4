"""What a call of a module runs: its hooks and its forward, apart from libraries' wrappers that change no result."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from flowtick.wrapping import wrapped_by

# Whose wrappers of a `forward` only place, cast, compile or checkpoint it.
_NEUTRAL_WRAPPERS = ("torch.", "accelerate.", "diffusers.hooks.", "flowtick.")
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def block_lists(model: nn.Module) -> Iterator[nn.ModuleList]:
    """The outermost lists of modules."""
    for child in model.children():
        if isinstance(child, nn.ModuleList):
            yield child
        else:
            yield from block_lists(child)


def is_plain(tensor: Tensor) -> bool:
    """False for the subclasses in which quantisers keep their weights. A shard of FSDP2's is judged by its content."""
    return not is_traceable_wrapper_subclass(getattr(tensor, "_local_tensor", tensor))


def is_float(tensor: Tensor) -> bool:
    return is_plain(tensor) and tensor.dtype in FLOATS


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    return [vars(module)[name] for name in _HOOKS]


def own_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """A user's, and not those of FSDP or of checkpointing."""
    hooks = [hook for table in hook_tables(module) for hook in table.values()]
    unwrapped = (inspect.unwrap(hook, stop=lambda one: not home(one).startswith("torch._")) for hook in hooks)
    return [hook for hook in unwrapped if not home(hook).startswith("torch.distributed.")]


def has_call_of_its_own(module: nn.Module) -> bool:
    """Whether anything, such as FSDP, checkpointing or offloading, surrounds the module's forward."""
    return wrapped_by(module) is not None or "forward" in vars(module) or any(hook_tables(module))


def forward_slot(module: nn.Module) -> tuple[dict[str, Any], str]:
    """The dict and the key that hold the module's forward, inside any offloading that fetches its weights."""
    attributes = vars(module)
    registry = attributes.get("_diffusers_hook")
    if registry and registry._fn_refs:
        innermost = vars(registry._fn_refs[0])
        return innermost, "original_forward" if innermost.get("original_forward") else "forward"
    return attributes, "_old_forward" if "_hf_hook" in attributes else "forward"


def replaced_forward(module: nn.Module, forward: Any) -> Callable[..., Any] | None:
    """What a user has put in the place of the class's forward, if `forward` is that or a neutral wrapper of it."""
    while forward is not None:
        if getattr(forward, "__func__", None) is type(module).forward and forward.__self__ is module:
            return None
        if forward is type(module).forward:
            return None
        inner = getattr(forward, "__wrapped__", None)
        if inner is None or not home(forward).startswith(_NEUTRAL_WRAPPERS):
            return forward
        forward = inner
    return None


def own_forward(module: nn.Module) -> Callable[..., Any]:
    """The code that computes the module's function, without the neutral wrappers round it."""
    slot, key = forward_slot(module)
    return replaced_forward(module, slot.get(key)) or type(module).forward.__get__(module)


def home(function: Any) -> str:
    """The Python module whose code this is. `functools.wraps` does not hide it."""
    if isinstance(function, functools.partial):
        return home(function.func)
    if inspect.ismethod(function):
        return home(function.__func__)
    if inspect.isfunction(function):
        return function.__globals__.get("__name__", "")
    return type(function).__module__
