"""A ticket's output as events. Copies, image files and messages are made here, off the model's thread."""

import asyncio
import os
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from denoise_svc import files
from denoise_svc.ticket import Finished, Preview, Ticket
from flowtick import v1 as pb
from flowtick.errors import Error
from flowtick.media import mp4, png
from flowtick.pipeline import DenoiserHalf, Job
from flowtick.protocol import parameters, tensors
from flowtick.protocol.parameters import AUDIO
from flowtick.service.lanes import Lanes

_PREVIEW_SIDE = 512
# A result or a preview of more bytes than this is large. This many take tens of milliseconds to compress.
_LARGE_BYTES = 2**20
# The model's threads need the cores too, and each thread that writes a clip holds an encoder's buffers.
_MOST_THREADS = 8


class Weights(NamedTuple):
    """What an image file says of the weights that made it."""

    fingerprint: str
    version: int


class Replies:
    def __init__(self, pipeline: DenoiserHalf[Any]) -> None:
        self._pipeline = pipeline
        threads = min(max(len(os.sched_getaffinity(0)) // 2, 1), _MOST_THREADS)
        self._lanes = Lanes("replies", threads)

    async def events(self, ticket: Ticket, weights: Weights) -> AsyncIterator[pb.Event]:
        while True:
            while not ticket.outbox:
                await ticket.has_output.wait()
                ticket.has_output.clear()
            item = ticket.outbox.popleft()
            if isinstance(item, Error):
                raise item
            if isinstance(item, Finished):
                break
            if isinstance(item, Preview):
                for output, pixels in enumerate(item.pixels.numpy()):
                    file = await self._lanes.run(item.pixels.nbytes > _LARGE_BYTES, _thumbnail, pixels)
                    yield pb.Event(preview=pb.Preview(output=output, step=item.step, png=file))
            else:
                yield item
        job = ticket.job
        large = sum(tensor.nbytes for tensor in item.tensors.values()) > _LARGE_BYTES
        arrays = await asyncio.to_thread(self._pipeline.placement.download, item.tensors)
        item.tensors.clear()  # a slow reader holds none of the device's memory
        if AUDIO in arrays:
            item.summary.audio_sample_rate = self._pipeline.capabilities.audio.sample_rate
        warnings: list[str] = []
        outputs = arrays.pop("pixels", ()) if job.request.output_type in parameters.FILE_TYPES else ()
        for output, pixels in enumerate(outputs):
            settings = self._settings(job, output, weights) if job.request.metadata else None
            sound = mp4.Sound(arrays[AUDIO][output], item.summary.audio_sample_rate) if AUDIO in arrays else None
            made = enumerate(files.of_output(pixels, job.request, settings, warnings, sound))
            while numbered := await self._lanes.run(large, next, made, None):
                frame, file = numbered
                for piece in tensors.pieces(file):
                    yield pb.Event(image=pb.Image(output=output, frame=frame, png=piece))
        item.summary.warnings.extend(set(warnings))
        for event in tensors.events(arrays):
            yield event
        yield pb.Event(result=item.summary)

    def _settings(self, job: Job, output: int, weights: Weights) -> dict[str, Any]:
        """`getattr(client, method)(**parameters).images[output]` is this image again, given what is `omitted`."""
        given = parameters.given(job.request)
        bulky = [name for name in given if name in parameters.BULKY]
        for side in ("prompt", "negative_prompt"):
            if f"{side}_embeds" in job.conditioning and not any(name.startswith(side) for name in given):
                bulky.append(f"{side}_embeds")
        served = self._pipeline.capabilities
        return {
            "method": job.method,
            "parameters": parameters.keywords(
                parameters.without(job.request, *bulky, "output_type", *parameters.DELIVERY)
            ),
            "omitted": bulky,
            "output": output,
            "model": served.model,
            "fingerprint": weights.fingerprint,
            "dtype": served.dtype,
            "weights_version": weights.version,
        }


def _thumbnail(pixels: np.ndarray) -> bytes:
    image = Image.fromarray(pixels)
    image.thumbnail((_PREVIEW_SIDE, _PREVIEW_SIDE))
    return png.encode(np.asarray(image))
