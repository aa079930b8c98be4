"""LoRA adapters. They are applied beside the weights, never merged: in bf16 that would round a young policy away."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import torch

from denoise_svc.layers.linear import Linear
from denoise_svc.layers.lora_formats import Factors
from flowtick.device import Placement

_serials = itertools.count()


class _Factors(NamedTuple):
    columns: slice
    down: torch.Tensor  # [rank, in]
    up: torch.Tensor  # [out, rank]
    scaling: float


class Adapter:
    def __init__(
        self, factors: Mapping[str, Factors], columns: Mapping[str, tuple[str, slice]], placement: Placement
    ) -> None:
        """`columns` gives, for each of the checkpoint's linear modules, the layer that holds it and its place there."""
        self.serial, self._placement = next(_serials), placement
        self.layers: dict[str, list[_Factors]] = {}
        self._on_device: dict[str, list[tuple[Linear, Linear]]] = {}
        for module, one in factors.items():
            layer, place = columns[module]
            down, up = (factor.to(placement.dtype, copy=True) for factor in (one.down, one.up))
            self.layers.setdefault(layer, []).append(_Factors(place, down, up, one.scaling))

    def linears(self, layer: str) -> list[tuple[Linear, Linear]]:
        """Each pair of factors on the device, which they reach when first used."""
        if layer not in self._on_device:
            upload = self._placement.upload
            self._on_device[layer] = [(Linear(upload(one.down)), Linear(upload(one.up))) for one in self.layers[layer]]
        return self._on_device[layer]

    def leave_device(self) -> None:
        self._on_device.clear()


class Lora(NamedTuple):
    """An adapter at a request's strength."""

    adapter: Adapter
    scale: float

    @property
    def key(self) -> tuple[int, float]:
        """For caches, which must not keep the adapter alive. No later adapter has the same one."""
        return self.adapter.serial, self.scale

    def add(self, layer: str, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """Add the adapter's part to `y`, the layer's own output for `x`."""
        for factors, (down, up) in zip(self.adapter.layers[layer], self.adapter.linears(layer), strict=True):
            y[:, factors.columns].add_(up(down(x)).mul_(factors.scaling * self.scale))
        return y
