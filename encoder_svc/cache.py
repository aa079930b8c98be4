"""Embeddings that were made, and those being made: equal prompts are encoded once."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable

from cachetools import LRUCache

from flowtick import v1 as pb

Tensors = dict[str, pb.Tensor]
# What an entry costs beside its tensors' bytes.
_OVERHEAD = 1024


def _size(tensors: Tensors) -> int:
    return _OVERHEAD + sum(len(tensor.data) for tensor in tensors.values())


class Cache:
    def __init__(self, capacity: int) -> None:
        self._done: LRUCache[bytes, Tensors] = LRUCache(capacity, _size)
        self._making: dict[bytes, asyncio.Future[Tensors]] = {}
        self._waiting: Counter[asyncio.Future[Tensors]] = Counter()
        self._hits = self._misses = 0

    async def get(self, key: bytes, make: Callable[[], Awaitable[Tensors]]) -> Tensors:
        if key in self._done:
            self._hits += 1
            return self._done[key]
        if key in self._making:
            self._hits += 1
        else:
            self._misses += 1
            self._making[key] = asyncio.ensure_future(make())
        self._waiting[future := self._making[key]] += 1
        try:
            tensors = await asyncio.shield(future)  # one caller's cancel must not reach the others
            if _size(tensors) <= self._done.maxsize:
                self._done[key] = tensors
            return tensors
        finally:
            self._waiting[future] -= 1
            if not self._waiting[future]:
                del self._waiting[future], self._making[key]
                future.cancel()

    def counters(self) -> dict[str, float]:
        return {"cache_hits_total": self._hits, "cache_misses_total": self._misses, "cache_bytes": self._done.currsize}
