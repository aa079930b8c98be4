"""Rank 0 of a denoiser on several devices. An error on any rank ends them all, unless all know of it: see NoRoom."""

import contextlib
import dataclasses
import itertools
import pickle
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from denoise_svc.ranks import following
from denoise_svc.ranks.processes import Processes
from denoise_svc.ranks.rank import NoRoom, Rank
from denoise_svc.ranks.wire import Wire
from flowtick.device.mesh import Mesh
from flowtick.device.placement import Placement
from flowtick.errors import invalid
from flowtick.models import FlowModel, Inputs
from flowtick.nn.adapters import Adapter
from flowtick.options import DenoiserOptions

# Replaced weights pass through each device about this many bytes at a time.
_UPDATE_BYTES = 2**28


class Leader(Rank):
    def __init__(self, family: FlowModel, placement: Placement, options: DenoiserOptions) -> None:
        self._others = Processes(options.devices - 1)
        for rank, pipe in enumerate(self._others.pipes, 1):
            own = dataclasses.replace(placement, device=_device_of(rank, placement.device))
            where = rank, self._others.meeting, sys.path, pickle.dumps(type(family)), family.checkpoint
            pipe.send(following.Start(*where, own, torch.get_num_threads(), options))
        self._others.replies()
        self._everyone = Mesh.join(self._others.meeting, 0, placement.device, options)
        super().__init__(family, placement, options, self._everyone)
        ours = following.describe(family, self)
        for theirs in self._others.replies():
            if theirs["weights"] != ours["weights"]:
                raise invalid("model", "changed while the ranks were loading it; start again once it is written")
            if theirs["kernels"] != ours["kernels"]:
                raise invalid("device", "the denoiser's GPUs give different bits; use GPUs of one kind")
        self._others.note_loaded()
        self._wire = Wire(self.models, placement.device)
        self._numbers = itertools.count()
        # The adapters that the other ranks hold, with the numbers that they know them by.
        self._sent = weakref.WeakKeyDictionary[Adapter, int]()

    def warm_up(self, most_tokens: int) -> None:
        with self._together("warm_up", most_tokens):
            super().warm_up(most_tokens)

    def velocities(self, rows: Sequence[Inputs]) -> list[Tensor]:
        # The other ranks keep nothing between steps, and every rank must take the same path.
        rows = [dataclasses.replace(row, cache=None) for row in rows]
        self._share_adapters({term.adapter for row in rows for term in row.lora})
        numbered = []
        for row in rows:
            lora: Any = tuple((self._sent[term.adapter], term.scale) for term in row.lora)
            numbered.append(dataclasses.replace(row, lora=lora))
        with self._together("velocities", numbered):
            return super().velocities(rows)

    def update(self, weights: Mapping[str, Tensor | None]) -> None:
        super().update(weights)  # first, since it may refuse
        for part in _in_parts(weights):
            with self._together("update", part):
                pass

    def move(self, device: torch.device) -> None:
        self._sent.clear()
        no_room = False
        with self._together("move", device.type == "cpu"):
            try:
                super().move(device)
            except torch.OutOfMemoryError:
                no_room = True
            no_room = self._everyone.any(no_room)
        if no_room:
            raise torch.OutOfMemoryError

    def _share_adapters(self, needed: set[Adapter]) -> None:
        for adapter in list(self._sent):
            if not adapter.on_device and adapter not in needed:
                del self._sent[adapter]
        with self._together("keep_only", list(self._sent.values())):
            pass
        for adapter in needed - set(self._sent):
            number = next(self._numbers)
            with self._together("hold", number, adapter.tensors()):
                self._sent[adapter] = number

    @contextlib.contextmanager
    def _together(self, method: str, *arguments: Any) -> Iterator[None]:
        """Has the other ranks make that call, while this one runs the block."""
        try:
            self._wire.send(self._others.pipes, (method, *arguments))
            yield
        except NoRoom:
            raise
        except Exception as error:
            self._others.abort("a call on several devices failed", error=error)


def _device_of(rank: int, first: torch.device) -> torch.device:
    return first if first.type == "cpu" else torch.device(first.type, first.index + rank)


def _in_parts(weights: Mapping[str, Tensor | None]) -> Iterator[dict[str, Tensor | None]]:
    part: dict[str, Tensor | None] = {}
    size = 0
    for name, tensor in weights.items():
        part[name] = tensor
        size += 0 if tensor is None else tensor.nbytes
        if size >= _UPDATE_BYTES:
            yield part
            part = {}
            size = 0
    yield part
