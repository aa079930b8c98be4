"""From noisy pixels to tokens, and from the decoder's output to clean pixels. The model has no VAE."""

import math

import torch

from denoise_svc.pipelines.sensenova_u1.transformer import linear
from flowtick.sensenova import Source


def pack(image: torch.Tensor, side: int) -> torch.Tensor:
    """[3, H, W] to latents of [tokens, side × side × 3]."""
    cells = image.unflatten(2, (-1, side)).unflatten(1, (-1, side))
    return cells.permute(1, 3, 2, 4, 0).reshape(-1, side * side * 3)


def unpack(latents: torch.Tensor, rows: int, side: int) -> torch.Tensor:
    """Latents to [H, W, 3]."""
    return latents.reshape(rows, -1, side, side, 3).transpose(1, 2).reshape(rows * side, -1, 3)


def to_bytes(image: torch.Tensor) -> torch.Tensor:
    return ((image * 0.5 + 0.5).clamp(0, 1) * 255).round().to(torch.uint8)


class Perceptron(torch.nn.Module):
    def __init__(self, source: Source, module: str, activation: torch.nn.Module) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(linear(source, f"{module}.0"), activation, linear(source, f"{module}.2"))


class ScalarEmbedding(Perceptron):
    def __init__(self, source: Source, module: str) -> None:
        super().__init__(source, f"fm_modules.{module}.mlp", torch.nn.SiLU())
        self.placement = source.placement

    def forward(self, value: float) -> torch.Tensor:
        """[width]."""
        angles = value * torch.exp(-math.log(10000) * torch.arange(128) / 128)
        waves = torch.cat([angles.cos(), angles.sin()]).to(self.placement.dtype)
        return self.layers(self.placement.upload(waves))


class TokenHead(Perceptron):
    """U1's head: each token predicts its own pixels."""

    def __init__(self, source: Source) -> None:
        super().__init__(source, "fm_modules.fm_head", torch.nn.GELU())

    def forward(self, hidden: torch.Tensor, rows: int) -> torch.Tensor:
        return self.layers(hidden)


class ConvolutionHead(torch.nn.Module):
    """U1.5's head: convolutions that reach across the tokens' borders."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.side = source.token_side
        self.layers = torch.nn.Sequential(
            torch.nn.PixelShuffle(2),
            source.convolution("fm_modules.fm_head.conv1", patches=False),
            torch.nn.GELU(),
            torch.nn.PixelShuffle(2),
            source.convolution("fm_modules.fm_head.conv2", patches=False),
            torch.nn.PixelShuffle(self.side // 4),
        )

    def forward(self, hidden: torch.Tensor, rows: int) -> torch.Tensor:
        """One image's [tokens, width] to its latents."""
        return pack(self.layers(hidden.T.unflatten(1, (rows, -1))[None].contiguous())[0], self.side)
