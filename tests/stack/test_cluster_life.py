"""What happens every week on a shared cluster loses nothing: a fork, a requeue, a debugger, a sleep, a restart."""

import asyncio
import os
import shutil
import signal
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
from safetensors.numpy import save_file

import flowtick
from flowtick.launcher import start_adapters
from flowtick.options import STAGE_TOKEN_VARIABLE
from tests.support import services
from tests.support.checks import LORA, assert_same_bits, denoising, eventually, refused, stages

DATA = Path(__file__).parents[1] / "data"
QUICK = {"prompt": "a red circle", "seed": 0, "height": 32, "width": 32, "num_inference_steps": 3}
SLOW = QUICK | {"num_inference_steps": 20, "noise_level": 0.7, "extra_args": {"fault": "slow"}}
BIASES = {"proj_out.bias": np.full(64, 0.1, np.float32), "img_in.bias": np.full(96, 0.1, np.float32)}
LOST = grpc.StatusCode.DATA_LOSS


def lora(factor):
    return LORA | {"proj_out.lora_up.weight": factor * LORA["proj_out.lora_up.weight"]}


@pytest.fixture
def restart(running, bare_stages):
    """A gateway with these flags, at the address of the last one."""
    port = services.free_port()
    gateways = []

    def start(*flags, **options):
        for gateway in gateways:
            gateway.stop()
        gateways.append(running.gateway(bare_stages, f"--port={port}", *flags, **options))
        assert gateways[-1].address
        return gateways[-1]

    return start


def reconnected(client):
    def answers():
        try:
            return client.status()
        except flowtick.Error:
            return False

    return eventually(answers)


def test_a_request_that_is_still_being_encoded_keeps_the_weights_that_it_was_admitted_with(
    running, bare_stages, restart, tmp_path
):
    client = running.client(restart(f"--state-dir={tmp_path}", "--keep-versions=0"))
    version = client.load_adapter("policy", LORA)
    expected = client.rollout(**QUICK, adapter="policy")
    encoder = bare_stages[0].process
    with ThreadPoolExecutor() as threads:
        encoder.send_signal(signal.SIGSTOP)
        try:
            early = threads.submit(client.rollout, **QUICK, adapter="policy")
            eventually(lambda: client.status().active_requests == 1)
            client.load_adapter("policy", lora(2))
            client.unload_adapter("policy")
            update = threads.submit(client.update_weights, BIASES)
            eventually(lambda: client.status().base_version)
            late = threads.submit(client.rollout, **QUICK)
            assert not update.done()
        finally:
            encoder.send_signal(signal.SIGCONT)
        assert_same_bits(early.result(), expected)
        assert early.result().adapter_version == early.result().weights_version == version
        assert late.result().weights_version == update.result()
    assert_same_bits(late.result(), client.rollout(**QUICK))
    eventually(lambda: len(list(tmp_path.glob("updates/*"))) == 1)


@pytest.mark.slow
def test_requests_keep_their_adapter_and_their_base_weights_through_a_suspend_and_a_dead_denoiser(running, bare_stages):
    def replace_denoiser():
        denoisers[-1].stop()
        denoisers.append(running.denoiser(port))
        assert denoisers[-1].address

    denoisers = [running.denoiser(port := f"--port={services.free_port()}")]
    client = running.client(running.gateway((bare_stages[0], denoisers[0]), "--keep-versions=0"))
    client.update_weights(BIASES)
    version = client.load_adapter("policy", LORA)
    expected = client.rollout(**SLOW, adapter="policy")
    stream = denoising(client.stream(**SLOW, adapter="policy"))
    client.sleep(suspend=True)
    client.load_adapter("policy", lora(2))
    denoisers[0].stop()
    with ThreadPoolExecutor() as threads:
        waking = threads.submit(client.wake)
        eventually(lambda: not client.status().asleep)
        update = threads.submit(client.update_weights, {"proj_out.bias": np.ones(64, np.float32)})
        replace_denoiser()
        assert_same_bits(result := stream.result(), expected)
        assert result.adapter_version == version
        waking.result()
        assert client.rollout(**QUICK).weights_version <= update.result()
    assert not np.array_equal(client.rollout(**SLOW, adapter="policy").all_latents, expected.all_latents)


