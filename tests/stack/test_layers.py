"""Qwen-Image-Layered through a real stack: its layers, and the captions that it writes."""

import re
import subprocess
import sys

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

import flowtick
from flowtick.client.request import build
from flowtick.models.qwen_image import layered as qwen_image_layered
from flowtick.pipeline import Job
from tests.support import forks
from tests.support.checks import grey_levels_apart, refused
from tests.support.families import FAMILIES, load_stock, random_image
from tests.support.local import Local
from tools import stock_rollout

PHOTO = random_image(50, 26, mode="RGBA")
SMALL = {"image": PHOTO, "resolution": 64, "layers": 3, "num_inference_steps": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return FAMILIES["qwen_image_layered"].write(tmp_path_factory.mktemp("layered") / "model")


@pytest.fixture(scope="module")
def client(folder):
    with forks.serve(folder, device="cpu", threads=1) as stack, flowtick.Client(stack.address) as client:
        yield client


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"prompt": " ", "use_en_prompt": True}], ids=["Chinese", "English"])
def test_without_a_prompt_it_captions_as_stock_does(client, folder, changes):
    stock = load_stock(folder)
    keywords = SMALL | changes | {"negative_prompt": "blurry", "cfg_normalize": True}
    captions = []
    caption = stock.get_image_caption
    stock.get_image_caption = lambda *given, **named: captions.append(caption(*given, **named)) or captions[0]
    expected = stock_rollout.generate(stock, **keywords, generator=torch.Generator().manual_seed(0))
    first, *events, last = client.stream(**keywords, seed=0)
    result = last.result
    assert result.pixels.shape == (1, 3, 32, 96, 4) and grey_levels_apart(result.pixels[0], expected) <= 1
    assert result.text == captions[0] != ""
    assert (first.phase, first.step, first.total) == ("prepare", 1, 512)
    assert [event.text for event in events if event.kind == "text"] == [result.text]


@torch.no_grad()
def test_captions_that_take_turns_are_those_written_alone(folder, monkeypatch):
    monkeypatch.setattr(qwen_image_layered, "_CAPTION_TOKENS", 12)
    encoder = Local(folder).encoder
    jobs = [
        Job(build({"prompt": "", "image": image, "resolution": 64})) for image in (PHOTO, random_image(30, 30, seed=1))
    ]
    alone = [list(encoder.caption(job))[-1].text for job in jobs]
    *_, last = zip(*map(encoder.caption, jobs), strict=True)
    assert [step.text for step in last] == alone and alone[0] != alone[1]


@pytest.mark.slow
def test_at_its_default_resolution_it_is_the_unaltered_stock_pipeline(client, folder):
    stock = load_stock(folder)
    stock.__class__ = diffusers.QwenImageLayeredPipeline
    keywords = {"prompt": "a", "image": PHOTO, "layers": 1, "num_inference_steps": 2}
    result = client.generate(**keywords, seed=0)
    assert (result.parameters["width"], result.parameters["height"]) == (896, 448)
    expected = stock_rollout.generate(stock, **keywords, generator=torch.Generator().manual_seed(0))
    assert grey_levels_apart(result.pixels[0], expected) <= 1


def test_a_results_parameters_repeat_it_and_no_other_size_is_taken(client):
    result = client.generate("a", **SMALL, output_type="png", seeds=[0, 1])
    assert [[layer.mode for layer in layers] for layers in result.images] == [["RGBA"] * 3] * 2
    assert client.generate("a", image=PHOTO, **result.parameters).png == result.png
    assert "use_en_prompt has no effect" in client.check("generate", "a", **SMALL, use_en_prompt=True)[0]
    for field, match, changes in (
        ("width", "resolution", {"width": 64}),
        ("image", "missing", {"image": None}),
        ("layers", "from 1", {"layers": 0}),
        ("resolution", "from 32", {"resolution": 8}),
        ("resolution", "--max-pixels", {"resolution": 10**5}),
        ("output_type", "one of", {"output_type": "mp4"}),
    ):
        with refused(field, match):
            client.generate("a", **SMALL | changes)


def test_the_commands_write_a_file_for_each_layer(client, tmp_path):
    PHOTO.save(tmp_path / "photo.png")
    flags = ["a", "--image=photo.png", "--resolution=64", "--layers=3", "--num-inference-steps=2", "--seed=0"]
    for words in (["generate", "-o", "layer.png"], ["rollout", "-o", "out"]):
        command = [sys.executable, "-m", "flowtick", *words, *flags, f"--server={client.address}"]
        subprocess.run(command, cwd=tmp_path, check=True)
    layers = [Image.open(tmp_path / f"layer-{index}.png") for index in range(3)]
    assert np.array_equal(layers, client.generate("a", **SMALL, seed=0).pixels[0])
    shown = re.findall('<img src="(.*?)"', (tmp_path / "out/index.html").read_text())
    assert len(shown) == 3 and all((tmp_path / "out" / name).exists() for name in shown)
