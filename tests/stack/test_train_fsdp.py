"""examples/train_fsdp.py under torchrun, on two ranks."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support import ranks
from tests.support.families import FAMILIES, random_image

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
BRIGHTNESS = "--reward=tests.stack.test_train_fsdp:brightness"


def brightness(prompt, pixels, metadata):
    return pixels.reshape(len(pixels), -1).mean(1) * metadata.get("weight", 1)


def not_a_number(prompt, pixels, metadata):
    return [float("nan")] * len(pixels)


def train(out, *flags):
    ran = ranks.torchrun("examples/train_fsdp.py", f"--out={out}", *flags)
    assert ran.returncode == 0, ran.stderr
    log = json.loads((out / "log.json").read_text())
    assert {one["drift"] for one in log["train"]} == {0}
    return log


def test_with_no_flag_but_its_length_it_raises_the_demo_models_reward_and_its_lora_can_be_served(client, tmp_path):
    log = train(tmp_path, "--iterations=20")
    assert log["eval"][-1][1] > log["eval"][0][1] + 0.15 and (tmp_path / "reward.png").exists()
    client.load_adapter("trained", tmp_path / "lora")
    client.unload_adapter("trained")


def test_a_resumed_run_gives_the_same_bits_deletes_only_its_own_and_other_settings_or_a_bad_reward_are_refused(
    stack, client, tmp_path
):
    flags = f"--server={stack.address}", "--eval-every=2", "--eval-size=2", "--group-size=4", "--micro-batches=3"
    whole = train(tmp_path / "whole", *flags, "--iterations=4")
    train(tmp_path / "resumed", *flags, "--iterations=2")
    shutil.copytree(tmp_path / "resumed/checkpoint-2", tmp_path / "resumed/checkpoint-best")
    for name in ("resumed/checkpoint-500", "taken/checkpoint-2"):
        (tmp_path / name).mkdir(parents=True)
    assert train(tmp_path / "resumed", *flags, "--iterations=4") == whole
    loras = [load_file(tmp_path / name / "lora/adapter_model.safetensors") for name in ("whole", "resumed")]
    torch.testing.assert_close(*loras, rtol=0, atol=0)
    kept = {folder.name.partition("-")[2] for folder in tmp_path.glob("resumed/*checkpoint*")}
    assert kept == {"4", "500", "best"}
    nan = BRIGHTNESS.replace("brightness", "not_a_number")
    for out, flag, message in (
        ("whole", "--lr=1", "give another --out"),
        ("taken", "--lr=1", "would replace"),
        ("new", nan, "--reward must return a finite"),
    ):
        ran = ranks.torchrun("examples/train_fsdp.py", f"--out={tmp_path / out}", *flags, flag)
        assert ran.returncode and message in ran.stderr
    client.unload_adapter("policy")


@pytest.mark.parametrize("name", ["sd3.5", "qwen_image_edit 2511", "wan 2.2 a14b"])
def test_an_iteration_runs_on_another_family(name, tmp_path):
    family = FAMILIES[name]
    rollout = family.small | family.guided | {"num_inference_steps": 4}
    rows = [{"prompt": "a red circle", "weight": 2}, {"prompt": "a large blue square on the left"}]
    if rollout.pop("image", None):
        for row, size in zip(rows, ((70, 26), (40, 40)), strict=True):
            row["image"] = f"{size[0]}.png"
            random_image(*size).save(tmp_path / row["image"])
    (tmp_path / "prompts.json").write_text(json.dumps(rows))
    flags = f"--model={family.write(tmp_path / 'model')}", f"--prompts={tmp_path / 'prompts.json'}", BRIGHTNESS
    sizes = "--iterations=1", "--group-size=2", "--eval-size=2", f"--rollout={json.dumps(rollout)}"
    train(tmp_path / "out", *flags, *sizes, "--dtype=float16" if name == "sd3.5" else "--dtype=bfloat16")
    files = list(tmp_path.glob("out/lora*/adapter_model.safetensors"))
    assert len(files) == 1 + ("wan" in name)
    assert any(weight.any() for file in files for key, weight in load_file(file).items() if "lora_B" in key)
