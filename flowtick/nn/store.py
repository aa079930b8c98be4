"""A denoiser's weights: reading adapters for them, replacing them, and moving them for `sleep`."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from flowtick import adapters
from flowtick import v1 as pb
from flowtick.checkpoint import Checkpoint
from flowtick.device.host_copy import HostCopy
from flowtick.device.placement import Placement
from flowtick.errors import Error, invalid, quote
from flowtick.nn import digests, offloading, quantized, sharding
from flowtick.nn.adapters import Adapter, Residents
from flowtick.protocol.adapter_keys import FIRST

_FREEZE = "freeze it, or save a new checkpoint and serve that"


@dataclass
class Loaded:
    """One of a denoiser's transformers."""

    model: nn.Module
    # The tensors that --patch added or changed, as it left them. They stand for the checkpoint's own.
    patched: dict[str, Tensor] = field(default_factory=dict)
    # By a tensor's name. A sharded model has them all, and any other those of its dropped floats and
    # those that were asked for.
    digests: dict[str, str] = field(default_factory=dict)
    # Of weights that are held in int8, on the host, for adapters that edit them. An update's are mapped from its file.
    updated_floats: dict[str, Tensor] = field(default_factory=dict)
    original_floats: dict[str, Tensor] = field(default_factory=dict)

    def floats(self, name: str) -> Tensor:
        return self.updated_floats[name] if name in self.updated_floats else self.original_floats[name]


