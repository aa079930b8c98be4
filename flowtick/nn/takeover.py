"""Running our code inside a module's own call, so that the hooks of FSDP, checkpointing and offloading surround it.

The model is changed only while it runs, forward or backward. At any other time it saves, copies and compiles as before.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from flowtick.nn import modules

T = TypeVar("T")
_ABSENT = object()


class Entry(NamedTuple):
    """A value that a dict, such as a module's attributes, has for a while."""

    holder: dict[str, Any]
    key: str
    value: Any


class Task:
    """As a call's first argument, it runs in place of the module's forward, on the other arguments.

    It is no container that torch knows, so neither FSDP nor DDP casts or moves what it holds.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function


class Forward:
    """A module's `forward` during a takeover. It runs a Task, and passes any other call to `otherwise`."""

    def __init__(self, module: nn.Module, otherwise: Callable[..., Any] | None) -> None:
        self.__wrapped__ = modules.own_forward(module)
        self._otherwise = otherwise or self.__wrapped__

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if arguments and isinstance(arguments[0], Task):
            return arguments[0].function(*arguments[1:])
        return self._otherwise(*arguments, **keywords)


def forward_of(module: nn.Module, otherwise: Callable[..., Any] | None = None) -> Entry:
    return Entry(*modules.forward_slot(module), Forward(module, otherwise))


@contextlib.contextmanager
def replaced(entries: Iterable[Entry]) -> Iterator[None]:
    earlier = []
    try:
        for holder, key, value in entries:
            earlier.append((holder, key, holder.get(key, _ABSENT)))
            holder[key] = value
        yield
    finally:
        for holder, key, value in reversed(earlier):
            if value is _ABSENT:
                del holder[key]
            else:
                holder[key] = value


class Takeover:
    def __init__(self, entries: list[Entry]) -> None:
        self._entries = entries
        self._users = 0
        self._undo = contextlib.ExitStack()

    @property
    def active(self) -> bool:
        return self._users > 0

    def run(self, function: Callable[[], T]) -> T:
        """Call it under the entries. They return for its result's backward pass, in which checkpointed blocks rerun."""
        self._enter()
        try:
            result = function()
        finally:
            self._leave()
        for tensor in tree_leaves(result) if torch.is_grad_enabled() else ():
            if isinstance(tensor, Tensor) and tensor.grad_fn:
                tensor.register_hook(self._enter_for_backward)
        return result

    def _enter(self) -> None:
        if not self._users:
            # Inductor would fuse and tune kernels anew in each process, and the bits would differ.
            self._undo.enter_context(torch.compiler.set_stance("force_eager"))
            self._undo.enter_context(replaced(self._entries))
        self._users += 1

    def _leave(self) -> None:
        self._users -= 1
        if not self._users:
            self._undo.close()

    def _enter_for_backward(self, _: Tensor) -> None:
        def finish() -> None:
            leave()

        self._enter()
        # Autograd calls `finish` at the end of the pass. If the pass raises, autograd only drops it.
        leave = weakref.finalize(finish, self._leave)
        torch.autograd.Variable._execution_engine.queue_callback(finish)
