"""How a model differs from the stock one that its config describes. Our forward pass runs only on one that does not."""

import functools
import inspect
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from flowtick import wrapping
from flowtick.errors import invalid
from flowtick.nn import describing, miniature, modules, quantized
from flowtick.nn.architecture import Architecture
from flowtick.nn.describing import describe
from flowtick.nn.layers import CONVOLUTIONS

_MODULE_STATE = {*vars(nn.Module()), "gradient_checkpointing"}
_OFFLOADING_HOOKS = ("group_offloading", "lazy_prefetch_group_offloading", "layer_execution_tracker")


@dataclass(frozen=True)
class Structure:
    # Our forward pass, if it computes this model's function.
    architecture: type[Architecture] | None
    model_class: str
    # Each kind of difference from the stock model, by the first module that has it. The model itself is "".
    changes: dict[str, str]
    # The config's values that are not the defaults.
    settings: dict[str, str]
    # The modules whose hooks or replaced code hold trainable tensors that are no part of the model.
    holding_strays: list[str]

    @classmethod
    def of(cls, model: Any, architecture: type[Architecture] | None, within_call: bool = False) -> "Structure":
        """`within_call` is for code that runs as the model's forward, and so inside the model's own hooks."""
        config = dict(getattr(model, "config", {}))
        kind = describing.library_class(type(model))
        defaults = _defaults(kind)
        known = {key: config[key] for key in defaults if key in config}
        if architecture and not (kind is architecture.stock_class() and architecture.supports(config)):
            architecture = None
        walk = _Walk(model, within_call)
        small = None
        if architecture:
            for key in sorted(config.keys() - architecture.config_keys.split()):
                if not key.startswith("_") and config[key] and config[key] != defaults.get(key):
                    walk.note("", f"has {key}={describe(config[key])} in its config")
            small = miniature.build(architecture, known)
        walk.compare("", model, _stock(kind, json.dumps(known)) if known else None, small and small.model)
        if small and not walk.changes and not small.agrees():
            walk.note("", f"runs code of diffusers' for {kind.__name__} that computes something else than flowtick's")
        changes = walk.summary()
        if changes and architecture and not architecture.has_own_forward:
            name = min(changes)
            problem = f"{name or 'it'} {changes[name]}, and a {kind.__name__} has no forward pass but flowtick's"
            raise invalid("model", f"{problem}; undo that, or give your own velocity= with exact=False")
        settings = {key: _setting(value) for key, value in known.items() if _setting(value) != _setting(defaults[key])}
        return cls(None if changes else architecture, kind.__name__, changes, settings, walk.holding_strays)

    def described(self, name: str) -> dict[str, str]:
        """For `numerics`, under the name that the model has in its checkpoint."""
        words = {f"{name}.{module}".rstrip("."): change for module, change in self.changes.items()}
        words[f"{name}.config._class_name"] = f"is {self.model_class}"
        for key, value in self.settings.items():
            words[f"{name}.config.{key}"] = f"is {value}"
        return words


