"""JPEG and WebP files. They are smaller than PNGs, and do not keep the exact pixels."""

import io

from PIL import ExifTags, Image

from flowtick.errors import invalid
from flowtick.media import images

# The longest side that libjpeg and libwebp write.
MAX_SIDES = {"jpeg": 65500, "webp": 16383}
QUALITY = 95
# EXIF must fit in one segment of a JPEG file, with its own headers.
_MAX_JPEG_SETTINGS = 65000


def check_size(kind: str, height: int, width: int) -> None:
    if kind in MAX_SIDES and max(height, width) > MAX_SIDES[kind]:
        raise invalid("output_type", f"a {kind} file holds at most {MAX_SIDES[kind]} pixels a side; ask for png")


def encode(image: Image.Image, kind: str, warnings: list[str], quality: int = QUALITY, settings: str = "") -> bytes:
    """`settings` is JSON, and becomes EXIF's ImageDescription."""
    exif = b""
    if kind == "jpeg" and len(settings) > _MAX_JPEG_SETTINGS:
        warnings.append(f"metadata is left out: a JPEG holds {_MAX_JPEG_SETTINGS} bytes of it; ask for png or webp")
    elif settings:
        tags = Image.Exif()
        tags[ExifTags.Base.ImageDescription] = settings
        exif = tags.tobytes()
    file = io.BytesIO()
    if kind == "jpeg":
        if image.mode == "RGBA":
            image = images.opaque(image, "a JPEG output", warnings)
        image.save(file, "JPEG", quality=quality, subsampling=0, exif=exif)
    else:
        image.save(file, "WEBP", quality=quality, exif=exif)
    return file.getvalue()
