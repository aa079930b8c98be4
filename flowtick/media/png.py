"""PNG files, which may carry the settings which reproduce them."""

import io
import json
import zlib
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, PngImagePlugin

from flowtick.protocol.parameters import IMAGE_FORMATS

KEYWORD = "flowtick"
MARK = b"tEXtSoftware\0flowtick"
# The signature and the IHDR chunk.
_HEADER_BYTES = 33
_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_LAST_CHUNK = b"\0\0\0\0IEND\xaeB`\x82"


def encode(pixels: np.ndarray, settings: dict[str, Any] | None = None) -> bytes:
    """[H, W, 3] uint8 as a file, with `settings` as JSON in a text chunk."""
    info = PngImagePlugin.PngInfo()
    file = io.BytesIO()
    if settings is not None:
        info.add_text(KEYWORD, json.dumps(settings, sort_keys=True))
    Image.fromarray(pixels).save(file, "PNG", pnginfo=info, compress_level=3)
    return file.getvalue()


def signed(file: bytes) -> bytes:
    """The file with a text chunk which says that flowtick wrote it, and nothing else."""
    length = (len(MARK) - len(b"tEXt")).to_bytes(4)
    return file[:_HEADER_BYTES] + length + MARK + zlib.crc32(MARK).to_bytes(4) + file[_HEADER_BYTES:]


def settings_of(file: bytes) -> dict[str, Any] | None:
    with Image.open(io.BytesIO(file), formats=["PNG"]) as image:
        return json.loads(image.info.get(KEYWORD, "null"))


def decode(file: bytes) -> Image.Image:
    """An output's file, which may also be a JPEG or a WebP."""
    image = Image.open(io.BytesIO(file), formats=IMAGE_FORMATS)
    image.load()
    return image


def is_whole(file: BinaryIO) -> bool:
    """Whether the file ends as a PNG does."""
    size = file.seek(0, io.SEEK_END)
    file.seek(max(size - len(_LAST_CHUNK), 0))
    return file.read() == _LAST_CHUNK


def is_cut_short(file: bytes) -> bool:
    """Whether these bytes start as a PNG does, and do not end as one."""
    return _SIGNATURE.startswith(file[: len(_SIGNATURE)]) and not is_whole(io.BytesIO(file))
