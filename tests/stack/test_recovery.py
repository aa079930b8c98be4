"""No false success and no endless wait: restarts, changed checkpoints, frozen stages and deleted folders."""

import contextlib
import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest

import flowtick
from flowtick.checkpoint import DEMO
from flowtick.client import uploads
from flowtick.protocol import fingerprints
from flowtick.service.probe import healthy
from flowtick.v1.gateway_pb2_grpc import GatewayStub
from tests.support import services
from tests.support.checks import LORA, assert_same_bits, eventually, refused, stages
from tests.support.weight_files import edit, store_adapter
from tools import random_model

RELEASED = Path(__file__).parents[1] / "data/sampled_fingerprints"
QUICK = {"prompt": "a red circle", "seed": 0, "height": 32, "width": 32, "num_inference_steps": 3}
BIASES = {"proj_out.bias": np.full(64, 0.1, np.float32), "img_in.bias": np.full(96, 0.1, np.float32)}
TRANSFORMER = "transformer/diffusion_pytorch_model.safetensors"
ONE_CORE = {"device": "cpu", "threads": 1, "log_level": "error"}
LOST = grpc.StatusCode.DATA_LOSS


def service(stack, module):
    """The process of that module which this stack runs now."""
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):  # one that has ended since it was listed
            if child.status() != psutil.STATUS_ZOMBIE and {module, f"--parent-folder={stack._folder}"} <= {
                *child.cmdline()
            }:
                return child
    return None


def replace(stack, module, number=signal.SIGKILL):
    """Strike a service, and wait for its successor's process."""
    struck = service(stack, module)
    struck.send_signal(number)
    eventually(lambda: services.gone([struck.pid]) and service(stack, module), 60)
    if module == "gateway":
        eventually(lambda: healthy(stack.address), 60)


@pytest.mark.slow
def test_a_gateway_without_its_state_refuses_until_the_weights_are_sent_again(running, bare_stages):
    def restart(**options):
        for earlier in gateways:
            earlier.stop()
        gateways.append(running.gateway(bare_stages, **options))
        return running.client(gateways[-1])

    gateways = []
    client = restart()
    client.update_weights(BIASES)
    client.load_adapter("policy", LORA)
    trained, adapted = client.rollout(**QUICK), client.rollout(**QUICK, adapter="policy")
    for _ in range(2):  # the second gateway has made the denoiser drop them, and the third must still know
        client = restart(reset=False)
        with refused(None, "restarted without.*update_weights.*img_in.bias", LOST):
            client.rollout(**QUICK)
        assert client.status().weights_version == 2 and len(client.status().damaged) == 2
    client.update_weights({"proj_out.bias": BIASES["proj_out.bias"]})
    with refused(None, "its 1 tensors again", LOST):
        client.rollout(**QUICK)
    assert client.update_weights(BIASES) == 4
    assert_same_bits(client.rollout(**QUICK), trained)
    with refused(None, "'policy'.*restarted without.*load_adapter", LOST):
        client.rollout(**QUICK, adapter="policy")
    client.load_adapter("policy", LORA)
    assert_same_bits(client.rollout(**QUICK, adapter="policy"), adapted)
    assert not client.status().damaged


@pytest.mark.slow
def test_a_sleep_fails_while_a_denoiser_is_frozen_and_is_called_off(running, bare_stages):
    client = running.client(running.gateway(bare_stages, "--replica-wait=1"))
    expected = client.rollout(**QUICK)
    denoiser = bare_stages[1]
    denoiser.process.send_signal(signal.SIGSTOP)
    try:
        with refused(None, f"denoiser did not sleep.*{denoiser.address}", grpc.StatusCode.UNAVAILABLE):
            client.sleep()
    finally:
        denoiser.process.send_signal(signal.SIGCONT)
    eventually(lambda: all(stage.healthy for stage in client.status().stages))
    assert not client.status().asleep
    assert_same_bits(client.rollout(**QUICK), expected)


@pytest.mark.slow
def test_400_cancelled_uploads_leave_no_file(running, bare_stages, tmp_path):
    gateway = running.gateway(bare_stages, f"--state-dir={tmp_path}")
    client = running.client(gateway)
    parts = list(uploads.adapter("a", LORA, None).parts())
    files = psutil.Process(gateway.process.pid).num_fds()

    def all_but_the_last(cancelled):
        yield from parts[:-1]
        cancelled.wait()

    with grpc.insecure_channel(gateway.address) as channel:
        for number in range(400):
            call = GatewayStub(channel).LoadAdapter.future(all_but_the_last(cancelled := threading.Event()))
            time.sleep(number % 40 / 10_000)
            call.cancel()
            cancelled.set()
    eventually(lambda: not client.status().waiting)
    assert not list(tmp_path.glob("updates/*")) and not client.status().adapters
    eventually(lambda: psutil.Process(gateway.process.pid).num_fds() <= files + 2)


def test_a_stored_adapter_that_the_denoiser_refuses_fails_only_its_own_requests(running, bare_stages, tmp_path):
    store_adapter(tmp_path, "odd", {name.replace("proj_out", "nothing"): factor for name, factor in LORA.items()})
    client = running.client(running.gateway(bare_stages, f"--state-dir={tmp_path}"))
    assert client.generate(**QUICK).images
    with refused(None, "'odd'.*refused by a denoiser.*nothing", LOST):
        client.generate(**QUICK, adapter="odd")


