"""Changes to the stack's state. Each is checked, written down, and then brought to the replicas.

Requests that are admitted once it is written down run on it, and earlier ones on what they were admitted with. Changes
take turns only to be written down, so one that waits for requests to finish holds up no other.
"""

import asyncio
import contextlib
import hashlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Sized
from typing import Any, TypeVar

import grpc

from flowtick import v1 as pb
from flowtick.errors import Error, invalid, quote
from flowtick.options import Limits
from flowtick.protocol import adapter_keys
from flowtick.protocol.parameters import adapter_names, adapter_versions, lora_scales
from flowtick.service.logs import log
from flowtick.service.upload import Incoming
from gateway.admission.fields import check_method
from gateway.routing.pool import Lease
from gateway.routing.stages import Stages
from gateway.waits import Waits
from gateway.weights import versions
from gateway.weights.pins import Pin
from gateway.weights.store import Record, Store, no_room
from gateway.weights.transfer import Transfer
from gateway.weights.update_file import BLOCK_BYTES, Writer

T = TypeVar("T")
_MAX_NAME_BYTES = 256


class Updates:
    def __init__(self, store: Store, stages: Stages, limits: Limits, keep_versions: int) -> None:
        self._keep_versions = keep_versions
        self._store = store
        self._denoisers = stages.denoisers
        self._stages = stages
        self._limits = limits
        self._committing = asyncio.Lock()
        # Sleep and wake take turns with each other.
        self._switching = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        # The name and size of each adapter that is on its way in.
        self._arriving: list[tuple[str, int]] = []
        self._waits = Waits()
        self._falling_asleep = False
        # The requests that the last suspending sleep has paused.
        self._paused: Sized = ()

    @property
    def state(self) -> pb.StageState:
        return self._store.state

    @property
    def history(self) -> str:
        return self._store.history

    @property
    def asleep(self) -> bool:
        return self._falling_asleep or self.state.asleep

    def pin(self, request: pb.Request) -> Pin:
        """The weights that a request gets if it is admitted now. Refuses an unknown adapter, and damaged weights."""
        pin = Pin(self.state, self._adapters_of(request))
        self.check_whole(pin)
        if request.HasField("past_key_values") and request.past_key_values.metadata.weights != self.digest(
            request, pin
        ):
            problem = "was made under other weights: another adapter or lora_scale, or before an update"
            raise invalid("past_key_values", f"{problem}; give the same ones, or make the cache again")
        return pin

    @contextlib.contextmanager
    def pinned(self, request: pb.Request) -> Iterator[Pin]:
        pin = self.pin(request)
        with self._store.pinned(pin):
            yield pin

    def check_whole(self, pin: Pin) -> None:
        for update in self._store.damaged:
            if update in pin.adapters or update in pin.state.base.values():
                raise Error(self._store.explain_damage(update, pin.state), grpc.StatusCode.DATA_LOSS)

    def digest(self, request: pb.Request, pin: Pin) -> str:
        """Of the content of those weights, so that another stack can tell them. Empty for the checkpoint's own."""
        records = self._store.records
        words = self._base_digests(pin.state)
        for update, scale in zip(pin.adapters, lora_scales(request), strict=True):
            if scale:
                words.append(f"{records[update].digest}*{scale}")
        return _hash(words) if words else ""

    def version_of(self, update: str) -> int:
        return self._store.records[update].version

    def status(self) -> pb.Status:
        """The part of the stack's status that is about its weights."""
        store = self._store
        state = store.state
        records = store.records
        status = pb.Status(weights_version=state.weights_version, adapters=sorted(state.adapters), asleep=state.asleep)
        status.suspended = state.suspended
        if state.base_id or state.adapters:
            status.weights_id = _hash([state.base_id, *sorted(state.adapters.values())])
        if state.base:
            status.base_digest = _hash(self._base_digests(state))
            status.base_version = max(records[update].version for update in state.base.values())
        for name in status.adapters:
            record = records[state.adapters[name]]
            details = status.adapter_details.add(
                name=name, rank=record.rank, bytes=record.size, version=record.version, digest=record.digest
            )
            details.kept_versions.extend(versions.kept(state, records, name))
        status.damaged.extend(store.damage())
        status.waiting.extend(self._waits.lines())
        if store.unsaved:
            status.waiting.append(store.unsaved)
        return status

    async def load_adapter(self, upload: Incoming) -> pb.WeightsVersion:
        header = await self._header("load_adapter", upload)
        if not 0 < len(header.name.encode()) <= _MAX_NAME_BYTES or not header.name.isprintable():
            raise invalid("name", f"must be 1 to {_MAX_NAME_BYTES} bytes of printable text, not {quote(header.name)}")
        if not all(map(math.isfinite, (header.lora.alpha, *header.lora.alpha_pattern.values()))):
            raise invalid("alpha", "is NaN or infinite; give a finite number")
        _check_transformer(header, await self._denoisers.capabilities())
        header.lora.SetInParent()  # which marks the upload as an adapter
        self._check_adapter_room(header.name, upload.size)
        self._arriving.append((header.name, upload.size))
        try:
            added = await self._add(header, upload)
        finally:
            self._arriving.remove((header.name, upload.size))
        await self._sync(wait_for_drain=False)
        return added

    async def update_base(self, upload: Incoming) -> pb.WeightsVersion:
        header = await self._header("update_weights", upload)
        if header.name or header.HasField("lora"):
            raise invalid("name", "a name and a LoRA config belong to an adapter; call LoadAdapter, or leave them out")
        _check_base_transformer(header, await self._denoisers.capabilities())
        self._check_none_paused()
        added = await self._add(header, upload)
        version = added.weights_version
        with self._waits.because(f"update_weights (version {version}) waits for the denoisers' requests to finish"):
            await self._store.until_base_is_served(version)
            await self._sync(wait_for_drain=True)
        return added

    async def unload_adapter(self, name: str) -> int:
        def edit(state: pb.StageState) -> None:
            self._adapter("name", name)
            del state.adapters[name]
            self._trim(state, {})
            state.weights_version += 1

        state = await self._to_the_end(self._commit(edit, {}))
        await self._sync(wait_for_drain=False)
        return state.weights_version

    async def sleep(self, ready: Callable[[], Awaitable[object]], paused: Sized | None = None) -> None:
        """Once `ready`. With `paused`, the requests in flight are suspended, and that collection holds them.

        If the caller leaves, or a stage does not follow, the sleep is called off.
        """
        async with self._switching:
            if self.state.asleep:
                await self._denoisers.description()  # which tells a new gateway whether its stored sleep still holds
            if self.state.asleep:
                return await self._follow_switch(asleep=True)
            self._falling_asleep = True
            self._paused = () if paused is None else paused
            until = "finish" if paused is None else "reach a denoiser"
            try:
                with self._waits.because(f"sleep waits for the requests in flight to {until}; abort_all ends them"):
                    await ready()
                await self._to_the_end(self._set_asleep(True, suspended=paused is not None))
                await self._follow_switch(asleep=True)
            except (asyncio.CancelledError, Error):
                await self._to_the_end(self._set_asleep(False))
                raise
            finally:
                self._falling_asleep = False

    async def wake(self) -> None:
        with self._waits.because("wake waits for an earlier sleep or wake"):
            await self._switching.acquire()
        try:
            await self._to_the_end(self._set_asleep(False))
            await self._follow_switch(asleep=False)
        finally:
            self._switching.release()

    async def _follow_switch(self, asleep: bool) -> None:
        with self._waits.because(f"{'sleep' if asleep else 'wake'} waits for the stages to move their weights"):
            error = await self._sync(wait_for_drain=asleep)
            if error:
                raise error
            for pool in self._stages.needed():
                if pool.discovery.targets:
                    await pool.confirm_switch(asleep)

    async def _set_asleep(self, asleep: bool, suspended: bool = False) -> None:
        def edit(state: pb.StageState) -> None:
            state.asleep = asleep
            state.suspended = suspended

        await self._commit(edit, {})

    def _base_digests(self, state: pb.StageState) -> list[str]:
        return [f"{name}={self._store.records[update].digest}" for name, update in sorted(state.base.items())]

    def _adapters_of(self, request: pb.Request) -> list[str]:
        updates = []
        for name, version in zip(adapter_names(request), adapter_versions(request), strict=True):
            newest = self._adapter("adapter", name)
            updates.append(newest if version is None else versions.find(self.state, self._store.records, name, version))
        return updates

    def _trim(self, state: pb.StageState, added: dict[str, Record]) -> None:
        for update in self._store.damaged:
            state.kept.pop(update, None)
        versions.trim(state, self._store.records | added, self._keep_versions, self._limits.max_adapter_bytes)

    def _check_none_paused(self) -> None:
        if self.state.suspended and self._paused:
            problem = f"{len(self._paused)} suspended requests must finish on the weights that they began with"
            remedy = "call wake first, or abort_all; nothing was changed"
            raise Error(f"weights: {problem}; {remedy}", grpc.StatusCode.FAILED_PRECONDITION, "weights")

    def _adapter(self, field: str, name: str) -> str:
        if name not in self.state.adapters:
            loaded = f"call load_adapter first, or use one of {quote(sorted(self.state.adapters))}"
            raise Error(f"{field}: no adapter is named {quote(name)}; {loaded}", grpc.StatusCode.NOT_FOUND, field)
        return self.state.adapters[name]

    def _check_adapter_room(self, name: str, size: int) -> None:
        sizes = {held: self._store.records[update].size for held, update in self.state.adapters.items()}
        sizes.update(self._arriving)
        sizes[name] = size
        total = sum(sizes.values())
        if total > self._limits.max_adapter_bytes:
            problem = f"{len(sizes)} adapters would hold {total} bytes, over {self._limits.max_adapter_bytes}"
            raise invalid("weights", f"{problem}; call unload_adapter, or raise --max-adapter-bytes")

    async def _header(self, method: str, upload: Incoming) -> pb.WeightsHeader:
        check_method(method, await self._denoisers.capabilities())
        header = await upload.header()
        if upload.size > self._limits.max_upload_bytes:
            problem = f"{upload.size} bytes are over the limit of {self._limits.max_upload_bytes}"
            raise invalid("weights", f"{problem}; send less at a time, or raise --max-upload-bytes")
        return header

    async def _add(self, header: pb.WeightsHeader, upload: Incoming) -> pb.WeightsVersion:
        """Receive an update, and make it part of the state."""
        with contextlib.ExitStack() as stack:
            try:
                update = stack.enter_context(self._store.new_update())
                with self._waits.because("an update waits for its bytes, and for the denoisers to check them"):
                    digest, checked = await self._receive(update, header, upload)
            except OSError as error:
                raise no_room(error) from None
            added: dict[str, Record] = {}

            def edit(state: pb.StageState) -> None:
                state.weights_version += 1
                added[update] = Record.of(header, digest, upload.size, state.weights_version)
                if header.HasField("lora"):
                    if header.name in state.adapters:
                        state.kept[state.adapters[header.name]] = header.name
                    state.adapters[header.name] = update
                    self._trim(state, added)
                else:
                    self._check_none_paused()  # again, since the upload took time
                    state.base_id = update
                    state.base.update(dict.fromkeys(checked.names, update))

            async def commit(file: contextlib.ExitStack) -> int:
                with file:
                    return (await self._commit(edit, added)).weights_version

            # From here the file is the commit's to keep or delete, whether or not the caller stays.
            version = await self._to_the_end(commit(stack.pop_all()))
            return pb.WeightsVersion(weights_version=version, history=self.history, tensors=checked.names)

    async def _receive(self, update: str, header: pb.WeightsHeader, upload: Incoming) -> tuple[str, pb.UploadResponse]:
        """Write the upload down, and pass it to every denoiser as it comes. Returns its digest and their verdict."""
        with contextlib.ExitStack() as stack:
            # Not on a thread, which might create the file after a cancelled upload has been cleared away.
            writer = Writer(self._store.path(update), header)
            stack.callback(writer.close)
            transfers = [replica.transfer() for pool in self._stages if pool.takes_updates for replica in pool.sound()]
            for transfer in transfers:
                stack.callback(transfer.cancel)
            await asyncio.gather(*(transfer.begin(update, header, writer.start) for transfer in transfers))
            async for block in _blocks(upload):
                await asyncio.to_thread(writer.write, block)
                await asyncio.gather(*(transfer.send(block) for transfer in transfers))
            flushing = [asyncio.to_thread(writer.make_durable)] if self._store.durable else []
            verdicts = await asyncio.gather(*map(_verdict, transfers), *flushing)
        digest = str(writer.digest)
        # One denoiser's word is enough: they all hold the same model. Any that missed the update asks for it later.
        for verdict in verdicts:
            if verdict is not None:
                return digest, verdict

        async def resend(lease: Lease) -> pb.UploadResponse:
            lease.accepted = True
            lease.running = True
            return await lease.replica.upload(update, digest)

        return digest, await self._denoisers.run(resend, lambda _: True, 0, update)

    async def _to_the_end(self, change: Coroutine[Any, Any, T]) -> T:
        """Run a change to its end even if the caller leaves."""
        task = asyncio.create_task(change)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return await asyncio.shield(task)

    async def _commit(self, edit: Callable[[pb.StageState], None], added: dict[str, Record]) -> pb.StageState:
        async with self._committing:
            state = pb.StageState()
            state.CopyFrom(self.state)
            edit(state)
            if state == self.state:
                return state
            fingerprint = (await self._denoisers.capabilities()).fingerprint if added else self._store.fingerprint
            await self._store.commit(state, fingerprint, added)
        adapters = sorted(state.adapters)
        log("info", "state changed", weights_version=state.weights_version, adapters=adapters, asleep=state.asleep)
        return state

    async def _sync(self, wait_for_drain: bool) -> Error | None:
        errors = await asyncio.gather(*(pool.sync(wait_for_drain) for pool in self._stages))
        return next(filter(None, errors), None)


