"""For --shard-weights: each rank holds a share of every tensor, and FSDP2 gathers a block while it runs."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from flowtick.device.mesh import Mesh
from flowtick.device.placement import Placement
from flowtick.nn import offloading


def parameters_on_device(model: nn.Module, ranks: int, dtype: torch.dtype) -> int:
    """A share of all, and whole what an offloaded model has on the device, with as much again for gathering it."""
    return offloading.size(model.parameters(), dtype) // ranks + 2 * offloading.parameters_on_device(model, dtype)


def shard(model: nn.Module, placement: Placement, mesh: Mesh) -> None:
    """Takes a model that is on the host."""
    from torch.distributed.fsdp import fully_shard

    placement.require_room(
        parameters_on_device(model, mesh.every_rank.size(), placement.dtype), ["more GPUs", "--offload"]
    )
    for weight in filter(Tensor.is_floating_point, model.parameters()):
        weight.data = weight.data.to(placement.dtype)  # as each pass would round it; FSDP gathers one dtype
    for module in (*itertools.chain(*offloading.block_lists(model)), model):
        fully_shard(module, mesh=mesh.every_rank, reshard_after_forward=True)


def is_sharded(model: nn.Module) -> bool:
    return hasattr(model, "reshard")


def write(held: Any, new: Tensor) -> None:
    """Replace a tensor's values in place: all of them, or this rank's share."""
    if hasattr(held, "device_mesh"):
        own = held.data.to_local()
        start = held.device_mesh.get_local_rank() * -(-len(new) // held.device_mesh.size())
        own.copy_(new[start : start + len(own)])
    else:
        held.data.copy_(new)
