"""The queue's two bounds: how many requests are in flight, and how many bytes they hold."""

import contextlib
from collections.abc import Iterator

import grpc

from flowtick.errors import Error, invalid

# One result counts for at most this share of the bytes, so that a large one being read does not shut the queue.
_RESULT_SHARE = 4


class Budget:
    def __init__(self, max_requests: int, max_bytes: int) -> None:
        self.max_requests = max_requests
        self.max_bytes = max_bytes
        self.requests = 0
        self.bytes = 0
        # A moving average of a request's seconds, from which a full queue says when to retry.
        self._typical_seconds = 1.0

    @contextlib.contextmanager
    def enter(self) -> Iterator["Charge"]:
        if self.requests >= self.max_requests:
            raise self.full(f"{self.max_requests} requests", "--max-queue")
        charge = Charge(self)
        self.requests += 1
        try:
            yield charge
        finally:
            self.requests -= 1
            self.bytes -= charge.inputs + charge.unread

    def observe(self, seconds: float) -> None:
        self._typical_seconds += 0.05 * (seconds - self._typical_seconds)

    def check_size(self, size: int) -> None:
        if size > self.max_bytes:
            problem = f"holds {size} bytes with its embeddings, and the whole queue may hold {self.max_bytes}"
            raise invalid("request", f"{problem}; send less, or raise --max-queue-bytes")

    def full(self, amount: str, flag: str) -> Error:
        wait = min(max(self._typical_seconds / max(self.requests, 1), 0.1), 30.0)
        message = f"the queue is full, at {amount}; retry in {wait:.1f} s, or raise {flag}"
        return Error(message, grpc.StatusCode.RESOURCE_EXHAUSTED, retry_after=wait)


class Charge:
    """What one request counts for."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.inputs = 0
        self.unread = 0

    def set_inputs(self, size: int) -> None:
        """The request with its embeddings. Raises if there is no room."""
        budget = self._budget
        budget.check_size(size)
        growth = size - self.inputs
        if growth > 0 and budget.bytes + growth > budget.max_bytes:
            raise budget.full(f"{budget.bytes} bytes", "--max-queue-bytes")
        budget.bytes += growth
        self.inputs = size

    def set_unread(self, size: int) -> None:
        """Of a result that waits in a denoiser. It exists already, so only later requests can be refused."""
        size = min(size, self._budget.max_bytes // _RESULT_SHARE)
        self._budget.bytes += size - self.unread
        self.unread = size
