"""Batch folders of the release whose defaults were diffusers'. They go on as they began, or say that they are wrong."""

import argparse
import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

import flowtick
from denoise_svc.sampler import capabilities
from flowtick import cli
from flowtick.batch import migration
from flowtick.batch.folder import Folder
from flowtick.batch.plan import Plan
from flowtick.checkpoint import DEMO
from flowtick.cli import batch as batch_command
from flowtick.client.request import build
from flowtick.models import registry
from flowtick.options import Limits
from flowtick.protocol.parameters import BULKY, PROMPTS, keywords, without
from gateway.admission import admit
from tests.support.checks import grey_levels_apart, refused
from tests.support.families import FAMILIES
from tests.support.local import Local
from tests.support.ticker import checkpoint_of

DATA = Path(__file__).parents[1] / "data"
BATCHES = DATA / "batches_format_1"
COMMANDS = json.loads((BATCHES / "commands.json").read_text())
MODELS = {"flux": DATA / "flux_format_1/model", "wan": BATCHES / "wan_model", "sensenova": DATA / "sensenova/model"}
WRONG = {"edit": "wrong positions", "sd3_mask": "shift_factor", "demo_strokes": "mask", "wan_curly": "curly quotes"}


@pytest.fixture(autouse=True)
def beside_the_inputs(monkeypatch):
    monkeypatch.chdir(BATCHES / "inputs")
    monkeypatch.setattr(batch_command, "interrupt_on_signals", lambda: None)


def flags_of(name, folder, *more):
    method, *words = COMMANDS[name]["command"].split()
    cli.COMMANDS[method].add_flags(parser := argparse.ArgumentParser())
    return vars(parser.parse_args([*words, f"--output={folder}", *more]))


def plan_of(name, served=None) -> Plan:
    plan = batch_command._plan(COMMANDS[name]["command"].split()[0], flags_of(name, BATCHES / name))
    return dataclasses.replace(plan, served=served, migrates=True) if served else plan


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_result_opens(name):
    for line in map(json.loads, (BATCHES / name / "manifest.jsonl").read_text().splitlines()):
        assert flowtick.load(BATCHES / name / line["file"]).pixels.std() > 1


@pytest.mark.parametrize("name", ["demo_img2img", "demo_mask", "demo_rollout"])
def test_the_command_makes_the_missing_row_that_the_release_made(stack, tmp_path, capsys, name):
    folder = shutil.copytree(BATCHES / name, tmp_path / "out")
    (folder / "000001.safetensors").unlink()
    batch_command.run(COMMANDS[name]["command"].split()[0], flags_of(name, folder, f"--server={stack.address}"))
    assert "that release's defaults" in capsys.readouterr().err
    now, then = (flowtick.load(root / "000001.safetensors") for root in (folder, BATCHES / name))
    assert grey_levels_apart(now.pixels, then.pixels) <= 1
    for kept in ("batch.json", "000000.safetensors"):
        assert (folder / kept).read_bytes() == (BATCHES / name / kept).read_bytes()


