"""kernels.c and product.c, built at start-up for this very processor. They take fp32."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from denoise_svc.layers.kernels.plain import Kernels
from denoise_svc.layers.linear import Linear

_C_FLAGS = ("-march=native", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fopenmp")
# product.c's UNROLL.
_INPUT_MULTIPLE = 4


class Blocking(NamedTuple):
    """The sizes that product.c describes."""

    vector: int
    panel: int
    depth: int
    block_columns: int


# By torch's name for the processor's vectors.
BLOCKINGS = {"AVX512": Blocking(16, 64, 512, 256), "AVX2": Blocking(8, 16, 512, 128)}


def _build(source: str, *flags: str) -> ctypes.CDLL:
    compiler = shlex.split(os.environ.get("CC", "cc"))
    return _library(*compiler, *_C_FLAGS, *flags, "-shared", "-fPIC", str(Path(__file__).with_name(source)))


@functools.cache
def _library(*command: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/library.so"
        subprocess.run([*command, "-o", built, "-lm"], check=True, capture_output=True, text=True)
        return ctypes.CDLL(built)


def _pointers(*tensors: Tensor | None) -> list[int | None]:
    if not all(tensor is None or tensor.is_contiguous() for tensor in tensors):
        raise ValueError("the C kernels take contiguous tensors")
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


class Product:
    """product.c for one width of vector."""

    def __init__(self, blocking: Blocking) -> None:
        self.blocking = blocking
        library = _build("product.c", "-O2", *(f"-D{name.upper()}={size}" for name, size in blocking._asdict().items()))
        self._scratch = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 3)(("scratch", library))
        arguments = [*[ctypes.c_void_p] * 5, *[ctypes.c_int64] * 6, ctypes.c_float]
        self._product = ctypes.CFUNCTYPE(None, *arguments)(("product", library))

    def __call__(self, x: Tensor, weights: Tensor, bias: Tensor | None, y: Tensor, scale: float | None) -> None:
        """Write y, or add `scale` times the product to it. The rows of x and y may be any distance apart."""
        if x.stride(1) != 1:
            x = x.contiguous()
        sizes = *x.shape, y.shape[1]
        floats = self._scratch(*sizes)
        scratch = x.new_empty(floats) if floats else None
        pointers = x.data_ptr(), *_pointers(weights, bias), y.data_ptr(), *_pointers(scratch)
        self._product(*pointers, *sizes, x.stride(0), y.stride(0), scale is not None, scale or 0.0)


class PanelLinear(Linear):
    """The weight is held in the order in which the product reads it, padded with zeros."""

    def __init__(self, weight: Tensor, bias: Tensor | None, product: Product) -> None:
        outputs, inputs = weight.shape
        padding = 0, -inputs % _INPUT_MULTIPLE, 0, -outputs % product.blocking.panel
        padded = F.pad(weight.detach(), padding) if any(padding) else weight.detach()
        super().__init__(padded.new_empty(padded.shape), bias, prepack=False)
        self._product = product
        self._outputs = outputs
        self._inputs = inputs
        self._padded_bias = None if bias is None else F.pad(bias.detach(), padding[2:])
        for panels, block in self._blocks(padded):
            panels.copy_(block)

    @property
    def packed(self) -> bool:
        return True

    def dense(self) -> Tensor:
        padded = torch.empty_like(self.weight)
        for panels, block in self._blocks(padded):
            block.copy_(panels)
        return padded[: self._outputs, : self._inputs]

    def forward(self, x: Tensor) -> Tensor:
        self._require(x, self._inputs)
        y = x.new_empty(*x.shape[:-1], self._outputs)
        self._product(x.reshape(-1, self._inputs), self.weight, self._padded_bias, y.view(-1, self._outputs), None)
        return y

    def accumulate(self, x: Tensor, y: Tensor, scale: float) -> None:
        self._require(x, self._inputs)
        self._require(y, self._outputs)
        if self._inputs <= self._product.blocking.depth and y.stride(1) == 1 and len(x) == len(y):
            self._product(x, self.weight, None, y, scale)
        else:
            y += self(x).mul_(scale)

    def _blocks(self, padded: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each block as [panels, depth, panel]: where we hold it, and its view of an [out, in] tensor."""
        blocking = self._product.blocking
        start = 0
        for columns in padded.split(blocking.block_columns):
            for block in columns.split(blocking.depth, 1):
                view = block.unflatten(0, (-1, blocking.panel)).transpose(1, 2)
                yield self.weight.view(-1)[start : start + view.numel()].view(view.shape), view
                start += view.numel()

    @staticmethod
    def _require(tensor: Tensor, width: int) -> None:
        """C would read past the end of anything else."""
        if tensor.shape[-1] != width or tensor.dtype != torch.float32 or not tensor.is_cpu:
            raise ValueError(f"the layer takes fp32 rows of {width}, not {tensor.dtype} {list(tensor.shape)}")


class NativeKernels(Kernels):
    name = "native"

    def __init__(self) -> None:
        self._library = _build("kernels.c", "-O3")
        for name, pointers, sizes in (
            ("modulate", 7, 3),
            ("norm_rope_scatter", 5, 4),
            ("gelu", 1, 1),
            ("normalize", 3, 2),
        ):
            function = getattr(self._library, name)
            function.argtypes = [ctypes.c_void_p] * pointers + [ctypes.c_int64] * sizes
            function.restype = None
        blocking = BLOCKINGS.get(torch.backends.cpu.get_cpu_capability())
        self.product = Product(blocking) if blocking else None

    def linear(self, weight: Tensor, bias: Tensor | None, on_cpu: bool) -> Linear:
        if self.product and on_cpu and weight.dtype == torch.float32:
            return PanelLinear(weight, bias, self.product)
        return super().linear(weight, bias, on_cpu)

    def modulate(
        self, stream: Tensor, update: Tensor | None, gate: Tensor | None, shift: Tensor, scale: Tensor, rows: Tensor
    ) -> Tensor:
        out = torch.empty_like(stream)
        columns = None if gate is None else gate.data_ptr(), shift.data_ptr(), scale.data_ptr()
        pointers = *_pointers(stream, update), *columns, *_pointers(rows, out)
        self._library.modulate(*pointers, shift.stride(0), *stream.shape)
        return out

    def norm_rope_scatter(self, qkv: Tensor, norms: Tensor, rope: Tensor, slots: Tensor, joint: Tensor) -> None:
        sizes = joint.shape[1], len(qkv), *qkv.shape[2:]
        self._library.norm_rope_scatter(*_pointers(qkv, norms, rope, slots, joint), *sizes)

    def gelu(self, x: Tensor, lengths: list[int]) -> None:
        self._library.gelu(*_pointers(x), x.numel())

    def normalize(self, pixels: Tensor, gain: Tensor) -> Tensor:
        pixels = pixels.contiguous()
        out = torch.empty_like(pixels)
        self._library.normalize(*_pointers(pixels, gain, out), pixels.numel() // len(gain), len(gain))
        return out
