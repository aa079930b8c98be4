"""Weights in memory of their own.

diffusers and transformers leave a tensor mapped to its file when it needs no conversion. It would then change with the
file, and a file that is cut short would kill the process.
"""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

import torch


def copy_weights(model: torch.nn.Module) -> None:
    for tensor in _borrowed([*model.parameters(), *model.buffers()]):
        tensor.data = tensor.data.clone()


def release(folder: Path, stage: object) -> None:
    """Copy a stage's tensors that are mapped to a file of this folder, as a user's own loader may leave them."""
    files = {os.path.realpath(file) for file in [*folder.glob("*"), *folder.glob("*/*")]}
    ranges = []
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        addresses, *_, path = line.split(maxsplit=5)
        if path in files:
            start, end = addresses.split("-")
            ranges.append(range(int(start, 16), int(end, 16)))
    if not ranges:
        return
    for tensor in _borrowed(_members(stage)):
        if any(tensor.data_ptr() in mapped for mapped in ranges):
            tensor.data = tensor.data.clone()


def _members(holder: object) -> Iterator[object]:
    """What it holds in its attributes, dicts and lists, at any depth."""
    seen = set()
    waiting = [holder]
    while waiting:
        member = waiting.pop()
        if id(member) in seen or isinstance(member, type | ModuleType):
            continue
        seen.add(id(member))
        yield member
        if isinstance(member, dict):
            waiting += member.values()
        elif isinstance(member, list | tuple):
            waiting += member
        waiting += getattr(member, "__dict__", {}).values()


def _borrowed(objects: Iterable[object]) -> list[torch.Tensor]:
    """The plain tensors whose memory torch did not allocate."""
    found = []
    for tensor in objects:
        if type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter:
            continue
        if tensor.is_cpu and tensor.layout == torch.strided and not tensor.untyped_storage().resizable():
            found.append(tensor)
    return found
