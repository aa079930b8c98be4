"""The parts that the families' blocks have in common, under diffusers' names for their modules."""

from collections.abc import Callable

import torch
from torch import Tensor

from flowtick.nn import gradients
from flowtick.nn.adapters import LoraSpans
from flowtick.nn.layers import Layers, Linear, Norm
from flowtick.nn.ops import Ops
from flowtick.nn.streams import Heads, Joint, Stream

Mlp = Callable[[Ops, Layers, Tensor, LoraSpans], Tensor]


def two_layers(ops: Ops, embedder: Layers, x: Tensor, loras: LoraSpans, activation: str = "silu") -> Tensor:
    """A `TimestepEmbedding`, or a `PixArtAlphaTextProjection`."""
    return embedder.linear_2(ops.activate(activation, embedder.linear_1(x, loras)), loras)


def gelu_mlp(ops: Ops, mlp: Layers, x: Tensor, loras: LoraSpans, activation: str = "gelu_tanh") -> Tensor:
    """A `FeedForward`."""
    return mlp.net[2](ops.activate(activation, mlp.net[0].proj(x, loras)), loras)


def final_layer(model: Layers, x: Tensor, stream: Stream, time: Tensor, of_time: LoraSpans) -> Tensor:
    """An `AdaLayerNormContinuous` and the output layer. `time` has been through its SiLU."""
    scale, shift = model.norm_out.linear(time, of_time).chunk(2, 1)
    return model.proj_out(model.norm_out.norm.modulate(x, stream.rows, scale, shift), stream.loras)


def self_attention(ops: Ops, attention: Layers, x: Tensor, joint: Joint) -> Tensor:
    """Within one stream, before the output layer."""
    return attend(ops, joint, *image_heads(attention, x, joint.streams[0]))


def attend(ops: Ops, joint: Joint, query: Heads, key: Heads, value: Heads, keys: Joint | None = None) -> Tensor:
    """One stream's queries, to its own keys or to those of another."""
    keys = keys or joint
    attended = ops.attention(joint.join(query), keys.join(key), keys.join(value), joint.spans, keys.spans)
    return joint.split(attended)[0]


def image_heads(attention: Layers, x: Tensor, stream: Stream) -> tuple[Heads, Heads, Heads]:
    query = Heads(attention.to_q(x, stream.loras), attention.norm_q, stream.rope)
    key = Heads(attention.to_k(x, stream.loras), attention.norm_k, stream.rope)
    return query, key, Heads(attention.to_v(x, stream.loras))


class Modulation:
    """A stream's shifts, scales and gates in one block: for attention, and then for the MLP."""

    def __init__(self, ops: Ops, stream: Stream, table: Tensor) -> None:
        self._ops = ops
        self._stream = stream
        self._shift, self._scale, self._gate, self._mlp_shift, self._mlp_scale, self._mlp_gate = table.chunk(6, 1)

    def before_attention(self, norm: Norm, x: Tensor) -> Tensor:
        return norm.modulate(x, self._stream.rows, self._scale, self._shift)

    def add_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        return self._ops.add_gated(x, attended, self._stream.rows, self._gate)

    def add_mlp(self, x: Tensor, norm: Norm, mlp: Layers, run: Mlp = gelu_mlp) -> Tensor:
        stream = self._stream
        normed = norm.modulate(x, stream.rows, self._mlp_scale, self._mlp_shift)
        return self._ops.add_gated(x, run(self._ops, mlp, normed, stream.loras), stream.rows, self._mlp_gate)

    def finish(self, x: Tensor, attended: Tensor, norm: Norm, mlp: Layers, run: Mlp = gelu_mlp) -> Tensor:
        return self.add_mlp(self.add_attention(x, attended), norm, mlp, run)


class TwoStreams:
    """Image and text tokens, which have weights of their own and meet in attention."""

    def __init__(self, ops: Ops, heads: int, image: Stream, text: Stream) -> None:
        self._ops = ops
        self.image = image
        self.text = text
        self.both = Joint(ops, heads, text, image)
        self.image_alone = Joint(ops, heads, image)

    def attend(self, attention: Layers, image: Tensor, text: Tensor) -> tuple[Tensor, Tensor]:
        """Each stream's result, after its output layer."""
        both = self.both
        query, key, value = image_heads(attention, image, self.image)
        text_query = Heads(attention.add_q_proj(text, self.text.loras), attention.norm_added_q, self.text.rope)
        keys, values = self._with_text(attention, text, key, value)
        text, image = both.split(
            self._ops.attention(both.join(text_query, query), keys, values, both.spans, both.spans)
        )
        return attention.to_out[0](image, self.image.loras), attention.to_add_out(text, self.text.loras)

    def attend_from_image(self, attention: Layers, image: Tensor, text: Tensor) -> Tensor:
        """For the last block, after which nothing reads the text."""
        alone = self.image_alone
        query, key, value = image_heads(attention, image, self.image)
        keys, values = self._with_text(attention, text, key, value)
        attended = self._ops.attention(alone.join(query), keys, values, alone.spans, self.both.spans)
        return attention.to_out[0](alone.split(attended)[0], self.image.loras)

    def merge(self, image: Tensor, text: Tensor) -> tuple[Tensor, Stream]:
        """One stream of both, for blocks that have one set of weights."""
        rope = None
        if self.text.rope is not None and self.image.rope is not None:
            rope = self._interleaved(self.text.rope, self.image.rope)
        self._merged = Stream(self._ops, self.image.adapters, self.both.spans.lengths, rope)
        return self._merged.own(self._interleaved(text, image)), self._merged

    def image_of(self, merged: Tensor) -> Tensor:
        return self.image.own(self.both.separate(self._merged.whole(merged))[1])

    def _with_text(self, attention: Layers, text: Tensor, key: Heads, value: Heads) -> tuple[Tensor, Tensor]:
        """The keys and the values of both streams."""
        text_key = Heads(attention.add_k_proj(text, self.text.loras), attention.norm_added_k, self.text.rope)
        text_value = Heads(attention.add_v_proj(text, self.text.loras))
        return self.both.join(text_key, key), self.both.join(text_value, value)

    def _interleaved(self, text: Tensor, image: Tensor) -> Tensor:
        return self.both.interleave(self.text.whole(text), self.image.whole(image))


def skipping(x: Tensor, *layers: Layers | Linear | Norm | None) -> Tensor:
    """`x`, with a gradient of zero for the parameters of layers whose results the pass does not need."""
    if not torch.is_grad_enabled():
        return x
    return gradients.tie(x, [weight for layer in layers if layer for weight in layer.module.parameters()])
