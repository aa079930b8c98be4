"""A linear layer whose result for a row does not depend on the rows beside it (on a CPU, in fp32)."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

# The row count for which oneDNN lays the weights out; any count runs.
_TYPICAL_ROWS = 256


def prepacks(weight: torch.Tensor) -> bool:
    return weight.device.type == "cpu" and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()


class Linear(torch.nn.Module):
    """`F.linear` picks its kernel by the number of rows, and so changes their bits; oneDNN's prepacked one does not.

    Weights may live on another device than the input, and are then copied for each call.
    """

    weight: torch.Tensor
    bias: torch.Tensor | None

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None = None, prepack: bool = True) -> None:
        super().__init__()
        if prepack and prepacks(weight):
            weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
        self.register_buffer("weight", weight.detach())
        self.register_buffer("bias", None if bias is None else bias.detach())

    @property
    def packed(self) -> bool:
        """Whether the weight is in a layout of the product's own, and so cannot be written in place."""
        return self.weight.is_mkldnn

    def dense(self) -> torch.Tensor:
        """The weight as [out, in]."""
        return self.weight.to_dense()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "Linear":
        """Follow `Module.to`, which packed weights, always on the host, do not survive."""
        return self if self.packed else super()._apply(fn, recurse)

    def accumulate(self, x: torch.Tensor, y: torch.Tensor, scale: float) -> None:
        """`y += scale * self(x)`, for a layer without a bias. Both are 2-D, and may be columns of wider tensors."""
        if x.is_cpu:
            y += self(x).mul_(scale)
        else:
            y.addmm_(x, self.weight.T, alpha=scale)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """[..., in] to [..., out]."""
        if not self.weight.is_mkldnn:
            bias = None if self.bias is None else self.bias.to(x.device, non_blocking=True)
            return F.linear(x, self.weight.to(x.device, non_blocking=True), bias)
        if x.numel() == x.shape[-1]:
            # One row alone takes a matrix-vector kernel, which sums long rows in another order.
            return self.forward(x.reshape(1, -1).repeat(2, 1))[0].reshape(*x.shape[:-1], -1)
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
