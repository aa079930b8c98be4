"""Finding diffusers' model inside what a trainer has put round it: peft, DDP, FSDP2 and torch.compile."""

import contextlib
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from diffusers import ModelMixin
from torch import nn
from torch.distributed import ProcessGroup
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from flowtick import wrapping
from flowtick.errors import invalid, quote
from flowtick.nn import describing, modules
from flowtick.protocol.adapter_keys import FIRST, SECOND
from flowtick.training import tracking


@dataclass(frozen=True)
class Wrapped:
    name: str
    # The modules that a call passes through, from the trainer's own to diffusers' model.
    chain: list[nn.Module]
    # Whether every wrapper passes any arguments on. A trainer's own module, or its hook, may not.
    transparent: bool

    @classmethod
    def of(cls, name: str, outer: Any) -> "Wrapped":
        if not isinstance(outer, nn.Module):
            raise invalid("model", f"must be the family's diffusers transformer, not {quote(outer)}")
        if "_orig_mod" in outer._modules:
            outer = outer._orig_mod
        inner = _unwrapped(outer)
        model = next((module for module in inner.modules() if isinstance(module, ModelMixin)), inner)
        path = next(path for path, module in outer.named_modules() if module is model).split(".")
        chain = [outer.get_submodule(".".join(path[:length])) for length in range(len(path))]
        wrappers = [module for module in chain if module is not model]
        transparent = model is inner and not any(map(_has_own_code, wrappers))
        return cls(name, [*wrappers, model], transparent)

    @property
    def outer(self) -> nn.Module:
        return self.chain[0]

    @property
    def model(self) -> nn.Module:
        return self.chain[-1]

    @cached_property
    def tracked(self) -> tracking.Tracked:
        return tracking.of(self.model)

    @cached_property
    def sharded(self) -> list[Any]:
        return [module for module in self.chain[:-1] if isinstance(module, FSDPModule)] + self.tracked.sharded

    @property
    def device(self) -> torch.device:
        """Where it computes. FSDP may keep the weights themselves on the host, and so may offloading."""
        if self.sharded:
            return self.sharded[0]._get_fsdp_state()._device
        return self.model.device if isinstance(self.model, ModelMixin) else next(self.model.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        """What it computes in. A LoRA and some small layers may be in fp32 beside that, or its weights quantised."""
        for module in self.sharded:
            if dtype := module._get_fsdp_state()._mp_policy.param_dtype:
                return dtype
        for dtype in self.tracked.rounded_from:
            return dtype
        dtype = self.tracked.largest_weight().dtype
        return dtype if dtype in modules.FLOATS else self.model.dtype  # type: ignore[return-value]

    def callable(self) -> nn.Module:
        """Without gradients DDP has nothing to do, so one rank may call the model by itself."""
        if isinstance(self.outer, DistributedDataParallel) and not torch.is_grad_enabled():
            return self.outer.module
        return self.outer

    def groups(self) -> list[ProcessGroup]:
        """Those whose ranks must all call the model equally often."""
        if isinstance(self.callable(), DistributedDataParallel):
            return [self.outer.process_group]  # type: ignore[list-item]
        notes = self.tracked.notes
        if self.sharded and notes.groups is None:
            self.reshard()  # gathered weights do not say which ranks share them
            meshes = [weight.device_mesh for weight in self.outer.parameters() if hasattr(weight, "device_mesh")]
            notes.groups = meshes[0].get_all_groups() if meshes else []
        return notes.groups or []

    @contextlib.contextmanager
    def left_as_found(self) -> Iterator[None]:
        """Keeps a pass without gradients, such as a KL term's reference, from upsetting FSDP's later ones."""
        if torch.is_grad_enabled() or not self.sharded:
            yield
            return
        before = list(self.outer.parameters())
        # peft freezes a disabled adapter, and FSDP's first pass notes for good which weights are trained.
        frozen = []
        for layer in self.tracked.adapted:
            for name, weight in layer.named_parameters() if layer.disable_adapters else ():
                if not weight.requires_grad and not set(layer.active_adapters).isdisjoint(name.split(".")):
                    frozen.append(weight.requires_grad_())
        try:
            yield
        finally:
            for weight in frozen:
                weight.requires_grad_(False)
        # FSDP keeps the outermost weights gathered for a backward pass, and would miss the next update of them.
        if any(map(operator.is_not, before, self.outer.parameters())):
            self.reshard()

    def reshard(self) -> None:
        for module in self.sharded:
            module.reshard()


def transformers(model: Any) -> list[Wrapped]:
    """The model; or both, if it is a dict or a `ModuleDict` of "transformer" and "transformer_2"."""
    named = holder(model)
    if named is None:
        return [Wrapped.of(FIRST, model)]
    found = [Wrapped.of(name, named[name]) for name in (FIRST, SECOND) if name in named]
    if not found:
        raise invalid("model", f"is a dict of {quote(list(named))}; name its models {FIRST} and {SECOND}")
    return found


def holder(model: Any) -> Any:
    """The dict that names the model's transformers, or None if it is a transformer itself."""
    inner = _unwrapped(model) if isinstance(model, nn.Module) else model
    return inner if isinstance(inner, Mapping | nn.ModuleDict) else None


def _unwrapped(module: Any) -> nn.Module:
    module = wrapping.unwrap(module)
    if isinstance(module, DistributedDataParallel):
        return _unwrapped(module.module)
    if hasattr(type(module), "get_base_model"):
        return _unwrapped(module.get_base_model())
    return module


def _has_own_code(wrapper: nn.Module) -> bool:
    replaced = modules.replaced_forward(wrapper, vars(wrapper).get("forward"))
    return bool(modules.own_hooks(wrapper)) or not (replaced is None or describing.is_library(modules.home(replaced)))
