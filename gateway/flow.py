"""One admitted request's way through the stages: think, encode, denoise, and combine."""

import contextlib
import time
from collections.abc import Collection, Iterator
from typing import Any

import grpc

from flowtick import v1 as pb
from flowtick.errors import Error, invalid, unavailable
from flowtick.protocol import tensors
from flowtick.protocol.parameters import (
    BULKY,
    PROMPTS,
    THINK_END,
    THINK_START,
    TOKENS,
    given,
    makes_images,
    start_step,
    stop_step,
    without,
)
from gateway.admission import Admitted
from gateway.budget import Charge
from gateway.conditioning import Arrays, EncodedJob, Recent, returned
from gateway.routing.pool import Lease
from gateway.routing.relay import Relay, Send, awake
from gateway.routing.stages import Stages
from gateway.weights.pins import Pin
from gateway.weights.updates import Updates


class Flow:
    def __init__(
        self,
        admitted: Admitted,
        request_id: str,
        stages: Stages,
        updates: Updates,
        recent: Recent,
        charge: Charge,
        send: Send,
    ) -> None:
        self._admitted = admitted
        self._stages = stages
        self._updates = updates
        self._recent = recent
        self._charge = charge
        self._send = send
        self._job = admitted.job
        self._encoded: Arrays = {}
        self._result = pb.Result(request_id=request_id, warnings=admitted.warnings, finish_reason="stop")
        # Whether its last stage has it, so that it can be suspended there.
        self.is_placed = False

    async def run(self) -> pb.Result:
        """Send every event but the result, and return that."""
        self._result.weights_version = self._updates.state.weights_version
        if not self._admitted.needs_weights:
            return await self._run(None)
        with self._updates.pinned(self._job.request) as pin:
            return await self._run(pin)

    async def _run(self, pin: Pin | None) -> pb.Result:
        job = self._job
        result = self._result
        job.request_id = result.request_id
        serving = self._stages.thinkers if self._admitted.for_thinker else self._stages
        served = await serving.capabilities()
        job.fingerprint = served.fingerprint
        result.pipeline = served.pipeline
        if served.HasField("numerics"):
            result.numerics.CopyFrom(served.numerics)
        if self._admitted.for_thinker:
            relay = Relay(self._updates, self._charge, self._send, placed=self._note_placed)
            result.MergeFrom(await relay.run(self._stages.thinkers, EncodedJob(job), 1))
        else:
            if self._admitted.thought:
                with self._timing("think"):
                    await self._think(self._admitted.thought)
            if served.uses_encoder and _needs_encoding(job.request):
                with self._timing("encode"):
                    await self._encode()
            if pin:
                denoised = await self._denoise(pin)
                if self._admitted.thought:
                    denoised.ClearField("finish_reason")
                result.MergeFrom(denoised)
            await self._send_conditioning()
        result.seeds[:] = job.request.seeds
        result.parameters.CopyFrom(without(job.request, *PROMPTS, *BULKY))
        return result

    async def _think(self, thought: pb.Job) -> None:
        thought.request_id = self._job.request_id
        thought.request.progress = self._job.request.progress
        relay = Relay(self._updates, self._charge, self._send)
        generated = await relay.run(self._stages.thinkers, EncodedJob(thought), 1)
        if generated.finish_reason == "length":
            remedy = "raise max_tokens, or leave think out"
            raise invalid(
                "max_tokens", f"the thinker had not finished after {thought.request.max_tokens} tokens; {remedy}"
            )
        answer = generated.text.rpartition(THINK_END)[2].partition(THINK_START)[0]
        if not answer.strip():
            raise invalid("think", "the thinker generated no prompt; reword yours, or leave think out")
        if answer != generated.text:  # its reasoning has been streamed
            answer = answer.strip()
            await self._send(pb.Event(restart=pb.Restart()))
            await self._send(pb.Event(text=answer))
        self._job.request.prompt = answer.strip()
        self._result.text = answer
        self._result.finish_reason = generated.finish_reason
        self._result.warnings.extend(generated.warnings)
        for name in TOKENS:
            getattr(self._result, name).extend(getattr(generated, name))

    async def _encode(self) -> None:
        job = pb.Job(
            request_id=self._job.request_id, method=self._job.method, request=without(self._job.request, "latents")
        )
        inputs = self._charge.inputs

        async def attempt(lease: Lease) -> tuple[pb.Conditioning, dict[bytes, Arrays]]:
            async with lease.room_for_files(inputs if job.request.image else 0):
                call = await lease.open("Encode", job, inputs)
                lease.running = True
                while (part := await call.read()) is not grpc.aio.EOF:
                    if part.HasField("progress"):
                        await self._send(pb.Event(progress=part.progress))
                        continue
                    await self._make_room(inputs + part.offered_bytes)
                    async with lease.turn(part.offered_bytes):
                        return part, await self._fetch(part.keys.values(), lease, call)
                raise _cut_short()

        offer, by_key = await self._stages.encoders.run(attempt, awake, 1, job.request_id)
        for prefix, key in offer.keys.items():
            self._encoded |= {prefix + name: array for name, array in by_key[key].items()}
        self._result.warnings.extend(offer.warnings)
        if offer.HasField("text"):
            self._result.text = offer.text
            await self._send(pb.Event(text=offer.text))

    async def _fetch(self, keys: Collection[bytes], lease: Lease, call: Any) -> dict[bytes, Arrays]:
        """The tensors of an encoder's offer. It sends only those that the gateway lacks."""
        found = {key: arrays for key in keys if (arrays := self._recent.get(key)) is not None}
        wanted = list(set(keys) - found.keys())
        if wanted:
            await lease.write(pb.Job(wanted=wanted))
        for key in wanted:
            part = await call.read()
            if part is grpc.aio.EOF:
                raise _cut_short()
            found[key] = {name: tensors.decode(tensor) for name, tensor in part.tensors.items()}
            self._recent.add(key, found[key])
        return found

    async def _make_room(self, size: int) -> None:
        try:
            self._charge.set_inputs(size)
        except Error:
            if self._result.text:  # the caller will try again, and get the thinker's text again
                await self._send(pb.Event(restart=pb.Restart()))
            raise

    async def _denoise(self, pin: Pin) -> pb.Result:
        job = EncodedJob(self._job, self._encoded)
        request = self._job.request
        stages = self._stages
        work = _work(request)
        relay = Relay(self._updates, self._charge, self._send, self._result.text, self._note_placed, pin)
        if not stages.preparers.discovery.targets or request.HasField("past_key_values"):
            return await relay.run(stages.denoisers, job, work)
        if makes_images(request):
            return await relay.hand_over(stages.preparers, stages.denoisers, job, work)
        return await relay.run(stages.preparers, job, 1)

    def _note_placed(self) -> None:
        self.is_placed = True

    async def _send_conditioning(self) -> None:
        served = await self._stages.denoisers.capabilities()
        arrays, left_out = returned(self._job, served, self._encoded)
        self._result.left_out.extend(left_out)
        for event in tensors.events(arrays):
            await self._send(event)

    @contextlib.contextmanager
    def _timing(self, stage: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._result.stage_durations[stage] = time.monotonic() - began


def _cut_short() -> Error:
    return unavailable("the encoder ended its reply without the embeddings; send the request again")


def _needs_encoding(request: pb.Request) -> bool:
    return not {*PROMPTS, "image"}.isdisjoint(given(request))


def _work(request: pb.Request) -> int:
    """Roughly what a job costs, to compare replicas by."""
    steps = stop_step(request) - start_step(request)
    frames = max(request.num_frames, request.layers, 1)
    return 1 + request.num_outputs_per_prompt * steps * frames * request.height * request.width