@pytest.mark.slow
def test_a_released_state_folder_opens_beside_later_stray_files_and_never_for_another_model(tmp_path):
    model = shutil.copytree(DEMO, tmp_path / "model")
    state = shutil.copytree(RELEASED / "state", tmp_path / "state")
    (model / "notes.txt").write_text("Trained on shapes.\n")  # which was there when the state was written
    time.sleep(0.02)
    (model / "eval.json").write_text("{}")
    with flowtick.serve(model, state_dir=state, **ONE_CORE) as stack, flowtick.Client(stack.address) as client:
        result = client.generate(**QUICK, adapter="policy", output_type="latent")
        np.testing.assert_allclose(result.latents, flowtick.load(RELEASED / "latents.safetensors").latents, atol=1e-4)
        served = client.capabilities(sampled=True)
        assert fingerprints.of_model(served).index("e2befc168c71791b") == 2
        png = client.generate(**QUICK, output_type="png", metadata=True).images[0]
        assert json.loads(png.info["flowtick"])["fingerprint"] == served.fingerprint
        eventually(lambda: json.loads((state / "state.json").read_text())["format"] == 3)
        # From now on, no stray file matters.
        (model / "notes.txt").unlink()
        (model / "eval.json").write_text('{"score": 1}')
        for module in ("denoise_svc", "gateway"):
            replace(stack, module)
        with flowtick.Client(stack.address) as again:
            assert_same_bits(again.generate(**QUICK, adapter="policy", output_type="latent"), result)
            assert again.capabilities().fingerprint == served.fingerprint
            assert not again.capabilities().sampled_fingerprint  # which no start works out any more
    edit(model / TRANSFORMER, lambda tensors: tensors | {"img_in.bias": tensors["img_in.bias"] + 1})
    with refused("state_dir", "another model"):
        flowtick.serve(model, state_dir=state, **ONE_CORE)
    assert len(list(state.glob("updates/*"))) == 2


@pytest.mark.slow
def test_a_stack_outlives_its_temporary_folder_and_a_frozen_stage():
    with flowtick.serve(**ONE_CORE, freeze_timeout=3) as stack:
        with flowtick.Client(stack.address) as client:
            client.load_adapter("early", LORA)
            expected = client.rollout(**QUICK, adapter="early")
            shutil.rmtree(stack._folder)
            client.load_adapter("late", LORA)
            assert_same_bits(client.rollout(**QUICK, adapter="early"), expected)
        replace(stack, "gateway", signal.SIGSTOP)
        with flowtick.Client(stack.address) as client:
            with refused(None, "'early'.*is missing.*load_adapter", LOST):
                client.rollout(**QUICK, adapter="early")
            replace(stack, "denoise_svc", signal.SIGSTOP)
            assert_same_bits(client.rollout(**QUICK, adapter="late"), expected)
        assert stack._folder.stat().st_mode & 0o077 == 0
    assert not stack._folder.exists()


@pytest.mark.slow
def test_a_checkpoint_that_is_overwritten_changes_no_result_and_the_stack_recovers_when_it_is_put_back(tmp_path):
    model = shutil.copytree(DEMO, tmp_path / "model")
    other = shutil.copy(model / TRANSFORMER, tmp_path)
    edit(Path(other), lambda tensors: {name: tensor * 1.1 for name, tensor in tensors.items()})
    with flowtick.serve(model, replica_wait=1, **ONE_CORE) as stack, flowtick.Client(stack.address) as client:
        expected = client.rollout(**QUICK)
        os.truncate(model / TRANSFORMER, 0)
        assert_same_bits(client.rollout(**QUICK), expected)
        shutil.copyfile(other, model / TRANSFORMER)
        assert_same_bits(client.rollout(**QUICK), expected)
        for module in ("denoise_svc", "encoder_svc"):
            replace(stack, module)
        eventually(lambda: "another model" in stages(client, "denoiser")[0].problem, 90)
        eventually(lambda: stages(client, "encoder")[0].healthy, 90)  # none of its own weights has changed
        with refused(None, "serves another model", grpc.StatusCode.UNAVAILABLE):
            client.rollout(**QUICK)
        shutil.copyfile(DEMO / TRANSFORMER, model / TRANSFORMER)
        eventually(lambda: stages(client, "denoiser")[0].healthy, 90)
        assert_same_bits(client.rollout(**QUICK), expected)


@pytest.mark.slow
def test_a_replica_that_differs_only_where_samples_miss_is_refused_and_so_is_an_encoder_of_it(running, tmp_path):
    base = random_model.write(tmp_path / "base", layers=2, heads=4, head_dim=128, vae_dim=4)
    tuned = shutil.copytree(base, tmp_path / "tuned")
    data = bytearray((tuned / TRANSFORMER).read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    stride = len(data) // 16384
    scaled = 0
    for name, entry in json.loads(data[8:start]).items():
        first, last = (start + offset for offset in entry.get("data_offsets", (0, 0)))
        if name != "__metadata__" and first % stride >= 256 and first // stride == last // stride:
            np.frombuffer(data, np.float32, (last - first) // 4, first)[:] *= 2
            scaled += 1
    (tuned / TRANSFORMER).write_bytes(data)
    assert len(data) > 64 * 2**20 and scaled
    encoders = [running.encoder(f"--model={folder}") for folder in (tuned, base)]
    denoisers = [running.denoiser(f"--model={folder}") for folder in (base, tuned)]
    alone = [running.client(running.gateway(pair)) for pair in zip(encoders[::-1], denoisers, strict=True)]
    first, second = (client.capabilities(sampled=True) for client in alone)
    assert first.sampled_fingerprint == second.sampled_fingerprint and first.fingerprint != second.fingerprint
    mixed = running.client(running.gateway([encoders[1], *denoisers]))
    assert ["another model" in stage.problem for stage in stages(mixed, "denoiser")] == [False, True]
    unmatched = running.gateway([encoders[0], denoisers[0]], "--stages-are-up")
    assert unmatched.process.wait() == 1 and "another model than the denoisers" in unmatched.process.stdout.read()
