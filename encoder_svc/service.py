"""The Encoder service."""

import hashlib
import os
import pickle
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import grpc

from encoder_svc import family
from encoder_svc.budget import ImageBudget
from encoder_svc.cache import Cache, Tensors
from encoder_svc.turns import Turns
from flowtick import v1 as pb
from flowtick.checkpoint import Checkpoint, identity
from flowtick.device.placement import Placement, free_host_bytes
from flowtick.errors import Error, invalid, unavailable
from flowtick.models.base import Caption
from flowtick.options import GIB, MIB, EncoderOptions, ModelOptions
from flowtick.pipeline import EncoderHalf, Job
from flowtick.protocol import tensors
from flowtick.protocol.version import VERSION
from flowtick.service.channels import ACCEPTED
from flowtick.service.lanes import LARGE_BYTES, Lanes
from flowtick.service.logs import log
from flowtick.service.model_thread import ModelThread
from flowtick.v1 import stages_pb2_grpc

# Images that take more bytes than this take tens of milliseconds to decode and scale, however small their files are.
_LARGE_IMAGE_BYTES = 64 * MIB


@dataclass
class _Encoded:
    """It shares the cache's tensors, which a message would copy."""

    # Each prompt's key by its prefix, and its tensors by that key.
    keys: dict[str, bytes] = field(default_factory=dict)
    tensors: dict[bytes, Tensors] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    text: str | None = None

    def offer(self) -> pb.Conditioning:
        size = sum(len(tensor.data) for key in self.keys.values() for tensor in self.tensors[key].values())
        return pb.Conditioning(offered_bytes=size, keys=self.keys, warnings=self.warnings, text=self.text)


class Encoder:
    name = "flowtick.v1.Encoder"

    def __init__(self, thread: ModelThread, model: ModelOptions, options: EncoderOptions) -> None:
        """Runs on the model's thread."""
        self._thread = thread
        self._cache = Cache(options.cache_bytes)
        self._placement = Placement.choose(model)
        checkpoint = Checkpoint.of(model)
        # None for a pipeline that has no encoder stage: the gateway then sends no work.
        self._stage, self.identity = identity.load(
            checkpoint, partial(family.load, checkpoint, model.pipeline, self._placement)
        )
        self._served = pb.Capabilities(
            model=checkpoint.name, fingerprint=self.identity.fingerprint, dtype=self._placement.dtype_name
        )
        self._tokenising = Lanes("tokenizer")
        self._measuring = Lanes("headers")
        self._stage_for_large = self._stage and self._stage.for_another_thread()
        self._images = ImageBudget(options.encoder_memory_budget or max(free_host_bytes() // 4, GIB))
        self._turns = Turns()
        self._state = pb.StageState()
        self._active = 0

    def register(self, server: grpc.aio.Server) -> None:
        stages_pb2_grpc.add_EncoderServicer_to_server(self, server)  # type: ignore[arg-type]

    def healthy(self) -> bool:
        return self._thread.ticking()

    async def Encode(self, _: Any, context: Any) -> None:
        message = await context.read()
        if message is grpc.aio.EOF:
            raise invalid("request", "did not arrive; send one message")
        encoded = await self._answer(message, message.ByteSize(), context)
        await context.write(encoded.offer())
        answer = await context.read()
        for key in () if answer is grpc.aio.EOF else answer.wanted:
            await context.write(pb.Conditioning(tensors=encoded.tensors[key]))

    async def _answer(self, message: pb.Job, size: int, context: Any) -> _Encoded:
        if self._stage is None:
            raise Error("the encoder has nothing to do for this pipeline; give it the denoiser's --pipeline")
        if self._state.asleep:
            raise unavailable("this encoder is asleep")
        began = time.monotonic()
        self._active += 1
        try:
            await context.send_initial_metadata(ACCEPTED)
            job = Job(message.request, message.method)
            decoded = working = 0
            if job.request.image:
                decoded, working = await self._measuring.run(size > LARGE_BYTES, self._stage.image_memory, job)
            async with self._images.take(job.request.priority, decoded, working):
                return await self._encode(job, size > LARGE_BYTES or decoded > _LARGE_IMAGE_BYTES, context)
        finally:
            self._active -= 1
            log("info", "job ended", request_id=message.request_id, seconds=round(time.monotonic() - began, 4))

    async def _encode(self, job: Job, large: bool, context: Any) -> _Encoded:
        reply = _Encoded()
        large = large and self._stage_for_large is not self._stage
        stage: Any = self._stage_for_large if large else self._stage
        if job.request.image and (steps := await self._tokenising.run(large, stage.caption, job)):
            reply.text = job.request.prompt = await self._caption(steps, job.request, reply.warnings, context)
        prompts = await self._tokenising.run(large, self._prompts, stage, job, reply.warnings)
        for prefix, (key, prompt) in prompts.items():
            reply.keys[prefix] = key
            reply.tensors[key] = await self._cache.get(key, partial(self._in_turn, job.request.priority, stage, prompt))
        return reply

    async def Describe(self, _: pb.DescribeRequest, context: Any) -> pb.Description:
        status = pb.StageStatus(
            healthy=self.healthy(),
            device=str(self._placement.device),
            pid=os.getpid(),
            active_requests=self._active,
            counters=self._cache.counters() | {"memory_budget": self._images.size, "image_bytes": self._images.held},
        )
        if self._images.waiting:
            status.waiting = f"room to decode the images of {self._images.waiting} request(s)"
        return pb.Description(
            status=status,
            capabilities=self._served,
            state=self._state,
            version=VERSION,
            digests=self.identity.digests,
            outline=self.identity.outline,
        )

    async def Sync(self, state: pb.StageState, context: Any) -> pb.SyncResponse:
        def switch() -> None:
            if self._stage is not None and state.asleep != self._state.asleep:
                with self._thread.watched():
                    self._placement.move(self._stage.move, state.asleep)
            self._state = state

        await self._thread.call(switch)
        return pb.SyncResponse()

    @staticmethod
    def _prompts(stage: EncoderHalf[Any], job: Job, warnings: list[str]) -> dict[str, tuple[bytes, Any]]:
        """Each prompt with its key in the cache."""
        salt = job.request.cache_salt if job.request.HasField("cache_salt") else None
        prompts = stage.prompts(job, warnings).items()
        return {prefix: (hashlib.sha256(pickle.dumps((salt, prompt))).digest(), prompt) for prefix, prompt in prompts}

    async def _caption(self, steps: Iterator[Caption], request: pb.Request, warnings: list[str], context: Any) -> str:
        while True:
            async with self._turns.take(request.priority):
                step = await self._thread.call(self._watched, next, steps)
            if request.progress:
                progress = pb.Progress(phase="prepare", step=step.tokens, total=step.most_tokens)
                await context.write(pb.Conditioning(progress=progress))
            if step.text is not None:
                if step.tokens == step.most_tokens:
                    warnings.append(f"the caption was cut at {step.most_tokens} tokens")
                return step.text

    async def _in_turn(self, priority: int, stage: EncoderHalf[Any], prompt: Any) -> Tensors:
        async with self._turns.take(priority):
            return await self._thread.call(self._watched, _as_messages, stage, prompt)

    def _watched(self, model_call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            with self._thread.watched():
                return model_call(*arguments)
        except Exception as cause:
            raise self._placement.explain(cause) from None


def _as_messages(stage: EncoderHalf[Any], prompt: Any) -> Tensors:
    return {name: tensors.encode(tensors.as_array(tensor)) for name, tensor in stage.encode(prompt).items()}
