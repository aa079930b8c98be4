"""A trainer's model as the tensors that a stack needs, read from peft's layers. It imports no torch or peft."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from flowtick import wrapping
from flowtick.client import peft_config
from flowtick.errors import invalid, quote
from flowtick.protocol import adapter_keys

_FULL_WEIGHTS = "merge it with peft's merge_and_unload(), and send the result with update_weights"


class Lora(NamedTuple):
    down: Any
    up: Any
    # It already holds alpha_pattern, use_rslora and set_adapters' weights.
    scaling: float


@dataclass
class Contents:
    """The live tensors that a model computes with, by their names in a model without wrappers."""

    loras: dict[str, Lora] = field(default_factory=dict)
    # Those that require a gradient, and peft's `modules_to_save`.
    trained: dict[str, Any] = field(default_factory=dict)
    frozen: dict[str, Any] = field(default_factory=dict)

    def weights(self) -> dict[str, Any]:
        return self.frozen | self.trained

    def as_adapter(self) -> dict[str, Any]:
        tensors = {f"{name}.trained": tensor for name, tensor in self.trained.items()}
        for name, lora in self.loras.items():
            tensors[f"{name}.lora_A.weight"] = lora.down
            tensors[f"{name}.lora_B.weight"] = lora.up
            tensors[f"{name}.alpha"] = np.float64(lora.scaling * lora.down.shape[0])
        return tensors


def is_model(weights: Any) -> bool:
    """Whether this is a torch module, or a dict of them by their names in the checkpoint."""
    if isinstance(weights, Mapping):
        return bool(weights) and all(map(is_model, weights.values()))
    return hasattr(weights, "named_modules")


def adapter_tensors(model: Any) -> dict[str, Any]:
    """The active LoRA, with what is trained beside it."""
    chosen = choose_adapter(model)
    if not chosen:
        raise invalid("weights", "the model has no active LoRA; add one with peft, or call update_weights")
    found = contents(model, chosen)
    # peft freezes only the transformer that it adapts. The other of a pair is no part of the adapter.
    adapted = {_transformer(name) for name in found.loras}
    found.trained = {name: weight for name, weight in found.trained.items() if _transformer(name) in adapted}
    return found.as_adapter()


def _transformer(name: str) -> str:
    return adapter_keys.owner(name) or adapter_keys.FIRST


def active_adapters(model: Any) -> list[str]:
    """The names of the LoRAs that a call of the model would apply, in their order."""
    layers = [layer for layer in _peft_layers(model) if not layer.merged]
    names = [name for layer in layers for name in wrapping.active_adapters(layer) if name in layer.lora_A]
    return list(dict.fromkeys(names))


def choose_adapter(model: Any, preferred: str | None = None, adapter: str | None = None) -> list[str]:
    """`adapter`, or else `preferred` if the model has that one, or else the active one. Empty if it has no LoRA."""
    layers = _peft_layers(model)
    held = sorted({name for layer in layers for name in layer.lora_A})
    if any(layer.merged for layer in layers):
        raise invalid("weights", "the model's adapter is merged into its weights; call unmerge_adapter() first")
    if adapter is not None:
        if adapter not in held:
            raise invalid(
                "adapter", f"the model has no LoRA named {quote(adapter)}, only {quote(held)}; name one of those"
            )
        return [adapter]
    active = active_adapters(model)
    if any(layer.disable_adapters for layer in layers) or (held and not active):
        remedy = "enable one first, outside disable_adapter(); or give training.push its name as adapter="
        raise invalid("weights", f"the model's LoRA is disabled or inactive, so it computes the base model; {remedy}")
    if len(active) > 1:
        remedy = "choose one with set_adapter, or give training.push each in turn as adapter="
        raise invalid("weights", f"the model has {quote(sorted(active))} active; {remedy}")
    return [preferred] if preferred and preferred in held else active


def contents(model: Any, adapters: list[str]) -> Contents:
    """Under these adapters of peft's."""
    found = Contents()
    for name, module in model.items() if isinstance(model, Mapping) else [("", model)]:
        _collect(found, name, module, adapters, is_copy=False)
    return found


def _collect(found: Contents, name: str, module: Any, adapters: list[str], is_copy: bool) -> None:
    module = wrapping.unwrap(module)
    if wrapping.holds_copies(module):
        called = wrapping.copy_for(module, adapters)
        return _collect(found, name, called, adapters, is_copy or called is not module.original_module)
    if wrapping.is_peft_layer(module):
        for adapter in filter(module.lora_A.__contains__, adapters):
            found.loras[name] = Lora(
                module.lora_A[adapter].weight, module.lora_B[adapter].weight, module.scaling[adapter]
            )
        return _collect(found, name, module.base_layer, adapters, is_copy)
    prefix = f"{name}." if name else ""
    for key, weight in module._parameters.items():
        if weight is not None:
            (found.trained if is_copy or weight.requires_grad else found.frozen)[prefix + key] = weight
    for key, buffer in module._buffers.items():
        if buffer is not None and key not in module._non_persistent_buffers_set:
            found.frozen[prefix + key] = buffer
    for key, child in module._modules.items():
        if child is not None:
            _collect(found, prefix + key, child, adapters, is_copy)


def _peft_layers(model: Any) -> list[Any]:
    """Refuses an adapter that is more than two factors for each layer."""
    modules = list(_modules(model))
    for module in modules:
        for config in vars(module).get("peft_config", {}).values():
            options = vars(config) | {"peft_type": config.peft_type.value}
            peft_config.require_plain_lora(options)
            for option in ("lora_bias", "trainable_token_indices"):
                if options.get(option):
                    raise invalid(
                        "weights", f"the model's adapter has {option}, which a LoRA cannot hold; {_FULL_WEIGHTS}"
                    )
    layers = list(filter(wrapping.is_peft_layer, modules))
    for layer in layers:
        if "lora_A" not in layer._modules or len(layer.lora_embedding_A):
            raise invalid("weights", f"the model has a {quote(type(layer))}, which is no linear LoRA; {_FULL_WEIGHTS}")
    return layers


def _modules(model: Any) -> Iterator[Any]:
    for transformer in model.values() if isinstance(model, Mapping) else [model]:
        yield from transformer.modules()
