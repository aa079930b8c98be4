"""The Qwen-Image transformer over packed sequences: any mix of sizes, prompts and timesteps, with no padding.

Image rows and text rows have weights of their own, so each kind is one matrix. They meet only in attention, in a joint
buffer that holds each sequence's text rows and then its image rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from denoise_svc.layers.lora import Lora
from denoise_svc.pipelines.qwen_image.layers import Layers

# Floats in a cache line.
_ALIGNMENT = 16


class Prompt(NamedTuple):
    """What a guidance branch keeps from step to step."""

    text: Tensor  # [text tokens, width]
    text_rope: Tensor  # [text tokens, head_dim / 2, (cos, sin)]
    image_rope: Tensor


class Input(NamedTuple):
    latents: Tensor  # [image tokens, channels]
    prompt: Prompt
    modulation: Tensor


@dataclass
class _Stream:
    """The image rows of a pass, or its text rows."""

    kind: str  # "img" or "txt"
    hidden: Tensor
    rope: Tensor
    lengths: list[int]
    # For each token: its row of the modulation table, and its row of the joint buffer.
    rows: Tensor
    slots: Tensor
    # A residual that is added when the stream is next read.
    update: Tensor | None = None
    gate: Tensor | None = None


class Transformer:
    def __init__(self, layers: Layers) -> None:
        self.layers, self.kernels, self.placement = layers, layers.kernels, layers.placement
        config = layers.config
        self.blocks, self.heads, self.head_dim = (
            config[name] for name in ("num_layers", "num_attention_heads", "attention_head_dim")
        )
        self._frequencies = [1 / 10000 ** (torch.arange(0, size, 2) / size) for size in config["axes_dims_rope"]]
        self.image_rope = lru_cache(16)(self._image_rope)
        # The variable-length kernel needs half precision, and an Ampere card or a later one.
        self.packed_attention = (
            self.placement.cuda
            and self.placement.dtype != torch.float32
            and self.head_dim % 8 == 0
            and torch.cuda.get_device_capability(self.placement.device)[0] >= 8
        )

    def prompt(self, embeds: Tensor, grid: tuple[int, int], lora: Lora | None) -> Prompt:
        """From [text tokens, D] on the host, for an image of `grid` tokens."""
        x = self.placement.upload(embeds.to(self.placement.dtype))
        x = (x * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype) * self.layers.norms["txt_norm"]
        # Text sits on the diagonal, beyond the image.
        positions = max(grid) // 2 + torch.arange(len(embeds))
        return Prompt(self.layers("txt_in", x, lora), self._rope(*[positions] * 3), self.image_rope(grid))

    def velocity(self, inputs: Sequence[Input], lora: Lora | None) -> Sequence[Tensor]:
        """Each input's [image tokens, channels], in fp32."""
        table, image, text = self._pack(inputs, lora)
        joint = image.hidden.new_empty(len(image.hidden) + len(text.hidden), 3, self.heads, self.head_dim)
        bounds = np.cumsum([0, *np.add(image.lengths, text.lengths)], dtype=np.int32)
        offsets = self.placement.upload(torch.from_numpy(bounds)) if self.packed_attention else None
        vectors, longest = table.unbind(1), int(np.diff(bounds).max())
        for index in range(self.blocks):
            block, last = f"transformer_blocks.{index}.", index == self.blocks - 1
            own = vectors[12 * index : 12 * (index + 1)]
            streams = [(image, own[:6]), (text, own[6:])]
            for stream, (shift, scale, *_) in streams:
                qkv = self.layers(f"{block}{stream.kind}_qkv", self._read(stream, shift, scale), lora)
                norms = self.layers.norms[f"{block}{stream.kind}_norms"]
                self.kernels.norm_rope_scatter(qkv.view(-1, *joint.shape[1:]), norms, stream.rope, stream.slots, joint)
            if last:
                streams.pop()  # nothing reads the text after this
            if offsets is None:
                attended = self._attend_each(joint, image.lengths, text.lengths, last)
            else:
                attended = self._attend_packed(joint, offsets, longest, [s for s, _ in streams])
            for (stream, (_, _, gate, shift, scale, mlp_gate)), mixed in zip(streams, attended, strict=True):
                name = block + stream.kind
                stream.update, stream.gate = self.layers(f"{name}_out", mixed, lora), gate
                wide = self._mlp_in(f"{name}_mlp.net.0.proj", self._read(stream, shift, scale), stream.lengths, lora)
                stream.update, stream.gate = self.layers(f"{name}_mlp.net.2", wide, lora), mlp_gate
        scale, shift = vectors[-2:]
        return self.layers("proj_out", self._read(image, shift, scale), lora).float().split(image.lengths)

    def _read(self, stream: _Stream, shift: Tensor, scale: Tensor) -> Tensor:
        return self.kernels.modulate(stream.hidden, stream.update, stream.gate, shift, scale, stream.rows)

    def _mlp_in(self, name: str, x: Tensor, lengths: list[int], lora: Lora | None) -> Tensor:
        """The MLP's first layer, and its GELU."""
        linear = self.layers.linears[name]
        if x.is_cuda and linear.bias is not None and not (lora and name in lora.adapter.layers):
            return torch._addmm_activation(linear.bias, x, linear.weight.T, use_gelu=True)  # in the product's epilogue
        self.kernels.gelu(wide := self.layers(name, x, lora), lengths)
        return wide

    def _pack(self, inputs: Sequence[Input], lora: Lora | None) -> tuple[Tensor, _Stream, _Stream]:
        """The table of modulation vectors, [timesteps, vectors, width], and the two streams."""
        distinct = {id(one.modulation): one.modulation for one in inputs}
        row_of = {key: row for row, key in enumerate(distinct)}
        # At least two rows, since torch.compile makes a case of its own for a size of one.
        table = torch.stack([*distinct.values(), *([inputs[0].modulation] if len(distinct) == 1 else [])])
        rows = [row_of[id(one.modulation)] for one in inputs]
        images, texts = [len(one.latents) for one in inputs], [len(one.prompt.text) for one in inputs]

        def stream(kind: str, hidden: Tensor, ropes: list[Tensor], lengths: list[int], others: np.ndarray) -> _Stream:
            """`others` counts the joint buffer's rows of the other kind that come before each sequence's."""
            indexes = np.repeat(rows, lengths), np.arange(len(hidden)) + np.repeat(others, lengths)
            return _Stream(
                kind, hidden, torch.cat(ropes), lengths, *(self.placement.upload(torch.from_numpy(i)) for i in indexes)
            )

        latents = torch.cat([one.latents for one in inputs]).to(self.placement.dtype)
        image = stream(
            "img",
            self.layers("img_in", latents, lora),
            [one.prompt.image_rope for one in inputs],
            images,
            np.cumsum(texts),
        )
        words = torch.cat([one.prompt.text for one in inputs])
        text = stream("txt", words, [one.prompt.text_rope for one in inputs], texts, np.cumsum(images) - images)
        return table, image, text

    def _attend_each(self, joint: Tensor, images: list[int], texts: list[int], image_only: bool) -> list[Tensor]:
        image_rows, text_rows = [], []
        sequences = joint.split([image + text for image, text in zip(images, texts, strict=True)])
        for sequence, image, text in zip(sequences, images, texts, strict=True):
            if joint.stride(0) % _ALIGNMENT:
                sequence = sequence.clone()  # a CPU's matrix products sum in an order that depends on the address
            query, key, value = sequence.permute(1, 2, 0, 3)[:, None]  # [1, heads, tokens, head_dim]
            mixed = F.scaled_dot_product_attention(query[:, :, text:] if image_only else query, key, value)
            mixed = mixed[0].transpose(0, 1)
            image_rows.append(mixed[-image:])
            text_rows.append(mixed[:-image])
        return [torch.cat(rows).flatten(1) for rows in ((image_rows,) if image_only else (image_rows, text_rows))]

    def _attend_packed(self, joint: Tensor, offsets: Tensor, longest: int, streams: list[_Stream]) -> list[Tensor]:
        from torch.nn.attention.varlen import varlen_attn

        mixed = varlen_attn(joint[:, 0], joint[:, 1], joint[:, 2], offsets, offsets, longest, longest)
        assert isinstance(mixed, Tensor)
        return [mixed.flatten(1).index_select(0, stream.slots) for stream in streams]

    def _image_rope(self, grid: tuple[int, int]) -> Tensor:
        """Rows and columns count from the image's centre."""
        rows, columns = torch.meshgrid(*(torch.arange(size // 2 - size, size // 2) for size in grid), indexing="ij")
        return self._rope(torch.zeros(rows.numel()), rows.flatten(), columns.flatten())

    def _rope(self, *axes: Tensor) -> Tensor:
        angles = torch.cat(
            [torch.outer(axis.float(), rates) for axis, rates in zip(axes, self._frequencies, strict=True)], 1
        )
        return self.placement.upload(torch.view_as_real(torch.polar(torch.ones_like(angles), angles)))