@pytest.mark.parametrize("name", ["qwen", "flux_img2img", "flux_adapter", "wan", "sensenova_edit"])
@pytest.mark.slow
def test_each_row_runs_again_to_the_releases_pixels(tmp_path, name):
    without_recipe = shutil.ignore_patterns("flowtick.json")
    model = MODELS.get(COMMANDS[name]["model"]) or shutil.copytree(DEMO, tmp_path / "qwen", ignore=without_recipe)
    local = Local(model)
    if name == "flux_adapter":
        local.load_adapter("style", load_file("flux_lora.safetensors"))
    plan = plan_of(name, local.capabilities)
    for index in range(2):
        then = flowtick.load(BATCHES / name / f"{index:06d}.safetensors")
        now = local.generate(**plan.request(index, 0))
        assert grey_levels_apart(now.pixels, then.pixels) <= 1
        np.testing.assert_allclose(now.sigmas, then.sigmas, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("sd3_img2img", "sd3.5"),
        ("z_image_turbo", "z_image turbo"),
        ("klein", "flux2 klein"),
        ("schnell", "flux schnell"),
        ("layered", "qwen_image_layered"),
        ("qwen_21", "qwen_image_21"),
    ],
)
def test_the_other_families_rows_are_admitted_with_the_values_that_they_ran_with(tmp_path, name, family):
    checkpoint = checkpoint_of(FAMILIES[family].write(tmp_path / "model"))
    served = capabilities.of(registry.built_in(checkpoint)(checkpoint))
    plan = plan_of(name, served)
    for index in range(2):
        request = admit("generate", build(plan.request(index, 0)), served, None, Limits()).job.request
        now = keywords(without(request, *PROMPTS, *BULKY, "progress"))
        then = flowtick.load(BATCHES / name / f"{index:06d}.safetensors").parameters
        if "true_cfg_scale" in then and "negative_prompt" not in plan.given(index):
            then["true_cfg_scale"] = 1  # which is what ran
        # Neither changes a result that has a prompt of ordinary length.
        compared = then.keys() - {"use_en_prompt", *(["max_sequence_length"] if name == "qwen_21" else [])}
        assert {name: now[name] for name in compared} == {name: then[name] for name in compared}


def test_a_default_side_that_has_grown_stays_1024(tmp_path):
    checkpoint = checkpoint_of(shutil.copytree(DEMO, tmp_path / "qwen", ignore=shutil.ignore_patterns("flowtick.json")))
    served = capabilities.of(registry.built_in(checkpoint)(checkpoint))
    request = migration.as_begun("rollout", {"prompt": "a", "width": 512}, served)
    assert (request["width"], request["height"]) == (512, 1024)


@pytest.mark.parametrize("name", WRONG)
def test_a_folder_of_wrong_results_says_why_and_is_left_as_it_was(tmp_path, name):
    folder = shutil.copytree(BATCHES / name, tmp_path / "out")
    (folder / "000001.safetensors").unlink()
    before = contents(folder)
    with refused("output", f"wrong results.*{WRONG[name]}"), Folder(folder, plan_of(name)):
        pass
    assert contents(folder) == before


@pytest.mark.parametrize("name", sorted(COMMANDS.keys() - WRONG.keys()))
def test_any_other_opens_and_only_a_flux_adapter_is_doubted(tmp_path, capsys, name):
    with Folder(shutil.copytree(BATCHES / name, tmp_path / "out"), plan_of(name)) as folder:
        batch_command._say_migration(folder)
    assert ("may be wrong: if an adapter (style)" in capsys.readouterr().err) == (name == "flux_adapter")


def test_a_thinkers_reasoning_in_a_result_shows_that_it_is_wrong():
    settings = {"pipeline": "qwen_image", "thinker": "abc"}
    assert "reasoning" in migration.fault(settings, [], [None, "hm</think>a cat"])
    assert not migration.fault(settings, [], [None, "a cat"])


def test_such_a_folder_is_not_continued_under_the_servers_own_defaults(running, bare_stages, tmp_path):
    folder = shutil.copytree(BATCHES / "demo_rollout", tmp_path / "out")
    gateway = running.gateway(bare_stages, "--default=noise_level=0.2")
    with refused("output", "--default"):
        batch_command.run("rollout", flags_of("demo_rollout", folder, f"--server={gateway.address}"))


def test_kontext_keeps_the_defaults_that_it_ran_whole_with_and_a_row_that_was_refused_gets_todays(tmp_path):
    checkpoint = checkpoint_of(FAMILIES["flux kontext"].write(tmp_path / "model"))
    served = capabilities.of(registry.built_in(checkpoint)(checkpoint))
    request = migration.as_begun("generate", {"prompt": "a"}, served)
    assert (request["num_inference_steps"], request["guidance_scale"]) == (28, 3.5)
    edit = {"prompt": "a", "image": "wide.png"}
    assert migration.as_begun("generate", edit, served) == edit
