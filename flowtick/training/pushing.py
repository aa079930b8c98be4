"""Sending a model's weights to the stack from a trainer's ranks, without a whole copy of them anywhere."""

import queue
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from flowtick.client import peft_model
from flowtick.client.blocking import Client
from flowtick.errors import Error, invalid, quote
from flowtick.training import wrappers

_POLL_SECONDS = 0.1


def push(client: Client | None, model: Any, name: str = "policy") -> int:
    """Send the model's LoRA as the adapter `name`, or else all its weights, and return the new version.

    Call it on every rank. Only rank 0 uses its client. Tensors are gathered one at a time, in the served dtype.
    """
    models = wrappers.transformers(model)
    for wrapped in models:
        wrapped.reshard()
    adapted = [wrapped.name for wrapped in models if peft_model.has_adapter(wrapped.model)]
    weights = peft_model.adapter_tensors(model) if adapted else _parameters(models)
    dtype = getattr(torch, _from_first_rank(lambda: _checked(client).capabilities().dtype))
    tensors = [tensor for tensor in weights.values() if isinstance(tensor, Tensor)]
    device = models[0].device  # which walks the whole model
    if _rank() != 0:
        for tensor in tensors:
            _gathered(tensor, dtype, device)
        return _from_first_rank(lambda: 0)

    arrivals: queue.Queue[Tensor | None] = queue.Queue(1)
    coming = {key: _Coming(one, dtype, arrivals) if isinstance(one, Tensor) else one for key, one in weights.items()}
    with ThreadPoolExecutor(1, "flowtick-push") as uploader:
        if adapted:
            only = adapted[0] if wrappers.holder(model) is not None and len(adapted) == 1 else None
            sending = uploader.submit(_checked(client).load_adapter, name, coming, transformer=only)
        else:
            sending = uploader.submit(_checked(client).update_weights, coming)
        try:
            # Even if the upload fails, every tensor is gathered, since the other ranks take part in each.
            for tensor in tensors:
                _hand_over(_gathered(tensor, dtype, device), arrivals, sending)
        finally:
            _hand_over(None, arrivals, sending)
    return _from_first_rank(sending.result)


class _Coming:
    """Stands for a tensor in an upload, which reads it when its turn comes. Collectives stay on the caller's thread."""

    def __init__(self, like: Tensor, dtype: torch.dtype, arrivals: "queue.Queue[Tensor | None]") -> None:
        self.shape = like.shape
        self.dtype = dtype
        self._arrivals = arrivals

    def detach(self) -> Tensor:
        tensor = self._arrivals.get()
        if tensor is None:
            raise RuntimeError("the ranks stopped gathering")
        return tensor


def _hand_over(tensor: Tensor | None, arrivals: "queue.Queue[Tensor | None]", sending: Future[int]) -> None:
    while not sending.done():
        try:
            return arrivals.put(tensor, timeout=_POLL_SECONDS)
        except queue.Full:
            continue
    if tensor is None and arrivals.empty():  # gRPC's thread may still wait for a tensor of the failed upload
        arrivals.put(None)


def _parameters(models: list[wrappers.Wrapped]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for wrapped in models:
        named.update(wrapped.model.named_parameters(prefix=wrapped.name))
    return named


def _gathered(tensor: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor = tensor.detach()
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.to(device, dtype).full_tensor()
    return tensor.to("cpu", dtype) if _rank() == 0 else tensor


def _checked(client: Any) -> Client:
    if not isinstance(client, Client):
        raise invalid("client", f"must be a flowtick.Client on rank 0, not {quote(client)}")
    return client


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def _from_first_rank(get: Callable[[], Any]) -> Any:
    """What `get` returns on rank 0, on every rank. So is its Error, which would otherwise leave the others waiting."""
    if not dist.is_initialized():
        return get()
    outcome: list[Any] = [None]
    if _rank() == 0:
        try:
            outcome[0] = get()
        except Error as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome, src=0)
    if isinstance(outcome[0], Error):
        raise outcome[0]
    return outcome[0]