class _Walk:
    def __init__(self, model: nn.Module, within_call: bool) -> None:
        self._within_call = within_call
        self._own = {id(part) for part in (*model.modules(), *model.parameters())}
        # By the words for a change: each module that has it, with details that only the digest holds.
        self.changes: dict[str, dict[str, str]] = {}
        self.holding_strays: list[str] = []

    def note(self, name: str, change: str, details: str = "") -> None:
        self.changes.setdefault(change, {})[name] = details

    def summary(self) -> dict[str, str]:
        found: dict[str, list[str]] = {}
        for change, owners in self.changes.items():
            others = f" (in {len(owners)} places)" if len(owners) > 1 else ""
            found.setdefault(min(owners), []).append(
                f"{change}{others} [{describing.digest(sorted(owners.items()))[:8]}]"
            )
        return {name: " and ".join(sorted(changes)) for name, changes in found.items()}

    def compare(self, name: str, module: Any, stock: Any, small: Any) -> None:
        """`stock` is the module in that place of the stock model, and `small` the one in its miniature."""
        if wrapping.holds_copies(module):
            self._check_calls(name, module, " outside peft's copies")
            for copy in (module.original_module, *module.modules_to_save.values()):
                self.compare(name, copy, stock, small)
        elif wrapping.is_peft_layer(module):
            self._check_lora(name, module)
            self.compare(name, module.base_layer, stock, small)
        elif (inner := wrapping.wrapped_by(module)) is not None:
            self._check_hooks(name, module, "")
            self.compare(name, inner, stock, small)
        else:
            self._check_calls(name, module, "")
            self._check_module(name, module, stock, small)
            self._compare_children(name, module, stock, small)

    def _compare_children(self, name: str, module: nn.Module, stock: Any, small: Any) -> None:
        expected = {} if stock is None else stock._modules
        for key in dict.fromkeys([*module._modules, *expected]):
            child = module._modules.get(key)
            path = f"{name}.{key}".lstrip(".")
            if child is not None:
                self.compare(path, child, expected.get(key), None if small is None else small._modules.get(key))
            elif expected.get(key) is not None:
                self.note(path, "was removed")

    def _check_module(self, name: str, module: nn.Module, stock: Any, small: Any) -> None:
        if describing.library_class(type(module)) is not type(stock):
            change = "was added, as a" if stock is None else "was replaced by a"
            self.note(name, f"{change} {describing.class_of(module).__name__}", _outline(module))
            return
        for method in describing.replaced_methods(type(module)):
            self.note(name, f"runs {method}", _outline(module))
        if _shapes(module) != _shapes(stock):
            self.note(name, "has other tensors than the stock module", repr(_shapes(module)))
        for key, expected in vars(stock).items():
            if key.startswith("_") or key in _MODULE_STATE or isinstance(expected, dict):
                continue
            found = getattr(module, key, None)
            if expected is None and key in module._modules:  # which is noted as a child that was added
                continue
            if describe(found) != describe(expected):
                self._note_code(name, f"has {key}=", found)
            elif hasattr(found, "__dict__") and not isinstance(found, Tensor):
                for method in describing.replaced_methods(type(found)):
                    self.note(name, f"runs {method}")
        for key, table in _tables(small).items():
            if not _is_close(_tables(module).get(key), table):
                self.note(name, f"has other numbers in {key}")

    def _check_lora(self, name: str, layer: Any) -> None:
        base = wrapping.unwrap(layer.base_layer)
        is_lora = type(layer).__module__.startswith("peft.tuners.lora.") and not layer.lora_variant
        if not is_lora or any(up.bias is not None for up in layer.lora_B.values()):
            problem = f"has a DoRA, a LoRA with a bias, or another kind of adapter on {name}"
            raise invalid("model", f"{problem}; train a plain LoRA, or pass exact=False")
        if not isinstance(base, (nn.Linear, *CONVOLUTIONS)) or "parameter_name" in vars(layer):
            raise invalid("model", f"has a LoRA on {name}, which is not linear; take that out of target_modules")
        inside = [part for child in layer.children() if child is not layer.base_layer for part in child.modules()]
        for part in (layer, *inside):
            self._check_calls(name, part, " on its LoRA")

    def _check_calls(self, name: str, module: nn.Module, where: str) -> None:
        self._check_hooks(name, module, where)
        attributes = vars(module)
        slot, key = modules.forward_slot(module)
        for forward in {modules.replaced_forward(module, one) for one in (attributes.get("forward"), slot.get(key))}:
            if forward is not None:
                self._note_code(name, f"has its forward{where} replaced by ", forward)
        for key in attributes.keys() & vars(describing.library_class(type(module))).keys() - {
            "forward",
            *describing.NO_EFFECT,
        }:
            if callable(attributes[key]):
                self._note_code(name, f"has {key} replaced by ", attributes[key])
        if "_diffusers_hook" in attributes:
            for key in attributes["_diffusers_hook"].hooks.keys() - _OFFLOADING_HOOKS:
                self.note(name, f"has diffusers' hook {key}")
        if "_hf_hook" in attributes and not modules.home(attributes["_hf_hook"]).startswith("accelerate."):
            self._note_code(name, "has the hook ", attributes["_hf_hook"])

    def _check_hooks(self, name: str, module: nn.Module, where: str) -> None:
        for hook in () if self._within_call and not name else modules.own_hooks(module):
            self._note_code(name, f"has a hook{where}, ", hook)

    def _note_code(self, name: str, change: str, code: Any) -> None:
        self.note(name, change + describe(code))
        for held in describing.held_by(code):
            tensors = held.parameters() if isinstance(held, nn.Module) else [held]
            trained = [one for one in tensors if isinstance(one, nn.Parameter) and one.requires_grad]
            if id(held) not in self._own and any(id(one) not in self._own for one in trained):
                self.holding_strays.append(name)


def _setting(value: object) -> str:
    text = json.dumps(value, sort_keys=True, default=str)
    return describing.digest(text) if isinstance(value, Mapping) else text


def _defaults(kind: type) -> dict[str, Any]:
    taken = inspect.signature(kind).parameters.values()
    return {one.name: one.default for one in taken if one.kind is one.POSITIONAL_OR_KEYWORD}


@functools.lru_cache(4)
def _stock(kind: type, config: str) -> nn.Module:
    with torch.device("meta"):
        return kind(**json.loads(config))


def _shapes(module: nn.Module) -> dict[str, object]:
    """Of the tensors that a checkpoint holds for the module. A quantised one has its class instead."""
    shapes: dict[str, object] = {}
    tensors: dict[str, Any] = module._parameters | module._buffers
    if isinstance(module, quantized.Int8Linear):
        tensors = quantized.as_floats(module, tensors)
    for name, tensor in sorted(tensors.items()):
        if tensor is not None and name not in module._non_persistent_buffers_set:
            shapes[name] = list(tensor.shape) if modules.is_plain(tensor) else type(tensor).__name__
    return shapes


def _outline(module: nn.Module) -> str:
    return f"{describe(module)} {_shapes(module)}"


def _tables(module: nn.Module | None) -> dict[str, Tensor]:
    """The tensors that a constructor computes and no checkpoint holds, such as RoPE's."""
    if module is None:
        return {}
    named: Mapping[str, Any] = vars(module) | {key: module._buffers[key] for key in module._non_persistent_buffers_set}
    return dict(item for name, value in named.items() for item in _tensors(name, value))


def _tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _tensors(f"{name}[{index}]", item)


def _is_close(found: Tensor | None, expected: Tensor) -> bool:
    """Within what a cast of the whole model to 16 bits does."""
    if found is None or found.shape != expected.shape:
        return False
    return found.is_meta or torch.allclose(found.to("cpu", expected.dtype), expected, rtol=1e-2, atol=1e-3)
