"""Image files in and out, from the client and from the command, and the warnings that they earn."""

import io
import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image

import flowtick
from benchmarks.footprint import photo
from flowtick.media import lossy
from tests.support.checks import refused

SMALL = {"prompt": "a red circle", "seed": 0, "num_inference_steps": 4}


@pytest.mark.parametrize(("kind", "name"), [("jpeg", "x.JPG"), ("webp", "x.webp")])
def test_a_lossy_file_shows_the_image_and_is_what_the_command_writes(stack, client, tmp_path, kind, name):
    result = client.generate(**SMALL, output_type=kind)
    (file,) = getattr(result, kind)
    assert Image.open(io.BytesIO(file)).format == kind.upper() and result.files == [file] and not result.png
    assert np.abs(result.pixels.astype(int) - client.generate(**SMALL).pixels).mean() < 3
    result.save(tmp_path / "saved.safetensors")
    np.testing.assert_array_equal(flowtick.load(tmp_path / "saved.safetensors").pixels, result.pixels)
    flags = ["--seed=0", "--num-inference-steps=4", "--server", stack.address, "-o", tmp_path / name]
    subprocess.run([sys.executable, "-m", "flowtick", "generate", "a red circle", *flags], check=True)
    assert (tmp_path / name).read_bytes() == file


def test_a_side_that_the_format_cannot_hold_is_refused_before_any_work(client):
    with refused("output_type", "16383"):
        client.check("generate", "a", width=16384, height=16, output_type="webp")


def test_webp_keeps_transparency_and_jpeg_says_that_it_cannot():
    clear, warnings = Image.new("RGBA", (8, 8), (0, 0, 0, 0)), []
    assert Image.open(io.BytesIO(lossy.encode(clear, "webp", warnings))).getpixel((0, 0))[3] == 0 and not warnings
    assert Image.open(io.BytesIO(lossy.encode(clear, "jpeg", warnings))).getpixel((0, 0)) == (255, 255, 255)
    assert "laid on white" in warnings[0]


@pytest.mark.parametrize("kind", ["png", "jpeg", "webp"])
def test_a_file_holds_the_prompt_only_when_asked(client, kind):
    (plain,) = client.generate(**SMALL, output_type=kind).files
    (tagged,) = client.generate(**SMALL, output_type=kind, metadata=True).images
    text = tagged.info["flowtick"] if kind == "png" else tagged.getexif()[ExifTags.Base.ImageDescription]
    assert b"circle" not in plain and b"seeds" not in plain
    assert json.loads(text)["parameters"]["prompt"] == "a red circle"


@pytest.mark.parametrize(("size", "expected"), [((3000, 4000), (48, 64)), ((400, 300), (64, 48)), ((90, 90), (64, 64))])
def test_a_photo_keeps_its_proportions_at_the_demo_models_small_size(client, size, expected):
    assert client.generate(**SMALL, image=photo(*size)).images[0].size == expected


def test_a_damaged_colour_profile_is_named(client):
    image = Image.new("RGB", (64, 64))
    image.info["icc_profile"] = b"not a profile"
    assert client.check("generate", **SMALL, image=image) == [
        "image 0 has a damaged colour profile, and was read as sRGB"
    ]


def test_a_prompt_that_is_cut_raises_a_python_warning_once_for_each_cause(stack):
    with flowtick.Client(stack.address) as client, pytest.warns(flowtick.RequestWarning) as caught:
        long = [{"prompt": "red " * words} for words in (30, 40, 50)] + [{"negative_prompt": "blue " * 30}]
        results = dict(client.rollout_many(long, prompt="a", num_inference_steps=2, max_sequence_length=8))
    assert all(result.warnings for result in results.values())
    assert sorted(str(one.message).split(" was cut")[0] for one in caught) == ["negative_prompt", "prompt"]
