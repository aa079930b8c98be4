"""Uploaded tensors, under any trainer's names, read as changes to a model's transformers.

Only a transformer's class, names and shapes are read, so it may be sharded or on the meta device.
"""

from collections.abc import Collection, Mapping

from torch import Tensor, nn

from flowtick import v1 as pb
from flowtick.adapters import refusals
from flowtick.adapters.changes import read_changes
from flowtick.adapters.layers import Shapes, Targets
from flowtick.errors import invalid, quote
from flowtick.nn.updates import Changes
from flowtick.protocol import adapter_keys
from flowtick.protocol.adapter_keys import FIRST

__all__ = ["read_adapter", "read_base"]


def read_adapter(
    weights: Mapping[str, Tensor], config: pb.LoraConfig, transformers: Mapping[str, nn.Module]
) -> dict[str, Changes]:
    """What an adapter changes in each transformer. One that it leaves alone has no entry."""
    refusals.check_adapter(weights)
    if config.transformer:
        adapter_keys.check_transformer(config.transformer, weights)
        if config.transformer not in transformers:
            raise invalid("transformer", f"this model has no {config.transformer}; leave it out")
    # The gateway refuses a new upload that leaves the choice open. One that it has stored means the first.
    shares = _by_transformer(weights, transformers, config.transformer or FIRST)
    return {name: read_changes(own, config, name, Targets.of(transformers[name])) for name, own in shares.items()}


def read_base(weights: Mapping[str, Tensor], shapes: Mapping[str, Shapes]) -> dict[str, dict[str, Tensor]]:
    refusals.check_base(weights)
    shares = _by_transformer(weights, shapes, FIRST)
    return {name: _replacements(own, shapes[name]) for name, own in shares.items()}


def _replacements(weights: Mapping[str, Tensor], shapes: Shapes) -> dict[str, Tensor]:
    checked = {}
    for key, tensor in weights.items():
        name = next(filter(shapes.__contains__, adapter_keys.readings(key)), None)
        if name is None:
            remedy = "send it with load_adapter" if adapter_keys.parse(key) else "use the names in its state_dict()"
            raise invalid("weights", f"{quote(key)} fits nothing in the transformer; {remedy}")
        if name in checked:
            raise invalid("weights", f"{quote(key)} names {name} a second time; send each tensor once")
        refusals.require_floats(key, tensor, shapes[name])
        checked[name] = tensor
    return checked


def _by_transformer(
    weights: Mapping[str, Tensor], present: Collection[str], default: str
) -> dict[str, dict[str, Tensor]]:
    shares: dict[str, dict[str, Tensor]] = {}
    for key, tensor in weights.items():
        name = adapter_keys.owner(key) or default
        if name not in present:
            problem = f"{quote(key)} belongs to {name}, which this model does not have"
            raise invalid("weights", f"{problem}; serve the model with two transformers that it was made for")
        shares.setdefault(name, {})[key] = tensor
    return shares
