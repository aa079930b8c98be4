"""Pixels as the files that `output_type` names."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from flowtick import v1 as pb
from flowtick.media import lossy, mp4, png


def of_output(
    pixels: np.ndarray,
    request: pb.Request,
    settings: dict[str, Any] | None,
    warnings: list[str],
    sound: mp4.Sound | None = None,
) -> Iterator[bytes]:
    """One for an image or an MP4 clip, and otherwise one for each frame or layer. Each is made when it is read."""
    if request.output_type == "mp4":
        yield mp4.encode(pixels, request.fps, settings, sound)
        return
    for image in pixels.reshape(-1, *pixels.shape[-3:]):
        if request.output_type == "png":
            yield png.encode(image, settings)
        else:
            text = json.dumps(settings, sort_keys=True) if settings else ""
            yield lossy.encode(Image.fromarray(image), request.output_type, warnings, settings=text)
