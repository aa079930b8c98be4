"""The Denoiser service: jobs in, events out."""

import asyncio
import contextlib
import copy
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import grpc
from google.protobuf.empty_pb2 import Empty

from denoise_svc import pipelines
from denoise_svc.arrivals import Arrivals
from denoise_svc.budgets import Budgets
from denoise_svc.replies import Replies, Weights
from denoise_svc.runner import Runner
from denoise_svc.scheduler import Scheduler
from denoise_svc.ticket import Ticket
from denoise_svc.weights.held import HeldWeights
from flowtick import v1 as pb
from flowtick.checkpoint import Checkpoint, identity, sampled
from flowtick.device.placement import Placement, to_torch
from flowtick.errors import Error
from flowtick.options import DenoiserOptions, ModelOptions
from flowtick.pipeline import Cache, DenoiserHalf, Job
from flowtick.protocol import parameters, tensors
from flowtick.protocol.version import VERSION
from flowtick.service import heap
from flowtick.service.channels import ACCEPTED
from flowtick.service.lanes import LARGE_BYTES, Lanes
from flowtick.service.logs import log
from flowtick.service.model_thread import ModelThread
from flowtick.service.server import read_request
from flowtick.service.upload import Incoming
from flowtick.v1 import stages_pb2_grpc


class Loaded(NamedTuple):
    pipeline: DenoiserHalf[Any]
    identity: identity.Identity
    scheduler: Scheduler[Ticket]
    budgets: Budgets
    checkpoint: Checkpoint


def load(model: ModelOptions, options: DenoiserOptions, replica: int) -> Loaded:
    """A warm pipeline, and a scheduler with budgets for the memory that it leaves. Runs on the model's thread."""
    placement = Placement.choose(model, replica, options.devices)
    checkpoint = Checkpoint.of(model)
    pipeline, loaded = identity.load(
        checkpoint, partial(pipelines.load, checkpoint, model.pipeline, placement, options)
    )
    served = pipeline.capabilities
    served.fingerprint = loaded.fingerprint
    if not placement.cuda:
        heap.keep_freed_memory()
    pipeline.warm_up()
    served.pipeline = served.pipeline or model.pipeline or type(pipeline).__name__
    served.model = checkpoint.name
    served.dtype = placement.dtype_name
    served.vae_tile_above = options.vae_tile_above or 0
    served.deterministic = placement.deterministic
    served.description = served.description or checkpoint.config("flowtick.json").get("description", "")
    served.uses_encoder |= pipeline.encoder is not None
    budgets = Budgets(pipeline, options)
    return Loaded(pipeline, loaded, Scheduler(*budgets.measure()), budgets, checkpoint)


