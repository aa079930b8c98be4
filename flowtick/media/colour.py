"""Colour profiles. Models learn from sRGB, so an image that is tagged with another profile is converted."""

import io

from PIL import Image, ImageCms

# By a profile's colour space, the mode of the pixels that it reads.
_MODES = {"RGB ": "RGBA", "GRAY": "L", "CMYK": "CMYK"}
# And the modes of the images that it can describe. Pillow's `convert` leaves a profile behind on any other.
_DESCRIBED = {"RGB ": ("1", "L", "LA", "P", "PA", "RGB", "RGBA"), "GRAY": ("1", "L", "LA"), "CMYK": ("CMYK",)}


def in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """A copy in RGBA. As in a viewer, a profile that does not describe the image stands for sRGB."""
    transform = _to_srgb(profile, image.mode)
    if transform is None:
        return image.convert("RGBA")
    if transform.input_mode == "RGBA":
        rgba = transform.apply_in_place(image.convert("RGBA"))
    else:
        rgba = transform.apply(image.convert(transform.input_mode))
        rgba.putalpha(image.convert("RGBA").getchannel("A") if image.has_transparency_data else 255)
    del rgba.info["icc_profile"]  # it holds the time of its making, which would get into the encoder's cache key
    return rgba


def is_damaged(profile: bytes | None) -> bool:
    return bool(profile) and _read(profile) is None


def _read(profile: bytes | None) -> ImageCms.ImageCmsProfile | None:
    try:
        return ImageCms.ImageCmsProfile(io.BytesIO(profile)) if profile else None
    except OSError:
        return None


def _to_srgb(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    source = _read(profile)
    if source is None or mode not in _DESCRIBED.get(source.profile.xcolor_space, ()):
        return None
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
    return ImageCms.ImageCmsTransform(source, srgb, _MODES[source.profile.xcolor_space], "RGBA")
