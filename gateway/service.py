"""The public gRPC service: who is let in, for how long, and what is counted."""

import asyncio
import re
import time
import uuid
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
from google.protobuf.empty_pb2 import Empty

from flowtick import v1 as pb
from flowtick.errors import Error, invalid, quote
from flowtick.options import GatewayOptions, Limits
from flowtick.protocol import fingerprints
from flowtick.protocol.parameters import BULKY, TEXT_GENERATION, given, timeout
from flowtick.service.channels import REQUEST_BYTES, REQUEST_ID
from flowtick.service.lanes import Lanes
from flowtick.service.logs import log
from flowtick.service.server import read_request
from flowtick.service.upload import Incoming
from flowtick.v1 import gateway_pb2_grpc
from gateway.admission import Admitted, admit, with_server_defaults
from gateway.admission.fields import published
from gateway.budget import Budget, Charge
from gateway.conditioning import Recent
from gateway.flow import Flow
from gateway.metrics import Metrics
from gateway.routing.pool import Lease
from gateway.routing.stages import Stages
from gateway.weights.updates import Updates

# What --generate-token may call.
GENERATE_METHODS = (
    "Generate",
    "Rollout",
    "Encode",
    "Decode",
    "Check",
    "GetCapabilities",
    "GetSampledCapabilities",
    "GetStatus",
)
_REQUEST_ID_FORM = re.compile(r"[!-~]{1,128}")
_SIZE_FORM = re.compile(r"[0-9]{1,18}")
_MAX_TAG_BYTES = 256
_LARGE_TENSOR_BYTES = 2**20


@dataclass(eq=False)
class _Live:
    scope: asyncio.Timeout
    tag: str | None
    aborted: bool = False
    flow: Flow | None = None