@pytest.mark.slow
def test_a_list_of_prompts_outlives_a_sleep_and_a_restart_in_both_clients(running, restart, tmp_path):
    gateway = restart(kept := f"--state-dir={tmp_path}")
    owner = running.client(gateway)
    owner.load_adapter("policy", LORA)
    prompts = [QUICK | {"seed": seed, "adapter": "policy"} for seed in range(12)]
    expected = dict(owner.rollout_many(prompts))

    def interrupt(count):
        if count == 1:
            owner.sleep()
            with refused("timeout", "waited.*asleep", grpc.StatusCode.DEADLINE_EXCEEDED):
                raise next(owner.rollout_many(["a"], timeout=0.5))[1]
            owner.wake()
        if count == 5:
            restart(kept)

    async def read_asynchronously():
        outcomes = {}
        async with flowtick.AsyncClient(gateway.address) as client:
            async for index, outcome in client.rollout_many(iter(prompts), 3):
                outcomes[index] = outcome
                await asyncio.to_thread(interrupt, len(outcomes))
        return outcomes

    blocking = {}
    for index, outcome in running.client(gateway).rollout_many(iter(prompts), 3):
        blocking[index] = outcome
        interrupt(len(blocking))
    reconnected(owner)
    for outcomes in (blocking, asyncio.run(read_asynchronously())):
        assert outcomes.keys() == expected.keys()
        for index, outcome in outcomes.items():
            assert_same_bits(outcome, expected[index])


@pytest.mark.slow
def test_a_list_gives_up_on_a_server_that_never_answered_or_stays_away_for_its_queue_wait(running, restart):
    gateway = restart()
    known = running.client(gateway, queue_wait=0.3)
    known.status()
    gateway.stop()
    for client, cause in ((running.client(gateway), "start it with"), (known, "stopped or is restarting")):
        errors = [error for _, error in client.rollout_many(["a"] * 500, 2)]
        assert len(errors) == 500 and all(cause in str(error) for error in errors)


@pytest.mark.slow
def test_a_client_never_gets_other_weights_in_place_of_those_that_it_sent(running, restart, tmp_path):
    client = running.client(restart(kept := f"--state-dir={tmp_path}"))
    client.update_weights(BIASES)
    client.load_adapter("policy", lora(2))
    expected = client.rollout(**QUICK, adapter="policy")
    restart(kept)
    reconnected(client)
    assert_same_bits(client.rollout(**QUICK, adapter="policy"), expected)

    newcomer = running.client(restart())
    newcomer.load_adapter("policy", LORA)
    assert newcomer.rollout(**QUICK, adapter="policy").images
    reconnected(client)
    for name in BIASES:
        with refused(None, f"update_weights.*{name}", LOST):
            client.rollout(**QUICK)
        client.update_weights({f"transformer.{name}": BIASES[name]})
    assert client.rollout(**QUICK).images
    with refused(None, "'policy'.*load_adapter", LOST):
        client.rollout(**QUICK, adapter="policy")
    client.load_adapter("policy", lora(2))
    assert_same_bits(client.rollout(**QUICK, adapter="policy"), expected)


@pytest.mark.slow
def test_a_caller_that_is_paused_for_longer_than_two_pings_gets_its_result(running, restart):
    script = f"""
import os, signal, sys, flowtick
stream = flowtick.Client(sys.argv[1]).stream(**{SLOW | {"num_inference_steps": 300}})
next(stream)
os.kill(os.getpid(), signal.SIGSTOP)
assert stream.result().images
"""
    gateway = restart()
    client = running.client(gateway)
    caller = running.run(sys.executable, "-c", script, gateway.address)
    eventually(lambda: psutil.Process(caller.process.pid).status() == psutil.STATUS_STOPPED)
    eventually(lambda: not stages(client, "denoiser")[0].active_requests, 120)  # 300 steps take at least 15 s
    caller.process.send_signal(signal.SIGCONT)
    assert caller.process.wait() == 0, caller.log


@pytest.mark.slow
def test_a_sleep_outlives_its_gateway_while_the_denoisers_still_sleep(running, restart, tmp_path):
    running.client(restart(kept := f"--state-dir={tmp_path}")).sleep()
    client = running.client(restart(kept))
    assert client.status().asleep
    client.wake()
    assert client.generate(**QUICK).images


