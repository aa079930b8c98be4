"""For --offload: a model's blocks wait in host memory, and diffusers' group offloading brings each in for its turn."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from flowtick.device.host_copy import HostCopy, keep_on_host
from flowtick.device.placement import Placement

# The one that is running, and the next.
_BLOCKS_ON_DEVICE = 2


def block_lists(model: nn.Module) -> Iterator[nn.ModuleList]:
    """The outermost lists of modules of one class."""
    for child in model.children():
        if isinstance(child, nn.ModuleList) and len({type(block) for block in child}) == 1:
            yield child
        else:
            yield from block_lists(child)


def size(tensors: Iterable[Tensor], dtype: torch.dtype) -> int:
    """The room that they take, in numbers of the served dtype."""
    return sum(tensor.numel() if tensor.is_floating_point() else tensor.nbytes // dtype.itemsize for tensor in tensors)


def parameters_on_device(model: nn.Module, dtype: torch.dtype) -> int:
    """The most at any time, once it is offloaded."""
    blocks = [size(block.parameters(), dtype) for block in itertools.chain(*block_lists(model))]
    return size(model.parameters(), dtype) - sum(blocks) + _BLOCKS_ON_DEVICE * max(blocks, default=0)


def offload(model: nn.Module, placement: Placement) -> None:
    """Takes a model that is on the host. All but its blocks go to the device."""
    from diffusers.hooks import apply_group_offloading

    placement.require_room(parameters_on_device(model, placement.dtype))
    placement.host().require_room(size(model.parameters(), placement.dtype))
    for blocks in block_lists(model):
        keep_on_host(list(blocks), pin=placement.cuda)
        # They are pinned already, and diffusers' own pinning would round each tensor up to a power of two.
        streaming = {"use_stream": placement.cuda, "low_cpu_mem_usage": True, "num_blocks_per_group": 1}
        apply_group_offloading(nn.ModuleDict({"blocks": blocks}), placement.device, **streaming)
        hooks = [_hook(block) for block in blocks]
        # diffusers would learn this order from the first call of the whole model, which our passes do not make.
        for hook, following in itertools.zip_longest(hooks, hooks[1:]):
            hook.group.onload_self = False
            hook.next_group = following and following.group
    if placement.cuda:
        HostCopy(model).wake(placement.device)


def offload_layers(model: nn.Module, placement: Placement, endings: tuple[str, ...]) -> None:
    """For --offload-modulation: the layers whose names end so stay on the host, and each pass copies them in."""
    keep_on_host([layer for name, layer in model.named_modules() if name.endswith(endings)])
    resident = HostCopy(model)
    placement.require_room(size(resident.tensors(), placement.dtype), ["--offload"])
    resident.wake(placement.device)


def settle(model: nn.Module) -> None:
    """Send back any block that a failed pass has left on the device."""
    for block in itertools.chain(*block_lists(model)):
        if hook := _hook(block):
            hook.group.offload_()


def _hook(block: nn.Module) -> Any:
    registry = getattr(block, "_diffusers_hook", None)
    return registry and registry.get_hook("group_offloading")
