"""Sending a model's weights to the stack from a trainer's ranks, without a whole copy of them anywhere."""

import queue
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from flowtick.client import peft_model
from flowtick.client.blocking import Client
from flowtick.errors import invalid
from flowtick.training import ranks
from flowtick.training.comparing import Comparison

_POLL_SECONDS = 0.1
_UNCHECKED = "send its LoRA unchecked, with client.load_adapter(name, model)"


def push(client: Client | None, model: Any, name: str = "policy", adapter: str | None = None) -> int:
    """Make the stack compute this model's function, and return the new version.

    A LoRA becomes the adapter `name`, with all that is trained beside it. Without one, all weights are sent.
    `adapter` names one of peft's: by default `name` if the model has that one, and else the active one.

    Call it on every rank. Only rank 0 uses its client. Tensors are gathered one at a time, in the served dtype.
    """
    stack = Comparison(client, model, _UNCHECKED)
    chosen = peft_model.choose_adapter(stack.named(), name, adapter)
    contents = {key: peft_model.contents({key: one}, chosen) for key, one in stack.named().items()}
    if not chosen:
        weights = {key: tensor for own in contents.values() for key, tensor in own.weights().items()}
        rounded = {key: tensor for key, tensor in weights.items() if key.endswith((".integers", ".scales"))}
        for key in stack.differing({key: one for key, one in rounded.items() if not one.is_floating_point()})[:1]:
            remedy = "serve this model's checkpoint, or push the model once before training.quantize"
            raise invalid("model", f"{key} is held in int8 alone, and is not the stack's; {remedy}")
        return _update_base(stack, {key: tensor for key, tensor in weights.items() if tensor.is_floating_point()})
    frozen = {key: tensor for own in contents.values() for key, tensor in own.frozen.items()}
    for key in stack.differing(frozen)[:1]:
        remedy = "push the model once before you add the LoRA, or set requires_grad on it so that it goes with the LoRA"
        raise invalid("model", f"{key} is frozen, and is not the stack's; serve this model's checkpoint, {remedy}")
    tensors: dict[str, Any] = {}
    for own in contents.values():
        if own.loras:
            tensors |= own.as_adapter()
        elif changed := stack.differing(own.trained):  # a transformer that is trained fully beside the other's LoRA
            _update_base(stack, {key: own.trained[key] for key in changed})
    adapted = [key for key, own in contents.items() if own.loras]
    only = adapted[0] if len(adapted) == 1 else None
    return _upload(stack, tensors, lambda own, coming: own.load_adapter(name, coming, transformer=only))


def _update_base(stack: Comparison, tensors: Mapping[str, Tensor]) -> int:
    version = _upload(stack, tensors, Client.update_weights)
    stack.note_sent(tensors, version)
    return version


def _upload(stack: Comparison, weights: Mapping[str, Any], send: Callable[[Client, dict[str, Any]], int]) -> int:
    tensors = [tensor for tensor in weights.values() if isinstance(tensor, Tensor)]
    if not ranks.is_first():
        for tensor in tensors:
            ranks.gathered(tensor, stack.dtype, stack.device)
        return ranks.ask(None, lambda _: 0)
    arrivals: queue.Queue[Tensor | None] = queue.Queue(1)
    coming = {
        key: _Coming(one, stack.dtype, arrivals) if isinstance(one, Tensor) else one for key, one in weights.items()
    }
    with ThreadPoolExecutor(1, "flowtick-push") as uploader:
        sending = uploader.submit(send, stack.client, coming)
        try:
            # Even if the upload fails, every tensor is gathered, since the other ranks take part in each.
            for tensor in tensors:
                _hand_over(ranks.gathered(tensor, stack.dtype, stack.device), arrivals, sending)
        finally:
            _hand_over(None, arrivals, sending)
    return ranks.ask(stack.client, lambda _: sending.result())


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
