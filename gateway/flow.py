"""One admitted request's way through the stages: think, encode, denoise, and combine."""

import contextlib
import time
from collections.abc import Iterator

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
from gateway import conditioning
from gateway.admission import Admitted
from gateway.budget import Charge
from gateway.routing.pool import Lease
from gateway.routing.relay import Relay, Send, awake
from gateway.routing.stages import Stages
from gateway.weights.pins import Pin
from gateway.weights.updates import Updates


class Flow:
    def __init__(
        self, admitted: Admitted, request_id: str, stages: Stages, updates: Updates, charge: Charge, send: Send
    ) -> None:
        self._admitted = admitted
        self._stages = stages
        self._updates = updates
        self._charge = charge
        self._send = send
        self._job = admitted.job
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
            result.MergeFrom(await relay.run(self._stages.thinkers, job, 1))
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
        generated = await Relay(self._updates, self._charge, self._send).run(self._stages.thinkers, thought, 1)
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

        async def attempt(lease: Lease) -> list[pb.Conditioning]:
            async with lease.room_for_files(inputs if job.request.image else 0):
                return await encode(lease)

        async def encode(lease: Lease) -> list[pb.Conditioning]:
            call = await lease.open("Encode", job, inputs)
            lease.running = True
            async for part in call:
                if part.HasField("progress"):
                    await self._send(pb.Event(progress=part.progress))
                elif part.HasField("offered_bytes"):
                    await self._make_room(inputs + part.offered_bytes)
                    async with lease.turn(part.offered_bytes):
                        await lease.write(pb.Job())
                        return [reply async for reply in call]
            raise unavailable("the encoder ended its reply without the embeddings; send the request again")

        parts = await self._stages.encoders.run(attempt, awake, 1, job.request_id)
        for part in parts:
            self._job.conditioning.MergeFrom(part.tensors)
            self._result.warnings.extend(part.warnings)
            if part.HasField("text"):
                self._result.text = part.text
                await self._send(pb.Event(text=part.text))

    async def _make_room(self, size: int) -> None:
        try:
            self._charge.set_inputs(size)
        except Error:
            if self._result.text:  # the caller will try again, and get the thinker's text again
                await self._send(pb.Event(restart=pb.Restart()))
            raise

    async def _denoise(self, pin: Pin) -> pb.Result:
        job = self._job
        stages = self._stages
        work = _work(self._job.request)
        relay = Relay(self._updates, self._charge, self._send, self._result.text, self._note_placed, pin)
        if not stages.preparers.discovery.targets or job.request.HasField("past_key_values"):
            return await relay.run(stages.denoisers, job, work)
        if makes_images(job.request):
            return await relay.hand_over(stages.preparers, stages.denoisers, job, work)
        return await relay.run(stages.preparers, job, 1)

    def _note_placed(self) -> None:
        self.is_placed = True

    async def _send_conditioning(self) -> None:
        arrays, left_out = conditioning.returned(self._job, await self._stages.denoisers.capabilities())
        self._result.left_out.extend(left_out)
        for event in tensors.events(arrays):
            await self._send(event)

    @contextlib.contextmanager
    def _timing(self, stage: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._result.stage_durations[stage] = time.monotonic() - began


def _needs_encoding(request: pb.Request) -> bool:
    return not {*PROMPTS, "image"}.isdisjoint(given(request))


def _work(request: pb.Request) -> int:
    """Roughly what a job costs, to compare replicas by."""
    steps = stop_step(request) - start_step(request)
    frames = max(request.num_frames, request.layers, 1)
    return 1 + request.num_outputs_per_prompt * steps * frames * request.height * request.width
