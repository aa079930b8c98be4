"""A trainer's ranks, of which only the first talks to the stack. Without a process group, there is one.

With a stack on each node, each node's first rank talks to its own.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from flowtick.client.blocking import Client
from flowtick.errors import Error, invalid, quote

T = TypeVar("T")
# The rank that talks to this rank's stack.
_FIRST = ContextVar("first", default=0)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def wait_for_all() -> None:
    if dist.is_initialized():
        dist.barrier()


def is_first() -> bool:
    return rank() == _FIRST.get()


@contextlib.contextmanager
def led_by(first: int) -> Iterator[None]:
    """Meanwhile, `first` talks to this rank's stack."""
    token = _FIRST.set(first)
    try:
        yield
    finally:
        _FIRST.reset(token)


def ask(client: Any, question: Callable[[Client], T]) -> T:
    """Ask every stack, and return rank 0's answer on every rank. They all raise any Error, so that none waits."""
    outcome: Any = None
    if is_first():
        try:
            if not isinstance(client, Client):
                raise invalid("client", f"must be a flowtick.Client on rank 0, not {quote(client)}")
            outcome = question(client)
        except Error as error:
            outcome = error
    outcomes = of_each(outcome)
    for outcome in outcomes:
        if isinstance(outcome, Error):
            raise outcome
    return outcomes[0]


def of_each(value: T) -> list[T]:
    """Every rank's value."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def gathered(tensor: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The whole of a tensor that may be sharded: on the first rank, on the host and with its floats in `dtype`."""
    tensor = tensor.detach()
    dtype = dtype if tensor.is_floating_point() else tensor.dtype
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.to(device, dtype).full_tensor()
    return tensor.to("cpu", dtype) if is_first() else tensor
