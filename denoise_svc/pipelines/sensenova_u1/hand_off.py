"""A request's prefixes as one KV cache that can travel, and back."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from flowtick import v1 as pb
from flowtick.device.placement import Placement
from flowtick.errors import invalid
from flowtick.models.sensenova import source
from flowtick.models.sensenova.prefix import Prefix
from flowtick.pipeline import Cache
from flowtick.protocol.parameters import CACHE

_NAMES = {source.FULL: "full", source.IMAGES_ONLY: "images", source.EMPTY: "empty"}


def export(prefixes: Mapping[str, Prefix], images: int, thought: Sequence[int]) -> Cache:
    """The gateway adds the model's fingerprint, and the digest of its updates."""
    metadata = pb.KVMetadata(images=images, thought_token_ids=thought)
    for branch, prefix in prefixes.items():
        metadata.branches.add(name=_NAMES[branch], tokens=prefix.length, position=prefix.time)
    layers = prefixes[source.FULL].cache.layers
    _, heads, _, size = layers[0][0].shape
    lengths = [prefix.length for prefix in prefixes.values()]
    tensor = layers[0][0].new_empty(len(layers), 2, heads, sum(lengths), size)
    for prefix, own in zip(prefixes.values(), tensor.split(lengths, 3), strict=True):
        for layer, (keys, values) in prefix.cache.layers.items():
            own[layer, 0] = keys[0, :, : prefix.length]
            own[layer, 1] = values[0, :, : prefix.length]
    return Cache(tensor, metadata)


def check(cache: Cache, request: pb.Request, language: Mapping[str, Any], dtype: torch.dtype) -> None:
    tensor = cache.tensor
    branches = cache.metadata.branches
    names = [branch.name for branch in branches]
    in_order = names[:1] == ["full"] and names == [name for name in _NAMES.values() if name in names]
    if not in_order or not all(0 < branch.position <= branch.tokens for branch in branches):
        raise invalid(CACHE, "has branches that no result had; pass it on unchanged")
    _, heads, size = source.heads(language)
    expected = [language["num_hidden_layers"], 2, heads, sum(branch.tokens for branch in branches), size]
    if list(tensor.shape) != expected:
        raise invalid(CACHE, f"has shape {list(tensor.shape)}, and this model's has {expected}; pass it on unchanged")
    if tensor.dtype != dtype:
        raise invalid(CACHE, f"is in {tensor.dtype}, and this stack runs in {dtype}; give both stacks one --dtype")
    for branch in _needed(cache, request):
        if _NAMES[branch] not in names:
            remedy = "give the request that makes it the same true_cfg_scale and img_cfg_scale"
            raise invalid(CACHE, f"lacks the {_NAMES[branch]!r} branch, which this guidance needs; {remedy}")


def prefixes(cache: Cache, request: pb.Request, placement: Placement) -> dict[str, Prefix]:
    """Of the branches that the request's guidance needs."""
    branches = cache.metadata.branches
    parts: list[Tensor] = placement.upload(cache.tensor).split([branch.tokens for branch in branches], 3)
    held = {branch.name: Prefix.of_cache(part, branch.position) for branch, part in zip(branches, parts, strict=True)}
    return {branch: held[_NAMES[branch]] for branch in _needed(cache, request)}


def _needed(cache: Cache, request: pb.Request) -> list[str]:
    return source.branches(request.true_cfg_scale, request.img_cfg_scale, cache.metadata.images)
