"""All that decides the bits of a forward pass, as a result describes it."""

import functools
import importlib.metadata
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from flowtick import v1 as pb
from flowtick.nn import describing, kernels
from flowtick.nn.architecture import Architecture
from flowtick.nn.binding import BoundModel
from flowtick.nn.kernels import Kernels, probe
from flowtick.nn.quantized import INT8

# Our CPU kernels give the same bits at any shape, so one small matmul tells them from others.
_SMALL_SHAPES = ((75, 530),)
_ANY_HEAD_DIM = 64
_PLAIN = Kernels()
_PACKAGE = Path(__file__).parent.parent
# The source that every family's passes and steps run.
_SHARED_SOURCE = ("nn/*.py", "nn/kernels/*.py", "nn/kernels/*.[ch]", "models/*.py", "sde.py")


def kernels_for(
    model: nn.Module,
    architecture: type[Architecture] | None,
    device: torch.device,
    dtype: torch.dtype,
    exact: bool = True,
    eager: bool = False,
    attention: str | None = None,
    quantization: str | None = None,
) -> Kernels:
    """The last four are the denoiser's flags."""
    return kernels.choose(device, dtype, _head_dim(model, architecture), exact, eager, attention, quantization)


def describe(family: Any, models: Mapping[str, BoundModel], exact: bool) -> pb.Numerics:
    """`models` are the family's transformers, by their names in the checkpoint."""
    ops = next(iter(models.values())).ops
    numerics = pb.Numerics(
        exact=exact,
        dtype=str(ops.dtype).removeprefix("torch."),
        device=ops.device.type,
        kernels=ops.kernels.name,
        attention=ops.kernels.attention_name,
        quantization=INT8 if ops.kernels.int8 else "",
        threads=max(map(_threads, models.values())),
        digest=" ".join(sorted({digest(family, bound) for bound in models.values()})),
        fallbacks=ops.kernels.fallbacks,  # after the digest, which probes every weight's shape
    )
    for name, bound in models.items():
        numerics.structure.update(bound.structure.described(name))
    return numerics


def digest(family: Any, bound: BoundModel) -> str:
    """Equal for two processes that run the same source, and whose kernels gave the same bits on fixed inputs."""
    ops = bound.ops
    shapes = _SMALL_SHAPES if ops.device.type == "cpu" else linear_shapes(bound.model)
    sizes = ops.device, ops.dtype, _head_dim(bound.model, family.architecture)
    words = [_source_digest(family), _kernels_digest(ops.kernels, _threads(bound), *sizes, shapes)]
    if bound.architecture is None:  # diffusers' code runs, on torch's kernels
        words += [_kernels_digest(_PLAIN, _threads(bound), *sizes, ()), importlib.metadata.version("diffusers")]
    return describing.digest(*words)


def linear_shapes(model: nn.Module) -> tuple[tuple[int, int], ...]:
    """The [out, in] of its weights, without those of peft's LoRAs."""
    linears = [layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and "lora_" not in name]
    return tuple(sorted({(layer.out_features, layer.in_features) for layer in linears}))


def _threads(bound: BoundModel) -> int:
    """Torch's CPU kernels round the last numbers of each thread's share in another way. Ours do not."""
    ops = bound.ops
    is_ours = bound.architecture and ops.kernels.batch_invariant
    return torch.get_num_threads() if ops.device.type == "cpu" and not is_ours else 0


def _head_dim(model: Any, architecture: type[Architecture] | None) -> int:
    if architecture and describing.library_class(type(model)) is architecture.stock_class():
        return architecture.heads(model.config)[1]
    return _ANY_HEAD_DIM


@functools.cache
def _kernels_digest(chosen: Kernels, threads: int, *sizes: Any) -> str:
    return probe.digest(chosen, *sizes)


@functools.cache
def _source_digest(family: Any) -> str:
    """Any change to the code of a forward pass may move its bits, so a trainer and a stack must have the same."""
    classes = [*family.__mro__, *getattr(family.architecture, "__mro__", ())]
    files = {Path(inspect.getfile(kind)) for kind in classes if kind.__module__ not in ("builtins", "abc")}
    for folder in {file.parent for file in files if file.is_relative_to(_PACKAGE)}:
        files.update(folder.glob("*.py"))
    for pattern in _SHARED_SOURCE:
        files.update(_PACKAGE.glob(pattern))
    return describing.digest(sorted(file.read_bytes() for file in files))
