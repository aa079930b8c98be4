"""One stage process, as the gateway sees it: what it last said of itself, and bringing it to the stack's state."""

import asyncio
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.empty_pb2 import Empty

from flowtick import v1 as pb
from flowtick.errors import Error, is_transport_failure
from flowtick.service.channels import Peer
from flowtick.service.logs import log
from gateway.store import Store

_DESCRIBE_TIMEOUT = 3.0


class Replica:
    def __init__(self, peer: Peer, stub: Any, changed: Callable[[], None]) -> None:
        self.address = peer.address
        self.channel = peer.open(grpc.aio)
        self._stub, self._metadata, self._changed = stub(self.channel), peer.metadata, changed
        # None while it does not answer, with the reason in `silence`.
        self.description: pb.Description | None = None
        self.silence = "not asked yet"
        self.asked = False
        # Why it could not take on the stack's state.
        self.sync_error: Error | None = None
        self.syncing = asyncio.Lock()
        # The work that it was sent and has not finished, and the calls that are open.
        self.load = 0
        self.calls = 0
        # Whether it runs a job that was on another replica when that died.
        self.has_suspect = False

    def call(self, method: str, request: Any, timeout: float | None = None) -> Any:
        return getattr(self._stub, method)(request, metadata=self._metadata, timeout=timeout)

    def lose(self, failure: Any) -> None:
        self.description = None
        self.silence = "does not answer" if is_transport_failure(failure) else str(Error.from_wire(failure))

    async def describe(self) -> None:
        try:
            self.description = await self.call("Describe", Empty(), _DESCRIBE_TIMEOUT)
        except grpc.RpcError as failure:
            self.lose(failure)
        self.asked = True
        self._changed()

    def holds(self, state: pb.StageState) -> bool:
        if self.description is None:
            return False
        held = self.description.state
        return all(
            getattr(held, name) == getattr(state, name) for name in ("weights_version", "base_id", "adapters", "asleep")
        )

    async def sync(self, wanted: Callable[[], pb.StageState], store: Store) -> None:
        """Send the state, and the updates in it that the replica lacks."""
        async with self.syncing:
            if self.description is None or self.holds(state := wanted()):
                return
            self.sync_error = None
            try:
                while missing := (await self.call("Sync", state)).missing:
                    for update in missing:
                        await self.upload(update, store)
            except grpc.RpcError as failure:
                if not is_transport_failure(failure):
                    self.sync_error = Error.from_wire(failure)
            except Error as error:
                self.sync_error = error
            if self.sync_error:
                log("error", "replica cannot take on the state", address=self.address, reason=str(self.sync_error))
            await self.describe()

    async def upload(self, update: str, store: Store) -> pb.UploadResponse:
        with store.read(update) as parts:
            return await self.call("Upload", parts)
