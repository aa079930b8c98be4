"""What waits for what, for `status`."""

import contextlib
from collections import Counter
from collections.abc import Iterator


class Waits:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    @contextlib.contextmanager
    def because(self, reason: str) -> Iterator[None]:
        self._counts[reason] += 1
        try:
            yield
        finally:
            self._counts[reason] -= 1
            if not self._counts[reason]:
                del self._counts[reason]

    def lines(self) -> list[str]:
        return [reason if count == 1 else f"{reason} (×{count})" for reason, count in self._counts.items()]
