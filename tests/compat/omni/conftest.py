"""`make test-omni` runs these tests, in vllm-omni's venv. Any other run leaves them out."""

import contextlib
import importlib.util
import subprocess
from pathlib import Path

import pytest

import flowtick

ROOT = Path(__file__).parents[3]
collect_ignore_glob = [] if importlib.util.find_spec("vllm_omni") else ["*"]
WRITE = """
import pathlib, sys
from tools import random_families as made
made.write(pathlib.Path(sys.argv[1], "wan"), made.wan, two=True)
made.write(pathlib.Path(sys.argv[1], "layered"), made.qwen_image_layered)
"""


@contextlib.contextmanager
def launched(model):
    """A stack in the main venv, not yet ready."""
    command = [ROOT / ".venv/bin/flowtick", "serve", f"--model={model}", "--port=0", "--device=cpu", "--threads=1"]
    with subprocess.Popen([*command, "--log-level=warning"], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def connect(process):
    ready = process.stdout.readline()
    assert ready.startswith("ready on "), "the stack did not start"
    return flowtick.Client(ready.split()[-1])


@pytest.fixture(scope="module", autouse=True)
def stacks(tmp_path_factory):
    """All at once and first of all, so that they warm up while vllm-omni's pipeline is imported."""
    models = ("demo", ROOT / "tests/data/sensenova/model", ROOT / "tests/data/flux_format_1/model")
    folder = tmp_path_factory.mktemp("random")
    with contextlib.ExitStack() as running:
        started = [running.enter_context(launched(model)) for model in models]
        subprocess.run([ROOT / ".venv/bin/python", "-c", WRITE, folder], cwd=ROOT, check=True)
        yield started + [running.enter_context(launched(folder / name)) for name in ("wan", "layered")]


@pytest.fixture(scope="module")
def client(stacks):
    with connect(stacks[0]) as connected:
        yield connected


@pytest.fixture(scope="module")
def sensenova(stacks):
    with connect(stacks[1]) as connected:
        yield connected


@pytest.fixture(scope="module")
def flux(stacks):
    with connect(stacks[2]) as connected:
        yield connected


@pytest.fixture(scope="module")
def wan(stacks):
    with connect(stacks[3]) as connected:
        yield connected


@pytest.fixture(scope="module")
def layered(stacks):
    with connect(stacks[4]) as connected:
        yield connected
