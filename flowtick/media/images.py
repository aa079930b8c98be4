"""Input images and masks. The gateway reads a file's header, the encoder decodes it, and both see the same image."""

import contextlib
import io
import struct
import warnings as python_warnings
import zlib
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from flowtick.errors import invalid
from flowtick.media import colour
from flowtick.protocol.parameters import IMAGE_FORMATS

# What turns an image upright, by its EXIF orientation. From 5 on, the sides change places.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# What Pillow raises for a damaged file.
DAMAGE = (OSError, ValueError, SyntaxError, TypeError, LookupError, RuntimeError, EOFError, struct.error)
# For each pixel: the image and a copy of it; and the decoder's buffers and the conversions, of which WebP has the most.
_KEPT_BYTES = 8
_PASSING_BYTES = 13
# For a model that has no limit of its own. No panorama comes near this ratio of sides.
MAX_ASPECT = 200
_REMEDY = "give a whole PNG, JPEG, WebP, AVIF, HEIC, TIFF, BMP or GIF file"
# What follows the first four bytes of a file in HEVC's kind of HEIF, as phones write it.
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftypheim", b"ftypheis", b"ftyphevc", b"ftyphevx")
# Pillow would take a PNG for damaged if its colour profile is over 1 MiB, as a printer's or a display's may be.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 16 * 2**20)


def size_of(file: bytes, name: str, field: str = "image") -> tuple[int, int]:
    """The width and height that `decode` will give. It decodes no pixels."""
    with opened(file, field, f"{name} cannot be read") as image:
        if _file_orientation(image, file) >= 5:
            return image.height, image.width
        return image.size


def has_damaged_profile(file: bytes) -> bool:
    with opened(file, "image", "the file cannot be read") as image:
        return colour.is_damaged(image.info.get("icc_profile"))


def decoded_bytes(sizes: Sequence[tuple[int, int]]) -> int:
    """The most memory that it takes to decode images of these sizes, one after another, and to keep them."""
    pixels = [width * height for width, height in sizes]
    return _KEPT_BYTES * sum(pixels) + _PASSING_BYTES * max(pixels, default=0)


def decode(file: bytes, name: str, field: str = "image") -> Image.Image:
    """The image, upright and in sRGB with alpha. Of an animation, it is the first frame."""
    with opened(file, field, f"{name} cannot be decoded") as image:
        turn = _TURNS.get(_file_orientation(image, file))
        # A mask's values are amounts, and no colours.
        profile = image.info.get("icc_profile") if field == "image" else None
        rgba = colour.in_srgb(eight_bits(image), profile)
    return rgba if turn is None else rgba.transpose(turn)


def decode_mask(file: bytes) -> Image.Image:
    """A mask in greyscale, which is 255 where it marks the image and 0 where it does not."""
    rgba = decode(file, "the file", "mask_image")
    mask = _strokes(rgba) if has_transparency(rgba) else rgba.convert("L")
    brightest = mask.getextrema()[1]
    if brightest == 1:  # the mask holds 0 and 1
        return mask.point(lambda value: min(255 * value, 255))
    if not isinstance(brightest, int) or brightest < 128:
        raise invalid("mask_image", "marks nothing; make it white where the image is to be inpainted")
    return mask


def has_transparency(rgba: Image.Image) -> bool:
    """Whether any pixel is more than half transparent."""
    return bool(np.asarray(rgba.getchannel("A")).min() < 128)


def opaque(image: Image.Image, name: str, warnings: list[str]) -> Image.Image:
    """An RGBA image as RGB."""
    if image.getchannel("A").getextrema() != (255, 255):
        warnings.append(f"{name} has transparent pixels, and was laid on white")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert("RGB")


def orientation(image: Image.Image) -> int:
    """The EXIF orientation of an open image, from 1 to 8. As in a viewer, EXIF that cannot be read means 1."""
    try:
        with python_warnings.catch_warnings(action="ignore"):
            # A PNG's own `getexif` decodes the pixels, to reach the chunks after them.
            found = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except DAMAGE:
        return 1
    return int(found) if found in _TURNS else 1


@contextlib.contextmanager
def opened(file: bytes, field: str, problem: str) -> Iterator[Image.Image]:
    """The file, with only its header read. Damage that shows within the block is reported as that `problem`."""
    formats = _heic_formats(field, problem) if file[4:12] in _HEIC_BRANDS else IMAGE_FORMATS
    try:
        with python_warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(file), formats=formats)
        with image:
            yield image
    except Image.DecompressionBombError:
        raise invalid(field, f"{problem}: it has more pixels than --max-image-pixels allows; scale it down") from None
    except Image.UnidentifiedImageError:
        raise invalid(field, f"{problem}; {_REMEDY}") from None
    except DAMAGE as error:
        raise invalid(field, f"{problem} ({error}); {_REMEDY}") from None


def _heic_formats(field: str, problem: str) -> tuple[str, ...]:
    try:
        import pillow_heif
    except ImportError:
        remedy = "install flowtick's `heic` extra where the stack runs, or give a JPEG"
        raise invalid(field, f"{problem}: a HEIC file needs pillow-heif; {remedy}") from None
    pillow_heif.register_heif_opener()
    return ("HEIF",)


def _file_orientation(image: Image.Image, file: bytes) -> int:
    if image.format == "TIFF":  # which Pillow turns upright itself
        return 1
    if image.format == "PNG" and "exif" not in image.info:
        late = _last_exif_chunk(file)
        if late:
            image.info["exif"] = late
    return orientation(image)


def _last_exif_chunk(png: bytes) -> bytes:
    """Some programs write a PNG's EXIF after its pixels. Its checksum tells it from pixels that spell its name."""
    start = png.rfind(b"eXIf")
    if start < 4:
        return b""
    end = start + 4 + int.from_bytes(png[start - 4 : start])
    if zlib.crc32(png[start:end]).to_bytes(4) != png[end : end + 4]:
        return b""
    return png[start + 4 : end]


def eight_bits(image: Image.Image) -> Image.Image:
    """Greyscale of 16 or 32 bits, which `convert` would clip, as 8 bits. Any other image is returned as it is."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    brightest = values.max()
    if image.mode == "F" and brightest <= 1:
        values = values * 255
    elif brightest > 255:
        values = values // 256
    return Image.fromarray(values.round().clip(0, 255).astype(np.uint8))


def _strokes(rgba: Image.Image) -> Image.Image:
    """The mask that light strokes make on a transparent layer, at whatever opacity they were painted."""
    pixels = np.asarray(rgba)
    alpha = pixels[..., 3]
    most_opaque = int(alpha.max())
    if not most_opaque:
        return rgba.getchannel("A")
    # Some editors mark the dark strokes, and others the transparent hole.
    if (pixels[..., :3].max(-1)[alpha == most_opaque] < 128).any():
        problem = "has both dark and transparent parts, and either could be the part to inpaint"
        raise invalid("mask_image", f"{problem}; make that part white, and the rest black or transparent")
    return rgba.getchannel("A").point(lambda value: min(255 * value // most_opaque, 255))
