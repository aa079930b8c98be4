"""examples/train_flow_grpo.py learns, and `flowtick verify` tells a sound stack from an unsound one."""

import os
import re
import subprocess
import sys

import pytest

from benchmarks.learning import runs
from examples import train_flow_grpo as example
from tests.support.services import ROOT


def run(*command):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run([sys.executable, *command], cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", example.ALGORITHMS)
def test_each_algorithm_raises_its_held_out_reward_and_keeps_most_images_right(client, tmp_path, algorithm):
    before, *_, after = example.train(client, 30, tmp_path, algorithm=algorithm)
    assert after.held_out_reward > before.held_out_reward + 0.1
    assert runs.right(after.pixels) >= 18
    assert example.ADAPTER not in client.status().adapters


@pytest.mark.slow
def test_the_example_runs_twice_into_one_folder(client, tmp_path):
    for _ in range(2):
        example.train(client, 1, tmp_path, algorithm="tree")
    assert (tmp_path / "reward.png").exists() and (tmp_path / "lora/adapter_model.safetensors").exists()


@pytest.mark.slow
def test_in_bfloat16_the_drift_is_zero_at_every_iteration(tmp_path):
    ran = run("examples/train_flow_grpo.py", "--dtype=bfloat16", "--iterations=2", f"--out={tmp_path}")
    assert re.findall(r"drift (\S+)", ran.stdout) == ["0", "0"], ran.stderr


@pytest.mark.slow
def test_verify_fails_the_checks_that_a_wrong_description_breaks_and_no_others():
    wrong = "--pipeline=tests.support.wrong_family:WrongVelocity"
    ran = run("-m", "flowtick", "verify", "--device=cpu", "--num-inference-steps=4", wrong)
    verdicts = dict(re.findall(r"^\| ([^|]+) \|.* \| (ok|\*\*FAILED\*\*) \|$", ran.stdout, re.MULTILINE))
    failed = [name for name, verdict in verdicts.items() if verdict != "ok"]
    assert len(verdicts) == 4 and len(failed) == 2 and all("against stock's" in name for name in failed), ran
    assert ran.returncode == 1 and "2 of the checks failed" in ran.stderr and "× stock" in ran.stdout
