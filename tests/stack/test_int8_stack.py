"""--quantization int8 through a gateway: what records it, and what `push` and `check` compare."""

import json
import sys
import warnings
from unittest import mock

import pytest
import torch
from diffusers import QwenImageTransformer2DModel
from peft import LoraConfig, get_peft_model

import flowtick
from flowtick import cli, training
from flowtick.checkpoint import DEMO
from tests.support import forks
from tests.support.checks import assert_same_bits, refused

REQUEST = {"prompt": "a red circle", "num_inference_steps": 3, "sde_steps": [0, 1], "seed": 0}
WEIGHT = "transformer_blocks.1.attn.to_v.weight"


@pytest.fixture(scope="module")
def int8_stack():
    with forks.serve(device="cpu", threads=1, quantization="int8") as running:
        yield running


@pytest.fixture
def int8(int8_stack):
    with flowtick.Client(int8_stack.address) as connected:
        yield connected
        training.push(connected, base())


def flowtick_command(words):
    with mock.patch.object(sys, "argv", ["flowtick", *words]), warnings.catch_warnings():
        cli.main()


def base():
    return QwenImageTransformer2DModel.from_pretrained(DEMO / "transformer").requires_grad_(False)


def with_lora(model):
    return get_peft_model(model, LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))


def test_push_and_check_compare_a_base_in_floats_or_in_integers_through_an_update_made_while_asleep(int8, client):
    before, changed = int8.rollout(**REQUEST), base()
    changed.get_parameter(WEIGHT).mul_(1.5)
    integers = training.quantize(base())
    for policy in (with_lora(base()), with_lora(training.quantize(base()))):
        training.push(int8, policy)
        training.check(int8, policy, int8.rollout(**REQUEST, adapter="policy"))
    with refused("model", "serve with --quantization int8"):
        training.push(client, policy)
    int8.sleep()
    training.push(int8, changed)
    int8.wake()
    training.check(int8, changed, int8.rollout(**REQUEST))
    for stale in (with_lora(base()), policy):
        with refused(
            "model", "transformer_blocks.1.attn.to_v.(weight|scales|integers) is frozen, and is not the stack's"
        ):
            training.push(int8, stale)
    with refused("model", "to_v.* is held in int8 alone, and is not the stack's"):
        training.push(int8, integers)
    training.push(int8, base())
    assert_same_bits(int8.rollout(**REQUEST), before)


def test_a_saved_rollout_and_a_batch_folder_record_it_and_the_folder_takes_no_float_results(
    int8, int8_stack, stack, tmp_path, capsys
):
    int8.rollout(**REQUEST).save(tmp_path / "one.safetensors")
    assert training.drift(base(), flowtick.load(tmp_path / "one.safetensors")) == 0
    (tmp_path / "prompts.txt").write_text("a red circle\n")
    command = [
        "generate",
        "--prompts",
        str(tmp_path / "prompts.txt"),
        f"--output={tmp_path / 'out'}",
        "--num-inference-steps=2",
        "--seed=0",
    ]
    flowtick_command([*command, f"--server={int8_stack.address}"])
    assert json.loads((tmp_path / "out/batch.json").read_text())["quantization"] == "int8"
    flowtick_command(["status", f"--server={int8_stack.address}"])
    assert "native in int8" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        flowtick_command([*command, f"--server={stack.address}"])
    assert "quantization" in capsys.readouterr().err


def test_the_demo_model_in_int8_is_a_few_grey_levels_from_the_float_one(int8, client):
    ours, floats = (side.generate("a red circle", seed=0).pixels.astype(int) for side in (int8, client))
    assert 0 < abs(ours - floats).mean() < 2 < floats.std()


@pytest.mark.slow
def test_verify_shows_the_error_against_the_float_model_and_the_worst_layers(capsys):
    with forks.forking(), torch.enable_grad():
        flowtick_command(["verify", "--quantization=int8", "--device=cpu", "--threads=1"])
    rows = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    found = {name.strip(): value.strip() for name, value, *_ in rows}
    worst = [float(value) for name, value in found.items() if name.startswith("Error of transformer_blocks.")]
    assert len(worst) == 5 and worst == sorted(worst, reverse=True)
    assert 0.05 > worst[0] > float(found["A layer's error in int8, median"]) > 1e-3
    assert 1e-3 < float(found["First velocity against stock's, relative"]) < 0.05 and found["Drift"] == "0"
