"""What a forward pass computes with: a device, a dtype and kernels. The operations with weights are in `layers.py`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowtick.device.placement import upload
from flowtick.nn import gradients
from flowtick.nn.kernels import Kernels, Spans
from flowtick.nn.ulysses import ONE_RANK, Ranks


@dataclass(frozen=True)
class Ops:
    """Activations are [tokens, width]. A table is [rows, width], and `rows` holds each token's row of it."""

    kernels: Kernels
    device: torch.device
    dtype: torch.dtype
    # Those that share each sequence, which changes no bit.
    ranks: Ranks = ONE_RANK

    # Each of the next four runs some hundred times in a pass, so without gradients it calls its kernel directly.

    def norm(
        self, x: Tensor, scale: Any, shift: Any, rows: Tensor | None, centred: bool, offset: float, epsilon: float
    ) -> Tensor:
        if not torch.is_grad_enabled():
            return self.kernels.norm(x, scale, shift, rows, centred=centred, offset=offset, epsilon=epsilon)
        return gradients.call(
            self.kernels, "norm", x, scale, shift, rows, centred=centred, offset=offset, epsilon=epsilon
        )

    def add_gated(self, x: Tensor, update: Tensor, rows: Tensor, gate: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return self.kernels.add_gated(x, update, gate, rows)
        return gradients.call(self.kernels, "add_gated", x, update, gate, rows)

    def activate(self, kind: str, x: Tensor, multiplier: Tensor | None = None) -> Tensor:
        """`kind` is "gelu_tanh", "silu", "gelu", "tanh" or "sigmoid"."""
        if not torch.is_grad_enabled():
            return self.kernels.activate(x, multiplier, kind=kind)
        return gradients.call(self.kernels, "activate", x, multiplier, kind=kind)

    def rotate(
        self, x: Tensor, weight: Tensor | None, epsilon: float, rope: Tensor | None, out: Any = None, slots: Any = None
    ) -> Tensor:
        """[tokens, heads, head_dim] under the RMS norm of each head, if it has a weight, and then RoPE.

        With `out`, the tokens are written to its rows `slots`.
        """
        if not torch.is_grad_enabled():
            return self.kernels.rotate(x, weight, rope, epsilon=epsilon, out=out, slots=slots)
        return gradients.call(self.kernels, "rotate", x, weight, rope, epsilon=epsilon, out=out, slots=slots)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, queries: Spans, keys: Spans, causal: bool = False
    ) -> Tensor:
        return gradients.call(self.kernels, "attention", query, key, value, queries=queries, keys=keys, causal=causal)

    def clip(self, x: Tensor) -> Tensor:
        """Keep fp16 from overflowing, where diffusers does."""
        return x.clip(-65504, 65504) if x.dtype == torch.float16 else x

    def upload(self, array: np.ndarray) -> Tensor:
        return upload(torch.from_numpy(array), self.device)