class Gateway:
    name = "flowtick.v1.Gateway"

    def __init__(
        self, stages: Stages, updates: Updates, options: GatewayOptions, limits: Limits, defaults: pb.Request
    ) -> None:
        self._defaults = defaults
        self._stages = stages
        self._updates = updates
        self._options = options
        self._limits = limits
        self._budget = Budget(limits.max_queue, limits.max_queue_bytes)
        self._recent = Recent(limits.max_queue_bytes)
        self._live: set[_Live] = set()
        self._idle = asyncio.Event()
        self._idle.set()
        # Checking a request's tensors takes several copies of them, so few are checked at a time.
        self._admitting = Lanes("admission")
        self.metrics = Metrics(self._status, stages)

    def register(self, server: grpc.aio.Server) -> None:
        gateway_pb2_grpc.add_GatewayServicer_to_server(self, server)  # type: ignore[arg-type]

    def healthy(self) -> bool:
        return self._stages.ready()

    async def Generate(self, _: Any, context: Any) -> None:
        await self._serve("generate", context)

    async def Rollout(self, _: Any, context: Any) -> None:
        await self._serve("rollout", context)

    async def Encode(self, _: Any, context: Any) -> None:
        await self._serve("encode", context)

    async def Decode(self, _: Any, context: Any) -> None:
        await self._serve("decode", context)

    async def Check(self, asked: pb.CheckRequest, context: Any) -> pb.CheckResponse:
        if asked.method not in ("generate", "rollout", "encode", "decode"):
            raise invalid("method", f"must be generate, rollout, encode or decode, not {quote(asked.method)}")
        size = asked.request.ByteSize()
        self._budget.check_size(size)
        admitted = await self._admit(asked.method, asked.request, size)
        if admitted.needs_weights:
            self._updates.pin(admitted.job.request)

        async def attempt(lease: Lease) -> None:
            await lease.replica.call("Check", admitted.job)

        if asked.method != "encode":
            pool = self._stages.thinkers if admitted.for_thinker else self._stages.denoisers
            await pool.run(attempt, lambda _: True, 0, "check")
        return pb.CheckResponse(warnings=admitted.warnings)

    async def GetCapabilities(self, _: Empty, context: Any) -> pb.Capabilities:
        return published(*await self._capabilities(needs_thinker=True), self._limits)

    async def GetSampledCapabilities(self, asked: Empty, context: Any) -> pb.Capabilities:
        await self._stages.read_sampled_fingerprints()
        return await self.GetCapabilities(asked, context)

    async def GetStatus(self, _: Empty, context: Any) -> pb.Status:
        await asyncio.gather(*(pool.refresh() for pool in self._stages))
        return self._status()

    async def LoadAdapter(self, _: Any, context: Any) -> pb.WeightsVersion:
        upload = Incoming(context, self._options.stall_timeout)
        return await self._updates.load_adapter(upload)

    async def UnloadAdapter(self, request: pb.UnloadAdapterRequest, context: Any) -> pb.WeightsVersion:
        return pb.WeightsVersion(weights_version=await self._updates.unload_adapter(request.name))

    async def UpdateWeights(self, _: Any, context: Any) -> pb.WeightsVersion:
        upload = Incoming(context, self._options.stall_timeout)
        return await self._updates.update_base(upload)

    async def GetDigests(self, asked: pb.DigestsRequest, context: Any) -> pb.Digests:
        if not (await self._stages.denoisers.capabilities()).HasField("numerics"):
            raise invalid("names", "this pipeline has no model that a trainer could share; serve a flow model's family")
        version = asked.adapter_version if asked.HasField("adapter_version") else None
        with self._updates.pinned(pb.Request(adapter=asked.adapter or None, adapter_version=version)) as pin:

            async def attempt(lease: Lease) -> pb.Digests:
                return await lease.replica.call(
                    "GetDigests", pb.StageDigestsRequest(weights=pin.key, names=asked.names)
                )

            def fits(held: pb.StageState) -> bool:
                return held.base_id == pin.key.base_id and {*held.adapters.values(), *held.kept} >= set(pin.adapters)

            return await self._stages.denoisers.run(attempt, fits, 0, "digests")

    async def Sleep(self, _: Empty, context: Any) -> Empty:
        await self._updates.sleep(self._idle.wait)
        return Empty()

    async def Suspend(self, _: Empty, context: Any) -> Empty:
        await self._updates.sleep(self._until_all_placed, paused=self._live)
        return Empty()

    async def Wake(self, _: Empty, context: Any) -> Empty:
        await self._updates.wake()
        return Empty()

    async def AbortAll(self, _: Empty, context: Any) -> pb.AbortAllResponse:
        return await self._abort(list(self._live))

    async def AbortTagged(self, request: pb.AbortTaggedRequest, context: Any) -> pb.AbortAllResponse:
        return await self._abort([live for live in self._live if live.tag == request.tag])

    async def _until_all_placed(self) -> None:
        """Prompts are encoded first, since only a denoiser can pause a request."""
        while not all(live.flow and live.flow.is_placed for live in self._live):
            await asyncio.sleep(0.001)

    async def _abort(self, chosen: list[_Live]) -> pb.AbortAllResponse:
        ending = [live for live in chosen if not live.scope.expired()]
        for live in ending:
            live.aborted = True
            live.scope.reschedule(0)
        while not self._live.isdisjoint(ending):
            await asyncio.sleep(0.001)
        return pb.AbortAllResponse(aborted=len(ending))

    def _status(self) -> pb.Status:
        status = self._updates.status()
        status.active_requests = len(self._live)
        status.queue_bytes = self._budget.bytes
        status.metrics_port = self.metrics.port
        for pool in self._stages:
            status.stages.extend(pool.statuses())
            status.waiting.extend(pool.waits.lines())
        for stage in status.stages:
            status.queued_requests += stage.queued_requests
            if stage.waiting:
                status.waiting.append(f"the {stage.role} at {stage.address} waits for {stage.waiting}")
        return status

    async def _serve(self, method: str, context: Any) -> None:
        began = time.monotonic()
        code = grpc.StatusCode.CANCELLED
        request_id = dict(context.invocation_metadata()).get(REQUEST_ID) or uuid.uuid4().hex[:16]
        details: dict[str, Any] = {"method": method}
        try:
            if not _REQUEST_ID_FORM.fullmatch(request_id):
                request_id = ""
                raise invalid(REQUEST_ID, "must be 1 to 128 printable ASCII characters, without spaces")
            self._check_awake()
            with self._budget.enter() as charge:
                result = await self._run(method, request_id, context, charge, details)
            result.stage_durations["total"] = time.monotonic() - began
            self._budget.observe(result.stage_durations["total"])
            await self._write(context, pb.Event(result=result))
            self.metrics.observe(result)
            code = grpc.StatusCode.OK
            details["weights_version"] = result.weights_version
        except Error as error:
            # The message stays out of the log: it may quote the caller.
            code = error.code
            details["field"] = error.field
            raise
        finally:
            self.metrics.count(method, code)
            seconds = round(time.monotonic() - began, 4)
            # A list of prompts asks again and again while the stack sleeps.
            level = "debug" if code == grpc.StatusCode.FAILED_PRECONDITION and self._updates.asleep else "info"
            log(level, "request ended", request_id=request_id, code=code.name, seconds=seconds, **details)

    async def _run(
        self, method: str, request_id: str, context: Any, charge: Charge, details: dict[str, Any]
    ) -> pb.Result:
        request = await self._read(context, charge)
        if self._options.log_prompts:
            details |= {name: getattr(request, name) for name in given(request) if name.endswith("prompt")}
        self._check_awake()
        seconds = timeout(request)
        live = _Live(asyncio.timeout(seconds), request.tag if request.HasField("tag") else None)
        try:
            async with live.scope:
                self._live.add(live)
                self._idle.clear()
                admitted = await self._admit(method, request, charge.inputs)
                del request  # the job has its own copy of the tensors
                send = partial(self._write, context)
                live.flow = Flow(admitted, request_id, self._stages, self._updates, self._recent, charge, send)
                return await live.flow.run()
        except TimeoutError:
            if live.aborted:
                raise Error("abort_all ended this request; send it again if needed", grpc.StatusCode.ABORTED) from None
            message = f"timeout: the request took over {seconds:g} s; allow longer"
            raise Error(message, grpc.StatusCode.DEADLINE_EXCEEDED, "timeout") from None
        finally:
            self._live.discard(live)
            if not self._live:
                self._idle.set()

    async def _read(self, context: Any, charge: Charge) -> pb.Request:
        announced = dict(context.invocation_metadata()).get(REQUEST_BYTES, "0")
        if not _SIZE_FORM.fullmatch(announced):
            raise invalid(REQUEST_BYTES, "must be the request's size in digits; or leave it out")
        charge.set_inputs(int(announced))
        try:
            async with asyncio.timeout(self._options.stall_timeout):
                request, size = await read_request(context, pb.Request)
        except TimeoutError:
            message = f"the request took over {self._options.stall_timeout:g} s to arrive; raise --stall-timeout"
            raise Error(message, grpc.StatusCode.DEADLINE_EXCEEDED) from None
        charge.set_inputs(size)
        return request

    def _check_awake(self) -> None:
        if self._updates.asleep:
            raise Error("the stack is asleep; call wake() first", grpc.StatusCode.FAILED_PRECONDITION)

    async def _admit(self, method: str, request: pb.Request, size: int) -> Admitted:
        if len(request.tag.encode()) > _MAX_TAG_BYTES:
            raise invalid("tag", f"is over {_MAX_TAG_BYTES} bytes; give a shorter one")
        if fingerprints.is_sampled(request.past_key_values.metadata.fingerprint):
            await self._stages.read_sampled_fingerprints()
        names = set(given(request))
        # A request that has no use for the thinker does not wait for it.
        wants_text = not {*TEXT_GENERATION, "modalities"}.isdisjoint([*names, *given(self._defaults)])
        pipeline, thinker = await self._capabilities(needs_thinker=wants_text)
        check = partial(admit, method, request, pipeline, thinker, self._limits)
        if names.isdisjoint(BULKY):
            return check()
        return await self._admitting.run(size > _LARGE_TENSOR_BYTES, check)

    async def _capabilities(self, needs_thinker: bool) -> tuple[pb.Capabilities, pb.Capabilities | None]:
        """The pipeline's, and the thinker's if it is needed and the stack has one."""
        pipeline = await self._stages.capabilities()
        thinker = None
        if needs_thinker and self._stages.thinkers.discovery.targets:
            thinker = await self._stages.thinkers.capabilities()
        return with_server_defaults(self._defaults, pipeline, thinker, self._limits)

    async def _write(self, context: Any, event: pb.Event) -> None:
        try:
            async with asyncio.timeout(seconds := self._options.stall_timeout):
                await context.write(event)
        except TimeoutError:
            message = f"the reply was left unread for {seconds:g} s; read it sooner, or raise --stall-timeout"
            raise Error(message, grpc.StatusCode.DEADLINE_EXCEEDED) from None
