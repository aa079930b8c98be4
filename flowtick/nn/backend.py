"""Everything that decides the bits of a forward pass, and its description in a result."""

import dataclasses
import functools
import hashlib
import importlib.metadata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from flowtick import v1 as pb
from flowtick.nn import kernels as kernel_sets
from flowtick.nn.adapters import Lora
from flowtick.nn.kernels import Kernels, probe
from flowtick.nn.ops import Ops
from flowtick.nn.passes import Architecture
from flowtick.nn.ulysses import ONE_RANK, Ranks

# Raise this with any change to a forward pass that moves its bits, so that a trainer can tell an older stack.
_REVISION = 1
# Our CPU kernels give the same bits at any shape, so one small matmul tells them from others.
_SMALL_SHAPES = ((75, 530),)
_ANY_HEAD_DIM = 64


@dataclass(frozen=True)
class Backend:
    device: torch.device
    dtype: torch.dtype
    architecture: type[Architecture] | None
    head_dim: int
    # The weights' shapes, [out, in].
    shapes: tuple[tuple[int, int], ...]
    # The denoiser's flags.
    exact: bool = True
    eager: bool = False
    attention: str | None = None
    # Those that share each sequence, which changes no bit.
    ranks: Ranks = dataclasses.field(default=ONE_RANK, compare=False)

    @classmethod
    def of(
        cls,
        model: Any,
        architecture: type[Architecture] | None,
        device: torch.device,
        dtype: torch.dtype,
        **flags: Any,
    ) -> "Backend":
        head_dim = architecture.heads(model.config)[1] if architecture else _ANY_HEAD_DIM
        linears = [
            layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and "lora_" not in name
        ]
        shapes = sorted({(layer.out_features, layer.in_features) for layer in linears})
        return cls(device, dtype, architecture, head_dim, tuple(shapes), **flags)

    def as_served(self, numerics: Mapping[str, Any]) -> "Backend":
        """With the choices of the denoiser that a result describes."""
        attention = numerics["attention"] if self.device.type == "cuda" else None
        return dataclasses.replace(self, eager=numerics["kernels"] == "eager", attention=attention)

    @property
    def kernels(self) -> Kernels:
        return kernel_sets.choose(self.device, self.dtype, self.head_dim, self.exact, self.eager, self.attention)

    @property
    def depends_on_threads(self) -> bool:
        """Torch's CPU kernels round the last numbers of each thread's share in another way. Ours do not."""
        return self.device.type == "cpu" and not (self.architecture and self.kernels.batch_invariant)

    def ops(self, lora: Lora = ()) -> Ops:
        return Ops(self.kernels, self.device, self.dtype, lora, self.ranks)

    def describe(self) -> pb.Numerics:
        threads = torch.get_num_threads() if self.depends_on_threads else 0
        return pb.Numerics(
            exact=self.exact,
            dtype=str(self.dtype).removeprefix("torch."),
            device=self.device.type,
            kernels=self.kernels.name,
            attention=self.kernels.attention_name,
            threads=threads,
            digest=_digest(self, threads),
            fallbacks=self.kernels.fallbacks,  # after the digest, which probes every weight's shape
        )


@functools.cache
def _digest(backend: Backend, threads: int) -> str:
    kernels = backend.kernels
    shapes = _SMALL_SHAPES if backend.device.type == "cpu" else backend.shapes
    words = [str(_REVISION), probe.digest(kernels, backend.device, backend.dtype, backend.head_dim, shapes)]
    if backend.architecture is None:  # diffusers' code runs, on torch's kernels
        words.append(probe.digest(Kernels(), backend.device, backend.dtype, backend.head_dim, ()))
        words.append(importlib.metadata.version("diffusers"))
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:16]
