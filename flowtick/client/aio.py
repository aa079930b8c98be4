"""The asynchronous client."""

import asyncio
import contextlib
import inspect
import os
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Self, Unpack

import grpc
from google.protobuf.empty_pb2 import Empty

from flowtick import v1 as pb
from flowtick.client import calls, many, uploads
from flowtick.client.backlog import Backlog, Outcome, Prompts
from flowtick.client.events import Collector, Event
from flowtick.client.forks import kept_in_forks
from flowtick.client.request import text
from flowtick.client.result import Result
from flowtick.client.scouting import Scouting
from flowtick.client.session import Session
from flowtick.errors import Error
from flowtick.options import DEFAULT_ADDRESS
from flowtick.service.channels import PAUSABLE, Peer
from flowtick.v1.gateway_pb2_grpc import GatewayStub
from flowtick.v1.keywords import GenerateKeywords, RolloutKeywords


class AsyncClient:
    """`Client` for asyncio: the same arguments and methods. Cancelling a task cancels its request.

    It belongs to the event loop on which it makes its first call.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        token: str | None = None,
        tls: bool | str | os.PathLike[str] = False,
        queue_wait: float = 600.0,
    ) -> None:
        self.address = address
        self._session = Session(address, queue_wait)
        self._peer = Peer.of(address, token, tls)
        self._closed = False
        self._uploads: set[Any] = set()

    async def generate(self, prompt: str | None = None, **parameters: Unpack[GenerateKeywords]) -> Result:
        return await self._result("Generate", {"prompt": prompt, **parameters})

    async def rollout(self, prompt: str | None = None, **parameters: Unpack[RolloutKeywords]) -> Result:
        return await self._result("Rollout", {"prompt": prompt, **parameters})

    async def encode(self, prompt: str | None = None, **parameters: Unpack[GenerateKeywords]) -> Result:
        return await self._result("Encode", {"prompt": prompt, **parameters})

    async def decode(
        self, latents: Any, height: int | None = None, width: int | None = None, **parameters: Any
    ) -> Result:
        return await self._result("Decode", {"latents": latents, "height": height, "width": width, **parameters})

    def stream(self, prompt: str | None = None, **parameters: Unpack[RolloutKeywords]) -> AsyncGenerator[Event, None]:
        """Use with `async for`; `aclose()` cancels the request."""
        return self._events(calls.Call(None, {"prompt": prompt, **parameters}, self._session))

    def rollout_many(
        self, prompts: Prompts, concurrency: int = 16, **parameters: Any
    ) -> AsyncGenerator[tuple[int, Result | Error], None]:
        return self._run_backlog("Rollout", Backlog(prompts, parameters, concurrency))

    def generate_many(
        self, prompts: Prompts, concurrency: int = 16, **parameters: Any
    ) -> AsyncGenerator[tuple[int, Result | Error], None]:
        return self._run_backlog("Generate", Backlog(prompts, parameters, concurrency))

    async def scout(
        self,
        prompt: str | None = None,
        *,
        score: Callable[[Result], Any],
        candidates: int,
        keep: int,
        draft: Mapping[str, Any] | None = None,
        **parameters: Any,
    ) -> Result:
        """`score` is called on a thread, so that other requests go on. It may return an awaitable."""
        scouting = Scouting(score, candidates, keep, draft, {"prompt": prompt, **parameters})
        try:
            drafts = await self._result("Rollout", scouting.drafts)
        except Error as error:
            raise scouting.blame(error) from None
        scores = await asyncio.to_thread(score, drafts)
        if inspect.isawaitable(scores):
            scores = await scores
        return await self._result("Rollout", scouting.rollout(drafts, scores))

    async def check(self, method: str, prompt: str | None = None, **parameters: Any) -> list[str]:
        return list((await self._unary("Check", calls.check(method, {"prompt": prompt, **parameters}))).warnings)

    async def capabilities(self, sampled: bool = False) -> pb.Capabilities:
        return await self._unary("GetSampledCapabilities" if sampled else "GetCapabilities", Empty())

    async def status(self) -> pb.Status:
        return await self._unary("GetStatus", Empty())

    async def load_adapter(
        self, name: str, weights: uploads.WeightsSource, alpha: float | None = None, *, transformer: str | None = None
    ) -> int:
        return await self._upload("LoadAdapter", uploads.adapter(name, weights, alpha, transformer))

    async def unload_adapter(self, name: str) -> int:
        reply = await self._unary("UnloadAdapter", pb.UnloadAdapterRequest(name=text("name", name)))
        self._session.note_unload(name)
        return reply.weights_version

    async def update_weights(self, weights: uploads.WeightsSource, *, transformer: str | None = None) -> int:
        return await self._upload("UpdateWeights", uploads.base(weights, transformer))

    async def digests(
        self, names: Sequence[str] = (), adapter: str = "", adapter_version: int | None = None
    ) -> pb.Digests:
        return await self._unary(
            "GetDigests", pb.DigestsRequest(names=names, adapter=adapter, adapter_version=adapter_version)
        )

    async def sleep(self, suspend: bool = False) -> None:
        await self._unary("Suspend" if suspend else "Sleep", Empty())

    async def wake(self) -> None:
        await self._unary("Wake", Empty())

    async def abort_all(self, tag: str | None = None) -> int:
        if tag is not None:
            return (await self._unary("AbortTagged", pb.AbortTaggedRequest(tag=text("tag", tag)))).aborted
        return (await self._unary("AbortAll", Empty())).aborted

    async def close(self) -> None:
        if self._session.is_inherited:
            return
        self._closed = True
        for call in self._uploads:
            call.cancel()
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @cached_property
    def _channel(self) -> Any:
        return kept_in_forks(self._peer.open(grpc.aio, *PAUSABLE))

    @cached_property
    def _stub(self) -> Any:
        return GatewayStub(self._channel)

    def _start(self, method: str, request: Any, timeout: float | None = None, metadata: tuple[Any, ...] = ()) -> Any:
        self._session.check_process()
        try:
            return getattr(self._stub, method)(request, metadata=self._peer.metadata + metadata, timeout=timeout)
        except grpc.aio.UsageError as error:
            raise calls.closed(error) from None

    async def _unary(self, method: str, request: Any) -> Any:
        try:
            reply = await self._start(method, request)
        except grpc.RpcError as failure:
            raise calls.explain(failure, self._session) from None
        self._session.answered = True
        return reply

    async def _upload(self, method: str, upload: uploads.Upload) -> int:
        # On a blocking channel, whose own thread reads the tensors. An asynchronous one also loses the server's error
        # when that comes in the middle of a write.
        self._session.check_process()
        if self._closed:
            raise calls.closed(ValueError("it was closed before this call"))
        with upload.blame(), self._peer.open(grpc) as channel:
            call = getattr(GatewayStub(channel), method).future(upload.parts(), metadata=self._peer.metadata)
            self._uploads.add(call)
            try:
                reply = await asyncio.to_thread(call.result)
            except grpc.RpcError as failure:
                raise calls.explain(failure, self._session) from None
            except grpc.FutureCancelledError:
                raise calls.closed(ValueError("it was closed during an upload")) from None
            finally:
                self._uploads.remove(call)
                call.cancel()
        self._session.answered = True
        self._session.note_upload(upload.header, reply)
        return reply.weights_version

    def _run_backlog(self, method: str, backlog: Backlog) -> AsyncGenerator[Outcome, None]:
        return many.as_tasks(backlog, partial(self._result, method, outage=calls.Outage(self._session.queue_wait)))

    async def _events(self, call: calls.Call) -> AsyncGenerator[Event, None]:
        while True:
            collector = Collector()
            last = None
            reply = kept_in_forks(self._start(call.method, *call.next_try(), call.metadata))
            try:
                async for message in reply:
                    call.receive(message)
                    if (event := collector.take(message)) and event.result:
                        last = event  # held until the call has ended, when the server no longer counts it
                    elif event:
                        yield event
            except grpc.RpcError as failure:
                await asyncio.sleep(call.back_off(failure))
                continue
            finally:
                if not self._session.is_inherited:
                    reply.cancel()
            if last:
                yield last
            return

    async def _result(self, method: str, parameters: Mapping[str, Any], outage: calls.Outage | None = None) -> Result:
        call = calls.Call(method, parameters, self._session, outage)
        async with contextlib.aclosing(self._events(call)) as events:
            async for event in events:
                if event.result:
                    return event.result
        raise calls.cut_short()
