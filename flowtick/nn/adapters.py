"""A denoiser's loaded adapters, and which rows of a pass each is for.

They are applied beside the weights and never merged, because in bf16 that would round a young policy away.
"""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from flowtick import v1 as pb
from flowtick.device.placement import Placement
from flowtick.nn import digests
from flowtick.nn.updates import Changes, Update

# Adapters may take one part in this many of a GPU's free memory.
_GPU_SHARE = 8


class Edit(NamedTuple):
    """A change to a whole tensor, such as a norm's weight."""

    tensor: Tensor
    # Whether `tensor` is the new value, and not a difference.
    replaces: bool


class AdapterTensors(NamedTuple):
    updates: dict[nn.Module, list[Update]]
    # By a module, and the name of its parameter.
    edits: dict[tuple[nn.Module, str], Edit]


class Adapter:
    """A loaded adapter, in the served dtype. It waits on the host until a request needs it."""

    def __init__(self, changes: Mapping[str, Changes], models: Mapping[str, nn.Module], residents: "Residents") -> None:
        """`changes` has an entry for each of the models that the adapter changes."""
        self._models = models
        self._residents = residents
        dtype = residents.placement.dtype
        self._on_host = AdapterTensors({}, {})
        for transformer, own in changes.items():
            model = models[transformer]
            for name, updates in own.updates.items():
                converted = [type(one)(_packed(one[0], dtype), _packed(one[1], dtype), one.scaling) for one in updates]
                self._on_host.updates[model.get_submodule(name)] = converted
            for name, tensor in (own.differences | own.replacements).items():
                module, _, parameter = name.rpartition(".")
                edit = Edit(_packed(tensor, dtype), replaces=name in own.replacements)
                self._on_host.edits[model.get_submodule(module), parameter] = edit
        self._on_device: AdapterTensors | None = None
        factors = [factor for own in self._on_host.updates.values() for update in own for factor in update[:2]]
        edited = [edit.tensor for edit in self._on_host.edits.values()]
        self.bytes = sum(tensor.nbytes for tensor in factors + edited)

    def digests(self) -> pb.Digests:
        dtype = self._residents.placement.dtype
        names = {module: name for name, module in nn.ModuleDict(self._models).named_modules()}
        found = pb.Digests()
        for layer, updates in self._on_host.updates.items():
            found.tensors[names[layer]] = digests.of(dtype, *(factor for one in updates for factor in one[:2]))
            found.scalings[names[layer]] = updates[0].scaling
        for (module, name), edit in self._on_host.edits.items():
            found.tensors[f"{names[module]}.{name}"] = (
                digests.of(dtype, edit.tensor) if edit.replaces else "a difference"
            )
        return found

    def tensors(self) -> AdapterTensors:
        """On the device."""
        self._residents.use(self)
        if self._on_device is None:
            upload = self._residents.placement.upload
            updates = {}
            for layer, own in self._on_host.updates.items():
                updates[layer] = [type(one)(upload(one[0]), upload(one[1]), one.scaling) for one in own]
            edits = {key: Edit(upload(edit.tensor), edit.replaces) for key, edit in self._on_host.edits.items()}
            self._on_device = AdapterTensors(updates, edits)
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


# A `Lora` on the device, for one pass: each adapter's tensors, and its scale.
Applied = tuple[tuple[AdapterTensors, float], ...]


def applied(lora: Lora) -> Applied:
    return tuple((term.adapter.tensors(), term.scale) for term in lora)


class LoraSpan(NamedTuple):
    """Neighbouring rows of a matrix that have the same adapters."""

    lora: Applied
    rows: slice


# Of all of a matrix's rows, in order.
LoraSpans = Sequence[LoraSpan]


def lora_spans(loras: Iterable[Applied], lengths: Iterable[int]) -> LoraSpans:
    """For a matrix that has so many rows of each sample."""
    spans: list[LoraSpan] = []
    stop = 0
    for lora, length in zip(loras, lengths, strict=True):
        start = stop
        stop += length
        if spans and spans[-1].lora is lora:
            start = spans.pop().rows.start
        spans.append(LoraSpan(lora, slice(start, stop)))
    return spans


def _packed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Aligned as a trainer's own tensor is, since BLAS rounds by alignment. One that arrived so is not copied."""
    tensor = tensor.to(dtype)
    if tensor.is_contiguous() and tensor.data_ptr() % 64 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
