"""The weights that this replica holds, and taking on the gateway's state.

An adapter is replaced at once: a job keeps the one that it came with. Base weights change in place, so they wait for
the jobs in flight, and new jobs are sent away until then.
"""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import torch

from denoise_svc.runner import Runner, Watched
from denoise_svc.weights.intake import Intake
from flowtick import v1 as pb
from flowtick.errors import Error, invalid, unavailable
from flowtick.service.upload import Incoming

_UPDATE_ID = re.compile(r"[0-9a-f]{32}")
# Tensors that are read from the device while a tick waits.
_DIGESTS_BETWEEN_TICKS = 128


class HeldWeights:
    def __init__(self, runner: Runner, watched: Watched, updates_dir: Path | None = None) -> None:
        self._runner = runner
        self._pipeline = runner.pipeline
        self._watched = watched
        self.updates_dir = updates_dir
        # Without its two long maps, which follow.
        self._state = pb.StageState()
        self._base: dict[str, str] = {}
        self._lost_base: dict[str, str] = {}
        self._adapters: dict[str, Any] = {}
        # Checked, by ID, and not yet part of the state.
        self._pending: dict[str, Any] = {}
        self._turn = asyncio.Lock()
        self.draining = False
        # Jobs that were taken and not yet submitted, such as those that wait for their KV caches.
        self.expected = 0
        self._none_expected = asyncio.Event()
        self._none_expected.set()

    def describe(self, whole: bool) -> pb.StageState:
        state = pb.StageState(pending=self._pending)
        state.MergeFrom(self._state)
        if whole:
            state.base.update(self._base)
            state.lost_base.update(self._lost_base)
        return state

    @contextlib.contextmanager
    def kept_for(self, key: pb.WeightsKey) -> Iterator[list[Any]]:
        """A job's adapters, if this replica holds the job's weights. The base weights wait until it is submitted."""
        if not self._holds(key) or self._state.asleep:
            raise unavailable("this replica holds other weights than the job's, or is asleep")
        adapters = [self._adapters[update] for update in key.adapter_ids]
        self.expected += 1
        self._none_expected.clear()
        try:
            yield adapters
        finally:
            self.expected -= 1
            if not self.expected:
                self._none_expected.set()

    async def digests(self, key: pb.WeightsKey, names: list[str]) -> pb.Digests:
        """Of the key's adapter, or else of those base weights. Asleep or awake."""
        if not self._holds(key):
            raise unavailable("this replica holds other weights than those asked about")
        if key.adapter_ids:
            return await asyncio.to_thread(self._pipeline.digests, [], self._adapters[key.adapter_ids[0]])
        found = pb.Digests()

        def read(part: list[str]) -> None:
            found.MergeFrom(self._pipeline.digests(part, None))

        async with self._turn:  # so that the base weights stay as they are
            for start in range(0, len(names), _DIGESTS_BETWEEN_TICKS):
                part = names[start : start + _DIGESTS_BETWEEN_TICKS]
                await asyncio.wrap_future(self._runner.between_ticks(partial(read, part)))
        return found

    async def receive(self, upload: Incoming) -> list[str]:
        """Check and keep an update. Returns the checkpoint's names for the tensors of a base update."""
        header = await upload.header()
        dtype = self._pipeline.placement.dtype
        return await self._take(header, lambda: Intake(header, dtype), Intake.feed, upload.data())

    async def read_shared(self, parts: AsyncIterator[pb.SharedPart]) -> list[str]:
        """As `receive`, from the file that the gateway is writing."""
        first = await anext(parts, pb.SharedPart())
        if self.updates_dir is None or not _UPDATE_ID.fullmatch(first.header.name):
            raise invalid("weights", "this denoiser reads only updates in its --updates-dir; send the bytes")
        path = self.updates_dir / f"{first.header.name}.safetensors"
        dtype = self._pipeline.placement.dtype
        progress = (part.written async for part in parts)
        return await self._take(
            first.header, lambda: Intake(first.header, dtype, path, first.start), Intake.read_up_to, progress
        )

    async def sync(self, state: pb.StageState) -> list[str]:
        """Take on the state, or return the IDs of the updates that are still needed for it."""
        async with self._turn:
            changed = {name: update for name, update in state.base.items() if self._base.get(name) != update}
            adapters = {*state.adapters.values(), *state.kept}
            needed = {*changed.values(), *adapters} - self._adapters.keys()
            for update in self._pending.keys() - needed - set(state.pending):
                del self._pending[update]
            missing = needed - self._pending.keys()
            if missing:
                return sorted(missing)
            base: dict[str, torch.Tensor | None] = dict.fromkeys(self._base.keys() - state.base.keys())
            base |= {name: self._pending[update][name] for name, update in changed.items()}
            await self._change(base, state)
            held = self._adapters | {update: self._pending.pop(update) for update in needed}
            self._adapters = {update: held[update] for update in adapters}
            self._base = dict(state.base)
            self._lost_base = dict(state.lost_base)
            for name in ("base", "lost_base", "pending"):
                state.ClearField(name)
            self._state = state
            return []

    def _holds(self, key: pb.WeightsKey) -> bool:
        return (
            key.base_id == self._state.base_id and self._adapters.keys() >= set(key.adapter_ids) and not self.draining
        )

    async def _change(self, base: dict[str, torch.Tensor | None], state: pb.StageState) -> None:
        """Waking comes first, since suspended jobs must then finish. If it fails, everything is as it was."""
        runner = self._runner
        if self._state.asleep and not state.asleep:
            await asyncio.wrap_future(runner.between_ticks(lambda: self._apply({}, asleep=False)))
        if not base and state.asleep == self._state.asleep:
            return
        self.draining = True
        try:
            if state.suspended and not base:
                applied = runner.between_ticks(lambda: self._apply({}, asleep=True))
            else:
                await self._none_expected.wait()
                applied = runner.when_idle(lambda: self._apply(base, state.asleep))
            await asyncio.wrap_future(applied)
        finally:
            self.draining = False

    async def _take(
        self,
        header: pb.WeightsHeader,
        begin: Callable[[], Intake],
        advance: Callable[[Intake, Any], None],
        parts: AsyncIterator[Any],
    ) -> list[str]:
        # A thread of its own, whose OpenMP threads end with it: idle ones slow the model's.
        thread = ThreadPoolExecutor(1, "update")

        async def off_loop(function: Callable[..., Any], *arguments: Any) -> Any:
            with self._watched():
                return await asyncio.wrap_future(thread.submit(function, *arguments))

        with contextlib.ExitStack() as stack:
            stack.callback(thread.shutdown, wait=False)
            try:
                intake = await off_loop(begin)
                stack.callback(thread.submit, intake.close)
                async for part in parts:
                    await off_loop(advance, intake, part)
                checked = await off_loop(self._read, header, intake)
            except (Error, OSError, MemoryError) as error:
                # gRPC hides the status of a call that ends while its caller is writing.
                async for _ in parts:
                    pass
                raise _explain(error) from None
        self._pending[header.name] = checked
        return [] if header.HasField("lora") else list(checked)

    def _read(self, header: pb.WeightsHeader, intake: Intake) -> Any:
        if header.HasField("lora"):
            return self._pipeline.read_adapter(intake.weights(), header.lora)
        return self._pipeline.read_weights(intake.weights())

    def _apply(self, base: dict[str, torch.Tensor | None], asleep: bool) -> None:
        if asleep != self._state.asleep:
            self._pipeline.placement.move(self._pipeline.move, asleep)
            self._runner.asleep = asleep
            self._state.asleep = asleep
        if base:
            self._pipeline.update_weights(base)


def _explain(error: Exception) -> Error:
    if isinstance(error, Error):
        return error
    if isinstance(error, FileNotFoundError) and error.filename:
        return Error("the denoiser cannot find the update; its --updates-dir must be the gateway's STATE_DIR/updates")
    remedy = "make room in its TMPDIR" if isinstance(error, OSError) else "send less, or unload an adapter"
    return Error(f"the denoiser cannot keep the upload ({error}); {remedy}", grpc.StatusCode.RESOURCE_EXHAUSTED)
