"""Words for a module's settings and for a user's code, which are the same in every process that has that code."""

import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from flowtick.nn import modules

_LIBRARIES = {"torch", "diffusers", "flowtick", *sys.stdlib_module_names} - {"__main__"}
_DEPTH = 3
# Where the subclasses are from that a module is given in place, when it is sharded or its floats are dropped.
_GIVEN_CLASSES = ("torch.distributed.", "flowtick.nn.quantized")
# Methods that no forward pass calls.
NO_EFFECT = {"__init__", "extra_repr", "reset_parameters"}


def digest(*words: object) -> str:
    return hashlib.sha256(repr(words).encode()).hexdigest()[:16]


def describe(value: Any, depth: int = _DEPTH) -> str:
    """An object counts by its class and by the attributes that its constructor takes, and a function by its source."""
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    if not depth or isinstance(value, Tensor | dict):
        return type(value).__name__
    if isinstance(value, list | tuple):
        return f"[{', '.join(describe(item, depth - 1) for item in value)}]"
    if isinstance(value, functools.partial):
        return describe([value.func, *value.args, *value.keywords.values()], depth)
    if inspect.ismethod(value):
        return f"{describe(value.__func__, depth - 1)} of {describe(value.__self__, depth - 1)}"
    if inspect.isfunction(value):
        # A whole number in a closure is more often a count of calls than a setting.
        kept = [held for held in held_by(value) if isinstance(held, float | str | bool)]
        return _name(value) + (describe(kept) if kept else "")
    kind = class_of(value)
    taken = inspect.signature(kind.__init__).parameters
    attributes = getattr(value, "__dict__", {})
    settings = [f"{name}={describe(attributes[name], depth - 1)}" for name in taken if name in attributes]
    return f"{_name(kind)}({', '.join(settings)})"


def held_by(value: Any) -> list[Any]:
    """What a hook, a forward or a processor has at hand, besides its arguments."""
    if isinstance(value, functools.partial):
        return [*held_by(value.func), *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return held_by(value.__self__)
    if inspect.isfunction(value):
        return [*inspect.getclosurevars(value).nonlocals.values(), *(value.__defaults__ or ())]
    return [value] if isinstance(value, nn.Module) else list(getattr(value, "__dict__", {}).values())


def class_of(value: Any) -> Any:
    """The one that it had before it was given a subclass."""
    return next(base for base in type(value).__mro__ if not base.__module__.startswith(_GIVEN_CLASSES))


def library_class(kind: type) -> Any:
    """The class of torch's or diffusers' that this one is, or derives from."""
    libraries = (base for base in kind.__mro__ if is_library(base.__module__))
    return next(base for base in libraries if not base.__module__.startswith(_GIVEN_CLASSES))


def replaced_methods(kind: type) -> Iterator[str]:
    """The methods of a library's class that a subclass, or an assignment to the class, has given other code."""
    for name in sorted({"forward", "__call__", *vars(library_class(kind))} - NO_EFFECT):
        method = inspect.getattr_static(kind, name, None)
        if inspect.isfunction(method) and not is_library(modules.home(method)):
            yield _name(method)


def is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _name(code: Any) -> str:
    """Of a class or a function. A user's has a digest of its source."""
    if inspect.isfunction(code):
        return code.__code__.co_qualname + ("" if is_library(modules.home(code)) else _source_tag(code.__code__))
    return code.__qualname__ + ("" if is_library(code.__module__) else _source_tag(code))


@functools.lru_cache(256)
def _source_tag(code: Any) -> str:
    try:
        return f"@{digest(inspect.getsource(code))[:6]}"
    except (OSError, TypeError):  # typed into an interpreter
        return ""
