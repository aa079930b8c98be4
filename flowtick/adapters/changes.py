"""One transformer's share of an adapter: grouped by layer, and moved to where the transformer has those layers."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from flowtick import v1 as pb
from flowtick.adapters import arithmetic
from flowtick.adapters.formats import LOKR_ROLES, LORA_ROLES, LayerTensors
from flowtick.adapters.layers import Target, Targets
from flowtick.errors import invalid, quote
from flowtick.nn.updates import Changes, LowRank, Update
from flowtick.protocol import adapter_keys

_DIFFERENCES = frozenset({"diff", "diff_b"})


def read_changes(weights: Mapping[str, Tensor], config: pb.LoraConfig, transformer: str, layers: Targets) -> Changes:
    grouped = _by_layer(weights, config, transformer, layers)
    changes = Changes()
    scalings = []
    # The transformer's own names come first, so that they win over a copy under other names.
    for target in sorted(grouped, key=lambda target: target.label not in target.names):
        tensors = grouped[target]
        roles = tensors.keys.keys()
        if "trained" in roles:
            _add_replacement(changes, target, tensors, layers)
            continue
        # An alpha beside a difference alone scales nothing.
        if roles & (LORA_ROLES | LOKR_ROLES) or not roles & _DIFFERENCES:
            scalings.append(_add_update(changes, target, tensors, layers))
        for role in sorted(roles & _DIFFERENCES):
            _add_difference(changes, target, tensors, role, layers)
    for name in changes.replacements.keys() & changes.differences.keys():
        raise invalid("weights", f"hold both a new value and a difference for {name}; send one of them")
    if scalings and not any(scalings):
        remedy = "give the lora_alpha that it was trained with: as alpha, in its config, or in its .alpha tensors"
        raise invalid("alpha", f"is 0 in every layer, so the adapter would change nothing; {remedy}")
    return changes


def _by_layer(
    weights: Mapping[str, Tensor], config: pb.LoraConfig, transformer: str, layers: Targets
) -> dict[Target, LayerTensors]:
    patterns = _alpha_patterns(config, transformer)
    default = config.alpha if config.HasField("alpha") else None
    grouped: dict[Target, LayerTensors] = {}
    for key, tensor in weights.items():
        parsed = adapter_keys.parse(key)
        assert parsed
        layer, role = parsed
        if role == "diff_m":  # lightx2v's name for the difference of a block's `modulation`
            layer = f"{layer}.modulation"
            role = "diff"
        target = layers.find(layer, key)
        if target not in grouped:
            alpha = _alpha_by_pattern(patterns, [adapter_keys.own_name(layer), *target.names], default)
            grouped[target] = LayerTensors(alpha, config.use_rslora)
        grouped[target].add(role, key, tensor)
    return grouped


def _alpha_patterns(config: pb.LoraConfig, transformer: str) -> dict[str, float]:
    """Those that name no transformer, and over them those that name this one."""
    patterns = {}
    for owner in (None, transformer):
        for pattern, alpha in config.alpha_pattern.items():
            if adapter_keys.owner(pattern) == owner:
                patterns[adapter_keys.own_name(pattern)] = alpha
    return patterns


def _alpha_by_pattern(patterns: Mapping[str, float], names: Sequence[str], default: float | None) -> float | None:
    """The alpha of the longest pattern that ends one of the names."""
    for name in names:
        while name:
            if name in patterns:
                return patterns[name]
            name = name.partition(".")[2]
    return default


def _add_update(changes: Changes, target: Target, tensors: LayerTensors, layers: Targets) -> float:
    """Add a LoRA or a LoKr, and return its scaling."""
    if target.names[0] in layers.linears:
        shapes = [layers.linears[name] for name in target.names]
        update = tensors.update(_fused(shapes))
        for name, shape, ranges in zip(target.names, shapes, _ranges(target, shapes), strict=True):
            parts = arithmetic.take_outputs(update, ranges) if _is_rearranged(target) else [update]
            _add_unless_copy(changes.updates.setdefault(name, []), parts, shape[1])
    else:
        name = f"{target.names[0]}.weight"
        shape = layers.parameters.get(name, ())
        if len(shape) < 3:
            problem = f"{quote(tensors.first_key)} is on a layer that is neither linear nor a convolution"
            raise invalid("weights", f"{problem}; send its change as a .diff tensor, or leave it out")
        update = tensors.update(shape)
        if isinstance(update, LowRank):
            changes.updates.setdefault(target.names[0], []).append(update)
        else:
            _add_tensor(changes, name, arithmetic.dense(update).reshape(shape))
    if "up_bias" in tensors.keys:
        _add_difference(changes, target, tensors, "up_bias", layers, update.scaling)
    return update.scaling


def _add_replacement(changes: Changes, target: Target, tensors: LayerTensors, layers: Targets) -> None:
    name = target.label
    if name not in layers.parameters or len(tensors.keys) > 1:
        problem = f"{quote(tensors.keys['trained'])} must be the only change to one of the transformer's parameters"
        raise invalid("weights", f'{problem}; put ".trained" after a name in its state_dict()')
    changes.replacements[name] = tensors.floats("trained", layers.parameters[name])


def _add_unless_copy(held: list[Update], parts: list[Update], inputs: int) -> None:
    """A file made for two programs holds one update twice: on q, k and v, and on the fused layer. It counts once.

    The fused copy's alpha is often not raised with its rank, so a copy at another strength is still a copy.
    """
    if not held or not arithmetic.are_proportional(held, parts, inputs):
        held.extend(parts)


def _add_difference(
    changes: Changes, target: Target, tensors: LayerTensors, role: str, layers: Targets, scaling: float = 1.0
) -> None:
    names = []
    for layer in target.names:
        name = f"{layer}.weight" if role == "diff" else f"{layer}.bias"
        if role == "diff" and layer in layers.parameters:
            name = layer
        if name not in layers.parameters:
            problem = f"{quote(tensors.keys[role])} changes {name}, and no adapter can change that in this model"
            raise invalid("weights", f"{problem}; leave it out")
        names.append(name)
    shapes = [layers.parameters[name] for name in names]
    shape = _fused(shapes)
    # Krea-2's authors keep a modulation table flat.
    is_flat = names[0].endswith("scale_shift_table") and tensors.tensors[role].ndim == 1
    difference = tensors.floats(role, (math.prod(shape),) if is_flat else shape).reshape(shape)
    if scaling != 1:
        difference = difference.float() * scaling
    if not _is_rearranged(target):
        _add_tensor(changes, names[0], difference)
        return
    for name, ranges in zip(names, _ranges(target, shapes), strict=True):
        _add_tensor(changes, name, arithmetic.take_rows(difference, ranges))


def _add_tensor(changes: Changes, name: str, difference: Tensor) -> None:
    held = changes.differences.setdefault(name, difference)
    if held is not difference and not torch.equal(held, difference):
        changes.differences[name] = held.float() + difference.float()


def _is_rearranged(target: Target) -> bool:
    return target.swapped or len(target.names) > 1


def _fused(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    if len(shapes) == 1:
        return shapes[0]
    return (sum(shape[0] for shape in shapes), *shapes[0][1:])


def _ranges(target: Target, shapes: Sequence[tuple[int, ...]]) -> list[list[range]]:
    """For each of the target's layers, the rows of the adapter's layer that make it up."""
    if target.swapped:
        half = shapes[0][0] // 2
        return [[range(half, 2 * half), range(half)]]
    ranges = []
    start = 0
    for shape in shapes:
        ranges.append([range(start, start + shape[0])])
        start += shape[0]
    return ranges
