"""Stopping every rank at one place, soon after any of them gets SIGTERM."""

import contextlib
import signal
from collections.abc import Iterator
from typing import Self

from flowtick.training import ranks


class Stopped(BaseException):
    """Every rank raises this from the same call, so they can still save a checkpoint together."""


class StopSignal:
    """Within its `with`, SIGTERM is noted and does not end the process.

    torchrun kills its ranks 30 seconds after the signal, which is less than an iteration may take. So call `check`
    between micro-batches, and wait for rollouts within `interruptible`.
    """

    def __init__(self) -> None:
        self._received = False
        self._interruptible = False

    def __enter__(self) -> Self:
        self._previous = signal.signal(signal.SIGTERM, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        signal.signal(signal.SIGTERM, self._previous)

    def check(self) -> None:
        """Raise `Stopped` if any rank has had the signal. Call it on every rank."""
        if any(ranks.of_each(self._received)):
            raise Stopped

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """For work that involves no other rank. The signal cuts it short, and it ends with a `check`."""
        self.check()
        with contextlib.suppress(Stopped):
            try:
                self._interruptible = True
                yield
            finally:
                self._interruptible = False
        self.check()

    def _receive(self, *_: object) -> None:
        self._received = True
        if self._interruptible:
            self._interruptible = False
            raise Stopped