def test_a_start_adapter_replaces_a_stored_one_only_when_its_own_weights_have_changed(running, restart, tmp_path):
    def version_after_a_start(**adapters):
        start_adapters.load(client, adapters, state)
        return {adapter.name: adapter.version for adapter in client.status().adapter_details}

    client = running.client(restart(f"--state-dir={(state := tmp_path / 'state')}"))
    save_file(LORA, file := tmp_path / "start.safetensors")
    assert version_after_a_start(warm=file) == {"warm": 1}
    client.load_adapter("warm", lora(2))
    client.load_adapter("other", lora(2))
    assert version_after_a_start() == version_after_a_start(warm=file) == {"warm": 2, "other": 3}
    save_file(LORA, moved := tmp_path / "moved.safetensors", {"saved": "again"})
    assert version_after_a_start(warm=moved, other=file) == {"warm": 2, "other": 4}
    save_file(lora(3), file)
    assert version_after_a_start(warm=file) == {"warm": 5, "other": 4}
    client.unload_adapter("warm")
    assert version_after_a_start(warm=file)["warm"] == 7


@pytest.mark.slow
def test_a_requeued_job_of_format_3_serves_its_trained_adapter_awake_and_in_private(running, tmp_path):
    state = shutil.copytree(DATA / "state_format_3", tmp_path / "state")
    save_file(LORA, file := tmp_path / "start.safetensors")
    flags = "--port=0", "--device=cpu", "--threads=1", f"--state-dir={state}", f"--adapter=warm={file}"
    launcher = running.run(*services.COMMAND, "serve", *flags)
    client = running.client(launcher)
    result = client.generate(**QUICK, adapter="warm", output_type="latent")
    np.testing.assert_allclose(
        result.latents, flowtick.load(DATA / "state_format_3_latents.safetensors").latents, atol=1e-4
    )
    assert (result.adapter_version, result.weights_version) == (2, 3)
    assert client.generate(**QUICK, adapter="warm", adapter_version=1).images
    client.load_adapter("new", LORA)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (state, *state.rglob("*"))} == {0o700, 0o600}

    # The stages answer their gateway alone, whose token for them is on no command line.
    processes = psutil.Process(launcher.process.pid).children()
    (token,) = {process.environ().get(STAGE_TOKEN_VARIABLE) for process in processes} - {None}
    assert not any(token in word for process in processes for word in process.cmdline())
    for stage in client.status().stages:
        with grpc.insecure_channel(stage.address) as channel, pytest.raises(grpc.RpcError) as caught:
            channel.unary_unary(f"/flowtick.v1.{stage.role.title()}/Describe")(b"")
        assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED


FORKS = f"""
import os, signal, sys, flowtick
stack = flowtick.serve(device="cpu", threads=1)
client = flowtick.Client(stack.address)
client.load_adapter("policy", sys.argv[1])
quick = {QUICK} | {{"adapter": "policy"}}
stream = client.stream(**quick | {{"num_inference_steps": 200}})
next(stream)
many = client.rollout_many([quick] * 10_000, 2)

def refused(call):
    try:
        call()
    except flowtick.Error as error:
        return "forked" in str(error)

for child in (
    lambda: True,
    lambda: (stack.close(), client.close(), stream.close(), many.close()),
    lambda: all(map(refused, (client.status, stream.result, many.__next__, lambda: client.rollout(**quick)))),
):
    pid = os.fork()
    if not pid:
        signal.alarm(60)
        sys.exit(not child())
    assert os.waitpid(pid, 0)[1] == 0
assert stream.result().images and client.rollout(**quick).images and next(many)[1].images
assert not client.status().damaged and len(list(stack._folder.glob("state/updates/*"))) == 1
print(stack._folder)
print("the end", file=sys.stderr)
"""


@pytest.mark.slow
def test_forks_leave_the_stack_alone_and_a_script_that_closes_nothing_exits_quietly(running, tmp_path):
    save_file(LORA, file := tmp_path / "start.safetensors")
    script = running.run(sys.executable, "-c", FORKS, file)
    assert script.process.wait() == 0 and script.log.endswith("the end\n"), script.log
    assert not os.path.exists(script.process.stdout.read().strip())
