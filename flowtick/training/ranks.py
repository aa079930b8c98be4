"""A trainer's ranks, of which only the first talks to the stack. Without a process group, there is one."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from flowtick.client.blocking import Client
from flowtick.errors import Error, invalid, quote

T = TypeVar("T")


def is_first() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def ask(client: Any, question: Callable[[Client], T]) -> T:
    """What the first rank's client answers, on every rank. They all raise its Error too, so that none waits."""
    outcome: list[Any] = [None]
    if is_first():
        try:
            if not isinstance(client, Client):
                raise invalid("client", f"must be a flowtick.Client on rank 0, not {quote(client)}")
            outcome[0] = question(client)
        except Error as error:
            outcome[0] = error
    if dist.is_initialized():
        dist.broadcast_object_list(outcome, src=0)
    if isinstance(outcome[0], Error):
        raise outcome[0]
    return outcome[0]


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
