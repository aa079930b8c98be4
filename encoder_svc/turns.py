"""Whose prompt the model encodes next."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

# The longest waiter goes first once this many have passed it, so that no priority starves.
MAX_PASSES = 8


@dataclass(eq=False)
class _Waiter:
    priority: int
    called: asyncio.Event = field(default_factory=asyncio.Event)


class Turns:
    """A lock that goes to the lowest priority, and among equals to the first that came."""

    def __init__(self) -> None:
        self._waiting: list[_Waiter] = []
        self._holder: _Waiter | None = None
        self._passes = 0

    @contextlib.asynccontextmanager
    async def take(self, priority: int) -> AsyncIterator[None]:
        waiter = _Waiter(priority)
        self._waiting.append(waiter)
        self._call_next()
        try:
            await waiter.called.wait()
            yield
        finally:
            if self._holder is waiter:
                self._holder = None
                self._call_next()
            else:
                self._waiting.remove(waiter)

    def _call_next(self) -> None:
        if self._holder or not self._waiting:
            return
        oldest = self._waiting[0]
        chosen = oldest if self._passes >= MAX_PASSES else min(self._waiting, key=lambda waiter: waiter.priority)
        self._passes = 0 if chosen is oldest else self._passes + 1
        self._waiting.remove(chosen)
        self._holder = chosen
        chosen.called.set()
