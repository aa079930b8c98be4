"""A guidance branch's text: what is in its KV cache, and what has yet to go in."""

from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from flowtick.nn import embeddings
from flowtick.nn.kv_cache import PART_TOKENS, KVCache, Span


@dataclass(frozen=True, eq=False)
class Part:
    """One sequence's share of a pass."""

    span: Span
    # [tokens, width], or token IDs on the host.
    inputs: Tensor
    positions: np.ndarray  # [tokens, 3]: time, row, column
    # Whether it is one token that the model has just generated.
    generated: bool = False


class Prefix:
    """A trainer's has a cache with no room: it runs all its parts in one pass, cut as the denoiser cuts them."""

    def __init__(self, cache: KVCache, length: int, time: int) -> None:
        self.cache = cache
        # The prompt and the text queued after it end at this row of the cache, and before this time.
        self.length = length
        self.time = time
        self.waiting: deque[Part] = deque()
        self._end_of_prompt = length, time

    @classmethod
    def of_prompt(cls, embeds: Tensor, positions: Tensor, capacity: int) -> "Prefix":
        """A prompt from the encoder. Text is cut into parts, and each image stays whole: its tokens see one another."""
        places = positions.numpy()
        prefix = cls(KVCache(capacity), len(embeds), int(places[-1, 0]) + 1)
        spans: list[Span] = []
        start = 0
        for count in np.unique(places[:, 0], return_counts=True)[1].tolist():
            if count == 1 and spans and spans[-1].causal and spans[-1].length < PART_TOKENS:
                spans[-1] = Span(prefix.cache, spans[-1].start, spans[-1].length + 1)
            else:
                spans.append(Span(prefix.cache, start, count, causal=count == 1))
            start += count
        for span in spans:
            rows = slice(span.start, span.start + span.length)
            prefix.waiting.append(Part(span, embeds[rows], places[rows]))
        return prefix

    @classmethod
    def of_cache(cls, tensor: Tensor, time: int) -> "Prefix":
        """One that is all in: [layers, 2, heads, tokens, head size]."""
        cache = KVCache(tensor.shape[3])
        cache.layers = {layer: (keys[None], values[None]) for layer, (keys, values) in enumerate(tensor)}
        return cls(cache, cache.capacity, time)

    def advance(self) -> None:
        """The first waiting part, if there was one, is in the cache."""
        if self.waiting:
            self.waiting.popleft()

    def queue_token(self, token: int) -> None:
        self._queue([token], generated=True)

    def queue_thought(self, ids: list[int]) -> None:
        """A finished thought is read again in one part, as a trainer reads it, so the image has the same bits there."""
        self.length, self.time = self._end_of_prompt
        self._queue(ids, generated=False)

    def image(self, embeds: Tensor, rows: int, columns: int) -> Part:
        """An image being denoised: it sees the prefix and all of itself, and leaves the cache as it was."""
        span = Span(self.cache, self.length, len(embeds), causal=False, kept=False)
        return Part(span, embeds, embeddings.grid([self.time], range(rows), range(columns)))

    def _queue(self, ids: list[int], generated: bool) -> None:
        positions = embeddings.grid(range(self.time, self.time + len(ids)), [0], [0])
        self.waiting.append(Part(Span(self.cache, self.length, len(ids)), torch.tensor(ids), positions, generated))
        self.length += len(ids)
        self.time += len(ids)
