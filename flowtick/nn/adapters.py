"""Where a layer's LoRAs come from: a denoiser's loaded adapters, or the peft layers of a trainer's model.

They are applied beside the weights and never merged, because in bf16 that would round a young policy away.
"""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flowtick.device.placement import Placement
from flowtick.errors import invalid
from flowtick.nn.updates import Changes, LowRank, Update

# Adapters may take one part in this many of a GPU's free memory.
_GPU_SHARE = 8


class AdapterTensors(NamedTuple):
    updates: dict[nn.Module, list[Update]]
    # By a module, and the name of its parameter.
    differences: dict[tuple[nn.Module, str], Tensor]


class Adapter:
    """A loaded adapter, in the served dtype. It waits on the host until a request needs it."""

    def __init__(self, changes: Mapping[nn.Module, Changes], residents: "Residents") -> None:
        """`changes` has each model that the adapter changes."""
        self._residents = residents
        dtype = residents.placement.dtype
        self._on_host = AdapterTensors({}, {})
        for model, own in changes.items():
            for name, updates in own.updates.items():
                converted = [type(one)(_packed(one[0], dtype), _packed(one[1], dtype), one.scaling) for one in updates]
                self._on_host.updates[model.get_submodule(name)] = converted
            for name, difference in own.differences.items():
                module, _, parameter = name.rpartition(".")
                self._on_host.differences[model.get_submodule(module), parameter] = _packed(difference, dtype)
        self._on_device: AdapterTensors | None = None
        factors = [factor for own in self._on_host.updates.values() for update in own for factor in update[:2]]
        self.bytes = sum(tensor.nbytes for tensor in (*factors, *self._on_host.differences.values()))

    def tensors(self) -> AdapterTensors:
        """On the device."""
        self._residents.use(self)
        if self._on_device is None:
            upload = self._residents.placement.upload
            updates = {}
            for layer, own in self._on_host.updates.items():
                updates[layer] = [type(one)(upload(one[0]), upload(one[1]), one.scaling) for one in own]
            differences = {key: upload(tensor) for key, tensor in self._on_host.differences.items()}
            self._on_device = AdapterTensors(updates, differences)
        return self._on_device

    @property
    def on_device(self) -> bool:
        return self._on_device is not None

    def leave_device(self) -> None:
        self._on_device = None


class Residents:
    """The adapters that are on the device. On a GPU, the least recently used make room for the others."""

    def __init__(self, placement: Placement, budget: int | None = None) -> None:
        self.placement = placement
        self._budget = budget
        # From the least recently used to the most.
        self._adapters = weakref.WeakKeyDictionary[Adapter, int]()

    def use(self, adapter: Adapter) -> None:
        arriving = self._adapters.pop(adapter, None) is None
        self._adapters[adapter] = adapter.bytes
        if not arriving or self.placement.device.type == "cpu":
            return
        held = sum(self._adapters.values())
        excess = held - (self._budget or (self.placement.free_bytes() + held) // _GPU_SHARE)
        for other in list(self._adapters)[:-1]:
            if excess <= 0:
                return
            excess -= self._adapters.pop(other)
            other.leave_device()

    def clear(self) -> None:
        for adapter in list(self._adapters):
            adapter.leave_device()
        self._adapters.clear()


class Scaled(NamedTuple):
    """An adapter at a request's strength."""

    adapter: Adapter
    scale: float


# A request's adapters, in the order in which they are added.
Lora = tuple[Scaled, ...]


def lora_of(adapters: Sequence[Adapter], scales: Sequence[float]) -> Lora:
    return tuple(Scaled(adapter, scale) for adapter, scale in zip(adapters, scales, strict=True) if scale)


class Applied:
    """What a forward pass adds to each layer."""

    def __init__(self, lora: Lora = ()) -> None:
        self._terms = [(term.adapter.tensors(), term.scale) for term in lora]

    def updates(self, layer: nn.Module) -> list[tuple[Update, nn.Module | None]]:
        """Each update of a linear layer, with any dropout for its input."""
        if is_peft_layer(layer):
            return _peft_updates(layer)
        found: list[tuple[Update, nn.Module | None]] = []
        for tensors, scale in self._terms:
            for update in tensors.updates.get(layer, ()):
                found.append((update._replace(scaling=update.scaling * scale), None))
        return found

    def differences(self, module: nn.Module, name: str) -> Iterator[Tensor]:
        for tensors, scale in self._terms:
            if (module, name) in tensors.differences:
                yield tensors.differences[module, name] * scale


def is_peft_layer(module: nn.Module) -> bool:
    return "base_layer" in module._modules


def _peft_updates(layer: Any) -> list[tuple[Update, nn.Module | None]]:
    if layer.disable_adapters and layer.merged:
        layer.unmerge()  # as peft's own forward does
    if layer.disable_adapters or layer.merged:
        return []
    if "lora_A" not in layer._modules:
        raise invalid("model", f"has a {type(layer).__module__} layer, and only LoRAs are exact; pass exact=False")
    found: list[tuple[Update, nn.Module | None]] = []
    for name in layer.active_adapters:
        if name not in layer.lora_A:
            continue
        if name in layer.lora_variant or layer.lora_B[name].bias is not None:
            raise invalid("model", "has DoRA or another variant of LoRA, which is not served; train a plain LoRA")
        update = LowRank(layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name])
        dropout = layer.lora_dropout[name]
        found.append((update, dropout if dropout.training and isinstance(dropout, nn.Dropout) else None))
    return found


def _packed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Aligned as a trainer's own tensor is, since BLAS rounds by alignment. One that arrived so is not copied."""
    tensor = tensor.to(dtype)
    if tensor.is_contiguous() and tensor.data_ptr() % 64 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
