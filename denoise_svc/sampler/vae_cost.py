"""What decoding costs in a tick's tokens and in memory, so that both are counted before a request starts.

The VAE decodes one tiny sample at start-up while its convolutions are watched. Their work and their tensors grow with
the pixels, so that one sample gives the cost at any size.
"""

import contextlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

# Norms and activations move memory and multiply little. Each number that a convolution writes counts as so many.
_MULTIPLIES_PER_NUMBER = 200
# At its peak, a VAE holds this many times the input and output of its largest convolution.
_PEAK_COPIES = 3.6
# On a CPU, torch unfolds the input of a 3D convolution that has so few channels.
_FEW_CHANNELS = 16
# A token goes through about a third of a transformer's weights: the rest are the other stream's, and modulation.
_WEIGHTS_PER_MULTIPLY = 3
# A pixel in fp32, and its copy on the way to uint8.
_PIXEL_BYTES = 24
_FRAMES_PER_PIECE = 4


@dataclass(frozen=True)
class VaeCost:
    """The fields are for each pixel of a frame, in the largest piece that `decode_frames` yields."""

    tokens_per_pixel: float = 0.0
    working_per_pixel: float = 0.0
    caches_per_pixel: float = 0.0
    # Frames of more pixels than `tile_above` are decoded `tile_pixels` at a time.
    tile_above: int | None = None
    tile_pixels: int = 0
    # For a VAE whose every piece works on the whole clip: how many pieces it takes. The fields are then for each pixel
    # of all the frames.
    whole_pieces: int = 0

    @classmethod
    def measure(
        cls,
        vae: Any,
        pieces: Iterable[Any],
        pixels: int,
        transformer_parameters: int,
        tile_above: int | None = None,
        whole: bool = False,
    ) -> "VaeCost":
        """`pieces` decodes frames of that many pixels as it is read."""
        watches = [_Watch()]

        def watch(convolution: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            watches[-1].add(convolution, inputs[0], output)

        with contextlib.ExitStack() as hooks:
            for module in vae.modules():
                if isinstance(module, nn.modules.conv._ConvNd):
                    hooks.enter_context(module.register_forward_hook(watch))
            for _ in pieces:
                watches.append(_Watch())
        multiplies_per_token = max(transformer_parameters / _WEIGHTS_PER_MULTIPLY, 1)
        # diffusers' video VAEs and its image VAEs name the side of a tile differently.
        tile_side = getattr(vae, "tile_sample_min_height", 0) or getattr(vae, "tile_sample_min_size", 0)
        return cls(
            tokens_per_pixel=max(piece.multiplies for piece in watches) / multiplies_per_token / pixels,
            working_per_pixel=max(piece.peak_bytes for piece in watches) / pixels,
            caches_per_pixel=max(piece.cache_bytes for piece in watches) / pixels,
            tile_above=tile_above if tile_side else None,
            tile_pixels=tile_side**2,
            whole_pieces=(len(watches) - 1) * whole,
        )

    def tokens(self, pixels: int, frames: int = 1) -> int:
        """What one piece costs of a tick's budget."""
        return max(math.ceil(self.tokens_per_pixel * pixels * (frames if self.whole_pieces else 1)), 1)

    def held_bytes(self, pixels: int, frames: int) -> int:
        """What a sample holds from one piece to the next: a causal VAE's caches, and its last piece or its tiles."""
        if self.whole_pieces:  # a layer's output; or at the end, the frames
            return math.ceil(max(self.working_per_pixel / _PEAK_COPIES, _PIXEL_BYTES) * pixels * frames)
        if frames == 1:
            return 0
        in_floats = 2 * frames if self._is_tiled(pixels) else _FRAMES_PER_PIECE
        return in_floats * _PIXEL_BYTES * pixels + math.ceil(self.caches_per_pixel * self._at_once(pixels))

    def working_bytes(self, pixels: int, frames: int) -> int:
        """What a piece takes beyond that, while it is decoded."""
        per_pixel = self.working_per_pixel
        if self.whole_pieces:
            return math.ceil(per_pixel * self._at_once(pixels) * frames)
        if frames == 1:
            per_pixel += self.caches_per_pixel
        return math.ceil(per_pixel * self._at_once(pixels)) + _PIXEL_BYTES * pixels

    def _is_tiled(self, pixels: int) -> bool:
        return self.tile_above is not None and pixels > self.tile_above

    def _at_once(self, pixels: int) -> int:
        return min(pixels, self.tile_pixels) if self._is_tiled(pixels) else pixels


@dataclass
class _Watch:
    multiplies: int = 0
    peak_bytes: float = 0
    cache_bytes: int = 0

    def add(self, convolution: Any, given: Tensor, output: Tensor) -> None:
        self.multiplies += output.numel() * (math.prod(convolution.weight.shape[1:]) + _MULTIPLIES_PER_NUMBER)
        around = _PEAK_COPIES * (given.nbytes + output.nbytes)
        self.peak_bytes = max(self.peak_bytes, around)
        if given.ndim == 5:  # [batch, channels, frames, H, W]
            earlier_frames = convolution.kernel_size[0] - 1
            self.cache_bytes += earlier_frames * given.nbytes // given.shape[2]
            if given.is_cpu and convolution.in_channels <= _FEW_CHANNELS:
                unfolded = given.nbytes * math.prod(convolution.kernel_size)
                self.peak_bytes = max(self.peak_bytes, around + unfolded)
