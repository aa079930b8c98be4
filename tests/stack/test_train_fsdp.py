"""examples/train_fsdp.py: under torchrun, on forked ranks, which start sooner, and in one process."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from examples import train_fsdp as script
from tests.support import forks, ranks
from tests.support.checks import refused
from tests.support.families import FAMILIES, random_image
from tests.support.services import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
REWARD = "--reward=tests.support.rewards:"
BRIGHTNESS = f"{REWARD}brightness"
SMALL = BRIGHTNESS, "--eval-size=2", "--group-size=4", "--lora-rank=4"
FEW_STEPS = '--rollout={"num_inference_steps": 4}', '--eval-rollout={"num_inference_steps": 4}'

# In groups so small, the initial noise would drown the effect of the steps' noise.
QUICK_TO_LEARN = {
    "flow_grpo": ('--rollout={"num_inference_steps": 3, "share_initial_noise": true}', "--group-size=12"),
    "flow_grpo_fast": ('--rollout={"num_inference_steps": 6, "share_initial_noise": true}',),
    "nft": (),
}


def log_of(out):
    log = json.loads((out / "log.json").read_text())
    assert {one["drift"] for one in log["train"]} == {0}
    return log


def lora_of(folder):
    return load_file(folder / "lora/adapter_model.safetensors")


def under_torchrun(out, *flags):
    ran = ranks.torchrun("examples/train_fsdp.py", f"--out={out}", *flags)
    assert ran.returncode == 0, ran.stderr
    return log_of(out)


def forked(out, *flags, count=2, exits=0, **environment):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "examples.train_fsdp", f"--init-method=file://{folder}/ranks", f"--out={out}"]
        shared = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": str(count)} | environment
        processes = [forks.Fork([*command, *flags], shared | {"RANK": str(rank)}, ROOT) for rank in range(count)]
        try:
            assert [process.wait() for process in processes] == [exits] * count
        finally:
            for process in processes:
                process.kill()
    return log_of(out)


def in_this_process(out, *flags):
    script.main(script.parse_flags([f"--out={out}", *flags]))
    return log_of(out)


def test_with_no_flag_but_its_length_it_raises_the_demo_models_reward_and_its_lora_can_be_served(client, tmp_path):
    log = under_torchrun(tmp_path, "--iterations=20")
    assert log["eval"][-1][1] > log["eval"][0][1] + 0.15 and (tmp_path / "reward.png").exists()
    client.load_adapter("trained", tmp_path / "lora")
    client.unload_adapter("trained")


@pytest.mark.parametrize("recipe", script.RECIPES)
def test_a_recipe_raises_the_reward_through_a_failing_reward_a_sigterm_and_a_resume_on_one_rank(
    recipe, stack, client, tmp_path
):
    flags = f"--server={stack.address}", f"--recipe={recipe}", *SMALL, *FEW_STEPS, f"{REWARD}unreliable"
    flags += "--total-groups=2", "--batch-size=16", "--lr=3e-3", "--iterations=8", "--attempts=1", "--ema-every=1"
    flags += QUICK_TO_LEARN[recipe]
    # On the second rank: one call evaluates, the second iteration's fails, and the fourth's is interrupted.
    stopped = forked(tmp_path, *flags, exits=128 + signal.SIGTERM, FAILING_CALL="3", SIGNALLED_CALL="5")
    assert [one["failed_groups"] for one in stopped["train"]] == [0, 1, 0] and stopped["checkpoints"] == [3]
    log = forked(tmp_path, *flags, count=1)
    assert log["train"][:3] == stopped["train"] and len(log["train"]) == 8
    assert log["eval"][-1][1] > log["eval"][0][1] + 5
    assert {"reward/brightness", "grad_norm", "flat_groups", "seconds/update"} <= log["train"][-1].keys()
    assert not client.status().adapters


def test_a_run_that_shares_a_server_and_is_stopped_between_two_updates_resumes_to_the_same_bits(stack, tmp_path):
    flags = f"--server={stack.address}", "--recipe=nft", *SMALL, *FEW_STEPS, f"{REWARD}unreliable", "--iterations=3"
    flags += "--total-groups=2", "--updates=2", "--micro-batches=2"
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(forked, tmp_path / "whole", *flags)
        stopped = forked(tmp_path / "resumed", *flags, exits=128 + signal.SIGTERM, SIGNALLED_STEP="3")
        resumed = forked(tmp_path / "resumed", *flags)
    assert stopped["checkpoints"] == [1] and resumed["eval"] == whole.result()["eval"]
    assert [one["loss"] for one in resumed["train"]] == [one["loss"] for one in whole.result()["train"]]
    torch.testing.assert_close(lora_of(tmp_path / "whole"), lora_of(tmp_path / "resumed"), rtol=0, atol=0)


def test_two_nodes_each_start_a_patched_stack_that_gets_every_push(tmp_path):
    meeting = "--rdzv-backend=c10d", f"--rdzv-endpoint={tmp_path}/agents", "--rdzv-conf=store_type=file"
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--local-addr=127.0.0.1", *meeting]
    command += ["examples/train_fsdp.py", f"--init-method=file://{tmp_path}/ranks", f"--out={tmp_path / 'out'}"]
    command += [*SMALL, f"{REWARD}with_stack", "--patch=tests.support.modifications:damp_attention", "--groups=1"]
    command += ["--iterations=3", '--rollout={"sde_steps": [0, 1], "num_inference_steps": 4}']
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with ThreadPoolExecutor() as pool:
        options = {"cwd": ROOT, "env": environment | {"OMP_NUM_THREADS": "1"}, "capture_output": True, "text": True}
        nodes = [pool.submit(subprocess.run, command, **options, timeout=800) for _ in range(2)]
    assert [node.result().returncode for node in nodes] == [0, 0], [node.result().stderr for node in nodes]
    train = log_of(tmp_path / "out")["train"]
    assert [(one["reward/gateways"], one["failed_groups"]) for one in train] == [(1, 0)] * 3


def test_a_run_reports_keeps_checkpoints_takes_another_learning_rate_and_starts_another_run(stack, tmp_path):
    out = tmp_path / "out"
    (tmp_path / "prompts.txt").write_text("a red circle\na blue square\n")
    flags = f"--server={stack.address}", *SMALL[:3], *FEW_STEPS, f"--prompts={tmp_path / 'prompts.txt'}", "--kl=0.1"
    own = *flags, "--lora-rank=4", "--save-every=1", "--keep-checkpoints=2", "--report-to=tensorboard"
    in_this_process(out, *own, "--iterations=2")
    shutil.copytree(out / "checkpoint-2", out / "checkpoint-best")
    log = in_this_process(out, *own, "--iterations=3", "--lr=0")
    assert {folder.name.partition("-")[2] for folder in out.glob("*checkpoint*")} == {"2", "3", "best"}
    torch.testing.assert_close(lora_of(out), lora_of(out / "checkpoint-2"), rtol=0, atol=0)
    board = EventAccumulator(str(out / "tensorboard")).Reload()
    for name in ("reward", "kl", "clip_fraction"):
        assert [one.value for one in board.Scalars(name)] == pytest.approx([one[name] for one in log["train"]])
    started = in_this_process(tmp_path / "next", *flags, f"--init-lora={out / 'lora'}", "--iterations=1")
    assert started["eval"][0][1] == log["eval"][-1][1] != log["eval"][0][1]
    with refused("out", "whose seed was 0"):
        in_this_process(out, *own, "--seed=1")
    (tmp_path / "prompts.txt").write_text("a red circle\na green square\n")
    with refused("out", "prompts file's SHA-256"):
        in_this_process(out, *own)


def test_a_flat_reward_stops_the_run_after_ten_iterations_and_a_broken_one_at_once(stack, tmp_path):
    flags = f"--server={stack.address}", *SMALL, *FEW_STEPS, "--groups=1", "--attempts=1"
    with pytest.raises(SystemExit, match="for 10 iterations, the reward has been flat"):
        in_this_process(tmp_path / "flat", *flags, f"{REWARD}flat")
    assert log_of(tmp_path / "flat")["checkpoints"] == [10]
    with pytest.raises(SystemExit, match="first evaluation failed"):
        in_this_process(tmp_path / "nan", *flags, f"{REWARD}not_a_number")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--group-size=1", "--group-size must be at least 2"),
        ("--keep-checkpoints=0", "--keep-checkpoints must be at least 1"),
        ("--kl=nan", "--kl must be at least 0"),
        ("--rollout=[]", "--rollout must be a JSON object"),
        ('--rollout={"seed":1}', "--rollout has seed"),
        ("--groups=1 --total-groups=2", "not both"),
        ("--init-lora=start --lora-rank=4", "not both"),
        ("--recipe=nft --clip=0.1", "--clip has no part"),
    ],
)
def test_a_flag_that_cannot_work_is_refused_by_name(flags, message, capsys):
    with pytest.raises(SystemExit):
        script.parse_flags(flags.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--reward", "--patch", "--init-lora"])
def test_an_input_that_is_missing_is_refused_before_anything_starts(flag, tmp_path):
    with refused(flag, "absent"):
        in_this_process(tmp_path / "out", BRIGHTNESS, f"{flag}=absent")
    assert not (tmp_path / "out").exists()


def test_in_int8_two_ranks_have_no_drift_and_a_float_server_is_refused(stack, tmp_path):
    flags = *SMALL, *FEW_STEPS, "--quantization=int8", "--iterations=2", "--groups=1", "--kl=0.1"
    with forks.serve(quantization="int8", device="cpu", threads=1) as quantised:
        assert forked(tmp_path / "int8", *flags, f"--server={quantised.address}")["train"][-1]["kl"] > 0
    with refused("--quantization", "serve with"):
        in_this_process(tmp_path / "floats", *flags, f"--server={stack.address}")


@pytest.mark.parametrize(
    ("name", "recipe"), [("sd3.5", "flow_grpo"), ("qwen_image_edit 2511", "flow_grpo_fast"), ("wan 2.2 a14b", "nft")]
)
def test_a_recipe_runs_and_resumes_on_another_family(name, recipe, tmp_path):
    family = FAMILIES[name]
    rollout = family.small | family.guided | {"num_inference_steps": 6 if recipe == "flow_grpo_fast" else 4}
    rows = [{"prompt": "a red circle", "weight": 2}, {"prompt": "a large blue square on the left"}]
    if rollout.pop("image", None):
        for row, size in zip(rows, ((70, 26), (40, 40)), strict=True):
            row["image"] = f"{size[0]}.png"
            random_image(*size).save(tmp_path / row["image"])
    (tmp_path / "prompts.json").write_text(json.dumps(rows))
    model = family.write(tmp_path / "model")
    flags = f"--model={model}", f"--prompts={tmp_path / 'prompts.json'}", f"--recipe={recipe}", *SMALL, *FEW_STEPS
    flags += "--group-size=2", "--total-groups=2", "--ema=0", f"--rollout={json.dumps(rollout)}"
    with forks.serve(model, dtype="float16" if name == "sd3.5" else "bfloat16", device="cpu", threads=1) as stack:
        forked(tmp_path / "out", *flags, f"--server={stack.address}", "--iterations=1")
        log = in_this_process(tmp_path / "out", *flags, f"--server={stack.address}", "--iterations=2")
    assert [one["failed_groups"] for one in log["train"]] == [0, 0]
    files = list(tmp_path.glob("out/lora*/adapter_model.safetensors"))
    assert len(files) == 1 + ("wan" in name)
    assert any(weight.any() for file in files for key, weight in load_file(file).items() if "lora_B" in key)


@pytest.mark.parametrize("more", [(), ("--recipe=nft", "--quantization=int8")], ids=["flow_grpo", "nft in int8"])
def test_ltx2_trains_on_two_ranks_with_a_reward_on_its_sound(more, tmp_path):
    model = FAMILIES["ltx 2.3"].write(tmp_path / "model")
    clip = json.dumps({"num_inference_steps": 4, "height": 16, "width": 32, "num_frames": 5, "max_sequence_length": 16})
    flags = f"--model={model}", *SMALL, f"{REWARD}loudness", f"--rollout={clip}", f"--eval-rollout={clip}"
    log = forked(tmp_path / "out", *flags, "--iterations=2", "--total-groups=2", *more)
    assert len(log["train"]) == 2 and log["eval"][0][1] != log["eval"][-1][1]
    moved = [name for name, factor in lora_of(tmp_path / "out").items() if "lora_B" in name and factor.any()]
    assert any("audio_attn1" in name for name in moved) and any(".attn1" in name for name in moved)