class Denoiser:
    name = "flowtick.v1.Denoiser"

    def __init__(self, thread: ModelThread, loaded: Loaded, updates_dir: Path | None = None) -> None:
        self._thread = thread
        self._pipeline = loaded.pipeline
        self._scheduler = loaded.scheduler
        self.identity = loaded.identity
        self._checkpoint = loaded.checkpoint
        self._sampling: asyncio.Task[list[str]] | None = None
        loop = asyncio.get_running_loop()

        def deliver(tickets: set[Ticket]) -> None:
            loop.call_soon_threadsafe(_wake, tickets)

        self.runner = Runner(loaded.pipeline, loaded.scheduler, deliver, loaded.budgets)
        self._weights = HeldWeights(self.runner, thread.watched, updates_dir)
        self._reading = Lanes("jobs")
        self._replies = Replies(loaded.pipeline)
        self._arrivals = Arrivals()
        # The flags that change results.
        self.numerics = _numerics(loaded.pipeline)

    def register(self, server: grpc.aio.Server) -> None:
        stages_pb2_grpc.add_DenoiserServicer_to_server(self, server)  # type: ignore[arg-type]

    def healthy(self) -> bool:
        return self._thread.ticking()

    async def Run(self, _: Any, context: Any) -> None:
        message = (await read_request(context, pb.Job))[0]
        with self._weights.kept_for(message.weights) as adapters:
            await context.send_initial_metadata(ACCEPTED)
            ticket = await self._measure(message)
        ticket.job = replace(ticket.job, adapters=adapters)
        weights = Weights(message.fingerprint, message.weights_version)
        del message  # the job has its own copy of the tensors
        # Nothing is awaited between `kept_for` and the ticket's submission, so no update comes between.
        await self._follow(ticket, weights, context.write)

    async def Resume(self, _: Any, context: Any) -> None:
        message = (await context.read()).job
        await self._measure(message)  # what can be refused without the cache is, before that is made
        async with contextlib.AsyncExitStack() as until_started:
            adapters = until_started.enter_context(self._weights.kept_for(message.weights))
            await context.send_initial_metadata(ACCEPTED)
            ticket = await self._measure(message, await self._arrivals.receive(context, until_started))

            async def write(event: pb.Event) -> None:
                if event.WhichOneof("kind") is None:
                    await until_started.aclose()
                await context.write(event)

            ticket.job = replace(ticket.job, adapters=adapters)
            await self._follow(ticket, Weights(message.fingerprint, message.weights_version), write)

    async def Check(self, message: pb.Job, context: Any) -> Empty:
        try:
            await self._measure(message)
        except Exception as error:
            # The encoder has not run. A pipeline that cannot size a job without its tensors judges it when it runs.
            if isinstance(error, Error) or not self._pipeline.capabilities.uses_encoder:
                raise
        return Empty()

    async def Describe(self, asked: pb.DescribeRequest, context: Any) -> pb.Description:
        served = await self._with_sampled_fingerprints() if asked.sampled else self._pipeline.capabilities
        placement = self._pipeline.placement
        scheduler = self._scheduler
        counters: dict[str, float] = {f"{name}_total": value for name, value in self.runner.totals.items()}
        counters["token_budget"] = scheduler.token_budget
        counters["memory_budget"] = scheduler.memory_budget
        counters["state_bytes"] = scheduler.state_bytes
        counters["unread_bytes"] = scheduler.unread_bytes
        counters["peak_memory_mb"] = placement.peak_megabytes()
        status = pb.StageStatus(
            healthy=self.healthy(),
            device=str(placement.device),
            pid=os.getpid(),
            active_requests=len(scheduler),
            queued_requests=len(scheduler.waiting),
            counters=counters,
        )
        if scheduler.waits_for_readers:
            status.waiting = f"callers to read {scheduler.unread_bytes} bytes of results, before it starts more"
        elif self._weights.draining and (requests := len(scheduler) + self._weights.expected):
            status.waiting = f"its {requests} request(s) to finish, before it changes its weights"
        return pb.Description(
            status=status,
            capabilities=served,
            state=self._weights.describe(asked.whole_state),
            numerics=self.numerics,
            version=VERSION,
            shares_files=self._weights.updates_dir is not None,
            digests=self.identity.digests,
            outline=self.identity.outline,
        )

    async def Upload(self, _: Any, context: Any) -> pb.UploadResponse:
        return pb.UploadResponse(names=await self._weights.receive(Incoming(context)))

    async def ReadShared(self, parts: Any, context: Any) -> pb.UploadResponse:
        return pb.UploadResponse(names=await self._weights.read_shared(aiter(parts)))

    async def GetDigests(self, asked: pb.StageDigestsRequest, context: Any) -> pb.Digests:
        return await self._weights.digests(asked.weights, list(asked.names))

    async def Sync(self, state: pb.StageState, context: Any) -> pb.SyncResponse:
        return pb.SyncResponse(missing=await asyncio.shield(self._weights.sync(state)))

    async def _with_sampled_fingerprints(self) -> pb.Capabilities:
        served = copy.deepcopy(self._pipeline.capabilities)
        if self._sampling is None and self.identity.changed_file():  # the folder no longer speaks for these weights
            return served
        if self._sampling is None:
            reading = asyncio.to_thread(sampled.fingerprints, self._checkpoint, self.identity.stamps)
            self._sampling = asyncio.create_task(reading)
        served.sampled_fingerprint, *earlier = await asyncio.shield(self._sampling)
        served.earlier_sampled_fingerprints[:] = earlier
        return served

    async def _follow(self, ticket: Ticket, weights: Weights, write: Callable[[pb.Event], Awaitable[None]]) -> None:
        began = time.monotonic()
        self.runner.submit(ticket)
        try:
            async for event in self._replies.events(ticket, weights):
                await write(event)
        finally:
            self.runner.cancel(ticket)
            seconds = round(time.monotonic() - began, 4)
            log("info", "job ended", request_id=ticket.request_id, phase=ticket.phase, seconds=seconds)

    async def _measure(self, message: pb.Job, cache: Cache | None = None) -> Ticket:
        """The job with its memory, which may take a tokenizer to tell. Refuses one that could never start."""
        ticket = await self._reading.run(message.request.ByteSize() > LARGE_BYTES, self._read, message, cache)
        self.runner.check_fits(ticket)
        return ticket

    def _read(self, message: pb.Job, cache: Cache | None) -> Ticket:
        conditioning = {name: to_torch(tensors.decode(tensor, name)) for name, tensor in message.conditioning.items()}
        # A copy of the request, because a part of a message keeps all of it in memory.
        request = parameters.without(message.request, parameters.CACHE)
        if message.request.HasField("past_key_values"):
            given = message.request.past_key_values
            request.past_key_values.metadata.CopyFrom(given.metadata)
            cache = Cache(to_torch(tensors.decode(given.tensor, parameters.CACHE)), request.past_key_values.metadata)
        job = Job(request, message.method, conditioning, cache=cache)
        return Ticket(message.request_id, job, self._pipeline.memory(job), self._pipeline.working_memory(job))


def _numerics(pipeline: DenoiserHalf[Any]) -> str:
    words = [pipeline.numerics]
    if pipeline.capabilities.HasField("numerics"):
        numerics = pipeline.capabilities.numerics
        words += [numerics.kernels, numerics.attention, numerics.quantization, numerics.digest]
        words.append("" if numerics.exact else "inexact")
        words += [f"{name} {change}" for name, change in sorted(numerics.structure.items()) if ".config." not in name]
        words.append(f"threads={numerics.threads}" if numerics.threads else "")
    if pipeline.placement.deterministic:
        words.append("deterministic")
    return " ".join(filter(None, words))


def _wake(tickets: set[Ticket]) -> None:
    for ticket in tickets:
        ticket.has_output.set()
