"""LoRAs on a model that is not ours: its linear layers are wrapped, and take each pass's adapter."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from denoise_svc.layers.linear import Linear
from denoise_svc.layers.lora import Lora, Scaled


class InPlace(NamedTuple):
    """The update, added by the up product itself. The scale is a tensor, or each new one would be compiled anew."""

    down: Linear
    up: Linear
    scale: Tensor

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        hidden = self.down(x.reshape(-1, x.shape[-1])) * self.scale
        y = y.contiguous()
        self.up.accumulate(hidden, y.view(-1, y.shape[-1]), 1.0)
        return y


class AsPeft(NamedTuple):
    """The update, rounded where peft rounds it: in the adapter's dtype, and after the last one to the layer's."""

    down: Linear
    up: Linear
    scale: float

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return y + self.up(self.down(x.to(self.down.weight.dtype))) * self.scale


class AdaptedLinear(nn.Module):
    def __init__(self, base: Linear) -> None:
        super().__init__()
        self.base = base
        # Some models read the dtype of a module's first parameter, and `base` has only buffers.
        self.empty = nn.Parameter(
            torch.empty(0, dtype=base.weight.dtype, device=base.weight.device), requires_grad=False
        )
        self.updates: tuple[InPlace | AsPeft, ...] = ()

    @property
    def weight(self) -> Tensor:
        """Some models read its dtype."""
        return self.base.weight

    def forward(self, x: Tensor) -> Tensor:
        y = self.base(x)
        dtype = y.dtype
        for update in self.updates:
            y = update.add(x, y)
        return y.to(dtype)


class AdaptedLinears:
    def __init__(self, model: nn.Module, make: Callable[[Tensor, Tensor | None], Linear], as_peft: bool) -> None:
        """Replace each of the model's linear layers by the one that `make` gives for its weight and bias."""
        self._as_peft = as_peft
        self._in_use: Hashable = None
        self.layers: dict[str, AdaptedLinear] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for name in [name for name, module in model.named_modules() if type(module) is nn.Linear]:
            stock = cast(nn.Linear, model.get_submodule(name))
            self.shapes[name] = tuple(stock.weight.shape)
            self.layers[name] = AdaptedLinear(make(stock.weight, stock.bias))
            model.set_submodule(name, self.layers[name])

    def use(self, lora: Lora | None, device: torch.device) -> None:
        """Apply these adapters, or none, in the calls that follow."""
        key = lora.key if lora else None
        if key == self._in_use:
            return
        each = [self._updates(term, device) for term in lora.terms] if lora else []
        for name, layer in self.layers.items():
            layer.updates = tuple(updates[name] for updates in each if name in updates)
        self._in_use = key

    def _updates(self, term: Scaled, device: torch.device) -> dict[str, InPlace | AsPeft]:
        updates: dict[str, InPlace | AsPeft] = {}
        scales: dict[float, Tensor] = {}
        for name in term.adapter.layers:
            down, (up,) = term.adapter.products(name)
            scale = up.scaling * term.scale
            # A model may keep a few layers in fp32.
            if self._as_peft or self.layers[name].weight.dtype != down.weight.dtype:
                updates[name] = AsPeft(down, up.linear, scale)
                continue
            if scale not in scales:
                scales[scale] = torch.full((), scale, device=device)
            updates[name] = InPlace(down, up.linear, scales[scale])
        return updates
