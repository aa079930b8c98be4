"""The one thread that owns a stage's model, and the watchdog on it. Keepalive pings do not see a hung model call."""

import asyncio
import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from flowtick.service import process
from flowtick.service.logs import log

T = TypeVar("T")
# How long the model waits for the interpreter after each kernel, while another thread runs Python.
_SWITCH_INTERVAL = 2e-4
# Long enough for health checks, and the gateway, to learn why the stage is about to go.
_LAST_WORDS = 1.0


class ModelThread:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        # When each watched call began. An update is checked on another thread, beside the model's.
        self._busy_since: dict[object, float] = {}
        self._executor = ThreadPoolExecutor(1, "model")
        sys.setswitchinterval(_SWITCH_INTERVAL)
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def call(self, function: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
        """Cancelling the future drops a call that has not begun."""
        return asyncio.wrap_future(self._executor.submit(function, *arguments))

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        call = object()
        self._busy_since[call] = time.monotonic()
        try:
            yield
        finally:
            del self._busy_since[call]

    def ticking(self) -> bool:
        now = time.monotonic()
        return all(now - since < self._timeout for since in self._busy_since.copy().values())

    def _watch(self) -> None:
        while True:
            time.sleep(min(self._timeout / 4, 1.0))
            if not self.ticking():
                time.sleep(_LAST_WORDS)
                if not self.ticking():
                    log("error", "a model call has hung; exiting", tick_timeout=self._timeout)
                    process.leave(1)
