"""A transformer's layers, found by any of the names that adapters have for them."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from torch import nn

from flowtick.adapters.layouts import LAYOUTS, SCALE_FIRST, Layout
from flowtick.errors import Error, invalid, quote
from flowtick.nn import quantized
from flowtick.protocol.adapter_keys import flattened, own_name, readings

Shapes = Mapping[str, tuple[int, ...]]

_BLOCK_NUMBER = re.compile(r"(?:(?<=blocks_)|(?<=layers_)|(?<=refiner_))\d+")
# Targets that only a relative of the served model has.
_RELATIVES = {
    "Wan 2.1's image-to-video model": re.compile(r"img_emb_|image_embedder_|_[kv]_img$|attn2_add_[kv]_proj$"),
    "Wan's VACE": re.compile(r"^vace_"),
    "the UNet of Stable Diffusion or SDXL": re.compile(r"^(unet_)?((input|output|down|up)_blocks|mid(dle)?_block)_"),
}


class Target(NamedTuple):
    """What an adapter takes for one layer."""

    # The same for all spellings of one name.
    label: str
    # The transformer's layers or parameters. Several are fused, with their outputs in this order.
    names: tuple[str, ...]
    # Whether the transformer has the two halves of the outputs in the other order.
    swapped: bool = False


class Targets:
    def __init__(self, linears: Shapes, parameters: Shapes, layout: Layout | None = None) -> None:
        self.linears = linears
        self.parameters = parameters
        self._layout = layout
        self._names = {*linears, *parameters}
        self._names.update(name.removesuffix(".weight") for name in parameters)

    @classmethod
    def of(cls, transformer: nn.Module) -> "Targets":
        linears = {}
        for name, module in transformer.named_modules():
            if isinstance(module, nn.Linear):
                linears[name] = (module.out_features, module.in_features)
        weights = quantized.as_floats(transformer, dict(transformer.named_parameters(remove_duplicate=False)))
        parameters = {name: tuple(weight.shape) for name, weight in weights.items()}
        # FSDP gives a module a subclass of its own class.
        layouts = [LAYOUTS[kind.__name__] for kind in type(transformer).__mro__ if kind.__name__ in LAYOUTS]
        return cls(linears, parameters, layouts[0] if layouts else None)

    def find(self, layer: str, key: str) -> Target:
        """`layer` is the part of an uploaded tensor's `key` that names a layer."""
        for name in readings(layer):
            if name in self._names:
                return Target(name, (name,))
        name = _normalised(layer)
        if name in self._flattened:
            own = self._flattened[name]
            return Target(own, (own,))
        names = self._translated(name)
        if not names or not self._names.issuperset(names):
            raise self._misfit(key, name, names)
        outputs, inputs = self.linears.get(names[0], (0, 0))
        return Target(name, names, swapped=names[0].endswith(SCALE_FIRST) and outputs == 2 * inputs)

    @cached_property
    def _flattened(self) -> dict[str, str]:
        return {flattened(name): name for name in sorted(self._names)}

    @cached_property
    def _table(self) -> dict[str, tuple[str, ...]]:
        return _table(self._layout) if self._layout else {}

    def _translated(self, name: str) -> tuple[str, ...]:
        numbers = _BLOCK_NUMBER.findall(name)
        return tuple(own.format(*numbers) for own in self._table.get(_template(name), ()))

    def _misfit(self, key: str, name: str, translated: tuple[str, ...]) -> Error:
        remedy = "serve the model that the adapter was made for, or leave those tensors out"
        for relative, pattern in _RELATIVES.items():
            if pattern.search(name):
                return invalid("weights", f"{quote(key)} is for {relative}, and this model lacks that layer; {remedy}")
        if translated or _template(name) in map(_template, self._flattened):
            problem = f"{quote(key)} is for another size or variant of this model, which lacks that layer"
            return invalid("weights", f"{problem}; {remedy}")
        families = [layout.family for layout in LAYOUTS.values() if _template(name) in _table(layout)]
        if families:
            problem = f"{quote(key)} names a layer of {' or '.join(families)}, and this is another model"
            return invalid("weights", f"{problem}; {remedy}")
        problem = f"{quote(key)} fits no layer of the transformer, under diffusers' names or its authors'"
        return invalid("weights", f"{problem}; {remedy}")


def _normalised(layer: str) -> str:
    name = flattened(own_name(layer))
    # BFL's norms call their weight "scale".
    name = re.sub(r"(?<=_norm)_scale$", "", name)
    # Some of FLUX.2's exporters cut off as many characters as "diffusion_model." has, where "transformer." stood.
    return re.sub(r"^sformer_blocks_", "transformer_blocks_", name)


def _template(name: str) -> str:
    return _BLOCK_NUMBER.sub("{}", name.replace("{}", "{ }"))


def _table(layout: Layout) -> dict[str, tuple[str, ...]]:
    table = {}
    for name, targets in layout.names.items():
        table[flattened(name)] = (targets,) if isinstance(targets, str) else targets
    return table
