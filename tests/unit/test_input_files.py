"""Input images and masks, as people save and hold them."""

import io
import random
import struct
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import ExifTags, Image, ImageCms, ImageFile, ImageOps

import flowtick
from flowtick.client.request import build
from flowtick.media import images
from tests.support.checks import grey_levels_apart, refused

Y, X = np.mgrid[:24, :40]
PIXELS = np.stack([X * 6, Y * 10, X + Y * 4], -1).astype(np.uint8)
PHOTO = Image.fromarray(PIXELS)
RIGHT = X >= 20


def saved(image, kind="PNG", orientation=None, **options):
    if orientation:
        options["exif"] = exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def read(value):
    (file,) = build({"image": value}).image
    return np.asarray(images.decode(file, "it").convert("RGB"))


def marked(value):
    return np.asarray(images.decode_mask(build({"mask_image": value}).mask_image)) >= 128


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "GIF"])
def test_every_format_is_read_as_pillow_shows_it_and_measured_without_decoding(kind, monkeypatch):
    files = [saved(PHOTO, kind, orientation) for orientation in range(9)]
    shown = [ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB") for file in files]
    for file, expected in zip(files, shown, strict=True):
        assert np.array_equal(read(file), expected)
        assert np.array_equal(read(Image.open(io.BytesIO(file))), expected)
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    monkeypatch.setattr(type(Image.open(io.BytesIO(files[0]))), "load", None)
    assert [images.size_of(file, "it") for file in files] == [image.size for image in shown]
    assert kind in ("BMP", "GIF") or shown[6].size == (24, 40)


def test_a_png_that_says_after_its_pixels_which_way_is_up_is_measured_upright(monkeypatch):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    chunk = b"eXIf" + exif.tobytes()[6:]
    file = saved(PHOTO)
    file = file[:-12] + (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) + file[-12:]
    assert np.array_equal(read(file), ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    assert images.size_of(file, "it") == (24, 40)


@pytest.mark.parametrize(
    "value",
    [
        PIXELS / 255,
        PIXELS.astype(np.int64),
        PIXELS.astype(np.uint16) * 257,
        PIXELS[None],
        PIXELS.transpose(2, 0, 1),
        torch.tensor(PIXELS),
        torch.tensor(PIXELS).permute(2, 0, 1)[None] / 255,
        torch.tensor(PIXELS).permute(2, 0, 1) / 127.5 - 1,
        (torch.tensor(PIXELS).permute(2, 0, 1) / 255).bfloat16().requires_grad_(),
        PHOTO.convert("CMYK"),
        PHOTO.convert("RGBX"),
        saved(PHOTO.convert("CMYK"), "TIFF"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_array_a_tensor_or_a_pil_image_of_any_mode_is_the_same_image(value):
    assert grey_levels_apart(read(value), PIXELS) <= 1


@pytest.mark.parametrize("grey", [(X * 6 * 257).astype(np.uint16), (X * 6).astype(np.int32), np.float32(X * 6 / 255)])
def test_deep_greyscale_is_not_clipped(grey):
    for value in (Image.fromarray(grey), saved(Image.fromarray(grey), "TIFF")):
        assert np.array_equal(read(value)[..., 0], X * 6)


def test_a_batch_axis_is_several_images():
    assert len(build({"image": torch.rand(2, 3, 8, 8)}).image) == 2
    with refused("mask_image", "2 masks"):
        build({"mask_image": torch.rand(2, 1, 8, 8)})


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (PIXELS.astype(float), "floats from 0 to 234"),
        (np.full((8, 8), np.nan), "floats"),
        (PIXELS.astype(int) - 9, "whole numbers"),
        (np.zeros((8, 8, 8)), "shape"),
        (np.zeros((0, 8)), "shape"),
        (np.full((8, 8), "a"), "cannot be read"),
        (7, "shape"),
        ("absent.png", "cannot be read"),
    ],
)
def test_what_is_no_image_is_refused_by_name(value, message):
    with refused("image", message):
        build({"image": value})


def test_a_jpeg_with_any_one_bad_exif_byte_gives_an_image_or_a_refusal():
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Make: "a camera", ExifTags.Base.XResolution: 72.0})
    file = saved(PHOTO, "JPEG", exif=exif)
    start = file.index(b"Exif")
    sizes = set()
    for place in range(start, start + len(exif.tobytes())):
        for byte in (0, 2, 5, 7, 255):
            damaged = file[:place] + bytes([byte]) + file[place + 1 :]
            sizes.add(images.size_of(damaged, "it"))
            assert images.decode(damaged, "it").size == images.size_of(damaged, "it")
    assert sizes == {(24, 40), (40, 24)}


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "GIF"])
def test_a_damaged_file_gives_an_image_or_a_refusal(kind):
    file = saved(PHOTO, kind, 6)
    chance = random.Random(0)
    refusals = 0
    for _ in range(100):
        damaged = bytearray(file[: chance.choice([len(file), chance.randrange(1, len(file))])])
        damaged[chance.randrange(min(len(damaged), 300))] = chance.randrange(256)
        try:
            if np.prod(images.size_of(bytes(damaged), "it")) < 10**6:
                images.decode(bytes(damaged), "it")
        except flowtick.Error as error:
            assert error.field == "image"
            refusals += 1
    assert refusals


