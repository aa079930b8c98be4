"""A job on the denoisers: it runs on its pinned weights, its events are passed on, and its KV cache handed over."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import grpc

from flowtick import v1 as pb
from flowtick.errors import unavailable
from flowtick.protocol import tensors
from flowtick.protocol.parameters import without
from gateway.budget import Charge
from gateway.conditioning import EncodedJob
from gateway.routing.pool import Lease, Pool
from gateway.weights.pins import Pin
from gateway.weights.updates import Updates

Send = Callable[[pb.Event], Awaitable[None]]


class Relay:
    def __init__(
        self,
        updates: Updates,
        charge: Charge,
        send: Send,
        thought: str = "",
        placed: Callable[[], None] = lambda: None,
        pin: Pin | None = None,
    ) -> None:
        """`thought` is the thinker's text, which the caller has had, and which still stands after a restart.

        `placed` is called once the replicas that will finish the job have taken it. A thinker's job has no `pin`.
        """
        self._placed = placed
        self._pin = pin
        self._updates = updates
        self._charge = charge
        self._send = send
        self._thought = thought
        self._forwarded = False

    async def run(self, pool: Pool, job: EncodedJob, work: int) -> pb.Result:
        result = self._name_weights(job.message)

        async def attempt(lease: Lease) -> pb.Result:
            with self._waiting_again_on_failure():
                call = await lease.start("Run", job, self._charge.inputs)
                if lease.accepted:
                    self._note_placed()
                await self._start_afresh()
                return await self._read(call, lease, self._forward)

        result.MergeFrom(await pool.run(attempt, self._fits, work, job.message.request_id))
        return result

    async def hand_over(self, preparers: Pool, denoisers: Pool, job: EncodedJob, work: int) -> pb.Result:
        """Run the prepare phase on one replica, and the rest on another.

        The denoiser is called first, and keeps the job's weights until the cache has come.
        """
        result = self._name_weights(job.message)

        async def attempt(lease: Lease) -> pb.Result:
            with self._waiting_again_on_failure():
                call = await lease.open("Resume", pb.ResumePart(job=_without_conditioning(job.message)), 0)
                prepared = await self._prepare(preparers, job, lease) if lease.accepted else pb.Result()
                denoised = await self._read(call, lease, self._forward)
            return _combined(prepared, denoised)

        result.MergeFrom(await denoisers.run(attempt, self._fits, work, job.message.request_id))
        return result

    async def _prepare(self, preparers: Pool, job: EncodedJob, denoiser: Lease) -> pb.Result:
        """Pipe a preparer's cache into the denoiser's call, a piece at a time."""

        async def deliver(event: pb.Event) -> None:
            if event.HasField("tensor"):
                await denoiser.write(pb.ResumePart(chunk=event.tensor))
            else:
                await self._forward(event)

        async def attempt(lease: Lease) -> pb.Result:
            with self._waiting_again_on_failure():
                with _returning_kv(job.message.request):
                    call = await lease.start("Run", job, self._charge.inputs)
                if lease.accepted:
                    self._note_placed()
                await self._start_afresh()
                try:
                    return await self._read(call, lease, deliver)
                except grpc.aio.AioRpcError:
                    await denoiser.write(pb.ResumePart(restart=pb.Restart()))
                    raise

        prepared = await preparers.run(attempt, self._fits, 1, job.message.request_id)
        await denoiser.write(pb.ResumePart(metadata=prepared.kv_metadata))
        return prepared

    async def _read(self, call: Any, lease: Lease, deliver: Send) -> pb.Result:
        async for event in call:
            kind = event.WhichOneof("kind")
            if kind is None:  # the job has left the denoiser's queue
                lease.running = True
                continue
            if kind == "result":
                return event.result
            if kind in ("tensor", "image"):
                lease.release()
                self._charge.set_unread(_unread(event))
            await deliver(event)
        raise unavailable("a stage ended its reply without a result; send the request again")

    async def _forward(self, event: pb.Event) -> None:
        self._forwarded = True
        await self._send(event)

    async def _start_afresh(self) -> None:
        if not self._forwarded:
            return
        await self._send(pb.Event(restart=pb.Restart()))
        self._forwarded = False
        if self._thought:
            await self._send(pb.Event(text=self._thought))

    def _note_placed(self) -> None:
        self._placed()
        if self._pin:
            self._pin.waits = False

    @contextlib.contextmanager
    def _waiting_again_on_failure(self) -> Iterator[None]:
        try:
            yield
        except grpc.aio.AioRpcError:
            if self._pin:
                self._pin.waits = True
            raise

    def _fits(self, held: pb.StageState) -> bool:
        pin = self._pin
        if pin is None:
            return awake(held)
        self._updates.check_whole(pin)
        has_adapters = {*pin.adapters} <= {*held.adapters.values(), *held.kept}
        return awake(held) and held.base_id == pin.state.base_id and has_adapters

    def _name_weights(self, job: pb.Job) -> pb.Result:
        """Tell the job its weights. Returns the part of the result that names them."""
        pin = self._pin
        if pin is None:
            return pb.Result()
        updates = self._updates
        job.weights.CopyFrom(pin.key)
        job.weights_version = pin.state.weights_version
        result = pb.Result(weights_version=job.weights_version, history=updates.history)
        versions = [updates.version_of(update) for update in pin.adapters]
        if job.request.adapter:
            result.adapter_version = versions[0]
        else:
            result.adapter_versions[:] = versions
        if job.request.return_kv:
            result.kv_metadata.fingerprint = job.fingerprint
            result.kv_metadata.weights = updates.digest(job.request, pin)
        return result


def awake(held: pb.StageState) -> bool:
    return not held.asleep


@contextlib.contextmanager
def _returning_kv(request: pb.Request) -> Iterator[None]:
    """In place, and for a while: a copy of its job would hold the embeddings twice."""
    was_given = request.HasField("return_kv")
    request.return_kv = True
    try:
        yield
    finally:
        request.return_kv = False
        if not was_given:
            request.ClearField("return_kv")


def _without_conditioning(job: pb.Job) -> pb.Job:
    return pb.Job(
        request_id=job.request_id,
        method=job.method,
        request=without(job.request),
        weights=job.weights,
        weights_version=job.weights_version,
        fingerprint=job.fingerprint,
    )


def _combined(prepared: pb.Result, denoised: pb.Result) -> pb.Result:
    """The result as one replica would have made it."""
    queued = prepared.stage_durations["queue"] + denoised.stage_durations["queue"]
    prepared.ClearField("kv_metadata")
    prepared.ClearField("warnings")
    denoised.ClearField("finish_reason")
    prepared.MergeFrom(denoised)
    prepared.stage_durations["queue"] = queued
    return prepared


def _unread(event: pb.Event) -> int:
    """The bytes of a tensor or an image that are known to be still to come."""
    if event.HasField("image"):
        return tensors.CHUNK_BYTES
    return tensors.byte_size(event.tensor.spec, "tensor") - event.tensor.offset
