"""Changes to the stack's state. Each is checked, written down, and then brought to the replicas, one at a time.

From the moment that it is written down, requests go only to replicas that hold it.
"""

import asyncio
import hashlib
import math
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

import grpc

from flowtick import v1 as pb
from flowtick.errors import Error, invalid, quote
from flowtick.service.logs import log
from flowtick.service.upload import Incoming
from gateway.admission.fields import check_method
from gateway.pool import Lease, Pool
from gateway.store import Store

T = TypeVar("T")
_MAX_NAME_BYTES = 256


class Weights:
    def __init__(self, store: Store, denoisers: Pool, pools: Sequence[Pool], max_upload_bytes: int) -> None:
        self._store, self._denoisers, self._pools = store, denoisers, pools
        self._max_upload_bytes = max_upload_bytes
        self._turn = asyncio.Lock()
        self._changes: set[asyncio.Task[Any]] = set()
        self._falling_asleep = False

    @property
    def state(self) -> pb.StageState:
        return self._store.state

    @property
    def asleep(self) -> bool:
        return self._falling_asleep or self.state.asleep

    def identity(self) -> str:
        held = [self.state.base_id, *sorted(self.state.adapters.values())]
        return hashlib.sha256(" ".join(held).encode()).hexdigest()[:16] if any(held) else ""

    def key(self, request: pb.Request) -> pb.WeightsKey:
        """The weights that a request would run on now."""
        adapter = self._adapter("adapter", request.adapter) if request.HasField("adapter") else ""
        return pb.WeightsKey(base_id=self.state.base_id, adapter_id=adapter)

    async def load_adapter(self, upload: Incoming) -> int:
        header = await self._header("load_adapter", upload)
        if not 0 < len(header.name.encode()) <= _MAX_NAME_BYTES or not header.name.isprintable():
            raise invalid("name", f"must be 1 to {_MAX_NAME_BYTES} bytes of printable text, not {quote(header.name)}")
        if not all(map(math.isfinite, (header.lora.alpha, *header.lora.alpha_pattern.values()))):
            raise invalid("alpha", "is NaN or infinite; give a finite number")
        header.lora.SetInParent()  # which marks the upload as an adapter

        def edit(state: pb.StageState, update: str, _: Sequence[str]) -> None:
            state.adapters[header.name] = update

        return await self._whole(self._apply(await self._store.write(header, upload.data()), edit))

    async def update_base(self, upload: Incoming) -> int:
        header = await self._header("update_weights", upload)
        if header.name or header.HasField("lora"):
            raise invalid("name", "a name and a LoRA config belong to an adapter; call LoadAdapter, or leave them out")

        def edit(state: pb.StageState, update: str, names: Sequence[str]) -> None:
            state.base_id = update
            state.base.update(dict.fromkeys(names, update))

        return await self._whole(self._apply(await self._store.write(header, upload.data()), edit))

    async def unload_adapter(self, name: str) -> int:
        async def unload() -> int:
            self._adapter("name", name)
            state = self._next_version()
            del state.adapters[name]
            await self._commit(state)
            return state.weights_version

        return await self._whole(unload())

    async def set_asleep(self, asleep: bool, idle: Callable[[], Awaitable[object]]) -> None:
        async def switch() -> None:
            self._falling_asleep = asleep
            try:
                if asleep:
                    await idle()
                error = await self._commit(self._copy(asleep=asleep))
            finally:
                self._falling_asleep = False
            if error:
                raise error

        await self._whole(switch())

    def _adapter(self, field: str, name: str) -> str:
        if name not in self.state.adapters:
            loaded = f"call load_adapter first, or use one of {quote(sorted(self.state.adapters))}"
            raise Error(f"{field}: no adapter is named {quote(name)}; {loaded}", grpc.StatusCode.NOT_FOUND, field)
        return self.state.adapters[name]

    async def _header(self, method: str, upload: Incoming) -> pb.WeightsHeader:
        check_method(method, await self._denoisers.capabilities())
        header = await upload.header()
        if upload.size > self._max_upload_bytes:
            remedy = "send less at a time, or raise --max-upload-bytes"
            raise invalid("weights", f"{upload.size} bytes are over the limit of {self._max_upload_bytes}; {remedy}")
        return header

    async def _whole(self, change: Coroutine[Any, Any, T]) -> T:
        """Run a change in its turn, and to its end even if the caller leaves."""

        async def in_turn() -> T:
            async with self._turn:
                return await change

        self._changes.add(task := asyncio.create_task(in_turn()))
        task.add_done_callback(self._changes.discard)
        return await asyncio.shield(task)

    async def _apply(self, update: str, edit: Callable[[pb.StageState, str, Sequence[str]], None]) -> int:
        async def check(lease: Lease) -> pb.UploadResponse:
            lease.accepted = True  # an upload that kills two replicas is not spread, as a request is not
            return await lease.replica.upload(update, self._store)

        try:
            # One denoiser's word is enough: they all hold the same model.
            checked = await self._denoisers.run(check, lambda _: True, 0, update)
            edit(state := self._next_version(), update, checked.names)
            await self._commit(state)
            return state.weights_version
        finally:
            self._store.discard(update)

    def _copy(self, **changes: Any) -> pb.StageState:
        return pb.StageState(**{field.name: value for field, value in self.state.ListFields()} | changes)

    def _next_version(self) -> pb.StageState:
        return self._copy(weights_version=self.state.weights_version + 1)

    async def _commit(self, state: pb.StageState) -> Error | None:
        await self._store.commit(state, (await self._denoisers.capabilities()).fingerprint)
        errors = await asyncio.gather(*(pool.sync() for pool in self._pools))
        log(
            "info",
            "state changed",
            weights_version=state.weights_version,
            adapters=[*state.adapters],
            asleep=state.asleep,
        )
        return next(filter(None, errors), None)