def layer(colour, opacity=255, under=0):
    return np.where(RIGHT[..., None], [*colour, opacity], [under, under, under, 0]).astype(np.uint8)


@pytest.mark.parametrize(
    "mask",
    [
        RIGHT,
        RIGHT.astype(np.uint8),
        RIGHT.astype(np.uint8) * 255,
        RIGHT.astype(np.float32),
        torch.tensor(RIGHT)[None, None].float(),
        saved(Image.fromarray(RIGHT.astype(np.uint16))),
        saved(Image.fromarray(RIGHT).convert("RGB"), "JPEG"),
        layer([255] * 3),
        layer([255] * 3, under=255),
        layer([255] * 3, opacity=90),
        layer([255, 0, 0]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_mask_marks_its_light_part_however_it_is_stored(mask):
    assert np.array_equal(marked(mask), RIGHT)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (np.zeros((8, 8), np.uint8), "marks nothing"),
        (RIGHT.astype(np.uint8) * 60, "marks nothing"),
        (Image.new("RGBA", (8, 8), (255, 255, 255, 0)), "marks nothing"),
        (layer([0] * 3), "dark and transparent"),
        (np.dstack([PIXELS, RIGHT * np.uint8(255)]), "dark and transparent"),
    ],
)
def test_a_mask_that_marks_nothing_or_could_mean_either_part_is_refused(mask, message):
    with refused("mask_image", message):
        marked(mask)


def display_p3(padding=0):
    """lcms' own sRGB profile with the primaries of Apple's Display P3, which shares its curves."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    primaries = {b"rXYZ": (0.51512, 0.24120, -0.00105), b"gXYZ": (0.29198, 0.69225, 0.04189)}
    primaries[b"bXYZ"] = 0.15710, 0.06657, 0.78407
    for tag, xyz in primaries.items():
        (start,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, start + 8, *(round(65536 * value) for value in xyz))
    return bytes(profile) + random.Random(0).randbytes(padding)


# One green, as Display P3 and sRGB each write it.
P3_GREEN, SRGB_GREEN = (94, 197, 80), (30, 200, 60)


@pytest.mark.parametrize("padding", [0, 1_500_000])
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP", "AVIF", "HEIF", "PIL", "palette"])
def test_a_colour_profile_of_any_size_is_applied(kind, padding):
    image = Image.new("RGB", (64, 64), P3_GREEN)
    image.info["icc_profile"] = profile = display_p3(padding)
    if kind in ("PIL", "palette"):
        (file,) = build({"image": image.quantize() if kind == "palette" else image}).image
    else:
        pillow_heif.register_heif_opener()
        file = (
            saved(image, kind, icc_profile=profile, quality=100, lossless=True)
            if kind != "TIFF"
            else saved(image, kind)
        )
    assert grey_levels_apart(images.decode(file, "it").getpixel((9, 9)), (*SRGB_GREEN, 255)) <= 5


def test_a_profile_changes_neither_alpha_nor_a_mask():
    image = Image.new("RGBA", (8, 8), (*P3_GREEN, 77))
    decoded = images.decode(saved(image, icc_profile=display_p3()), "it")
    assert decoded.getpixel((0, 0))[3] == 77 and "icc_profile" not in decoded.info
    mask = image.convert("RGB")
    np.testing.assert_array_equal(images.decode_mask(saved(mask, icc_profile=display_p3())), mask.convert("L"))


def linear_grey():
    """The least that a profile of greys holds, with a gamma of 1."""
    header = struct.pack(
        ">I4xI4s4s4s12x4s28x3i48x", 160, 0x02100000, b"mntr", b"GRAY", b"XYZ ", b"acsp", 63190, 65536, 54061
    )
    return header + struct.pack(">I4sII4s4xIH2x", 1, b"kTRC", 144, 14, b"curv", 1, 256)


def test_a_profile_of_greys_is_applied_and_keeps_alpha():
    decoded = images.decode(saved(Image.new("LA", (8, 8), (128, 77)), icc_profile=linear_grey()), "it")
    assert grey_levels_apart(decoded.getpixel((0, 0)), (188, 188, 188, 77)) <= 1  # half of the light, in sRGB


def test_a_phones_heic_is_read_upright_and_without_its_extra_the_error_names_that(monkeypatch):
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    file = saved(PHOTO, "HEIF", exif=exif.tobytes(), quality=-1, chroma=444)
    assert images.size_of(file, "it") == (24, 40)
    assert grey_levels_apart(images.decode(file, "it").convert("RGB"), np.rot90(PIXELS, -1)) <= 3
    with refused("image", "cannot be"):
        images.decode(file[:-100], "it")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with refused("image", "`heic` extra"):
        images.size_of(file, "it")
