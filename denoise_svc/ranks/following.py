"""What a rank other than 0 does: it loads its part of the transformers, and makes each call that it is told of."""

import contextlib
import pickle
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

import torch

from denoise_svc.ranks.rank import NoRoom, Rank
from denoise_svc.ranks.wire import Wire
from flowtick.checkpoint import Checkpoint
from flowtick.device.mesh import Mesh
from flowtick.device.placement import Placement
from flowtick.errors import Error
from flowtick.models import FlowModel, Inputs
from flowtick.nn.adapters import AdapterTensors, Scaled
from flowtick.options import DenoiserOptions
from flowtick.service import heap


class Start(NamedTuple):
    """All that a rank needs to begin."""

    rank: int
    meeting: int
    # Rank 0's, where the family's module may be.
    python_path: list[str]
    # Pickled, so that it is not imported before that path is set.
    family: bytes
    checkpoint: Checkpoint
    placement: Placement
    threads: int
    options: DenoiserOptions


@dataclass(frozen=True, eq=False)
class Received:
    """An adapter, which a follower holds on its device alone, and for as long as rank 0 does."""

    held: AdapterTensors

    def tensors(self) -> AdapterTensors:
        return self.held


class Follower:
    def __init__(self, start: Start, joining: Callable[[], None]) -> None:
        sys.path[:] = start.python_path
        self._family: FlowModel = pickle.loads(start.family)(start.checkpoint)
        self._placement = start.placement
        torch.set_num_threads(start.threads)
        self._placement.enter_thread()
        joining()
        self._mesh = Mesh.join(start.meeting, start.rank, self._placement.device, start.options)
        self._rank = Rank(self._family, self._placement, start.options, self._mesh)
        self._adapters: dict[int, Any] = {}
        if not self._placement.cuda:
            heap.keep_freed_memory()

    def description(self) -> Any:
        return describe(self._family, self._rank)

    def follow(self, pipe: Connection) -> NoReturn:
        wire = Wire(self._rank.models, self._placement.device)
        while True:
            self._call(*wire.receive(pipe))

    def warm_up(self, most_tokens: int) -> None:
        self._rank.warm_up(most_tokens)

    def hold(self, number: int, tensors: AdapterTensors) -> None:
        self._adapters[number] = Received(tensors)

    def keep_only(self, numbers: Collection[int]) -> None:
        self._adapters = {number: self._adapters[number] for number in numbers}

    def velocities(self, rows: Sequence[Any]) -> None:
        """In each row's `lora`, an adapter goes by its number."""
        adapted: list[Inputs] = []
        for row in rows:
            lora = tuple(Scaled(self._adapters[number], scale) for number, scale in row.lora)
            adapted.append(replace(row, lora=lora))
        with contextlib.suppress(NoRoom):  # rank 0 sends fewer rows next
            self._rank.velocities(adapted)

    def update(self, weights: Mapping[str, torch.Tensor | None]) -> None:
        self._rank.update(weights)

    def move(self, asleep: bool) -> None:
        self._adapters.clear()
        no_room = False
        try:
            self._placement.move(self._rank.move, asleep)
        except Error:
            no_room = True
        self._mesh.any(no_room)

    def _call(self, method: str, *arguments: Any) -> None:
        getattr(self, method)(*arguments)


def describe(family: FlowModel, rank: Rank) -> dict[str, Any]:
    """What must be equal on every rank."""
    digests = family.checkpoint.digests
    return {"weights": [digests.get(name) for name in family.transformers], "kernels": rank.numerics.digest}
