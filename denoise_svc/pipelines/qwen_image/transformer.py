"""The Qwen-Image transformer over packed sequences: any mix of sizes, prompts and timesteps, with no padding.

Image rows and text rows have weights of their own, so each kind is one matrix. They meet only in attention, in a joint
buffer that holds each sequence's text rows and then its image rows. The image rows are the latents, followed by
those of any input images.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from denoise_svc.layers import attention
from denoise_svc.layers.lora import Lora
from denoise_svc.pipelines.qwen_image.layers import Layers

# An image's rows and columns of tokens.
Grid = tuple[int, int]


class Prompt(NamedTuple):
    """What a guidance branch keeps from step to step."""

    text: Tensor  # [text tokens, width]
    text_rope: Tensor  # [text tokens, head_dim / 2, (cos, sin)]
    image_rope: Tensor


class Input(NamedTuple):
    latents: Tensor  # [image tokens, channels]
    prompt: Prompt
    modulation: Tensor
    # The input images' latents, one after another, and their own modulation where the model has `zero_cond_t`.
    images: Tensor | None = None
    images_modulation: Tensor | None = None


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
    def __init__(self, layers: Layers, attention_name: str | None = None) -> None:
        self.layers = layers
        self.kernels = layers.kernels
        self.placement = layers.placement
        self.blocks = layers.config["num_layers"]
        self.heads = layers.config["num_attention_heads"]
        self.head_dim = layers.config["attention_head_dim"]
        self.attention = attention.choose(self.placement, self.heads, self.head_dim, attention_name)
        self._frequencies = [1 / 10000 ** (torch.arange(0, size, 2) / size) for size in layers.config["axes_dims_rope"]]
        self.image_rope = lru_cache(16)(self._image_rope)

    @property
    def numerics(self) -> str:
        """The kernels that decide a result's last bits."""
        return f"{self.kernels.name} {self.attention.name}" if self.placement.cuda else self.kernels.name

    def prompt(self, embeds: Tensor, grid: Grid, lora: Lora | None, image_grids: Sequence[Grid] = ()) -> Prompt:
        """From [text tokens, D] on the host, for an image of `grid` tokens and input images of `image_grids`."""
        x = self.placement.upload(embeds.to(self.placement.dtype))
        x = (x * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype) * self.layers.norms["txt_norm"]
        grids = grid, *image_grids
        # Text sits on the diagonal, beyond the images.
        positions = max(map(max, grids)) // 2 + torch.arange(len(embeds))
        return Prompt(self.layers("txt_in", x, lora), self._rope(*[positions] * 3), self.image_rope(grids))

    def velocity(self, inputs: Sequence[Input], lora: Lora | None) -> Sequence[Tensor]:
        """Each input's [tokens of its latents, channels], in fp32."""
        table, layout, image, text = self._pack(inputs, lora)
        joint = image.hidden.new_empty(3, sum(layout.lengths), self.heads, self.head_dim)
        vectors = table.unbind(1)
        for index in range(self.blocks):
            block = f"transformer_blocks.{index}."
            own = vectors[12 * index : 12 * (index + 1)]
            self._scatter_qkv(block, image, own[:2], joint, lora)
            self._scatter_qkv(block, text, own[6:8], joint, lora)
            sequences = list(zip(self.attention(joint, layout), text.lengths, strict=True))
            self._finish_block(block, image, own[2:6], [rows[words:] for rows, words in sequences], lora)
            if index < self.blocks - 1:  # nothing reads the text after the last block
                self._finish_block(block, text, own[8:], [rows[:words] for rows, words in sequences], lora)
        scale, shift = vectors[-2:]
        velocities = self.layers("proj_out", self._modulate(image, shift, scale), lora).float().split(image.lengths)
        return [rows[: len(one.latents)] for rows, one in zip(velocities, inputs, strict=True)]

    def _scatter_qkv(
        self, block: str, stream: _Stream, vectors: Sequence[Tensor], joint: Tensor, lora: Lora | None
    ) -> None:
        qkv = self.layers(f"{block}{stream.kind}_qkv", self._modulate(stream, *vectors), lora)
        norms = self.layers.norms[f"{block}{stream.kind}_norms"]
        self.kernels.norm_rope_scatter(qkv.view(-1, 3, *joint.shape[2:]), norms, stream.rope, stream.slots, joint)

    def _finish_block(
        self, block: str, stream: _Stream, vectors: Sequence[Tensor], attended: list[Tensor], lora: Lora | None
    ) -> None:
        """Attention's output layer, and the MLP."""
        gate, shift, scale, mlp_gate = vectors
        name = block + stream.kind
        stream.update = self.layers(f"{name}_out", torch.cat(attended), lora)
        stream.gate = gate
        wide = self._mlp_in(f"{name}_mlp.net.0.proj", self._modulate(stream, shift, scale), stream.lengths, lora)
        stream.update = self.layers(f"{name}_mlp.net.2", wide, lora)
        stream.gate = mlp_gate

    def _modulate(self, stream: _Stream, shift: Tensor, scale: Tensor) -> Tensor:
        return self.kernels.modulate(stream.hidden, stream.update, stream.gate, shift, scale, stream.rows)

    def _mlp_in(self, name: str, x: Tensor, lengths: list[int], lora: Lora | None) -> Tensor:
        """The MLP's first layer, and its GELU."""
        linear = self.layers.linears[name]
        if lora and (terms := lora.on(name)):
            *others, last = terms
            down, (up,) = last.adapter.products(name)
            hidden = down(x)
            wide = linear(x)
            for term in others:
                term.add(name, x, wide)
            self.kernels.accumulate_gelu(up.linear, hidden, wide, up.scaling * last.scale, lengths)
            return wide
        if not x.is_cpu and linear.bias is not None:
            return torch._addmm_activation(linear.bias, x, linear.weight.T, use_gelu=True)  # in the product's epilogue
        wide = linear(x)
        self.kernels.gelu(wide, lengths)
        return wide

    def _pack(self, inputs: Sequence[Input], lora: Lora | None) -> tuple[Tensor, attention.Layout, _Stream, _Stream]:
        """The table of modulation vectors, [timesteps, vectors, width], the joint layout, and the two streams."""
        # Runs of image rows that have one modulation.
        runs = []
        for one in inputs:
            runs.append((one.latents, one.modulation))
            if one.images is not None:
                runs.append((one.images, one.modulation if one.images_modulation is None else one.images_modulation))
        distinct = {id(modulation): modulation for _, modulation in runs}
        row_of = {key: row for row, key in enumerate(distinct)}
        image_rows = np.repeat([row_of[id(vector)] for _, vector in runs], [len(latents) for latents, _ in runs])
        images = [len(one.prompt.image_rope) for one in inputs]
        texts = [len(one.prompt.text) for one in inputs]
        if sum(images) != len(image_rows):
            raise ValueError("the prompts were made for other grids than those of these latents")
        text_rows = np.repeat([row_of[id(one.modulation)] for one in inputs], texts)
        layout = attention.Layout.of(np.add(images, texts).tolist(), self.placement)

        def upload(indexes: np.ndarray) -> Tensor:
            return self.placement.upload(torch.from_numpy(indexes))

        latents = torch.cat([latents for latents, _ in runs]).to(self.placement.dtype)
        image = _Stream(
            kind="img",
            hidden=self.layers("img_in", latents, lora),
            rope=torch.cat([one.prompt.image_rope for one in inputs]),
            lengths=images,
            rows=upload(image_rows),
            slots=upload(_ranges(np.add(layout.starts, texts).tolist(), images)),
        )
        text = _Stream(
            kind="txt",
            hidden=torch.cat([one.prompt.text for one in inputs]),
            rope=torch.cat([one.prompt.text_rope for one in inputs]),
            lengths=texts,
            rows=upload(text_rows),
            slots=upload(_ranges(layout.starts, texts)),
        )
        return torch.stack(list(distinct.values())), layout, image, text

    def _image_rope(self, grids: tuple[Grid, ...]) -> Tensor:
        """Each image is a frame, whose rows and columns count from its centre."""
        ropes = []
        for frame, grid in enumerate(grids):
            rows, columns = torch.meshgrid(*(torch.arange(size // 2 - size, size // 2) for size in grid), indexing="ij")
            ropes.append(self._rope(torch.full((rows.numel(),), frame), rows.flatten(), columns.flatten()))
        return torch.cat(ropes)

    def _rope(self, *axes: Tensor) -> Tensor:
        angles = torch.cat(
            [torch.outer(axis.float(), rates) for axis, rates in zip(axes, self._frequencies, strict=True)], 1
        )
        return self.placement.upload(torch.view_as_real(torch.polar(torch.ones_like(angles), angles)))


def _ranges(starts: list[int], lengths: list[int]) -> np.ndarray:
    return np.concatenate([np.arange(start, start + length) for start, length in zip(starts, lengths, strict=True)])
