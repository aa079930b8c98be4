"""An input image in any form that Python holds one, as the bytes of a file."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from flowtick.errors import invalid, quote
from flowtick.media import colour, images
from flowtick.protocol import tensors

_CHANNELS = (1, 2, 3, 4)
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
# How far resampling and rounding may take a float past the end of its range.
_OVERSHOOT = 0.1


def files(name: str, value: Any) -> list[bytes]:
    """The files of one image, of a list of them, or of an array with a batch axis."""
    if isinstance(value, list | tuple):
        return [file for item in value for file in files(name, item)]
    if getattr(value, "ndim", 0) == 4:
        return [_file(name, item) for item in value]
    return [_file(name, value)]


def _file(name: str, value: Any) -> bytes:
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    try:
        if isinstance(value, str | os.PathLike):
            return Path(value).read_bytes()
        if isinstance(value, Image.Image):
            return _png(value)
        return _png(_from_array(name, tensors.as_array(value), channels_first=not isinstance(value, np.ndarray)))
    except images.DAMAGE as error:
        remedy = "give a PIL image, an array or a tensor, or a file's path or bytes"
        raise invalid(name, f"cannot be read ({quote(str(error))}); {remedy}") from None


def _png(image: Image.Image) -> bytes:
    image.load()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = images.orientation(image)
    profile = image.info.get("icc_profile")
    if image.mode == "CMYK":  # which a PNG cannot hold
        image = colour.in_srgb(image, profile)
        profile = None
    elif image.mode not in _PNG_MODES and image.mode.startswith(("I", "F")):
        image = images.eight_bits(image)
    elif image.mode not in _PNG_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1, exif=exif, icc_profile=profile)
    return file.getvalue()


def _from_array(name: str, array: np.ndarray, channels_first: bool) -> Image.Image:
    """`channels_first` decides only if both the first and the last axis could hold the channels."""
    shape = list(array.shape)
    if array.ndim == 3 and shape[0] in _CHANNELS and (channels_first or shape[2] not in _CHANNELS):
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS)):
        raise invalid(name, f"has shape {shape}; give [H, W], [H, W, channels] or [channels, H, W]")
    return Image.fromarray(_as_uint8(name, array))


def _as_uint8(name: str, array: np.ndarray) -> np.ndarray:
    if array.dtype == bool:
        return array.astype(np.uint8) * 255
    low = float(array.min())
    high = float(array.max())
    if array.dtype.kind in "iu":
        if array.dtype == np.uint16 and high > 255:
            return (array // 256).astype(np.uint8)
        if low < 0 or high > 255:
            raise invalid(name, f"holds whole numbers from {low:g} to {high:g}; give them from 0 to 255")
        return array.astype(np.uint8)
    if not -1 - _OVERSHOOT <= low <= high <= 1 + _OVERSHOOT:
        raise invalid(name, f"holds floats from {low:g} to {high:g}; give floats from 0 to 1, or uint8")
    values: np.ndarray = array.astype(np.float32)
    if low < -_OVERSHOOT:  # from -1 to 1, as a VAE takes them
        values = (values + 1) / 2
    return (values * 255).round().clip(0, 255).astype(np.uint8)