class WeightStore:
    def __init__(
        self,
        transformers: Mapping[str, Loaded],
        others: list[nn.Module],
        checkpoint: Checkpoint,
        placement: Placement,
        fixed: tuple[str, ...] = (),
    ) -> None:
        """`others` sleep and wake with the transformers, and are never changed. `fixed` is the family's."""
        self._transformers = transformers
        self._models = {name: loaded.model for name, loaded in transformers.items()}
        self._checkpoint = checkpoint
        self._placement = placement
        self._residents = Residents(placement)
        whole = [model for model in self._models.values() if not sharding.is_sharded(model)]
        self._host_copy = HostCopy(*whole, *others, shared=True)
        # Read here, since FSDP reshards in `state_dict`, which no other thread than the model's may make it do.
        self._shapes = {}
        for name, model in self._models.items():
            tensors = quantized.as_floats(model, model.state_dict())
            self._shapes[name] = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
        self._in_int8 = {name: quantized.held_in_int8(model) for name, model in self._models.items()}
        for name, layers in self._in_int8.items():
            for key, layer in layers.items():
                layer.floats = partial(transformers[name].floats, key)
        # The first transformer's tensors that must stay the checkpoint's, with their names there.
        self._fixed = self._find_fixed(fixed) if fixed else {}

    def read_adapter(self, weights: Mapping[str, Tensor], config: pb.LoraConfig) -> Adapter:
        changes = adapters.read_adapter(weights, config, self._models)
        for transformer, own in changes.items():
            edited = {*own.differences, *own.replacements}
            for name in self._fixed.keys() & edited:
                raise invalid("weights", f"{quote(name)} is read by the encoder too, and takes no adapter; {_FREEZE}")
            kept = self._transformers[transformer].original_floats
            with self._originals(transformer) as original:
                kept |= {name: original(name) for name in self._in_int8[transformer].keys() & edited - kept.keys()}
        return Adapter(changes, self._models, self._residents)

    def read_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The checked tensors. Those of a second transformer have its name before their own."""
        checked = {}
        for transformer, own in adapters.read_base(weights, self._shapes).items():
            prefix = "" if transformer == FIRST else f"{transformer}."
            with self._originals(transformer) as original:
                for name, tensor in own.items():
                    if name not in self._fixed:
                        checked[prefix + name] = tensor
                    elif not torch.equal(tensor, original(self._fixed[name]).to(tensor.dtype)):
                        raise invalid(
                            "weights", f"{quote(name)} has changed, and is the encoder's or unused; {_FREEZE}"
                        )
        return checked

    def update(self, weights: Mapping[str, Tensor | None]) -> None:
        """In place, from what `read_weights` returned. None stands for the checkpoint's own tensor."""
        by_transformer: dict[str, dict[str, Tensor | None]] = {}
        for key, tensor in weights.items():
            transformer, name = self._split(key)
            by_transformer.setdefault(transformer, {})[name] = tensor
        for transformer, own in by_transformer.items():
            with self._originals(transformer) as original:
                for name, tensor in own.items():
                    if tensor is None:
                        original(name)  # which raises if the file has changed, while the weights are still whole
        self._placement.wait()  # a copy of offloaded weights may be under way
        try:
            for transformer, own in by_transformer.items():
                self._replace(transformer, own)
        except Error as error:
            raise RuntimeError("the checkpoint changed while its weights were being restored") from error

    def digests(self, keys: Iterable[str]) -> dict[str, str]:
        """Of those of the tensors that exist. Each key starts with its transformer's name."""
        self._placement.wait()
        held = {name: model.state_dict() for name, model in self._models.items() if not sharding.is_sharded(model)}
        found = {}
        for key in keys:
            transformer, _, name = key.partition(".")
            known = self._transformers[transformer].digests if transformer in self._transformers else {}
            if name not in known and name in held.get(transformer, ()):
                known[name] = digests.of(self._placement.dtype, held[transformer][name])
            if name in known:
                found[key] = known[name]
        return found

    def move(self, device: torch.device) -> None:
        self._residents.clear()
        for model in self._models.values():
            offloading.settle(model)
            if sharding.is_sharded(model):
                model.to(device)
        self._host_copy.move(device)

    def _replace(self, transformer: str, weights: Mapping[str, Tensor | None]) -> None:
        loaded = self._transformers[transformer]
        dtype = self._placement.dtype
        offloading.settle(loaded.model)
        held = loaded.model.state_dict(keep_vars=True)
        with self._originals(transformer) as original:
            for name, tensor in weights.items():
                new = original(name).clone() if tensor is None else tensor.to(dtype)
                if name not in self._in_int8[transformer]:
                    self._write(loaded, name, held[name], new)
                    continue
                for part, numbers in quantized.rounded(new, dtype).items():
                    key = name.removesuffix("weight") + part
                    self._write(loaded, key, held[key], numbers)
                loaded.digests[name] = digests.of(dtype, new)
                if tensor is None:
                    loaded.updated_floats.pop(name, None)
                else:
                    loaded.updated_floats[name] = tensor

    def _write(self, loaded: Loaded, name: str, held: Tensor, new: Tensor) -> None:
        if sharding.is_sharded(loaded.model):
            sharding.write(held, new)
            loaded.digests[name] = digests.of(self._placement.dtype, new)
        else:
            self._host_copy.replace(held, new)
            loaded.digests.pop(name, None)

    def _find_fixed(self, starts: tuple[str, ...]) -> dict[str, str]:
        """The encoder takes no updates, so a whole `state_dict()` is taken only if its part is the checkpoint's."""
        stored = self._checkpoint.plain_shapes(self._folder(FIRST))
        held = self._models[FIRST].state_dict(keep_vars=True)
        fixed = {name: name for name in stored if name.startswith(starts) or name not in self._shapes[FIRST]}
        by_tensor = {held[name]: name for name in fixed if name in held and name.startswith(starts)}
        self._shapes[FIRST] = {**stored, **self._shapes[FIRST]}
        return fixed | {name: by_tensor[tensor] for name, tensor in held.items() if tensor in by_tensor}

    @contextlib.contextmanager
    def _originals(self, transformer: str) -> Iterator[Callable[[str], Tensor]]:
        patched = self._transformers[transformer].patched
        with self._checkpoint.reading(self._folder(transformer)) as read:
            yield lambda name: patched[name] if name in patched else read(name)

    def _split(self, key: str) -> tuple[str, str]:
        prefix, _, rest = key.partition(".")
        return (prefix, rest) if prefix != FIRST and prefix in self._transformers else (FIRST, key)

    def _folder(self, transformer: str) -> str:
        """A checkpoint that is one model has no folder for each part."""
        return transformer if transformer in self._checkpoint.digests else ""
