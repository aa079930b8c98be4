"""The int8 kernels for a CPU: the fastest integer matmul that is right here, between two passes in C."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from flowtick.nn.kernels import compiling, int8
from flowtick.nn.kernels.int8 import Addend, Int8Kernels, Quantized
from flowtick.nn.kernels.native import BLOCKINGS, Matmul, NativeKernels
from flowtick.nn.kernels.pointers import as_rows, dense, function, pointers, require

IntegerMatmul = Callable[[Tensor, Tensor], Tensor]
_LIBRARY_FROM = 16


class NativeInt8Kernels(Int8Kernels):
    floats: NativeKernels

    def __init__(self, floats: NativeKernels, sums: str | None = None) -> None:
        """`sums` names one of `integer_matmuls`."""
        super().__init__(floats)
        self.integer_matmul = integer_matmuls()[sums or next(iter(integer_matmuls()))]
        self._quantize = {}
        self._finish = {}
        for dtype in floats.dtypes:
            library = compiling.load("int8.c", *floats.blocking.flags(dtype))
            self._quantize[dtype] = function(library, "quantize", pointers=4, sizes=4, reals=2)
            self._finish[dtype] = function(library, "finish", pointers=7, sizes=6, reals=1)

    def round_rows(self, x: Tensor, factors: Tensor | None, group: int) -> Quantized:
        require(factors, x.shape[1:])
        x = as_rows(x, self.floats.common_dtype(x))
        factors = dense(factors)
        out = Quantized(x.new_empty(x.shape, dtype=torch.int8), x.new_empty(len(x), dtype=torch.float32))
        sizes = x.stride(0), *x.shape, group
        self._quantize[x.dtype](*pointers(x, factors, *out), *sizes, int8.step(group), int8.LEAST_MAGNITUDE)
        return out

    def matmul(
        self, x: Quantized, weight: Quantized, bias: Tensor | None, lora: Addend | None, dtype: torch.dtype
    ) -> Tensor:
        return self._multiply(x, weight.integers, weight.scales, bias, 1, lora, dtype)

    def matmul_back(self, x: Quantized, weight: Tensor, group: int, lora: Addend | None, dtype: torch.dtype) -> Tensor:
        return self._multiply(x, weight, None, None, group, lora, dtype)

    def _multiply(
        self,
        x: Quantized,
        weight: Tensor,
        scales: Tensor | None,
        bias: Tensor | None,
        group: int,
        lora: Addend | None,
        dtype: torch.dtype,
    ) -> Tensor:
        rows, outputs = len(x.integers), len(weight)
        if lora and lora.hidden.shape[1] > self.floats.blocking.depth:
            y = self._multiply(x, weight, scales, bias, group, None, torch.float32)
            return self.floats.matmul(lora.hidden, lora.up, scale=lora.scaling, into=y).to(dtype)
        for vector in (scales, bias):
            require(vector, (outputs,))
        out = torch.empty(rows, outputs, dtype=dtype if dtype in self._finish else torch.float32)
        hidden = up = None
        of_lora = 0, 0, 0, 1.0
        if lora:
            require(lora.hidden, (rows, lora.up.shape[1]))
            require(lora.up, (outputs, lora.up.shape[1]))
            hidden = dense(lora.hidden, out.dtype)
            up = lora.up.to(out.dtype) if 1 in lora.up.stride() else dense(lora.up, out.dtype)
            of_lora = up.shape[1], up.stride(0), up.stride(1), lora.scaling
        tensors = self.integer_matmul(x.integers, weight), x.scales, dense(scales), dense(bias), hidden, up, out
        self._finish[out.dtype](*pointers(*tensors), rows, outputs, group, *of_lora)
        return out.to(dtype)


@functools.cache
def integer_matmuls() -> dict[str, IntegerMatmul]:
    """Those that this processor has and that are right on it, from the fastest."""
    offered: dict[str, IntegerMatmul] = {}
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX512" and torch.cpu._is_vnni_supported() and torch.backends.mkldnn.enabled:
        offered["library"] = _library_matmul
    if capability in ("AVX512", "AVX2"):
        offered["avx2"] = _avx2_matmul
    offered["plain"] = int8.integer_matmul
    return {name: matmul for name, matmul in offered.items() if name != "library" or _is_right(matmul)}


def _library_matmul(left: Tensor, right: Tensor) -> Tensor:
    """oneDNN's, which uses AMX too. It misreads a matrix of one column, and gains nothing on a small one."""
    if min(*left.shape, len(right)) < _LIBRARY_FROM:
        return _avx2_matmul(left, right)
    return torch._int_mm(left, right.T)


def _avx2_matmul(left: Tensor, right: Tensor) -> Tensor:
    sums = left.new_empty(len(left), len(right), dtype=torch.int32)
    _avx2_build()(left, right, None, 1.0, sums, add=False)
    return sums


@functools.cache
def _avx2_build() -> Matmul:
    return Matmul(compiling.load("matmul.c", *BLOCKINGS["AVX2"].flags(torch.int8)))


def _is_right(matmul: IntegerMatmul) -> bool:
    """Held to an older instruction set, oneDNN sums pairs in 16 bits, which saturate at these magnitudes."""
    left = torch.tensor([127, -127, 126], dtype=torch.int8).repeat_interleave(11)[:, None].repeat(1, 2048)
    expected = left.long() @ left.long().T
    return all(torch.equal(matmul(left, right).long(), expected) for right in (left, left.T.contiguous().T))
