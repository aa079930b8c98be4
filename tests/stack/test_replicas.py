"""Replicas come, go, die and hang."""

import json
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

import flowtick
from flowtick.checkpoint import DEMO
from flowtick.service.probe import healthy
from tests.support import services
from tests.support.checks import LORA, assert_same_bits, denoising, eventually, refused, stages, wait_until_idle

pytestmark = pytest.mark.slow
SLOW = {
    "prompt": "a red circle",
    "seed": 1,
    "num_inference_steps": 20,
    "noise_level": 0.7,
    "extra_args": {"fault": "slow"},
}


@pytest.fixture(scope="module")
def pair():
    flags = {"pipeline": "tests.support.faulty:Faulty", "denoisers": 2, "device": "cpu", "threads": 1}
    with flowtick.serve(**flags, log_level="error") as stack, flowtick.Client(stack.address) as client:
        client.load_adapter("a", LORA)
        client.update_weights({"proj_out.bias": np.full(64, 0.1)})
        yield client


def test_work_goes_to_the_replica_with_the_least_queued(pair):
    streams = [denoising(pair.stream(**SLOW, num_outputs_per_prompt=outputs)) for outputs in (8, 1, 1, 1)]
    assert sorted(stage.active_requests for stage in stages(pair, "denoiser")) == [1, 3]
    for stream in streams:
        stream.close()
    wait_until_idle(pair)


def test_a_restarted_gateway_keeps_its_address_and_its_weights(pair):
    expected = pair.rollout(**SLOW, adapter="a")
    (gateway,) = [
        child
        for child in psutil.Process().children()
        if "--denoiser=@" in " ".join(child.cmdline()) and "--log-level=error" in child.cmdline()
    ]
    gateway.kill()
    eventually(lambda: services.gone([gateway.pid]) and healthy(pair.address))
    with flowtick.Client(pair.address) as client:
        assert_same_bits(result := client.rollout(**SLOW, adapter="a"), expected)
    assert result.weights_version == 2


def test_a_request_that_kills_two_replicas_is_failed_and_its_neighbours_get_one_whole_run(pair):
    with flowtick.Client(pair.address) as client:
        expected, before = client.rollout(**SLOW, adapter="a"), {stage.pid for stage in stages(client, "denoiser")}
        neighbours = [denoising(client.stream(**SLOW, adapter="a")) for _ in range(4)]
        with refused(None, "two denoisers died", grpc.StatusCode.INTERNAL):
            client.generate("a", num_inference_steps=3, extra_args={"fault": "die"})
        histories = [list(stream) for stream in neighbours]
        assert any(event.kind == "restart" for events in histories for event in events)
        for events in histories:  # some of them on a new process, which was sent the weights first
            assert_same_bits(events[-1].result, expected)
        eventually(lambda: all(stage.healthy for stage in stages(client, "denoiser")), 60)
        assert before.isdisjoint(stage.pid for stage in stages(client, "denoiser"))


def test_replicas_join_by_name_are_checked_drain_and_exit_when_hung(running, bare_stages, tmp_path):
    """One story, since each denoiser takes seconds to start."""
    shutil.copytree(DEMO, other := tmp_path / "other")
    weights = load_file(path := other / "transformer/diffusion_pytorch_model.safetensors")
    save_file(weights | {"proj_out.bias": weights["proj_out.bias"] + 1}, path)
    port, hosts = services.free_port(), tmp_path / "hosts.json"
    first, joiner, stranger = (
        running.denoiser(f"--host=127.0.0.{number}", f"--port={port}", *flags)
        for number, flags in ((1, []), (2, ["--tick-timeout=3"]), (3, [f"--model={other}"]))
    )
    hosts.write_text(json.dumps({"denoisers.test": ["127.0.0.1"]}))
    targets = f"--encoder={bare_stages[0].address}", f"--denoiser=denoisers.test:{port}", "--replica-wait=1"
    gateway = running.start("gateway", *targets, environment=services.with_names(hosts))
    client = running.client(gateway)
    client.load_adapter("a", LORA)
    expected = client.rollout(**SLOW, adapter="a")

    assert joiner.address and stranger.address
    hosts.write_text(json.dumps({"denoisers.test": ["127.0.0.1", "127.0.0.2", "127.0.0.3"]}))
    eventually(
        lambda: (
            [(stage.healthy, stage.weights_version) for stage in stages(client, "denoiser")]
            == [(True, 1), (True, 1), (False, 0)]
        )
    )
    eventually(lambda: "another model" in stages(client, "denoiser")[2].problem)

    with denoising(client.stream(**SLOW, adapter="a")) as stream:
        assert stages(client, "denoiser")[0].active_requests == 1
        first.process.terminate()
        events = list(stream)
    assert first.process.wait() == 0 and "restart" not in {event.kind for event in events}
    assert_same_bits(events[-1].result, expected)
    assert_same_bits(client.rollout(**SLOW, adapter="a"), expected)

    with ThreadPoolExecutor(1) as thread:
        hung = thread.submit(client.generate, "a", num_inference_steps=3, extra_args={"fault": "hang"})
        eventually(lambda: not healthy(joiner.address))
        assert joiner.process.wait() == 1 and "hung" in joiner.log
        with refused(None, "no denoiser was available", grpc.StatusCode.UNAVAILABLE):
            hung.result()
    assert not healthy(gateway.address) and '"job ended"' not in stranger.log

    hosts.write_text(json.dumps({"denoisers.test": ["127.0.0.3"]}))
    eventually(lambda: len(stages(client, "denoiser")) == 1)


def test_a_frozen_gateway_fails_its_callers_in_place_of_hanging_them(running, bare_stages):
    gateway = running.gateway(bare_stages)
    stream = denoising(running.client(gateway).stream(**{**SLOW, "num_inference_steps": 2000}))
    os.kill(gateway.process.pid, signal.SIGSTOP)
    with refused(None, code=grpc.StatusCode.UNAVAILABLE):
        stream.result()
    wait_until_idle(running.client(running.gateway(bare_stages)))


def test_a_stage_of_another_version_gets_no_work_and_is_named(running, bare_stages):
    encoder, denoiser = bare_stages
    later = "import flowtick, runpy; flowtick.__version__ = '9.0'; runpy.run_module('gateway', run_name='__main__')"
    port = services.free_port()
    targets = f"--encoder={encoder.address}", f"--denoiser={denoiser.address}"
    gateway = running.run(sys.executable, "-c", later, f"--port={port}", "--replica-wait=1", *targets)
    eventually(lambda: "the gateway runs 9.0" in gateway.log)
    client = running.enter_context(flowtick.Client(f"127.0.0.1:{port}"))
    with refused(None, f"runs flowtick {flowtick.__version__}.*same version", grpc.StatusCode.UNAVAILABLE):
        client.generate("a red circle")
