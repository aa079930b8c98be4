"""The `flowtick` command and the launcher, as processes."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest
from PIL import Image
from safetensors.numpy import save_file

import flowtick
from flowtick.checkpoint import DEMO
from flowtick.device.placement import Placement
from flowtick.options import ModelOptions
from tests.support import services
from tests.support.checks import LORA, eventually, refused

COMMAND = sys.executable, "-m", "flowtick"


def run(*arguments, cwd=None):
    return subprocess.run([*COMMAND, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=120)


def test_generate_writes_what_the_client_returns(stack, client, tmp_path):
    flags = (
        "--seed",
        0,
        "--num-inference-steps",
        4,
        "--negative-prompt",
        "",
        "--no-cfg-normalize",
        "--num-outputs-per-prompt",
        2,
    )
    done = run("generate", "a red circle", "--server", stack.address, "-o", tmp_path / "new/out.png", *flags)
    assert done.returncode == 0 and "blue square" in done.stderr, done.stderr
    expected = client.generate(
        "a red circle", seed=0, num_inference_steps=4, negative_prompt="", cfg_normalize=False, num_outputs_per_prompt=2
    )
    np.testing.assert_array_equal(
        [Image.open(tmp_path / f"new/out-{index}.png") for index in range(2)], expected.pixels
    )


def test_generate_keeps_earlier_files_unless_one_is_named(stack, tmp_path):
    common = "generate", "a red circle", "--server", stack.address, "--num-inference-steps", 2
    (tmp_path / "out2.png").write_bytes(b"mine")
    said = [run(*common, "--seed", seed, cwd=tmp_path).stderr for seed in range(2)]
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert files.keys() == {"out.png", "out2.png", "out3.png"} and "wrote out3.png" in said[1]
    assert files["out2.png"] == b"mine" and files["out.png"] != files["out3.png"]
    assert b"circle" not in files["out.png"]
    run(*common, "-o", "out2.png", "--metadata-in-files", cwd=tmp_path)
    assert json.loads(Image.open(tmp_path / "out2.png").text["flowtick"])["parameters"]["prompt"] == "a red circle"


def test_a_run_is_handed_from_one_command_to_another(stack, client, tmp_path):
    common = "generate", "a red circle", "--server", stack.address, "--seed", 1, "--num-inference-steps", 4
    run(*common, "--stop-step", 2, "--output-type", "latent", "-o", "half.png", cwd=tmp_path)
    run(*common, "--start-step", 2, "--latents", "half.latents.npy", cwd=tmp_path)
    expected = client.generate("a red circle", seed=1, num_inference_steps=4).pixels[0]
    np.testing.assert_array_equal(Image.open(tmp_path / "out.png"), expected)


def test_status_shows_stages_capabilities_queue_and_adapters(stack):
    shown = run("status", "--server", stack.address).stdout
    assert all(word in shown for word in ("denoiser", "encoder", "healthy", "rollout", "queued", "adapters"))
    assert json.loads(run("status", "--server", stack.address, "--json").stdout)["capabilities"]["model"] == "demo"


def test_adapters_are_loaded_listed_and_unloaded(stack, client, tmp_path):
    def image(adapter):
        return client.generate("a", seed=0, num_inference_steps=2, adapter=adapter).pixels

    save_file(LORA, tmp_path / "adapter_model.safetensors")
    server = "--server", stack.address
    assert run("adapter", "load", "mine", tmp_path, "--alpha", 3, *server).stdout.startswith("loaded mine, version")
    assert run("adapter", "list", *server).stdout.startswith("mine: rank 1, ")
    loaded = image("mine")
    client.load_adapter("mine", LORA, alpha=3)
    np.testing.assert_array_equal(loaded, image("mine"))
    assert run("adapter", "unload", "mine", *server).returncode == 0 and not client.status().adapters
    again = run("adapter", "unload", "mine", *server)
    assert again.returncode == 1 and "no adapter is named 'mine'" in again.stderr


def test_help_imports_nothing_heavy():
    done = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert (
        "generate" in done.stdout and "grpc" in imported and not imported & {"torch", "pyarrow", "ray", "transformers"}
    )


@pytest.mark.slow
def test_common_mistakes_get_one_plain_sentence_with_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, remedy in [
            (("serve", "--port", 0, "--model", "no/such-model"), "check the name"),
            (("serve", "--port", taken.getsockname()[1]), "choose another --port"),
            (("serve", "--port", 0, "--model", tmp_path), "give a model's own folder"),
            (("serve", "--port", 0, "--http-port", taken.getsockname()[1]), "choose another --http-port"),
            (("serve", "--port", 0, "--adapter", "style.safetensors"), "NAME=PATH"),
            (("serve", "--port", 0, "--adapter", "style=typo.safetensors"), "'style': weights: 'typo.safetensors'"),
            (("serve", "--denoisers", 0), "at least 1"),
            (("generate", "a", "--server", f"127.0.0.1:{services.free_port()}"), "flowtick serve"),
            (("status", "--server", "nonsense"), "HOST:PORT"),
            (("generate", "a", "-o", "out.gif"), "out.png"),
            (("generate",), "a red circle"),
        ]:
            done = run(*arguments, cwd=tmp_path)
            assert done.returncode == 1 and remedy in done.stderr and done.stderr.count("\n") == 1, done.stderr


def test_a_model_too_large_for_memory_is_refused_before_it_is_read():
    with refused("model", "GiB free; use --dtype bfloat16"):
        Placement.choose(ModelOptions(device="cpu")).require_room(10**15)


@pytest.mark.slow
def test_a_damaged_checkpoint_and_unknown_flags_are_named(tmp_path):
    with refused("denoiser", "did you mean denoisers"):
        flowtick.serve(denoiser=2)
    shutil.copytree(DEMO, folder := tmp_path / "model")
    os.truncate(folder / "transformer/diffusion_pytorch_model.safetensors", 100000)
    before = set(psutil.Process().children())
    with refused("model", "damaged"):
        flowtick.serve(folder)
    assert set(psutil.Process().children()) == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_ending_the_launcher_as_it_starts_leaves_no_process(running, number):
    launcher = psutil.Process(running.run(*COMMAND, "serve", "--port=0").process.pid)
    children = eventually(lambda: len(found := launcher.children()) == 2 and found)
    flags = eventually(lambda: [flag for flag in children[0].cmdline() if flag.startswith("--parent-folder=")])
    launcher.send_signal(number)
    eventually(lambda: services.gone(process.pid for process in (launcher, *children)), 10)
    assert not os.path.exists(flags[0].partition("=")[2])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.slow
def test_sigterm_drains_and_ctrl_c_does_not_and_neither_leaves_a_process(running, number):
    launcher = running.run(*COMMAND, "serve", "--port=0", "--device=cpu", "--threads=1", services.FAULTY)
    steps = 30 if number == signal.SIGTERM else 2000
    stream = running.client(launcher).stream("a", num_inference_steps=steps, extra_args={"fault": "slow"})
    next(stream)
    children = [child.pid for child in psutil.Process(launcher.process.pid).children()]
    launcher.process.send_signal(number)
    if number == signal.SIGTERM:
        assert stream.result().images
    else:
        with pytest.raises(flowtick.Error):
            stream.result()
    assert launcher.process.wait() == 0 and len(children) == 3 and services.gone(children)
    assert "Traceback" not in launcher.log
