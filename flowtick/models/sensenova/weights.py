"""The denoiser's weights, in a tree of modules under the checkpoint's names, so that adapters and updates find them."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from flowtick import adapters
from flowtick import v1 as pb
from flowtick.checkpoint import Checkpoint
from flowtick.device.placement import Placement
from flowtick.errors import invalid, quote
from flowtick.models.sensenova import source
from flowtick.nn import kernels
from flowtick.nn.adapters import Lora
from flowtick.nn.ops import Ops
from flowtick.nn.store import WeightStore
from flowtick.nn.updates import Changes

T = TypeVar("T")


class Projection(nn.Module):
    """One of the tree's linear layers, under the adapters of the pass that is running."""

    def __init__(self, weights: "Weights", layer: nn.Linear) -> None:
        super().__init__()
        self._weights = weights
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return self._weights.ops.linear(self.layer, x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)


class Weights(source.Source):
    def __init__(self, checkpoint: Checkpoint, placement: Placement, eager: bool) -> None:
        # Its own norms and attention run on torch's kernels, so on a GPU the matmuls have nothing to gain from ours.
        chosen = kernels.Kernels() if placement.cuda else kernels.choose(placement.device, placement.dtype, eager=eager)
        if not (placement.cuda or chosen.batch_invariant):
            placement = dataclasses.replace(placement, deterministic=True)
        super().__init__(checkpoint, placement)
        self.tree = nn.Module()
        self.ops = Ops(chosen, placement.device, placement.dtype)

    def parameter(self, name: str) -> nn.Parameter:
        module, _, kind = name.rpartition(".")
        parameter = super().parameter(name)
        self._branch(module).register_parameter(kind, parameter)
        return parameter

    def linear(self, name: str, tied_to: str | None = None) -> Projection:
        outputs, inputs = self.shapes[f"{tied_to or name}.weight"]
        layer = nn.Linear(inputs, outputs, bias=False, device="meta")
        parent, _, child = name.rpartition(".")
        self._branch(parent).add_module(child, layer)
        layer.weight = self.tree.get_parameter(f"{tied_to}.weight") if tied_to else self.weight(name)
        if f"{name}.bias" in self.shapes:
            self.parameter(f"{name}.bias")
        return Projection(self, layer)

    def by_lora(self, items: Sequence[T], loras: Sequence[Lora]) -> Iterator[list[T]]:
        """The items that share adapters, a list at a time. Those are in use until the next list is asked for."""
        plain = self.ops.kernels, self.placement.device, self.placement.dtype
        alike: dict[Lora, list[T]] = {}
        for item, lora in zip(items, loras, strict=True):
            alike.setdefault(lora, []).append(item)
        for lora, together in alike.items():
            self.ops = Ops(*plain, lora)
            yield together
        self.ops = Ops(*plain)

    def _branch(self, name: str) -> nn.Module:
        module = self.tree
        for part in name.split("."):
            if part not in module._modules:
                module.add_module(part, nn.Module())
            module = module.get_submodule(part)
        return module


class SenseNovaStore(WeightStore):
    def __init__(self, weights: Weights, others: list[nn.Module]) -> None:
        super().__init__({"transformer": weights.tree}, others, weights.checkpoint, weights.placement)
        self._weights = weights
        # `read_weights` compares with the tensors that this stage has not loaded, so they must not change either.
        with weights.checkpoint.hashing(""):
            pass

    def read_changes(self, weights: Mapping[str, Tensor], config: pb.LoraConfig) -> dict[str, Changes]:
        """Only the linear layers take an adapter."""
        layers = {name: layer for name, layer in self._weights.tree.named_modules() if isinstance(layer, nn.Linear)}
        shapes = {name: tuple(layer.weight.shape) for name, layer in layers.items()}
        return {"transformer": adapters.read_adapter_by_shapes(weights, config, shapes)}

    def read_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The encoder takes no updates, so a whole `state_dict()` is taken only if its part is the checkpoint's."""
        own = self._weights
        aliases = {}
        if own.language.get("tie_word_embeddings"):
            aliases[f"{source.WORD_HEAD}.weight"] = f"{source.TOKEN_EMBEDDING}.weight"
        shapes = own.shapes | {alias: own.shapes[name] for alias, name in aliases.items()}
        held = own.tree.state_dict()
        updates = {}
        with own.checkpoint.reading("") as original:
            for name, tensor in adapters.read_base_by_shapes(weights, shapes).items():
                if name in held and name not in aliases and not name.startswith(source.ENCODER_TENSORS):
                    updates[name] = tensor
                elif not torch.equal(tensor, original(aliases.get(name, name)).to(tensor.dtype)):
                    remedy = "freeze it, or save a new checkpoint and serve that"
                    raise invalid("weights", f"{quote(name)} has changed, and is the encoder's or unused; {remedy}")
        return updates
