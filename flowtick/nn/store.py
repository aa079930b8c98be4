"""A denoiser's weights: reading adapters for them, replacing them, and moving them for `sleep`."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from flowtick import adapters
from flowtick import v1 as pb
from flowtick.checkpoint import Checkpoint
from flowtick.device.host_copy import HostCopy
from flowtick.device.placement import Placement
from flowtick.errors import Error
from flowtick.nn import offloading, sharding
from flowtick.nn.adapters import Adapter, Residents
from flowtick.nn.updates import Changes

_FIRST = "transformer"


class WeightStore:
    def __init__(
        self,
        transformers: Mapping[str, nn.Module],
        others: list[nn.Module],
        checkpoint: Checkpoint,
        placement: Placement,
    ) -> None:
        """`others` sleep and wake with the transformers, and are never changed."""
        self._transformers = transformers
        self._checkpoint = checkpoint
        self._placement = placement
        self._residents = Residents(placement)
        whole = [model for model in transformers.values() if not sharding.is_sharded(model)]
        self._host_copy = HostCopy(*whole, *others, shared=True)
        # Read here, since FSDP reshards in `state_dict`, which no other thread than the model's may make it do.
        self._shapes = {}
        for name, model in transformers.items():
            self._shapes[name] = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}

    def read_adapter(self, weights: Mapping[str, Tensor], config: pb.LoraConfig) -> Adapter:
        changes = self.read_changes(weights, config)
        return Adapter({self._transformers[name]: own for name, own in changes.items()}, self._residents)

    def read_changes(self, weights: Mapping[str, Tensor], config: pb.LoraConfig) -> dict[str, Changes]:
        return adapters.read_adapter(weights, config, self._transformers)

    def read_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The checked tensors. Those of a second transformer have its name before their own."""
        checked = {}
        for transformer, own in adapters.read_base(weights, self._shapes).items():
            prefix = "" if transformer == _FIRST else f"{transformer}."
            for name, tensor in own.items():
                checked[prefix + name] = tensor
        return checked

    def update(self, weights: Mapping[str, Tensor | None]) -> None:
        """In place, from what `read_weights` returned. None stands for the checkpoint's own tensor."""
        by_transformer: dict[str, dict[str, Tensor | None]] = {}
        for key, tensor in weights.items():
            prefix, _, rest = key.partition(".")
            if prefix != _FIRST and prefix in self._transformers:
                by_transformer.setdefault(prefix, {})[rest] = tensor
            else:
                by_transformer.setdefault(_FIRST, {})[key] = tensor
        for transformer, own in by_transformer.items():
            with self._checkpoint.reading(self._folder(transformer)) as original:
                for name, tensor in own.items():
                    if tensor is None:
                        original(name)  # which raises if the file has changed, while the weights are still whole
        try:
            self._replace(by_transformer)
        except Error as error:
            raise RuntimeError("the checkpoint changed while its weights were being restored") from error

    def _replace(self, by_transformer: Mapping[str, Mapping[str, Tensor | None]]) -> None:
        self._placement.wait()  # a copy of offloaded weights may be under way
        for transformer, own in by_transformer.items():
            model = self._transformers[transformer]
            offloading.settle(model)
            held = model.state_dict(keep_vars=True)
            write = sharding.write if sharding.is_sharded(model) else self._host_copy.replace
            with self._checkpoint.reading(self._folder(transformer)) as original:
                for name, tensor in own.items():
                    write(held[name], original(name).clone() if tensor is None else tensor.to(self._placement.dtype))

    def move(self, device: torch.device) -> None:
        self._residents.clear()
        for model in self._transformers.values():
            offloading.settle(model)
            if sharding.is_sharded(model):
                model.to(device)
        self._host_copy.move(device)

    def _folder(self, transformer: str) -> str:
        """A checkpoint that is one model has no folder for each part."""
        return transformer if transformer in self._checkpoint.digests else ""
