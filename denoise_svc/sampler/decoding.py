"""A finished group's latents on their way to pixels and sound, a piece at a time."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from flowtick.errors import Error
from flowtick.protocol.parameters import AUDIO

# A sample's images, each [channels, H, W] from -1 to 1, a few or none at a time.
Pieces = Iterator[Sequence[Tensor]]


class Decoding:
    def __init__(
        self, samples: Iterable[tuple[str, Tensor]], frames: int, begin: Callable[[str, Tensor], Pieces]
    ) -> None:
        """Each of `samples` is the name of a tensor of the result, and latents that become `frames` images of it.

        Under the name "audio", they become one waveform.
        """
        self._samples = deque(samples)
        self._frames = frames
        self._begin = begin
        self._pieces: Pieces | None = None
        self._counts = Counter(name for name, _ in self._samples)
        # By name, [images, H, W, channels]. Separate images would pin the VAE's freed memory between them.
        self.images: dict[str, Tensor] = {}
        self._filled: Counter[str] = Counter()
        self._made = 0
        # Those that held an image.
        self.pieces_made = 0
        # Of every image. It is read at the end, so that no image waits for the device.
        self._sum: Tensor | float = 0.0

    @property
    def finished(self) -> bool:
        return not self._samples

    def advance(self) -> None:
        name, latents = self._samples[0]
        self._pieces = self._pieces or self._begin(name, latents)
        piece = next(self._pieces)
        for image in piece:
            self._sum = self._sum + image.sum(dtype=torch.float32)
            self._keep(name, image.float() if name == AUDIO else to_pixels(image))
        self._made += len(piece)
        if len(piece):
            self.pieces_made += 1
        if self._made == self._each(name):
            self._samples.popleft()
            self._pieces = None
            self._made = 0

    def require_finite(self) -> None:
        if not math.isfinite(self._sum):
            raise Error("the VAE made NaN of this request's latents; check its inputs and the weights")

    def _each(self, name: str) -> int:
        return 1 if name == AUDIO else self._frames

    def _keep(self, name: str, pixels: Tensor) -> None:
        if name not in self.images:
            self.images[name] = pixels.new_empty(self._counts[name] * self._each(name), *pixels.shape)
        self.images[name][self._filled[name]] = pixels
        self._filled[name] += 1


def to_pixels(image: Tensor) -> Tensor:
    """[channels, H, W] from -1 to 1, as [H, W, channels] uint8."""
    return image.permute(1, 2, 0).float().mul(0.5).add_(0.5).clamp_(0, 1).mul_(255).round_().to(torch.uint8)
