"""Wan from an image, through a real stack and into a browser."""

import json
import subprocess
import sys

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import flowtick
from flowtick import training
from tests.support import forks, services
from tests.support.checks import counter
from tests.support.families import FAMILIES, Served, random_image

CLIP = {"width": 64, "num_frames": 9, "num_inference_steps": 3, "seed": 5}
PLAY_TO_THE_END = """async video => {
    video.loop = false;
    video.currentTime = 0;
    await video.play();
    await new Promise(done => video.onended = done);
    return video.getVideoPlaybackQuality().totalVideoFrames;
}"""
FIRST_FRAME = """async video => {
    video.currentTime = 0;
    await new Promise(done => video.onseeked = done);
    const context = new OffscreenCanvas(video.videoWidth, video.videoHeight).getContext("2d");
    context.drawImage(video, 0, 0);
    return Array.from(context.getImageData(0, 0, video.videoWidth, video.videoHeight).data);
}"""


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return Served(FAMILIES["wan 2.1 i2v"], tmp_path_factory.mktemp("wan") / "model")


@pytest.fixture(scope="module")
def stack(wan):
    with forks.serve(wan.folder, device="cpu", threads=1, http_port=0) as stack:
        yield stack


@pytest.fixture(scope="module")
def client(stack):
    with flowtick.Client(stack.address) as client:
        yield client


@pytest.fixture
def photo(tmp_path):
    random_image(100, 50).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=services.program("chromium")).new_page()


def blurred(frame):
    """H.264 keeps the colours of random pixels only on the whole."""
    return np.reshape(frame, (8, 4, 16, 4, -1))[..., :3].mean((1, 3))


@pytest.mark.slow
def test_a_clip_made_from_an_uploaded_image_plays_in_the_playground(stack, client, page, photo):
    page.goto(f"http://{stack.http_address}/")
    page.locator("#image-input").set_input_files(photo)
    page.locator("#more").evaluate("details => details.open = true")
    for name, value in {"prompt": "it moves", **CLIP, "height": 32}.items():
        page.locator(f"#{name}-input").fill(str(value))
    page.locator("#run").click()
    video = page.locator("#shown video").first
    expect(video).to_have_js_property("videoWidth", 64, timeout=60_000)
    assert video.evaluate("video => video.duration") == pytest.approx(9 / 16, abs=0.01)
    assert video.evaluate(PLAY_TO_THE_END) > 1

    shown = blurred(video.evaluate(FIRST_FRAME))
    same, other = (client.generate("it moves", image=photo, **CLIP | {"seed": seed}).pixels[0, 0] for seed in (5, 6))
    assert np.abs(shown - blurred(same)).mean() < np.abs(shown - blurred(other)).mean() / 2


@pytest.mark.slow
def test_a_batch_job_records_each_rows_image_and_its_rollouts_train_and_play(client, wan, page, photo, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "it moves", "image": photo.name}))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in CLIP.items()]
    flags += [f"--server={client.address}", f"--prompts={tmp_path / 'rows.jsonl'}", f"--output={tmp_path / 'out'}"]
    subprocess.run([sys.executable, "-m", "flowtick", "rollout", *flags], check=True)
    line = json.loads((tmp_path / "out/manifest.jsonl").read_text())
    assert photo.name in json.dumps(line["input_images"])
    saved = flowtick.load(tmp_path / "out" / line["file"])
    assert saved.pixels.shape == (1, 9, 32, 64, 3) and training.drift(wan.base(), saved) == 0

    page.goto((tmp_path / "out/index.html").as_uri())
    video = page.locator("video").first
    video.scroll_into_view_if_needed()
    assert video.evaluate(PLAY_TO_THE_END) > 1 and video.evaluate("video => video.videoWidth") == 64


def test_a_new_prompt_reuses_the_images_latents_and_a_new_length_does_not(client, photo):
    asked = CLIP | {"image": photo, "guidance_scale": 1, "cache_salt": "reuse"}
    client.generate("a", **asked)
    misses = counter(client, "encoder", "cache_misses_total")
    client.generate("b", **asked)
    assert counter(client, "encoder", "cache_misses_total") == misses + 1
    assert client.generate("b", **asked | {"num_frames": 5}).pixels.shape[1] == 5
    assert counter(client, "encoder", "cache_misses_total") == misses + 2
