"""Other pipelines than Qwen-Image, through the gateway."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import flowtick
from flowtick import training
from tests.support import forks, services
from tests.support.checks import assert_same_bits, grey_levels_apart, refused
from tests.support.families import load_stock
from tests.support.services import ROOT

RELEASED = ROOT / "tests/data/flux_format_1"
SMALL = {"height": 16, "width": 24, "num_inference_steps": 3}


@pytest.fixture(scope="module")
def flux():
    with forks.serve(RELEASED / "model", device="cpu", threads=1) as stack, flowtick.Client(stack.address) as client:
        yield client


def test_a_flux_folder_of_the_first_release_resumes_with_the_images_that_it_would_have_made(flux, tmp_path):
    folder = shutil.copytree(RELEASED / "batch", tmp_path / "batch")
    (folder / "000001.safetensors").unlink()
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    command = ["generate", f"--server={flux.address}", f"--prompts={RELEASED / 'prompts.csv'}", f"--output={folder}"]
    said = subprocess.run(
        [sys.executable, "-m", "flowtick", *command, *flags], check=True, capture_output=True, text=True
    )
    assert "already holds 2 of 3" in said.stderr
    ours, released = (flowtick.load(place / "000001.safetensors") for place in (folder, RELEASED / "batch"))
    assert grey_levels_apart(ours.pixels, released.pixels) <= 1 and ours.seeds == released.seeds
    # Columns named like newer parameters are still metadata.
    assert json.loads((folder / "manifest.jsonl").read_text().splitlines()[1])["solver"] == "quick"


def test_a_familys_own_tensors_cross_the_wire_both_ways_and_reach_the_trainer(flux):
    same = SMALL | {"seed": 0, "sde_steps": [0, 1], "sde_branches": [2, 1], "true_cfg_scale": 2.0}
    result = flux.rollout("a red sign", negative_prompt="blue", **same)
    assert result.pipeline == "FluxPipeline" and result.negative_pooled_prompt_embeds.shape == (2, 12)
    with torch.no_grad():
        assert training.drift(load_stock(RELEASED / "model").transformer, result) < 1e-5
    assert_same_bits(flux.rollout(**flux.encode("a red sign", negative_prompt="blue").tensors, **same), result)
    with refused("outputs", "left out pooled_prompt_embeds"):
        training.collate(flux.rollout("a", **SMALL, outputs=["all_latents", "all_log_probs", "prompt_embeds"]))


def test_a_family_streams_its_steps_and_previews_sleeps_and_wakes(flux):
    with flux.stream("a red sign", **SMALL, seed=0, preview_every=3) as stream:
        events = list(stream)
    assert [event.step for event in events if event.phase == "denoise"] == [1, 2, 3]
    assert [event.image.size for event in events if event.kind == "preview"] == [(24, 16)]
    flux.sleep()
    flux.wake()
    assert_same_bits(flux.generate("a red sign", **SMALL, seed=0), events[-1].result)


def test_the_example_pipeline_is_served_by_its_name_and_refuses_all_but_text_and_generate():
    serving = forks.serve(pipeline="examples.custom_pipeline:ColourPipeline", device="cpu", threads=1)
    with serving as stack, flowtick.Client(stack.address) as client:
        assert np.array_equal(client.generate("teal", width=5, height=3).pixels, np.full((1, 3, 5, 3), (0, 128, 128)))
        with pytest.raises(flowtick.Error, match="not a colour"):
            client.generate("a red circle")
        for call, arguments, field in [
            (client.generate, {"prompt_ids": [0]}, "prompt_ids"),
            (client.generate, {"prompt_token_ids": [5]}, "prompt_token_ids"),
            (client.generate, {"prompt": "teal", "output_type": "latent"}, "output_type"),
            (client.rollout, {"prompt": "teal"}, "method"),
            (client.encode, {"prompt": "teal"}, "method"),
        ]:
            with refused(field):
                call(**arguments)


def test_a_fallback_is_a_warning_and_is_in_each_result_and_in_the_status(monkeypatch, capfd):
    monkeypatch.setenv("CC", "no-such-compiler")
    fallback = "no working C compiler: using slower, plain PyTorch"
    with forks.serve(device="cpu", threads=1) as stack, flowtick.Client(stack.address) as client:
        assert client.rollout("a red circle", num_inference_steps=2).numerics["fallbacks"] == [fallback]
        shown = subprocess.check_output([*services.COMMAND, "status", "--server", stack.address], text=True)
    assert {f"fallback  {fallback}", "kernels   eager, with sdpa attention, exact"} <= set(shown.splitlines())
    assert f'"level": "warning", "service": "denoiser", "event": "{fallback}"' in capfd.readouterr().err
