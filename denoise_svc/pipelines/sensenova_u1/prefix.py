"""A guidance branch's text: what is in its KV cache, and what has yet to go in."""

from collections import deque

import torch
import torch.nn.functional as F

from denoise_svc.layers.kv_cache import PART_TOKENS, KVCache, Span
from denoise_svc.pipelines.sensenova_u1.transformer import Part
from flowtick.device import Placement


class Prefix:
    def __init__(self, embeds: torch.Tensor, positions: torch.Tensor, room: int, placement: Placement) -> None:
        """A prompt from the encoder, with room for so many more tokens."""
        self.placement = placement
        self.cache = KVCache(len(embeds) + room)
        # The prompt and the text queued after it end at this row of the cache, and before this time.
        self.length, self.time = len(embeds), int(positions[-1, 0]) + 1
        embeds, positions, spans = placement.upload(embeds), placement.upload(positions), self._spans(positions[:, 0])
        lengths = [span.length for span in spans]
        self.waiting = deque(map(Part, spans, embeds.to(placement.dtype).split(lengths), positions.split(lengths)))

    def _spans(self, times: torch.Tensor) -> list[Span]:
        """Text in parts, and each image whole, since its tokens all see one another."""
        spans: list[Span] = []
        start = 0
        for count in times.unique_consecutive(return_counts=True)[1].tolist():
            if count == 1 and spans and spans[-1].causal and spans[-1].length < PART_TOKENS:
                spans[-1] = Span(self.cache, spans[-1].start, spans[-1].length + 1)
            else:
                spans.append(Span(self.cache, start, count, causal=count == 1))
            start += count
        return spans

    def text(self, embeds: torch.Tensor) -> Part:
        """Text that would come next."""
        times = torch.arange(self.time, self.time + len(embeds), device=embeds.device)
        return Part(Span(self.cache, self.length, len(embeds)), embeds, F.pad(times[:, None], (0, 2)))

    def extend(self, part: Part) -> None:
        self.length += part.span.length
        self.time += part.span.length

    def image(self, embeds: torch.Tensor, places: torch.Tensor) -> Part:
        """An image being drawn: it sees the prefix and all of itself, and leaves the cache as it was."""
        span = Span(self.cache, self.length, len(embeds), causal=False, kept=False)
        return Part(span, embeds, F.pad(places, (1, 0), value=self.time))
