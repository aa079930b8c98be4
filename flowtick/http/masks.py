"""OpenAI's masks, which are transparent where an image is to change. flowtick's, like diffusers', are white there."""

import asyncio
import io
import math
from dataclasses import dataclass

from PIL import Image

from flowtick import v1 as pb
from flowtick.errors import Error, invalid
from flowtick.http.bodies import COPIES
from flowtick.http.fields import Order
from flowtick.http.memory import Share, uninterrupted
from flowtick.media import images
from flowtick.service.lanes import Lanes

# The most that decoding an image to upright RGBA holds at once.
_BYTES_PER_PIXEL = 16
# A mask acts on latents, so it needs no more pixels.
_MASK_PIXELS = 2048 * 2048


@dataclass(frozen=True)
class _Header:
    width: int
    height: int
    has_alpha: bool


async def apply(order: Order, served: pb.Capabilities, share: Share, lanes: Lanes) -> None:
    """Set `mask_image` from the order's `mask`, or else from the transparent part of its image."""
    if "mask_image" not in served.parameters:
        if order.mask is not None:
            raise invalid("mask", "is not supported by this model, which does no inpainting; leave it out")
        return
    if order.mask is not None:
        field = "mask"
        file = order.mask
    elif order.alpha_mask and "mask_image" not in order.parameters and len(order.parameters.get("image", [])) == 1:
        field = order.names["image"]
        file = order.parameters["image"][0]
    else:
        return
    header = await uninterrupted(asyncio.to_thread(_header, field, file))
    if not header.has_alpha:
        if field == "mask":
            raise _marks_nothing()
        return
    _check_size(field, header, served)
    pixels = header.width * header.height
    share.reserve(field, _BYTES_PER_PIXEL * pixels, "scale it down")
    convert = _use_mask if field == "mask" else _use_alpha
    made = await uninterrupted(lanes.run(pixels > _MASK_PIXELS, convert, order, field, file))
    share.shrink(field, COPIES * made)


def _header(field: str, file: bytes) -> _Header:
    with images.opened(file, field, "the file cannot be read") as image:
        return _Header(image.width, image.height, image.has_transparency_data)


def _check_size(field: str, header: _Header, served: pb.Capabilities) -> None:
    size = f"{header.width}×{header.height}"
    max_pixels = served.limits["max_image_pixels"]
    if header.width * header.height > max_pixels:
        raise invalid(field, f"{size} is over {max_pixels} pixels; scale it down, or raise --max-image-pixels")
    max_aspect = served.input_images.max_aspect or images.MAX_ASPECT
    if max(header.width, header.height) > max_aspect * min(header.width, header.height):
        raise invalid(field, f"{size} is over the limit of {max_aspect} to 1 on its aspect ratio; crop it")


def _use_mask(order: Order, field: str, file: bytes) -> int:
    """Returns the size of the file that it made."""
    erased = _transparent_part(images.decode(file, "the file", field))
    if not erased.getbbox():
        raise _marks_nothing()
    order.mask = None
    order.set("mask_image", _png(_scaled_down(erased)), field)
    return len(order.parameters["mask_image"])


def _use_alpha(order: Order, field: str, file: bytes) -> int:
    """Returns the size of the files that it made. An image with no transparent part stays as it is, for img2img."""
    image = images.decode(file, "the file", field)
    erased = _transparent_part(image)
    if not erased.getbbox():
        return 0
    image.paste("white", mask=erased)
    order.parameters["image"] = [_png(image)]
    order.set("mask_image", _png(_scaled_down(erased)), field)
    return len(order.parameters["image"][0]) + len(order.parameters["mask_image"])


def _transparent_part(image: Image.Image) -> Image.Image:
    """White where an RGBA image is fully transparent, and black elsewhere."""
    return image.getchannel("A").point(lambda alpha: 255 if alpha == 0 else 0)


def _scaled_down(mask: Image.Image) -> Image.Image:
    factor = math.sqrt(_MASK_PIXELS / (mask.width * mask.height))
    if factor >= 1:
        return mask
    return mask.resize((int(factor * mask.width), int(factor * mask.height)), Image.Resampling.NEAREST)


def _png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()


def _marks_nothing() -> Error:
    remedy = "erase what is to change, or send a mask that is white there as mask_image"
    return invalid("mask", f"has no fully transparent pixel; {remedy}")
