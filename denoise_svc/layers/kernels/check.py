"""Runs a kernel beside the plain one on random inputs of a model's own sizes, and raises if they differ."""

import torch
from torch import Tensor

from denoise_svc.layers.kernels.plain import Kernels
from denoise_svc.layers.linear import Linear
from flowtick.errors import Error

_PLAIN = Kernels()
_TOKENS = 5
# Of a row's length. In bf16 a sum in another order moves a few numbers by one place, which is up to 2⁻⁷ of them.
_TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2}


class Inputs:
    """Random tensors, which leave torch's own generator alone."""

    def __init__(self, device: torch.device, dtype: torch.dtype, seed: int = 0) -> None:
        self.device = device
        self.dtype = dtype
        self._generator = torch.Generator().manual_seed(seed)

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.device, self.dtype)

    def indexes(self, *values: int) -> Tensor:
        return torch.tensor(values, device=self.device)


def require_close(name: str, found: Tensor, expected: Tensor, remedy: str = "start with --eager") -> None:
    """Row by row, so that one wrong row among many shows."""
    distance = (found.float() - expected.float()).norm(dim=-1)
    error = float((distance / expected.float().norm(dim=-1).clamp_min(1e-6)).max())
    if not error <= _TOLERANCES[found.dtype]:
        raise Error(f"the kernel {name} is {error:.2g} away from plain PyTorch on {found.device}; {remedy}")


def modulate(kernels: Kernels, random: Inputs, width: int) -> None:
    gate, shift, scale = random(3, 3, width).unbind(1)
    rows = random.indexes(2, 0, 1, 1, 2)
    for update, its_gate in ((None, None), (random(_TOKENS, width), gate)):
        stream = random(_TOKENS, width) + 1
        plain_stream = stream.clone()
        found = kernels.modulate(stream, update, its_gate, shift, scale, rows)
        require_close("modulate", found, _PLAIN.modulate(plain_stream, update, its_gate, shift, scale, rows))
        require_close("modulate", stream, plain_stream)


def norm_rope_scatter(kernels: Kernels, random: Inputs, heads: int, head_dim: int) -> None:
    rope = random(_TOKENS, head_dim // 2, 2).float()
    arguments = 3 * random(_TOKENS, 3, heads, head_dim), random(2, head_dim), rope, random.indexes(6, 0, 3, 4, 1)
    found = random(3, _TOKENS + 2, heads, head_dim)
    expected = found.clone()
    kernels.norm_rope_scatter(*arguments, found)
    _PLAIN.norm_rope_scatter(*arguments, expected)
    require_close("norm_rope_scatter", found, expected)


def accumulate_gelu(kernels: Kernels, random: Inputs, rank: int, width: int) -> None:
    tokens = 70  # more than a tile
    linear = Linear(random(width, rank) / rank**0.5, prepack=False)
    x = random(tokens, rank)
    found = random(tokens + 1, width)
    expected = found.clone()
    kernels.accumulate_gelu(linear, x, found[:tokens], 0.7, [tokens])
    _PLAIN.accumulate_gelu(linear, x, expected[:tokens], 0.7, [tokens])
    require_close("accumulate_gelu", found, expected)


def normalize(kernels: Kernels, random: Inputs, channels: int) -> None:
    pixels = random(7, 11, channels)
    pixels[0, 0] = 0
    gain = random(channels)
    require_close("normalize", kernels.normalize(pixels, gain), _PLAIN.normalize(pixels, gain))
