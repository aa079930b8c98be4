"""Who is admitted, and who runs in a tick. It holds no tensors and reads no clock."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)
# This share of the memory is kept for small requests, which would otherwise wait behind a queue of large ones.
_EXPRESS_SHARE = 8
# A request may use it if it is this many times smaller than the one that holds up the queue.
_EXPRESS_RATIO = 4
# After running out of memory, the token budget doubles again each time that this many ticks have passed.
_RECOVERY_TICKS = 64


class Demand(NamedTuple):
    samples: int  # that could take a step now
    tokens: int  # for each


@dataclass
class _Seat:
    memory: int
    express: bool
    turn: int  # when it was last served, or else admitted
    served: bool = False


class Scheduler(Generic[K]):
    def __init__(self, token_budget: int, memory_budget: int) -> None:
        self.token_budget = self._full_budget = token_budget
        # By `express`.
        self._free = {True: memory_budget // _EXPRESS_SHARE, False: memory_budget - memory_budget // _EXPRESS_SHARE}
        self.largest_request = self._free[False]
        self.waiting: dict[K, int] = {}
        self.running: dict[K, _Seat] = {}
        self._turn = self._tick = self._shrunk_at = 0

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def add(self, key: K, memory: int) -> None:
        if memory > self.largest_request:
            raise ValueError("the request could never be admitted")
        self.waiting[key] = memory

    def remove(self, key: K) -> None:
        self.waiting.pop(key, None)
        if seat := self.running.pop(key, None):
            self._free[seat.express] += seat.memory

    def admit(self) -> list[K]:
        """The requests that memory now has room for, in order of arrival."""
        admitted, blocker = [], None
        for key, memory in self.waiting.items():
            if blocker is None and memory > self._free[False]:
                blocker = memory
            if blocker is None or memory <= min(self._free[True], blocker // _EXPRESS_RATIO):
                self.running[key] = seat = _Seat(memory, express=blocker is not None, turn=self._next_turn())
                self._free[seat.express] -= memory
                admitted.append(key)
        for key in admitted:
            del self.waiting[key]
        return admitted

    def share(self, demands: Mapping[K, Demand]) -> dict[K, int]:
        """How many samples of each request step in this tick: one each, round after round, while tokens last.

        Ticks take turns to favour newcomers, smallest first, and those who have waited longest. The first in line
        always runs, so a sample larger than the budget runs alone.
        """
        self._tick += 1
        if (self._tick - self._shrunk_at) % _RECOVERY_TICKS == 0:
            self.token_budget = min(2 * self.token_budget, self._full_budget)

        def place(key: K) -> tuple[bool, int, int]:
            seat, demand = self.running[key], demands[key]
            newcomer = self._tick % 2 == 0 and not seat.served
            return not newcomer, demand.samples * demand.tokens if newcomer else 0, seat.turn

        line = sorted((key for key, demand in demands.items() if demand.samples), key=place)
        shares: dict[K, int] = {}
        left = self.token_budget
        while line:
            again = []
            for key in line:
                if demands[key].tokens <= left or not shares:
                    left -= demands[key].tokens
                    shares[key] = shares.get(key, 0) + 1
                    if shares[key] < demands[key].samples:
                        again.append(key)
            line = again
        for key in shares:
            self.running[key].turn, self.running[key].served = self._next_turn(), True
        return shares

    def shrink(self, tokens: int) -> None:
        """A tick of this many tokens ran out of memory."""
        self.token_budget, self._shrunk_at = max(tokens // 2, 1), self._tick

    def restore(self) -> None:
        """The request that could not fit has gone."""
        self.token_budget = self._full_budget

    def _next_turn(self) -> int:
        self._turn += 1
        return self._turn
