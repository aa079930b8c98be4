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

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None = None, prepack: bool = True) -> None:
        super().__init__()
        prepack = prepack and prepacks(weight)
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS) if prepack else weight
        self.bias = bias

    def dense(self) -> torch.Tensor:
        """The weight as [out, in]."""
        return self.weight.to_dense()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "Linear":
        """Follow `Module.to`, which prepacked weights, always on the host, do not survive."""
        if not self.weight.is_mkldnn:
            self.weight = fn(self.weight)
            self.bias = None if self.bias is None else fn(self.bias)
        return self

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """[..., in] to [..., out]."""
        if not self.weight.is_mkldnn:
            bias = None if self.bias is None else self.bias.to(x.device, non_blocking=True)
            return F.linear(x, self.weight.to(x.device, non_blocking=True), bias)
        if x.numel() == x.shape[-1]:
            # One row alone takes a matrix-vector kernel, which sums long rows in another order.
            return self.forward(x.reshape(1, -1).repeat(2, 1))[0].reshape(*x.shape[:-1], -1)
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")
