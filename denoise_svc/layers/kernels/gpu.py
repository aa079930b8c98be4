"""Launches the Triton kernels. Each build of one is checked against the plain form before its first use."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from denoise_svc.layers.kernels import check, triton_source
from denoise_svc.layers.kernels.plain import Kernels
from denoise_svc.layers.linear import Linear

# Numbers for each warp: two loads of 16 bytes for each thread, in bf16.
_WARP_NUMBERS = 512
_PIXEL_BLOCK_NUMBERS = 2048
_TILE_TOKENS = 64
_TILE_WIDTH = 128
# A new one for each check: an output that a kernel leaves unwritten may hold an earlier check's right answer.
_SEEDS = itertools.count()


class TritonKernels(Kernels):
    name = "triton"

    def __init__(self) -> None:
        self._checked: set[tuple[object, ...]] = set()

    def modulate(
        self, stream: Tensor, update: Tensor | None, gate: Tensor | None, shift: Tensor, scale: Tensor, rows: Tensor
    ) -> Tensor:
        tokens, width = stream.shape
        self.check_once(check.modulate, stream, width)
        _require_contiguous(stream, update, rows)
        out = torch.empty_like(stream)
        block = next_power_of_2(width)
        arguments = stream, update, gate, shift, scale, rows, out, shift.stride(0)
        self.launch(triton_source.modulate, tokens, *arguments, WIDTH=width, BLOCK=block, num_warps=_warps(block))
        return out

    def norm_rope_scatter(self, qkv: Tensor, norms: Tensor, rope: Tensor, slots: Tensor, joint: Tensor) -> None:
        tokens, _, heads, head_dim = qkv.shape
        self.check_once(check.norm_rope_scatter, qkv, heads, head_dim)
        _require_contiguous(qkv, norms, rope, slots, joint)
        block_heads = next_power_of_2(heads)
        block_dim = next_power_of_2(head_dim)
        self.launch(
            triton_source.norm_rope_scatter,
            3 * tokens,
            *(qkv, norms, rope, slots, joint, joint.shape[1]),
            HEADS=heads,
            HEAD_DIM=head_dim,
            BLOCK_HEADS=block_heads,
            BLOCK_DIM=block_dim,
            num_warps=_warps(block_heads * block_dim),
        )

    def accumulate_gelu(self, linear: Linear, x: Tensor, y: Tensor, scale: float, lengths: list[int]) -> None:
        width, rank = linear.weight.shape
        self.check_once(check.accumulate_gelu, x, rank, width)
        _require_contiguous(x, linear.weight, y)
        self.launch(
            triton_source.accumulate_gelu,
            cdiv(len(y), _TILE_TOKENS) * cdiv(width, _TILE_WIDTH),
            *(x, linear.weight, y, float(scale), len(y)),
            RANK=rank,
            WIDTH=width,
            BLOCK_TOKENS=_TILE_TOKENS,
            BLOCK_RANK=min(max(next_power_of_2(rank), 16), 64),
            BLOCK_WIDTH=_TILE_WIDTH,
            num_warps=8,
            num_stages=1,
        )

    def normalize(self, pixels: Tensor, gain: Tensor) -> Tensor:
        channels = len(gain)
        self.check_once(check.normalize, pixels, channels)
        pixels = pixels.contiguous()
        out = torch.empty_like(pixels)
        count = pixels.numel() // channels
        block_channels = next_power_of_2(channels)
        block_pixels = max(_PIXEL_BLOCK_NUMBERS // block_channels, 1)
        self.launch(
            triton_source.normalize,
            cdiv(count, block_pixels),
            *(pixels, gain, out, count),
            CHANNELS=channels,
            BLOCK_PIXELS=block_pixels,
            BLOCK_CHANNELS=block_channels,
            num_warps=_warps(block_pixels * block_channels),
        )
        return out

    def launch(self, kernel: Any, programs: int, *arguments: object, **constants: int) -> None:
        # A multiply and an add that are fused would round in another place than the plain form's.
        kernel[(programs,)](*arguments, **constants, enable_fp_fusion=False)

    def check_once(self, test: Callable[..., None], like: Tensor, *sizes: int) -> None:
        """Warm-up reaches every build but that for a LoRA's rank, which its first request does."""
        key = test, like.dtype, *sizes
        if key in self._checked:
            return
        self._checked.add(key)  # first, since the test calls the kernel
        try:
            test(self, check.Inputs(like.device, like.dtype, next(_SEEDS)), *sizes)
        except BaseException:
            self._checked.remove(key)
            raise


def _warps(numbers: int) -> int:
    return min(max(numbers // _WARP_NUMBERS, 1), 16)


def _require_contiguous(*tensors: Tensor | None) -> None:
    if not all(tensor is None or tensor.is_contiguous() for tensor in tensors):
        raise ValueError("the Triton kernels take contiguous tensors")
