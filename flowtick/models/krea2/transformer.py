"""The forward pass of Krea-2's transformer: a few blocks fuse the text encoder's layers, and then one stream has the
text and the image. Its norms' weights count from 1, and several queries share a key.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowtick.nn import blocks, embeddings
from flowtick.nn.adapters import LoraSpans, lora_spans
from flowtick.nn.architecture import Architecture, Sample
from flowtick.nn.blocks import TwoStreams
from flowtick.nn.kernels import Spans
from flowtick.nn.layers import Layers, Linear, Norm
from flowtick.nn.ops import Ops
from flowtick.nn.streams import Heads, Joint, Stream


class Krea2Transformer(Architecture):
    model_class = "Krea2Transformer2DModel"
    config_keys = """
        in_channels num_layers attention_head_dim num_attention_heads num_key_value_heads intermediate_size
        timestep_embed_dim text_hidden_dim num_text_layers text_num_attention_heads text_num_key_value_heads
        text_intermediate_size num_layerwise_text_blocks num_refiner_text_blocks axes_dims_rope rope_theta norm_eps
    """

    @classmethod
    def cached_per_token(cls, config: Mapping[str, Any]) -> int:
        return 0

    @classmethod
    def miniature(cls, config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        small = {"num_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 16}
        small |= {"text_hidden_dim": 16, "text_num_attention_heads": 2, "text_num_key_value_heads": 2}
        small |= {"text_intermediate_size": 16, "num_layerwise_text_blocks": 1, "num_refiner_text_blocks": 1}
        return small, {
            "hidden_states": torch.randn(1, 6, config["in_channels"]),
            "encoder_hidden_states": torch.randn(1, 5, config["num_text_layers"], 16),
            "timestep": torch.tensor([0.3]),
            "position_ids": torch.randint(9, (11, 3)),
            "encoder_attention_mask": torch.tensor([[1, 1, 0, 1, 1]]).bool(),
        }

    @classmethod
    def samples_of(  # type: ignore[override]
        cls,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        timestep: Tensor,
        position_ids: Tensor,
        encoder_attention_mask: Tensor | None = None,
    ) -> list[Sample]:
        """A prompt is [tokens, layers, width]. The stock pipeline pads it in the middle."""
        of_text, of_image = position_ids.split([encoder_hidden_states.shape[1], hidden_states.shape[1]])
        samples = []
        for index, time in enumerate(timestep.expand(len(hidden_states))):
            kept = slice(None) if encoder_attention_mask is None else encoder_attention_mask[index].bool()
            places = {"image_positions": of_image, "text_positions": of_text[kept]}
            samples.append(Sample(hidden_states[index], time, encoder_hidden_states[index][kept], places))
        return samples

    def forward(self) -> Sequence[Tensor]:
        ops, model, heads = self.ops, self.model, self.config.num_attention_heads
        streams = TwoStreams(ops, heads, self._stream("image_positions"), self._stream("text_positions"))
        latents = streams.image.pack([sample.latents for sample in self.samples]).to(ops.dtype)
        text = model.txt_in.norm(streams.text.own(self._fused_text()), streams.text.loras, offset=1.0)
        text = blocks.two_layers(ops, model.txt_in, text, streams.text.loras, "gelu_tanh")
        x, merged = streams.merge(model.img_in(latents, streams.image.loras), text)
        sinusoids = embeddings.sinusoids(self.timesteps().float() * 1000, self.config.timestep_embed_dim)
        time = blocks.two_layers(ops, model.time_embed, sinusoids.to(ops.dtype), self.loras, "gelu_tanh")
        table = model.time_mod_proj(ops.activate("gelu_tanh", time), self.loras)
        for block in self.blocks(model.transformer_blocks, partial(self._block, Joint(ops, heads, merged))):
            x = block(x, table)
        final = model.final_layer
        scale, shift = (final.scale_shift_table.for_rows(self.loras).float() + time.repeat(1, 2)).chunk(2, 1)
        normed = self._modulate(final.norm, streams.image_of(x), streams.image, scale, shift)
        return streams.image.unpack(final.linear(normed, streams.image.loras))

    def _block(self, joint: Joint, block: Layers, x: Tensor, table: Tensor) -> Tensor:
        ops, (stream,) = self.ops, joint.streams
        table = block.scale_shift_table.for_rows(self.loras).float() + table
        scale, shift, gate, mlp_scale, mlp_shift, mlp_gate = table.chunk(6, 1)
        normed = self._modulate(block.norm1, x, stream, scale, shift)
        query, key, value = map(Heads, _query_key_value(ops, block.attn, normed, stream.loras, stream.rope))
        update = _gated(ops, block.attn, normed, blocks.attend(ops, joint, query, key, value), stream.loras)
        x = ops.add_gated(x, update, stream.rows, gate)
        normed = self._modulate(block.norm2, x, stream, mlp_scale, mlp_shift)
        return ops.add_gated(x, _swiglu(ops, block.ff, normed, stream.loras), stream.rows, mlp_gate)

    def _modulate(self, norm: Norm, x: Tensor, stream: Stream, scale: Tensor, shift: Tensor) -> Tensor:
        """The norm's own weight goes into the table, which is small."""
        weight = norm.weight.for_rows(self.loras).float()
        return norm.modulate(x, stream.rows, *torch.cat([(1 + scale) * (1 + weight) - 1, shift], 1).chunk(2, 1))

    def _fused_text(self) -> Tensor:
        """Each token's layers attend to one another, and are summed; then a prompt's tokens attend to one another.

        It is a hundredth of a pass, so every rank does all of it, at every step.
        """
        fusion, device = self.model.text_fusion, self.ops.device
        lengths = [len(sample.text) for sample in self.samples]
        x = torch.cat([sample.text for sample in self.samples]).to(self.ops.dtype)
        tokens, layers, width = x.shape

        def spans(rows_each: int) -> LoraSpans:
            return lora_spans(self.adapters, np.multiply(lengths, rows_each).tolist())

        x = x.flatten(0, 1)
        by_token = partial(self._text_block, Spans.of([layers] * tokens, device), spans(layers))
        for block in self.blocks(fusion.layerwise_blocks, by_token):
            x = block(x)
        x = fusion.projector(x.view(tokens, layers, width).mT.flatten(0, 1), spans(width)).view(tokens, width)
        for block in self.blocks(fusion.refiner_blocks, partial(self._text_block, Spans.of(lengths, device), spans(1))):
            x = block(x)
        return x

    def _text_block(self, sequences: Spans, loras: LoraSpans, block: Layers, x: Tensor) -> Tensor:
        ops, attention = self.ops, block.attn
        normed = block.norm1(x, loras, offset=1.0)
        query, key, value = (
            one.unflatten(1, (attention.num_heads, -1)) for one in _query_key_value(ops, attention, normed, loras, None)
        )
        x = x + _gated(ops, attention, normed, ops.attention(query, key, value, sequences, sequences).flatten(1), loras)
        return x + _swiglu(ops, block.ff, block.norm2(x, loras, offset=1.0), loras)

    def _stream(self, name: str) -> Stream:
        positions = self.each(name)
        rope = embeddings.rope(torch.cat(positions), self.config.axes_dims_rope, self.config.rope_theta)
        return self.stream([len(own) for own in positions], rope)


def _query_key_value(ops: Ops, attention: Layers, x: Tensor, loras: LoraSpans, rope: Tensor | None) -> list[Tensor]:
    """Each [tokens, heads · head_dim], with a copy of a key and a value for each of its queries."""

    def heads(linear: Linear) -> Tensor:
        return linear(x, loras).unflatten(1, (-1, attention.head_dim))

    query = attention.norm_q.rotate(heads(attention.to_q), loras, rope, offset=1.0)
    key = attention.norm_k.rotate(heads(attention.to_k), loras, rope, offset=1.0)
    sharing = query.shape[1] // key.shape[1]
    copied = [one[:, :, None].expand(-1, -1, sharing, -1).flatten(1) for one in (key, heads(attention.to_v))]
    return [query.flatten(1), *copied]


def _gated(ops: Ops, attention: Layers, x: Tensor, attended: Tensor, loras: LoraSpans) -> Tensor:
    return attention.to_out[0](ops.activate("sigmoid", attention.to_gate(x, loras), attended), loras)


def _swiglu(ops: Ops, mlp: Layers, x: Tensor, loras: LoraSpans) -> Tensor:
    return mlp.down(ops.activate("silu", mlp.gate(x, loras), mlp.up(x, loras)), loras)
