"""One stage process, as the gateway sees it: what it last said of itself, and bringing it to the stack's state."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from flowtick import v1 as pb
from flowtick.errors import Error, is_transport_failure
from flowtick.protocol import fingerprints
from flowtick.service.channels import Peer
from flowtick.service.logs import log
from gateway.routing.retry import Death, Half
from gateway.weights.store import Store
from gateway.weights.transfer import Transfer
from gateway.weights.update_file import Damaged, Reader

_DESCRIBE_TIMEOUT = 3.0
# Large input files may take this share of an encoder's budget.
_FILES_SHARE = 8


class Replica:
    def __init__(self, peer: Peer, stub: Any, store: Store, changed: Callable[[], None], stall_timeout: float) -> None:
        self.address = peer.address
        self.channel = peer.open(grpc.aio)
        self._stub = stub(self.channel)
        self._metadata = peer.metadata
        self._store = store
        self._changed = changed
        self._stall_timeout = stall_timeout
        # None while it does not answer, with the reason in `silence`.
        self.description: pb.Description | None = None
        self.silence = "not asked yet"
        self.asked = False
        # Why it could not take on the stack's state.
        self.sync_error: Error | None = None
        self._syncing: asyncio.Task[None] | None = None
        # Whether it is finishing its jobs to take on another state. It turns new ones away until then.
        self.draining = False
        # The store's revision that it last took on.
        self.revision = -1
        # Large jobs and embeddings travel one at a time: until it has arrived, each is in memory three times.
        self.sending = asyncio.Lock()
        # The bytes of the input files that an encoder holds, and the turn of the next job that brings some.
        self._file_bytes = 0
        self._files_left = asyncio.Event()
        self._next_files = asyncio.Lock()
        # The work that it was sent and has not finished, and the calls that are open.
        self.load = 0
        self.calls = 0
        # The suspects that it runs, and how many of them.
        self.half: Half | None = None
        self.suspects = 0
        # What its jobs will have in common if this process dies.
        self.death = Death()

    @property
    def syncing(self) -> bool:
        return self._syncing is not None

    @property
    def is_asleep(self) -> bool | None:
        """None while it does not answer."""
        return None if self.description is None else self.description.state.asleep

    def call(self, method: str, request: Any, timeout: float | None = None) -> Any:
        return getattr(self._stub, method)(request, metadata=self._metadata, timeout=timeout)

    @contextlib.asynccontextmanager
    async def room_for_files(self, size: int) -> AsyncIterator[None]:
        """Hold this while an encoder has a job's input files. Files that wait here are in the gateway's budget."""
        async with self._next_files:
            while self._file_bytes and self._file_bytes + size > self._most_file_bytes():
                self._files_left.clear()
                await self._files_left.wait()
            self._file_bytes += size
        try:
            yield
        finally:
            self._file_bytes -= size
            self._files_left.set()

    def _most_file_bytes(self) -> float:
        return self.description.status.counters["memory_budget"] / _FILES_SHARE if self.description else 0

    def lose(self, failure: Any) -> None:
        self.description = None
        self.silence = "does not answer" if is_transport_failure(failure) else str(Error.from_wire(failure))

    async def describe(self) -> None:
        store = self._store
        asked = pb.DescribeRequest(whole_state=store.may_inherit, sampled=fingerprints.is_sampled(store.fingerprint))
        try:
            self.description = await self.call("Describe", asked, _DESCRIBE_TIMEOUT)
        except grpc.RpcError as failure:
            self.lose(failure)
        self.asked = True
        self._changed()

    def holds(self, state: pb.StageState) -> bool:
        if self.description is None or self.must_drain(state):
            return False
        held = self.description.state
        same = held.weights_version == state.weights_version and (held.adapters, held.kept) == (
            state.adapters,
            state.kept,
        )
        return same and set(held.pending) <= set(state.pending)

    def takes_jobs(self, fits: Callable[[pb.StageState], bool]) -> bool:
        return self.description is not None and fits(self.description.state) and not self.draining

    def must_drain(self, state: pb.StageState) -> bool:
        """Whether it can take on the state only when it has no jobs."""
        if self.description is None:
            return False
        held = self.description.state
        return held.base_id != state.base_id or held.asleep != state.asleep

    def begin_sync(self, wanted: Callable[[], pb.StageState]) -> None:
        """Bring it to the state, and to any that follows meanwhile."""
        if self._syncing is None:
            self._syncing = asyncio.create_task(self._sync(wanted))

    def transfer(self) -> Transfer:
        shares_files = self.description is not None and self.description.shares_files
        return Transfer(self.call, shares_files, self._stall_timeout)

    async def upload(self, update: str, digest: str) -> pb.UploadResponse:
        """Send an update from its file. One that turns out to be damaged is marked, and raises DATA_LOSS."""
        transfer = self.transfer()
        try:
            reader = await asyncio.to_thread(Reader, self._store.path(update))
            await transfer.begin(update, reader.header, reader.start)
            blocks = reader.blocks(digest or None)
            while block := await asyncio.to_thread(next, blocks, b""):
                await transfer.send([block])
            return await transfer.finish()
        except Damaged as damage:
            self._store.mark_damaged(update, damage)
            raise Error(f"the stored update {update} {damage}; send it again", grpc.StatusCode.DATA_LOSS) from None
        except OSError as error:
            raise Error(f"the gateway cannot read the stored update {update} ({error.strerror})") from None
        finally:
            transfer.cancel()

    async def _sync(self, wanted: Callable[[], pb.StageState]) -> None:
        try:
            while self.description is not None and not self.holds(wanted()):
                revision = self._store.revision
                state = wanted()
                self.draining = self.must_drain(state)
                if await self._offer(state):
                    self.sync_error = None
                    await self.describe()
                    self.revision = revision
            self.sync_error = None
        except (grpc.RpcError, Error) as failure:
            if isinstance(failure, Error) or not is_transport_failure(failure):
                self.sync_error = failure if isinstance(failure, Error) else Error.from_wire(failure)
                log("error", "replica cannot take on the state", address=self.address, reason=str(self.sync_error))
            await self.describe()
        finally:
            self._syncing = None
            self.draining = False
            self._changed()

    async def _offer(self, state: pb.StageState) -> bool:
        """Whether the replica took the state. If not, it has been sent what it lacked."""
        store = self._store
        missing = (await self.call("Sync", state)).missing
        for update in missing:
            if update not in store.records:
                continue
            try:
                await self.upload(update, store.records[update].digest)
            except grpc.aio.AioRpcError as failure:
                if failure.code() != grpc.StatusCode.INVALID_ARGUMENT:
                    raise
                store.mark_damaged(update, Damaged(f"is refused by a denoiser ({failure.details()})"))
            except Error:
                # The next state leaves out an update that is damaged, or was replaced meanwhile.
                if update in store.records and update not in store.damaged:
                    raise
        return not missing
