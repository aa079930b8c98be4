"""The public gRPC service: who is let in, for how long, and what is counted."""

import asyncio
import re
import time
import uuid
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf.empty_pb2 import Empty

from flowtick import v1 as pb
from flowtick.errors import Error, invalid, quote
from flowtick.options import GatewayOptions, Limits
from flowtick.parameters import BULKY, WRITING, given, timeout
from flowtick.service.channels import REQUEST_ID
from flowtick.service.logs import log
from flowtick.service.upload import Incoming
from flowtick.v1 import gateway_pb2_grpc
from gateway.admission import Admitted, admit
from gateway.admission.fields import published
from gateway.flow import Flow, Stages
from gateway.metrics import Metrics
from gateway.weights import Weights

_REQUEST_ID_FORM = re.compile(r"[!-~]{1,128}")


@dataclass(eq=False)
class _Live:
    scope: asyncio.Timeout
    aborted: bool = False


class Gateway:
    name = "flowtick.v1.Gateway"

    def __init__(self, stages: Stages, weights: Weights, options: GatewayOptions, limits: Limits) -> None:
        self._stages, self._weights, self._options, self._limits = stages, weights, options, limits
        self._live: set[_Live] = set()
        self._idle = asyncio.Event()
        self._idle.set()
        # A moving average of a request's seconds, from which a full queue says when to retry.
        self._typical_seconds = 1.0
        self.metrics = Metrics(self._status, stages)

    def register(self, server: grpc.aio.Server) -> None:
        gateway_pb2_grpc.add_GatewayServicer_to_server(self, server)  # type: ignore[arg-type]

    def healthy(self) -> bool:
        denoisers = self._stages.denoisers
        needs_encoder = denoisers.model is None or denoisers.model.capabilities.uses_encoder
        needed = [
            pool
            for pool in self._stages
            if (needs_encoder if pool is self._stages.encoders else pool.discovery.targets)
        ]
        return all(pool.ready() for pool in needed)

    async def Generate(self, request: pb.Request, context: Any) -> None:
        await self._serve("generate", request, context)

    async def Rollout(self, request: pb.Request, context: Any) -> None:
        await self._serve("rollout", request, context)

    async def Encode(self, request: pb.Request, context: Any) -> None:
        await self._serve("encode", request, context)

    async def Check(self, asked: pb.CheckRequest, context: Any) -> pb.CheckResponse:
        if asked.method not in ("generate", "rollout", "encode"):
            raise invalid("method", f"must be generate, rollout or encode, not {quote(asked.method)}")
        return pb.CheckResponse(warnings=(await self._admit(asked.method, asked.request)).warnings)

    async def GetCapabilities(self, _: Empty, context: Any) -> pb.Capabilities:
        return published(await self._stages.denoisers.capabilities(), await self._thinker(), self._limits)

    async def GetStatus(self, _: Empty, context: Any) -> pb.Status:
        await asyncio.gather(*(pool.refresh() for pool in self._stages))
        return self._status()

    async def LoadAdapter(self, _: Any, context: Any) -> pb.WeightsVersion:
        upload = Incoming(context, self._options.stall_timeout)
        return pb.WeightsVersion(weights_version=await self._weights.load_adapter(upload))

    async def UnloadAdapter(self, request: pb.UnloadAdapterRequest, context: Any) -> pb.WeightsVersion:
        return pb.WeightsVersion(weights_version=await self._weights.unload_adapter(request.name))

    async def UpdateWeights(self, _: Any, context: Any) -> pb.WeightsVersion:
        upload = Incoming(context, self._options.stall_timeout)
        return pb.WeightsVersion(weights_version=await self._weights.update_base(upload))

    async def Sleep(self, _: Empty, context: Any) -> Empty:
        await self._weights.set_asleep(True, self._idle.wait)
        return Empty()

    async def Wake(self, _: Empty, context: Any) -> Empty:
        await self._weights.set_asleep(False, self._idle.wait)
        return Empty()

    async def AbortAll(self, _: Empty, context: Any) -> pb.AbortAllResponse:
        ending = [live for live in self._live if not live.scope.expired()]
        for live in ending:
            live.aborted = True
            live.scope.reschedule(0)
        while not self._live.isdisjoint(ending):
            await asyncio.sleep(0.001)
        return pb.AbortAllResponse(aborted=len(ending))

    def _status(self) -> pb.Status:
        stages, state = [status for pool in self._stages for status in pool.statuses()], self._weights.state
        return pb.Status(
            active_requests=len(self._live),
            queued_requests=sum(stage.queued_requests for stage in stages),
            stages=stages,
            weights_version=state.weights_version,
            adapters=sorted(state.adapters),
            asleep=state.asleep,
            weights_id=self._weights.identity(),
        )

    async def _serve(self, method: str, request: pb.Request, context: Any) -> None:
        began, code = time.monotonic(), grpc.StatusCode.CANCELLED
        request_id = dict(context.invocation_metadata()).get(REQUEST_ID) or uuid.uuid4().hex[:16]
        details: dict[str, Any] = {"method": method}
        if self._options.log_prompts:
            details |= {name: getattr(request, name) for name in given(request) if name.endswith("prompt")}
        try:
            if not _REQUEST_ID_FORM.fullmatch(request_id):
                request_id = ""
                raise invalid(REQUEST_ID, "must be 1 to 128 printable ASCII characters, without spaces")
            result = await self._run(method, request, request_id, context)
            result.stage_durations["total"] = seconds = time.monotonic() - began
            self._typical_seconds += 0.05 * (seconds - self._typical_seconds)
            await self._write(context, pb.Event(result=result))
            self.metrics.observe(result)
            code, details["weights_version"] = grpc.StatusCode.OK, result.weights_version
        except Error as error:
            # The message stays out of the log: it may quote the caller.
            code, details["field"] = error.code, error.field
            raise
        finally:
            self.metrics.count(method, code)
            seconds = round(time.monotonic() - began, 4)
            log("info", "request ended", request_id=request_id, code=code.name, seconds=seconds, **details)

    async def _run(self, method: str, request: pb.Request, request_id: str, context: Any) -> pb.Result:
        self._check_room()
        live = _Live(asyncio.timeout(timeout(request)))
        try:
            async with live.scope:
                self._live.add(live)
                self._idle.clear()
                admitted = await self._admit(method, request)
                flow = Flow(
                    admitted, request_id, self._stages, self._weights, lambda event: self._write(context, event)
                )
                return await flow.run()
        except TimeoutError:
            if live.aborted:
                raise Error("abort_all ended this request; send it again if needed", grpc.StatusCode.ABORTED) from None
            message = f"timeout: the request took over {request.timeout:g} s; allow longer"
            raise Error(message, grpc.StatusCode.DEADLINE_EXCEEDED, "timeout") from None
        finally:
            self._live.discard(live)
            if not self._live:
                self._idle.set()

    def _check_room(self) -> None:
        if self._weights.asleep:
            raise Error("the stack is asleep; call wake() first", grpc.StatusCode.FAILED_PRECONDITION)
        if len(self._live) >= (most := self._limits.max_queue):
            wait = min(max(self._typical_seconds / most, 0.1), 30.0)
            message = f"the queue is full, at {most} requests; retry in {wait:.1f} s, or raise --max-queue"
            raise Error(message, grpc.StatusCode.RESOURCE_EXHAUSTED, retry_after=wait)

    async def _admit(self, method: str, request: pb.Request) -> Admitted:
        pipeline = await self._stages.denoisers.capabilities()
        # A request that has no use for the thinker does not wait for it.
        writes = not {*WRITING, "modalities"}.isdisjoint(names := given(request))
        arguments = method, request, pipeline, await self._thinker() if writes else None, self._limits
        bulky = not set(BULKY).isdisjoint(names)
        admitted = await asyncio.to_thread(admit, *arguments) if bulky else admit(*arguments)
        self._weights.key(request)  # which refuses an unknown adapter
        return admitted

    async def _thinker(self) -> pb.Capabilities | None:
        return await self._stages.thinkers.capabilities() if self._stages.thinkers.discovery.targets else None

    async def _write(self, context: Any, event: pb.Event) -> None:
        try:
            async with asyncio.timeout(seconds := self._options.stall_timeout):
                await context.write(event)
        except TimeoutError:
            message = f"the reply was left unread for {seconds:g} s; read it sooner, or raise --stall-timeout"
            raise Error(message, grpc.StatusCode.DEADLINE_EXCEEDED) from None
