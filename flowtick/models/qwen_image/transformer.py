"""The forward pass of Qwen-Image's transformer, which its editing and layered models share."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowtick.errors import invalid
from flowtick.nn import blocks, embeddings
from flowtick.nn.adapters import LoraSpans, lora_spans
from flowtick.nn.architecture import Architecture, Sample, require, unpadded
from flowtick.nn.blocks import Modulation, TwoStreams
from flowtick.nn.layers import Layers

# The frames, rows and columns of a sample's latents, and then of each input image's.
Shapes = tuple[tuple[int, int, int], ...]


class QwenImageTransformer(Architecture):
    model_class = "QwenImageTransformer2DModel"
    config_keys = """
        patch_size in_channels out_channels num_layers attention_head_dim num_attention_heads joint_attention_dim
        axes_dims_rope zero_cond_t use_additional_t_cond use_layer3d_rope pooled_projection_dim
    """
    modulation_layers = ("img_mod.1", "txt_mod.1")

    @classmethod
    def miniature(cls, config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        arguments = {
            "hidden_states": torch.randn(1, 12, config["in_channels"]),
            "encoder_hidden_states": torch.randn(1, 5, 8),
            "timestep": torch.tensor([0.3]),
            "img_shapes": [[(1, 2, 3), (1, 2, 3)]],
        }
        if config["use_additional_t_cond"]:
            arguments["additional_t_cond"] = torch.tensor([1])
        return {"num_layers": 2, "num_attention_heads": 2, "joint_attention_dim": 8}, arguments

    @classmethod
    def check(cls, config: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
        if config["use_additional_t_cond"]:
            require(arguments, "additional_t_cond", True)

    @classmethod
    def samples_of(  # type: ignore[override]
        cls,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        timestep: Tensor,
        img_shapes: Any,
        encoder_hidden_states_mask: Tensor | None = None,
        additional_t_cond: Tensor | None = None,
    ) -> list[Sample]:
        samples = []
        timesteps = timestep.expand(len(hidden_states))
        for index, text in enumerate(unpadded(encoder_hidden_states, encoder_hidden_states_mask)):
            shapes = img_shapes[index] if len(img_shapes) > 1 else img_shapes[0]
            if isinstance(shapes[0], int):
                shapes = [shapes]
            if sum(map(math.prod, shapes)) != hidden_states.shape[1]:
                problem = f"is {shapes}, and a sample has {hidden_states.shape[1]} tokens"
                raise invalid("img_shapes", f"{problem}; list the output's shape and each input image's")
            others: dict[str, Any] = {"shapes": tuple(map(tuple, shapes))}
            if additional_t_cond is not None:
                others["colours"] = additional_t_cond[index]
            samples.append(Sample(hidden_states[index], timesteps[index], text, others))
        return samples

    def forward(self) -> Sequence[Tensor]:
        model = self.model
        # With `zero_cond_t`, each sample has a second row in the tables, at time 0, for its input images.
        self.times = 2 if self.config.zero_cond_t else 1
        self.loras = lora_spans(self.adapters, [self.times] * len(self.samples))
        self.streams = streams = self._streams()
        latents = streams.image.pack([sample.latents for sample in self.samples])
        image = model.img_in(latents.to(self.ops.dtype), streams.image.loras)
        text = streams.text.pack(self.embedded_texts(self._embed_text))
        time = self._time()
        for block in self.blocks(model.transformer_blocks[:-1], self._block):
            image, text = block(image, text, time)
        for block in self.blocks(model.transformer_blocks[-1:], self._last_block):
            image = block(image, text, time)
        if self.config.zero_cond_t:  # the final layer gives the input images the sample's time too
            time = time[::2].repeat_interleave(2, 0)
        return streams.image.unpack(blocks.final_layer(model, image, streams.image, time, self.loras))

    def _block(self, block: Layers, image: Tensor, text: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        of_image, of_text = self._modulation(block, time)
        image_update, text_update = self.streams.attend(
            block.attn,
            of_image.before_attention(block.img_norm1, image),
            of_text.before_attention(block.txt_norm1, text),
        )
        image = of_image.finish(image, image_update, block.img_norm2, block.img_mlp)
        text = of_text.finish(text, text_update, block.txt_norm2, block.txt_mlp)
        return self.ops.clip(image), self.ops.clip(text)

    def _last_block(self, block: Layers, image: Tensor, text: Tensor, time: Tensor) -> Tensor:
        attention = block.attn
        of_image, of_text = self._modulation(block, time)
        update = self.streams.attend_from_image(
            attention,
            of_image.before_attention(block.img_norm1, image),
            of_text.before_attention(block.txt_norm1, text),
        )
        image = self.ops.clip(of_image.finish(image, update, block.img_norm2, block.img_mlp))
        return blocks.skipping(image, attention.add_q_proj, attention.norm_added_q, attention.to_add_out, block.txt_mlp)

    def _modulation(self, block: Layers, time: Tensor) -> tuple[Modulation, Modulation]:
        return (
            Modulation(self.ops, self.streams.image, block.img_mod[1](time, self.loras)),
            Modulation(self.ops, self.streams.text, block.txt_mod[1](time, self.loras)),
        )

    def _embed_text(self, text: Tensor, loras: LoraSpans) -> Tensor:
        return self.model.txt_in(self.model.txt_norm(text, loras), loras)

    def _time(self) -> Tensor:
        ops, embedder = self.ops, self.model.time_text_embed
        timesteps = self.timesteps().to(ops.dtype)
        if self.config.zero_cond_t:
            timesteps = torch.stack([timesteps, torch.zeros_like(timesteps)], 1).flatten()
        sinusoids = embeddings.sinusoids(timesteps, scale=1000)
        time = blocks.two_layers(ops, embedder.timestep_embedder, sinusoids.to(ops.dtype), self.loras)
        if self.config.use_additional_t_cond:
            table = embedder.addition_t_embedding.weight
            rows = [table(sample.lora).index_select(0, sample.others["colours"][None]) for sample in self.samples]
            time = time + torch.cat(rows).repeat_interleave(self.times, 0)
        return ops.activate("silu", time)

    def _streams(self) -> TwoStreams:
        image_positions = []
        text_positions = []
        image_rows = []
        text_rows = []
        for index, sample in enumerate(self.samples):
            shapes = sample.others["shapes"]
            positions, text_start = _positions(shapes, self.config.use_layer3d_rope)
            image_positions.append(positions)
            text_positions.append(np.arange(text_start, text_start + len(sample.text))[:, None].repeat(3, 1))
            image_rows.append(np.full(len(positions), self.times * index))
            text_rows.append(np.full(len(sample.text), self.times * index))
            if self.config.zero_cond_t:
                image_rows[-1][math.prod(shapes[0]) :] += 1
        axes = self.config.axes_dims_rope
        image = self.stream_at(image_positions, axes, 10000, np.concatenate(image_rows))
        text = self.stream_at(text_positions, axes, 10000, np.concatenate(text_rows))
        return TwoStreams(self.ops, self.config.num_attention_heads, image, text)


@functools.lru_cache(64)
def _positions(shapes: Shapes, layered: bool) -> tuple[np.ndarray, int]:
    """Each image is a frame. The text lies on the diagonal, from the position that this also returns."""
    grids = []
    for index, (frames, rows, columns) in enumerate(shapes):
        # The layered model's input image comes last, and lies before the first frame.
        first = -1 if layered and index == len(shapes) - 1 else index
        grids.append(embeddings.grid(range(first, first + frames), *map(embeddings.centred, (rows, columns))))
    text_start = max(max(rows, columns) // 2 for _, rows, columns in shapes)
    if layered:
        text_start = max(text_start, len(shapes) - 1)
    return np.concatenate(grids), text_start
