"""From pixels to tokens, and from the decoder's output to clean pixels. The model has no VAE."""

import torch.nn.functional as F
from torch import Tensor

from flowtick.models.sensenova.source import pack
from flowtick.nn import embeddings
from flowtick.nn.adapters import Applied
from flowtick.nn.layers import Layers, Linear
from flowtick.nn.ops import Ops


def tokens(ops: Ops, tower: Layers, image: Tensor, theta: float, lora: Applied = ()) -> Tensor:
    """[3, H, W] to [tokens, width]: patches are embedded, rotated by their places, and merged."""
    layers = tower.embeddings
    patches = F.pixel_unshuffle(image.to(ops.dtype), _side(layers.patch_embedding))
    _, rows, columns = patches.shape
    x = ops.activate("gelu", layers.patch_embedding.apply(patches.flatten(1).T.contiguous(), lora))
    # The first half of the channels turns with the column, the second with the row.
    places = embeddings.grid(range(rows), range(columns))[:, [1, 0]]
    x = ops.rotate(x[:, None], None, 0.0, embeddings.rope(ops.upload(places), [x.shape[1] // 2] * 2, theta))
    merged = F.pixel_unshuffle(x[:, 0].T.unflatten(1, (rows, columns)), _side(layers.dense_embedding))
    return layers.dense_embedding.apply(merged.flatten(1).T.contiguous(), lora)


def perceptron(ops: Ops, layers: list[Linear], x: Tensor, activation: str, lora: Applied) -> Tensor:
    return layers[2].apply(ops.activate(activation, layers[0].apply(x, lora)), lora)


def predicted(ops: Ops, head: Layers | list[Linear], hidden: Tensor, rows: int, side: int, lora: Applied) -> Tensor:
    """One image's [tokens, width] to its latents."""
    if isinstance(head, list):
        return perceptron(ops, head, hidden, "gelu", lora)
    x = F.pixel_shuffle(hidden.T.unflatten(1, (rows, -1)), 2)
    x = ops.activate("gelu", _convolved(head.conv1, x, lora))
    x = F.pixel_shuffle(x.T.unflatten(1, (2 * rows, -1)), 2)
    x = _convolved(head.conv2, x, lora)
    return pack(F.pixel_shuffle(x.T.unflatten(1, (4 * rows, -1)), side // 4), side)


def _convolved(layer: Linear, x: Tensor, lora: Applied) -> Tensor:
    """[C, H, W] to [H · W, outputs]. As a matmul, its bits are the same in every process."""
    side = _side(layer)
    return layer.apply(F.unfold(x, side, padding=side // 2).T.contiguous(), lora)


def _side(convolution: Linear) -> int:
    return convolution.base.kernel_size[0]
