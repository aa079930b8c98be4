"""The kernels in plain PyTorch, which say what the other forms must compute."""

import torch
import torch.nn.functional as F
from torch import Tensor

from denoise_svc.layers.linear import Linear

_EPSILON = 1e-6


class Kernels:
    """Plain PyTorch, rounding where diffusers does."""

    name = "eager"

    def linear(self, weight: Tensor, bias: Tensor | None, on_cpu: bool) -> Linear:
        """A layer. Its weights may be on the host, and still not be used there."""
        return Linear(weight, bias, prepack=on_cpu)

    def modulate(
        self, stream: Tensor, update: Tensor | None, gate: Tensor | None, shift: Tensor, scale: Tensor, rows: Tensor
    ) -> Tensor:
        """Add the gated update to the stream, in place; return its layer norm, scaled and shifted.

        stream, update: [tokens, width]. gate, shift, scale: [timesteps, width], of which `rows` picks each token's.
        """
        if update is not None and gate is not None:
            stream += gate[rows] * update
        return F.layer_norm(stream, stream.shape[1:], eps=_EPSILON) * (1 + scale)[rows] + shift[rows]

    def norm_rope_scatter(self, qkv: Tensor, norms: Tensor, rope: Tensor, slots: Tensor, joint: Tensor) -> None:
        """Normalise and rotate the queries and keys, and write them with the values to rows `slots` of `joint`.

        qkv: [tokens, 3, heads, head_dim]. joint: [3, more tokens, heads, head_dim].
        norms: [2, head_dim]. rope: [tokens, head_dim / 2, (cos, sin)].
        """
        x = qkv[:, :2].float()
        x = (x * (x.square().mean(-1, keepdim=True) + _EPSILON).rsqrt()).to(qkv.dtype) * norms[:, None]
        a, b = x.float().unflatten(-1, (-1, 2)).unbind(-1)
        cos, sin = rope[:, None, None].unbind(-1)
        turned = torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2)
        joint.index_copy_(1, slots, torch.cat((turned.to(qkv.dtype), qkv[:, 2:]), 1).transpose(0, 1))

    def gelu(self, x: Tensor, lengths: list[int]) -> None:
        """The tanh form, in place, on sequences of these lengths."""
        # On a CPU, torch rounds a tensor's last few numbers another way: each sequence gets its own call.
        for rows in x.split(lengths) if x.is_cpu else (x,):
            torch.ops.aten.gelu_(rows, approximate="tanh")

    def accumulate_gelu(self, linear: Linear, x: Tensor, y: Tensor, scale: float, lengths: list[int]) -> None:
        """`y = gelu(y + scale * linear(x))`, in place: a LoRA's up product, and the activation after it."""
        linear.accumulate(x, y, scale)
        self.gelu(y, lengths)

    def normalize(self, pixels: Tensor, gain: Tensor) -> Tensor:
        """The VAE's norm: [height, width, channels] to unit length, times `gain`."""
        return (F.normalize(pixels.float(), dim=-1) * gain).to(pixels.dtype)