def _check_transformer(header: pb.WeightsHeader, capabilities: pb.Capabilities) -> None:
    """The two files of a Wan 2.2 LoRA have the same keys, and each fits both transformers."""
    keys = [spec.name for spec in header.tensors]
    if header.lora.transformer:
        adapter_keys.check_transformer(header.lora.transformer, keys)
    elif adapter_keys.has_two(capabilities) and not any(map(adapter_keys.owner, keys)):
        raise invalid(
            "transformer",
            'this model has two transformers, and the adapter does not say which it is for; give "transformer" for a '
            'high-noise file or "transformer_2" for a low-noise one (--transformer of `flowtick adapter load`), or '
            "give a folder that holds both files",
        )


def _check_base_transformer(header: pb.WeightsHeader, capabilities: pb.Capabilities) -> None:
    """Either transformer's `state_dict()` fits the other."""
    for spec in header.tensors if adapter_keys.has_two(capabilities) else ():
        readings = adapter_keys.readings(spec.name)
        if not (adapter_keys.owner(spec.name) or any(name.startswith(f"{adapter_keys.FIRST}.") for name in readings)):
            problem = f"this model has two transformers, and {quote(spec.name)} does not say which it is for"
            remedy = 'give "transformer" (high noise) or "transformer_2" (low noise), or start each name with that'
            raise invalid("transformer", f"{problem}; {remedy}")


async def _blocks(upload: Incoming) -> AsyncIterator[list[bytes]]:
    block: list[bytes] = []
    size = 0
    async for piece in upload.data():
        block.append(piece)
        size += len(piece)
        if size >= BLOCK_BYTES:
            yield block
            block = []
            size = 0
    yield block


async def _verdict(transfer: Transfer) -> pb.UploadResponse | None:
    """None from a denoiser that failed for a reason of its own. Raises if the update is at fault."""
    try:
        return await transfer.finish()
    except grpc.RpcError as failure:
        error = Error.from_wire(failure)
        if error.code == grpc.StatusCode.INVALID_ARGUMENT:
            raise error from None
        return None


def _hash(words: list[str]) -> str:
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:16]
