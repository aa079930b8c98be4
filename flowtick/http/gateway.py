"""Calls to the gateway. Unlike the Python client, this counts each piece of a reply before it keeps it."""

import contextlib
import io
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf.empty_pb2 import Empty

from flowtick import v1 as pb
from flowtick.client import calls
from flowtick.client.events import Collector
from flowtick.client.result import Result
from flowtick.client.session import Session
from flowtick.errors import Error, is_transport_failure, unavailable
from flowtick.http.memory import Share
from flowtick.service.channels import FIXED_WINDOWS, Peer
from flowtick.service.logs import log
from flowtick.v1.gateway_pb2_grpc import GatewayStub


@dataclass
class Reply:
    # It holds no files.
    result: Result
    # By output, and then by frame or layer.
    files: dict[tuple[int, int], io.BytesIO]
    # The size of the files and the tensors.
    bytes: int


class Gateway:
    def __init__(self, address: str, token: str | None, tls: str | bool) -> None:
        self.address = address
        self.tls = tls
        peer = Peer.of(address, token, tls)
        self._metadata = peer.metadata
        self._stub: Any = GatewayStub(peer.open(grpc.aio, FIXED_WINDOWS))

    async def capabilities(self) -> pb.Capabilities:
        with _public_errors():
            return await self._stub.GetCapabilities(Empty(), metadata=self._metadata)

    async def status(self) -> pb.Status:
        with _public_errors():
            return await self._stub.GetStatus(Empty(), metadata=self._metadata)

    def prepare(self, parameters: dict[str, Any]) -> calls.Call:
        """A rollout, if any parameter belongs to one. A full queue is not waited for: the caller gets a 429."""
        return calls.Call(None, parameters, Session(self.address, queue_wait=0))

    async def check(self, call: calls.Call) -> None:
        """Raise the gateway's refusal of a call, if it has one."""
        asked = pb.CheckRequest(method=call.method.lower(), request=call.request)
        with _public_errors():
            await self._stub.Check(asked, metadata=self._metadata)

    async def run(self, call: calls.Call, share: Share, report: Callable[[pb.Event], None]) -> Reply:
        """Gives `report` the progress, previews and restarts. It never waits for the HTTP caller to read."""
        collector = Collector()
        files: dict[tuple[int, int], io.BytesIO] = defaultdict(io.BytesIO)
        size = 0
        result = None
        request, timeout = call.next_try()
        messages = getattr(self._stub, call.method)(request, metadata=self._metadata + call.metadata, timeout=timeout)
        with _public_errors(), contextlib.ExitStack() as ending:
            ending.callback(messages.cancel)
            async for message in messages:
                kind = message.WhichOneof("kind")
                if kind in ("image", "tensor"):
                    size += message.ByteSize()
                    share.overdraw("reply", size)
                if kind == "restart":
                    files.clear()
                    size = 0
                if kind in ("progress", "preview", "restart"):
                    report(message)
                if kind == "image":
                    files[message.image.output, message.image.frame].write(message.image.png)
                elif kind in ("tensor", "restart", "result"):
                    event = collector.take(message)
                    result = event.result if event else None
        if result is None:
            raise calls.cut_short()
        return Reply(result, dict(sorted(files.items())), size)


@contextlib.contextmanager
def _public_errors() -> Iterator[None]:
    """gRPC's failures as errors for an HTTP caller, to whom the services' addresses mean nothing."""
    try:
        yield
    except grpc.RpcError as failure:
        error = Error.from_wire(failure)
        lost = is_transport_failure(failure)
        if error.code == grpc.StatusCode.UNAVAILABLE:
            log("warning", "unavailable", reason=str(error))
            missing = "the gateway" if lost else "a stage of the model"
            raise unavailable(f"{missing} is down or restarting; try again, or see the server's log") from None
        if lost and error.code == grpc.StatusCode.DEADLINE_EXCEEDED:
            raise Error("timeout: the gateway did not answer in time; allow longer", error.code, "timeout") from None
        raise error from None
