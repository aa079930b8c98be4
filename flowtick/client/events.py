"""A reply's messages, gathered into the events that a caller sees."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from PIL import Image

from flowtick import v1 as pb
from flowtick.client.kv_cache import metadata_as_dict
from flowtick.client.result import Result
from flowtick.media import png
from flowtick.protocol.parameters import EMBEDDINGS, TOKENS, keywords
from flowtick.protocol.tensors import Assembler


@dataclass(frozen=True)
class Event:
    """One event of a stream. Its `kind` is "progress", "text", "preview", "restart" or, last, "result".

    progress   phase ("queued", "prepare" or "denoise"), step, total, tick
    text       text: the next piece
    preview    image, output, step
    restart    the request runs again on another replica: drop the earlier events
    result     result: always last
    """

    kind: str
    phase: str = ""
    step: int = 0
    total: int = 0
    tick: int = 0
    text: str | None = None
    output: int = 0
    image: Image.Image | None = None
    result: Result | None = None


class Collector:
    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._tensors = Assembler()
        self._files: dict[tuple[int, int], bytearray] = defaultdict(bytearray)

    def take(self, message: pb.Event) -> Event | None:
        """The event in a message; None for a part of the result."""
        match message.WhichOneof("kind"):
            case "tensor":
                self._tensors.add(message.tensor)
            case "image":
                self._files[message.image.output, message.image.frame] += message.image.png
            case "progress":
                progress = message.progress
                return Event("progress", progress.phase, progress.step, progress.total, progress.tick)
            case "text":
                return Event("text", text=message.text)
            case "preview":
                preview = message.preview
                return Event("preview", step=preview.step, output=preview.output, image=png.decode(preview.png))
            case "restart":
                self._reset()
                return Event("restart")
            case "result":
                return Event("result", result=self._result(message.result))
        return None

    def _result(self, summary: pb.Result) -> Result:
        arrays = self._tensors.arrays()
        outputs = len(summary.seeds)
        arrays |= {
            name: np.array(values, dtype) for name, dtype in TOKENS.items() if (values := getattr(summary, name))
        }
        for name in EMBEDDINGS:
            if name in arrays and outputs > 1:
                arrays[name] = np.broadcast_to(arrays[name], (outputs, *arrays[name].shape[1:]))
        files = [bytes(self._files[place]) for place in sorted(self._files)]
        kind = summary.parameters.output_type
        return Result(
            tensors=arrays,
            png=[] if kind in ("jpeg", "webp", "mp4") else files,
            jpeg=files if kind == "jpeg" else [],
            webp=files if kind == "webp" else [],
            mp4=files if kind == "mp4" else [],
            parameters=keywords(summary.parameters),
            seeds=list(summary.seeds),
            sigmas=np.array(summary.sigmas, np.float32),
            sde_steps=list(summary.sde_steps),
            text=summary.text if summary.HasField("text") else None,
            finish_reason=summary.finish_reason,
            warnings=list(summary.warnings),
            stage_durations=dict(summary.stage_durations),
            peak_memory_mb=summary.peak_memory_mb,
            weights_version=summary.weights_version,
            request_id=summary.request_id,
            adapter_version=_adapter_version(summary),
            pipeline=summary.pipeline,
            noise_scale=summary.noise_scale or 1.0,
            numerics=metadata_as_dict(summary.numerics) if summary.HasField("numerics") else None,
            audio_sample_rate=summary.audio_sample_rate or None,
            left_out=list(summary.left_out),
            kv_metadata=metadata_as_dict(summary.kv_metadata) if summary.HasField("kv_metadata") else None,
        )


def _adapter_version(summary: pb.Result) -> int | list[int] | None:
    return summary.adapter_version if summary.HasField("adapter_version") else list(summary.adapter_versions) or None
