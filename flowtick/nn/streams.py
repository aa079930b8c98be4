"""Packed sequences: the tokens of all of a pass's samples in one matrix, with no padding.

A stream holds one kind of token, such as the images' or the prompts'. Attention joins streams, sample by sample.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowtick.nn.adapters import Applied, lora_spans
from flowtick.nn.kernels import Spans
from flowtick.nn.layers import Norm
from flowtick.nn.ops import Ops
from flowtick.nn.ulysses import Ulysses


class Stream:
    def __init__(
        self,
        ops: Ops,
        adapters: Sequence[Applied],
        lengths: Sequence[int],
        rope: Tensor | None = None,
        rows: np.ndarray | None = None,
    ) -> None:
        """`adapters` and `lengths` are each sample's. `rows` is each token's row of the modulation tables."""
        self._ranks = ops.ranks
        self.adapters = adapters
        self.lengths = list(lengths)
        self.loras = ops.ranks.own_spans(lora_spans(adapters, lengths))
        if rows is None:  # its sample's
            rows = np.repeat(np.arange(len(lengths)), lengths)
        self.rows = self.own(ops.upload(rows))
        # [tokens, head_dim / 2, (cos, sin)]
        self.rope = None if rope is None else self.own(rope)

    def pack(self, samples: Sequence[Tensor]) -> Tensor:
        """One matrix from each sample's."""
        return self.own(torch.cat(list(samples)))

    def unpack(self, x: Tensor) -> Sequence[Tensor]:
        return self.whole(x).split(self.lengths)

    def own(self, x: Tensor) -> Tensor:
        """This rank's share of the tokens. Outside attention, a pass works on that alone."""
        return self._ranks.own(x)

    def whole(self, x: Tensor) -> Tensor:
        return self._ranks.whole(x, sum(self.lengths))


class Heads(NamedTuple):
    """A stream's queries, keys or values, and what is still to be done to them."""

    x: Tensor  # [tokens, heads · head_dim]
    norm: Norm | None = None
    rope: Tensor | None = None


class Joint:
    """Streams in attention's order: each sample's tokens of the first stream, then its tokens of the next."""

    def __init__(self, ops: Ops, heads: int, *streams: Stream) -> None:
        self.streams = streams
        self._ops = ops
        self._heads = heads
        lengths = np.array([stream.lengths for stream in streams]).T  # [samples, streams]
        self.spans = Spans.of(lengths.sum(1).tolist(), ops.device)
        # Each stream's tokens' places in the joint order.
        self._slots: Sequence[Tensor] = []
        if len(streams) > 1:
            starts = (lengths.cumsum() - lengths.ravel()).reshape(lengths.shape)
            places = ranges(starts.T.ravel(), lengths.T.ravel())
            self._slots = ops.upload(places).split(lengths.sum(0).tolist())
        self._tokens = sum(self.spans.lengths)

    def join(self, *parts: Heads) -> Tensor:
        """[tokens, heads, head_dim], from a part for each stream."""
        ranks = self._ops.ranks
        if isinstance(ranks, Ulysses):
            tokens = [sum(stream.lengths) for stream in self.streams]
            return self.interleave(*map(ranks.to_heads, map(self._rotated, parts, self.streams), tokens))
        if len(parts) == 1:
            return self._rotated(parts[0], self.streams[0])
        first = parts[0].x
        joint = first.new_empty(self._tokens, self._heads, first.shape[1] // self._heads)
        for part, stream, slots in zip(parts, self.streams, self._slots, strict=True):
            self._rotated(part, stream, joint, slots)
        return joint

    def split(self, attended: Tensor) -> list[Tensor]:
        """The opposite of `join`: each stream's [tokens, heads · head_dim]."""
        parts = self.separate(attended)
        if isinstance(self._ops.ranks, Ulysses):
            parts = [self._ops.ranks.to_tokens(part) for part in parts]
        return [part.flatten(1) for part in parts]

    def interleave(self, *parts: Tensor) -> Tensor:
        """The streams' rows in the joint order."""
        return _Interleave.apply(self._slots, *parts) if self._slots else parts[0]

    def separate(self, joint: Tensor) -> Sequence[Tensor]:
        if not self._slots:
            return [joint]
        if joint.requires_grad:
            return _Separate.apply(self._slots, joint)
        return [joint.index_select(0, own) for own in self._slots]

    def _rotated(self, part: Heads, stream: Stream, out: Tensor | None = None, slots: Tensor | None = None) -> Tensor:
        x, norm, rope = part
        x = x.view(-1, self._heads, x.size(1) // self._heads)
        if norm is not None:
            return norm.rotate(x, stream.loras, rope, out, slots)
        if rope is None and out is None:
            return x.contiguous()
        return self._ops.rotate(x, None, 0.0, rope, out, slots)


class _Interleave(torch.autograd.Function):
    """This and its opposite are each other's gradients, where indexing's would be a slow, unordered sum."""

    @staticmethod
    def forward(context: Any, slots: Sequence[Tensor], *parts: Tensor) -> Tensor:
        context.slots = slots
        joint = parts[0].new_empty(sum(map(len, parts)), *parts[0].shape[1:])
        for own, part in zip(slots, parts, strict=True):
            joint.index_copy_(0, own, part)
        return joint

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_Separate.apply(context.slots, gradient)


class _Separate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, slots: Sequence[Tensor], joint: Tensor) -> tuple[Tensor, ...]:
        context.slots = slots
        return tuple(joint.index_select(0, own) for own in slots)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        return None, _Interleave.apply(context.slots, *gradients)


def ranges(starts: Sequence[int] | np.ndarray, lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """The indices of runs of rows, one run after another."""
    return np.concatenate([np.arange(start, start + length) for start, length in zip(starts, lengths, strict=True)])


def starts_of(lengths: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(lengths)][:-1]
