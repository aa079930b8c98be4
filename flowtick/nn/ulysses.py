"""Sequence parallelism, as in DeepSpeed-Ulysses: a rank holds some of the tokens, and in attention some of the heads.

It only moves numbers. Each is computed as it would be on one device, so the bits are the same. It has no gradients.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from flowtick.nn.adapters import LoraSpan, LoraSpans


class Ranks:
    """One rank, which has everything."""

    size = 1

    def own(self, x: Tensor) -> Tensor:
        """This rank's share of the tokens."""
        return x

    def own_spans(self, spans: LoraSpans) -> LoraSpans:
        """The adapters of that share."""
        return spans

    def whole(self, x: Tensor, tokens: int) -> Tensor:
        """The opposite of `own`, for so many tokens in all."""
        return x


ONE_RANK = Ranks()


class Ulysses(Ranks):
    """The shares are equal runs of tokens. Rows of zeros fill up the last ones, and never reach attention."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self.size = group.size()

    def own(self, x: Tensor) -> Tensor:
        return self._in_shares(x)[self._group.rank()].clone()

    def own_spans(self, spans: LoraSpans) -> LoraSpans:
        share = -(-spans[-1].rows.stop // self.size)
        first = share * self._group.rank()
        own = []
        for span in spans:
            start = max(span.rows.start - first, 0)
            stop = share if span is spans[-1] else min(span.rows.stop - first, share)
            if start < stop:
                own.append(LoraSpan(span.lora, slice(start, stop)))
        return own

    def whole(self, x: Tensor, tokens: int) -> Tensor:
        shares = x.new_empty(self.size, *x.shape)
        dist.all_gather(list(shares), x.contiguous(), self._group)
        return shares.flatten(0, 1)[:tokens]

    def to_heads(self, x: Tensor, tokens: int) -> Tensor:
        """From [own tokens, heads, head_dim] to [tokens, own heads, head_dim]."""
        return self._exchange(x.unflatten(1, (self.size, -1)).transpose(0, 1)).flatten(0, 1)[:tokens]

    def to_tokens(self, x: Tensor) -> Tensor:
        """The opposite of `to_heads`."""
        return self._exchange(self._in_shares(x)).transpose(0, 1).flatten(1, 2)

    def _in_shares(self, x: Tensor) -> Tensor:
        if len(x) % self.size:
            x = torch.cat([x, x.new_zeros(-len(x) % self.size, *x.shape[1:])])
        return x.unflatten(0, (self.size, -1))

    def _exchange(self, parts: Tensor) -> Tensor:
        """Sends each rank its part, and returns the part that each has sent here."""
        parts = parts.contiguous()
        received = torch.empty_like(parts)
        dist.all_to_all_single(received, parts, group=self._group)
        return received
