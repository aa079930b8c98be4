"""The weights that this replica holds, and taking on the gateway's state.

An adapter is replaced at once: a job keeps the one that it came with. Base weights change in place, so they wait for
the jobs in flight, and new jobs are sent away until then.
"""

import asyncio
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import numpy as np
import torch

from denoise_svc.runner import Runner
from flowtick import tensors
from flowtick import v1 as pb
from flowtick.device import to_torch
from flowtick.errors import Error, invalid, quote, unavailable
from flowtick.service.upload import Incoming


class Weights:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._pipeline = runner, runner.pipeline
        # As it is described to the gateway, without the base map.
        self.state = pb.StageState()
        self._base: dict[str, str] = {}
        self._adapters: dict[str, Any] = {}
        # Checked, by ID, and not yet part of the state.
        self._uploads: dict[str, Any] = {}
        self._turn = asyncio.Lock()
        self._draining = False

    def adapter_for(self, key: pb.WeightsKey) -> Any:
        """A job's adapter or None, if this replica holds the weights that the job must run on."""
        stale = key.base_id != self.state.base_id or key.adapter_id not in ("", *self._adapters)
        if stale or self._draining or self.state.asleep:
            raise unavailable("this replica holds other weights than the job's, or is asleep")
        return self._adapters.get(key.adapter_id)

    async def receive(self, upload: Incoming) -> list[str]:
        """Check and keep an update. Returns the checkpoint's names for the tensors of a base update."""
        header = await upload.header()
        # A whole transformer may not fit in memory twice. The file has no name, so a crash leaves nothing behind.
        try:
            with tempfile.TemporaryFile() as spool:
                async for piece in upload.data():
                    spool.write(piece)
                spool.write(b"\0")  # an empty file cannot be mapped
                spool.flush()
                # A thread of its own, whose OpenMP threads end with it: idle ones slow the model's.
                with ThreadPoolExecutor(1) as thread:
                    self._uploads[header.name] = await asyncio.wrap_future(thread.submit(self._check, header, spool))
        except OSError as error:
            raise Error(f"the denoiser cannot keep the upload ({error.strerror}); make room in its TMPDIR") from None
        return [] if header.HasField("lora") else list(self._uploads[header.name])

    def _check(self, header: pb.WeightsHeader, spool: IO[bytes]) -> Any:
        mapped, start, weights = np.memmap(spool, np.uint8, "c"), 0, {}
        for spec in header.tensors:
            data = mapped[start : (start := start + tensors.byte_size(spec, "weights"))]
            array = np.require(data.view(tensors.DTYPES[spec.dtype]).reshape(spec.shape), requirements=["A", "E"])
            weights[spec.name] = tensor = to_torch(array)
            if not tensor.to(self._pipeline.placement.dtype).isfinite().all():
                raise invalid("weights", f"{quote(spec.name)} holds NaN or infinity; nothing was changed")
        if header.HasField("lora"):
            return self._pipeline.read_adapter(weights, header.lora)
        return self._pipeline.read_weights(weights)

    async def sync(self, state: pb.StageState) -> list[str]:
        """Take on the state, or return the IDs of the updates that are still needed for it."""
        async with self._turn:
            changed = {name: update for name, update in state.base.items() if self._base.get(name) != update}
            needed = {*changed.values(), *state.adapters.values()} - self._adapters.keys()
            if missing := sorted(needed - self._uploads.keys()):
                return missing
            base: dict[str, torch.Tensor | None] = dict.fromkeys(self._base.keys() - state.base.keys())
            base |= {name: self._uploads[update][name] for name, update in changed.items()}
            held = self._adapters | self._uploads
            if base or state.asleep != self.state.asleep:
                self._draining = True
                try:
                    await asyncio.wrap_future(self._runner.when_idle(lambda: self._apply(base, state.asleep)))
                finally:
                    self._draining = False
            self._adapters = {update: held[update] for update in state.adapters.values()}
            self._base, self._uploads = dict(state.base), {}
            state.ClearField("base")
            self.state = state
            return []

    def _apply(self, base: dict[str, torch.Tensor | None], asleep: bool) -> None:
        # Waking may fail for lack of memory, and must then leave everything as it was.
        if asleep != self.state.asleep:
            self._pipeline.placement.move(self._pipeline.move, asleep)
        if base:
            self._pipeline.update_weights(base)
