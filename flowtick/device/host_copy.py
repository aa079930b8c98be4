"""A model's weights on the host, for `sleep` and `wake`."""

import torch
from torch import Tensor

from flowtick.device import host_memory


class HostCopy:
    """One pinned copy of some modules' parameters and buffers, made at the first sleep.

    After that a sleep only lets go of the device's tensors, and a wake runs at the speed of the bus. A `shared` copy
    serves every process on the machine that has the same weights, so its tensors are changed only through `replace`.
    """

    def __init__(self, *modules: torch.nn.Module, shared: bool = False) -> None:
        self.modules = list(modules)
        self._shared = shared
        self._copies: dict[Tensor, Tensor] = {}
        self._stale = False
        # The tensors whose copies are in our buffers, and the bytes of those buffers: in all, and no longer used.
        self._buffered: set[Tensor] = set()
        self._buffer_bytes = 0
        self._unused_bytes = 0

    def mark_stale(self) -> None:
        """For a copy that is not shared: call after changing a tensor. The next sleep copies them all again."""
        self._stale = True

    def replace(self, tensor: Tensor, new: Tensor) -> None:
        """Give a tensor new values, asleep or awake.

        `new` itself becomes its copy, so it must never change. An update is mapped from its file, which replicas share.
        """
        new = new.to(tensor.dtype)
        copy = self._copies.pop(tensor, None)
        if tensor in self._buffered:
            self._buffered.remove(tensor)
            self._unused_bytes += tensor.nbytes
        if tensor.is_cpu and copy is not None and copy.data_ptr() == tensor.data_ptr():
            tensor.data = self._copies[tensor] = new.cpu().contiguous()
            return
        tensor.data.copy_(new)
        if tensor.is_cuda and new.is_cpu:
            self._copies[tensor] = new.contiguous()
        self._drop_wasted_buffers()

    def move(self, device: torch.device) -> None:
        if device.type == "cpu":
            self.sleep()
        else:
            self.wake(device)

    def sleep(self) -> None:
        tensors = self.tensors()
        new = []
        for tensor in tensors:
            copy = self._copies.get(tensor)
            if copy is None or (copy.shape, copy.dtype) != (tensor.shape, tensor.dtype):
                new.append(tensor)
            elif self._stale and tensor.data_ptr() != copy.data_ptr():
                copy.copy_(tensor.data)
        if new:
            make = host_memory.shared_copies if self._shared else host_memory.copies
            self._copies.update(zip(new, make(new, pin=any(tensor.is_cuda for tensor in new)), strict=True))
            self._buffered.update(new)
            self._buffer_bytes += sum(tensor.nbytes for tensor in new)
        self._copies = {tensor: self._copies[tensor] for tensor in tensors}  # without those of replaced layers
        self._buffered.intersection_update(self._copies)
        for tensor, copy in self._copies.items():
            tensor.data = copy
        self._stale = False

    def wake(self, device: torch.device) -> None:
        for tensor in self.tensors():
            if tensor.is_cpu:
                tensor.data = tensor.data.to(device, copy=True)
        self._drop_wasted_buffers()

    def _drop_wasted_buffers(self) -> None:
        """One copy that is in use keeps its whole buffer: after a full update, the VAE's would keep the old model.

        The next sleep copies those few tensors again.
        """
        if 2 * self._unused_bytes <= self._buffer_bytes:
            return
        for tensor in self._buffered:
            self._copies.pop(tensor, None)
        self._buffered.clear()
        self._buffer_bytes = 0
        self._unused_bytes = 0

    def tensors(self) -> list[Tensor]:
        together = torch.nn.ModuleList(self.modules)  # which gives a shared tensor once
        return [tensor for tensor in (*together.parameters(), *together.buffers()) if not stays_on_host(tensor)]


def keep_on_host(modules: list[torch.nn.Module], pin: bool = True) -> None:
    """Pin these modules' weights, and have every HostCopy leave them where they are."""
    tensors = HostCopy(*modules).tensors()
    for tensor, copy in zip(tensors, host_memory.copies(tensors, pin), strict=True):
        tensor.data = copy
        tensor.stays_on_host = True  # type: ignore[attr-defined]


def stays_on_host(tensor: Tensor) -> bool:
    return getattr(tensor, "stays_on_host", False)
