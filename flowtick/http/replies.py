"""Results and previews, as the objects of OpenAI's image routes. Each is made in pieces, as it is sent."""

import base64
import io
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from PIL import Image

from flowtick import v1 as pb
from flowtick.client.result import Result
from flowtick.errors import invalid
from flowtick.http.fields import OWN, Order
from flowtick.http.gateway import Reply
from flowtick.media import lossy, png
from flowtick.protocol.parameters import DELIVERY

# A multiple of 3, so that the pieces' base64 joins up.
_PIECE_BYTES = 3 * 2**14
# The parameters that decide a result, and that a caller can send again.
_REPORTED = set(OWN).difference(DELIVERY)
# OpenAI's `completed` event must have this. Nothing is billed here, so no tokens are counted.
_USAGE = {
    "input_tokens": 0,
    "input_tokens_details": {"image_tokens": 0, "text_tokens": 0},
    "output_tokens": 0,
    "total_tokens": 0,
}


@dataclass(frozen=True)
class Finished:
    """A reply whose files are ready to send."""

    order: Order
    reply: Reply
    # The fields that hold for all its files.
    shared: dict[str, Any]

    def whole(self) -> Iterator[bytes]:
        shared = {"created": int(time.time()), **self.shared}
        if self.order.output_format == "mp4":  # OpenAI's SDK, when it validates, takes only image formats here
            del shared["output_format"]
        yield _open_object(shared) + b'"data": ['
        for index, (fields, file) in enumerate(self._items()):
            if index:
                yield b", "
            yield from _with_file(fields, file, self.order.carriers)
        yield b"]}"

    def completed(self, kind: str) -> Iterator[bytes]:
        """An event for each file."""
        shared = {**self.shared, "created_at": int(time.time()), "quality": "auto", "usage": _USAGE}
        for fields, file in self._items():
            yield from _file_event(f"{kind}.completed", fields | shared, file, self.order.carriers)

    def _items(self) -> Iterator[tuple[dict[str, Any], io.BytesIO]]:
        result = self.reply.result
        is_clip = self.order.output_format == "mp4"
        for index, ((output, frame), file) in enumerate(self.reply.files.items()):
            fields: dict[str, Any] = {"index": index, "output": output, "seed": result.seeds[output]}
            fields["media_type"] = _media_type(self.order.output_format)
            if result.frames is not None and not is_clip:
                fields["frame"] = frame
            if result.text is not None:
                fields["revised_prompt"] = result.text
            if result.all_log_probs is not None:
                fields["log_probs"] = result.all_log_probs[output].tolist()
            if result.nodes is not None:
                fields["nodes"] = result.nodes[output].tolist()
            yield fields, file


def finish(order: Order, reply: Reply, served: pb.Capabilities) -> Finished:
    """Converts or strips the reply's files, one at a time."""
    result = reply.result
    if not reply.files:
        raise invalid("model", "made something other than images; call it over gRPC")
    if order.output_format == "mp4":
        size = result.parameters["width"], result.parameters["height"]
        shared = _looks(size, False, "mp4")
    else:
        first = Image.open(next(iter(reply.files.values())))
        shared = _looks(first.size, first.mode == "RGBA", order.output_format)
        lossy.check_size(order.output_format, first.height, first.width)
    warnings = [*order.warnings, *result.warnings]
    if order.converts:
        for place, file in reply.files.items():
            reply.files[place] = _convert(file, order, warnings)
    if "image" in order.names and "mask_image" in served.parameters:
        shared["masked"] = "mask_image" in order.names
    shared["warnings"] = list(dict.fromkeys(warnings))
    return Finished(order, reply, shared | _what_ran(result, served))


def _convert(file: io.BytesIO, order: Order, warnings: list[str]) -> io.BytesIO:
    """A PNG as a JPEG or a WebP, with any settings that it holds."""
    image = Image.open(file)
    quality = lossy.QUALITY if order.quality is None else order.quality
    return io.BytesIO(lossy.encode(image, order.output_format, warnings, quality, image.info.get(png.KEYWORD, "")))


def partial(kind: str, order: Order, preview: pb.Preview, index: int) -> Iterator[bytes]:
    """A preview's event. That of a clip is a PNG of one frame."""
    file = io.BytesIO(preview.png)
    image = Image.open(file)
    output_format = "png"
    if order.output_format in ("jpeg", "webp"):
        output_format = order.output_format
        file = _convert(file, order, [])
    fields = {
        "partial_image_index": index,
        "index": preview.output,
        "step": preview.step,
        "media_type": _media_type(output_format),
        "created_at": int(time.time()),
        "quality": "auto",
        **_looks(image.size, image.mode == "RGBA", output_format),
    }
    return _file_event(f"{kind}.partial_image", fields, file, ("b64_json",))


def event(kind: str, fields: dict[str, Any]) -> bytes:
    """A server-sent event. JSON keeps it on one line, whatever its text."""
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


def _what_ran(result: Result, served: pb.Capabilities) -> dict[str, Any]:
    adapter = result.parameters.get("adapter")
    fields = {
        "model": adapter if isinstance(adapter, str) and adapter else served.model,
        "base_model": served.model,
        "request_id": result.request_id,
        "weights_version": result.weights_version,
        "parameters": {name: value for name, value in result.parameters.items() if name in _REPORTED},
    }
    if result.adapter_version is not None:
        fields["adapter_version"] = result.adapter_version
    if result.sde_steps:
        fields["sde_steps"] = result.sde_steps
    return fields


def _looks(size: tuple[int, int], has_alpha: bool, output_format: str) -> dict[str, Any]:
    background = "transparent" if has_alpha and output_format != "jpeg" else "opaque"
    return {"size": f"{size[0]}x{size[1]}", "output_format": output_format, "background": background}


def _media_type(output_format: str) -> str:
    return "video/mp4" if output_format == "mp4" else f"image/{output_format}"


def _file_event(kind: str, fields: dict[str, Any], file: io.BytesIO, carriers: tuple[str, ...]) -> Iterator[bytes]:
    yield f"event: {kind}\ndata: ".encode()
    yield from _with_file({"type": kind, **fields}, file, carriers)
    yield b"\n\n"


def _with_file(fields: dict[str, Any], file: io.BytesIO, carriers: tuple[str, ...]) -> Iterator[bytes]:
    """A JSON object of the fields, which ends with the file in base64 under each of `carriers`."""
    yield _open_object(fields)
    for carrier in carriers:
        prefix = f"data:{fields['media_type']};base64," if carrier == "url" else ""
        yield f'"{carrier}": "{prefix}'.encode()
        file.seek(0)
        while piece := file.read(_PIECE_BYTES):
            yield base64.b64encode(piece)
        yield b'"}' if carrier == carriers[-1] else b'", '


def _open_object(fields: dict[str, Any]) -> bytes:
    """JSON for an object to which more members will be added."""
    return json.dumps(fields).removesuffix("}").encode() + b", "
