"""Rotated W8A8 in plain PyTorch, after ConvRot (arXiv:2512.03673). The other forms give these very bits.

The sums are of integers, so they are the same in any order: in any batch, and with any tiling.
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:
    from flowtick.nn.kernels.plain import Kernels

LARGEST_GROUP = 256
# A row of zeros is scaled as if this were its largest magnitude.
LEAST_MAGNITUDE = 2.0**-100
# So many products of two integers have a sum that fp32 holds exactly, and MOST_INPUTS one that int32 does.
_EXACT_IN_FP32 = 1024
MOST_INPUTS = 2**31 // 127**2
# A weight's gradient sums over tokens: so many at a time, padded to a multiple that has a useful rotation.
_GRADIENT_TOKENS = 8192
_TOKEN_MULTIPLE = 64


class Quantized(NamedTuple):
    """A matrix whose row i is about `integers[i] * scales[i]`."""

    integers: Tensor  # int8, never −128
    scales: Tensor  # fp32


class Addend(NamedTuple):
    """A LoRA's part of a result: `scaling * hidden @ up.T`."""

    hidden: Tensor
    up: Tensor
    scaling: float


def group_size(width: int) -> int:
    """The largest power of 4 that divides the width, up to 256."""
    group = LARGEST_GROUP
    while width % group:
        group //= 4
    return group


def step(group: int) -> float:
    """A row's scale, as a share of its largest magnitude. It also divides by the root that `rotate` leaves out."""
    return 1 / (127 * group**0.5)


def rotate(x: Tensor, group: int) -> Tensor:
    """Each group of an fp32 matrix's columns times a regular Hadamard matrix, by additions in a fixed order.

    It spreads an outlier over its group. It is a Kronecker power of the 4×4 matrix of ones with −1 on its diagonal.
    ConvRot's has the rows in reverse, which changes no sum, and would move numbers between a GPU's threads.
    """
    stride = group // 4
    while stride:
        quarters = x.unflatten(1, (-1, 4, stride))
        a, b, c, d = quarters.split(1, 2)
        x = ((a + b) + (c + d) - 2 * quarters).flatten(1)
        stride //= 4
    return x


def integer_matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T` in int32, on any device."""
    sums = torch.zeros(len(left), len(right), dtype=torch.int32, device=left.device)
    for ours, theirs in zip(left.split(_EXACT_IN_FP32, 1), right.split(_EXACT_IN_FP32, 1), strict=True):
        sums += torch.mm(ours.float(), theirs.float().T).int()
    return sums


class Int8Kernels:
    def __init__(self, floats: "Kernels") -> None:
        self.floats = floats

    def quantize_input(self, x: Tensor) -> Quantized:
        """Once for all the layers that read it, as q, k and v do. Our passes change no activation in place."""
        attributes = vars(x)
        if "quantized" not in attributes:
            attributes["quantized"] = self.quantize(x)
        return attributes["quantized"]

    def quantize(self, x: Tensor) -> Quantized:
        """Activations or a weight, rotated along the axis that the matmul sums."""
        return self.round_rows(x, None, group_size(x.shape[1]))

    def round_rows(self, x: Tensor, factors: Tensor | None, group: int) -> Quantized:
        """Its columns times `factors`, rotated, and rounded to the nearest. A row with NaN has that as its scale."""
        x = x.detach().float()
        rotated = rotate(x if factors is None else x * factors, group)
        largest = rotated.abs().amax(1).clamp_min(LEAST_MAGNITUDE)
        inverse = torch.full_like(largest, 127) / largest  # `127 / largest` would multiply by a reciprocal
        return Quantized((rotated * inverse[:, None]).round().to(torch.int8), largest * step(group))

    def matmul(
        self, x: Quantized, weight: Quantized, bias: Tensor | None, lora: Addend | None, dtype: torch.dtype
    ) -> Tensor:
        """The sums, times the row's scale, times the column's, plus the bias, plus the LoRA; and then rounded."""
        y = integer_matmul(x.integers, weight.integers).float() * x.scales[:, None] * weight.scales
        if bias is not None:
            y = y + bias
        return self._with_lora(y, lora).to(dtype)

    def input_gradient(self, gradient: Tensor, weight: Quantized, lora: Addend | None) -> Tensor:
        """The weight's scales lie along the summed axis here, so they are folded into the gradient."""
        rounded = self.round_rows(gradient, weight.scales, 1)
        group = group_size(weight.integers.shape[1])
        scaled = Quantized(rounded.integers, rounded.scales * group**-0.5)
        return self.matmul_back(scaled, weight.integers.T, group, lora, gradient.dtype)

    def matmul_back(self, x: Quantized, weight: Tensor, group: int, lora: Addend | None, dtype: torch.dtype) -> Tensor:
        """The sums, times the row's scale, rotated, plus the LoRA."""
        y = rotate(integer_matmul(x.integers, weight).float() * x.scales[:, None], group)
        return self._with_lora(y, lora).to(dtype)

    def weight_gradient(self, gradient: Tensor, x: Tensor) -> Tensor:
        """`gradient.T @ x`, with both rotated along the tokens."""
        total = None
        dtype = x.dtype if len(x) <= _GRADIENT_TOKENS else torch.float32
        for pair in zip(gradient.split(_GRADIENT_TOKENS), x.split(_GRADIENT_TOKENS), strict=True):
            padding = 0, 0, 0, -len(pair[0]) % _TOKEN_MULTIPLE or _TOKEN_MULTIPLE * (not len(x))
            left, right = (self.quantize(F.pad(matrix, padding).T.contiguous()) for matrix in pair)
            part = self.matmul(left, right, None, None, dtype)
            total = part if total is None else total.add_(part)
        assert total is not None
        return total.to(x.dtype)

    def _with_lora(self, y: Tensor, lora: Addend | None) -> Tensor:
        if lora is None:
            return y
        hidden = lora.hidden * lora.scaling
        return self.floats.matmul(hidden.float(), lora.up.float().contiguous(), into=y)
