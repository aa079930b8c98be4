"""However a request ends, it is freed at once, and its neighbours do not notice."""

import sys

import grpc
import pytest

import flowtick
from flowtick import v1 as pb
from flowtick.v1.gateway_pb2_grpc import GatewayStub
from tests.support import services
from tests.support.checks import assert_same_bits, counter, denoising, eventually, refused, stages, wait_until_idle

QUICK = {"prompt": "a red circle", "seed": 1, "num_inference_steps": 12, "negative_prompt": ""}
ENDLESS = {"prompt": "a", "num_inference_steps": 2000, "extra_args": {"fault": "slow"}}


@pytest.fixture(scope="module")
def gateway(bare_stages):
    with services.Services() as running:
        yield running.gateway(bare_stages, "--stall-timeout=4")


@pytest.fixture(scope="module")
def client(gateway):
    with flowtick.Client(gateway.address) as connected:
        yield connected
        wait_until_idle(connected)


@pytest.mark.parametrize(
    ("fault", "code", "says"),
    [
        ("start", grpc.StatusCode.INTERNAL, "a fault in start"),
        ("raise", grpc.StatusCode.INTERNAL, "a fault in a step"),
        ("nan", grpc.StatusCode.INTERNAL, "NaN"),
        ("memory", grpc.StatusCode.RESOURCE_EXHAUSTED, "too little memory"),
        ("decode", grpc.StatusCode.INTERNAL, "a fault in decode"),
    ],
)
def test_a_failing_request_fails_alone(client, fault, code, says):
    expected = client.rollout(**QUICK)
    with client.stream(**QUICK, noise_level=0.7, extra_args={"fault": "slow"}) as neighbour:
        denoising(neighbour)
        with refused(None, says, code):
            client.rollout("a", num_inference_steps=3, num_outputs_per_prompt=2, extra_args={"fault": fault})
        assert_same_bits(neighbour.result(), expected)
    wait_until_idle(client)


def test_a_tick_that_runs_out_of_memory_shrinks_and_goes_on(client):
    before = counter(client, "denoiser", "out_of_memory_total")
    crowded = client.rollout(**QUICK, num_outputs_per_prompt=8, extra_args={"fault": "crowded"})
    assert counter(client, "denoiser", "out_of_memory_total") > before
    assert_same_bits(crowded, client.rollout(**QUICK, num_outputs_per_prompt=8))


def test_a_cancel_frees_the_last_request_within_a_tick(client):
    stream = client.stream(**ENDLESS)
    denoising(stream)
    stream.close()
    ticks = counter(client, "denoiser", "ticks_total")
    wait_until_idle(client)
    assert counter(client, "denoiser", "ticks_total") <= ticks + 1
    assert list(stream) == [] and client.generate(**QUICK).images


def test_a_cancel_while_decoding_leaves_the_other_images_undone(client):
    with client.stream(
        "a", num_inference_steps=1, num_outputs_per_prompt=200, extra_args={"fault": "slow decode"}
    ) as stream:
        began = next(event.tick for event in stream if event.phase == "denoise")
    wait_until_idle(client)
    assert counter(client, "denoiser", "ticks_total") < began + 100


def test_dropping_a_stream_or_a_batch_cancels_it(client):
    denoising(client.stream(**ENDLESS))
    wait_until_idle(client)
    for index, _ in client.generate_many([ENDLESS, QUICK, ENDLESS]):
        assert index == 1
        break
    wait_until_idle(client)


def test_a_deadline_frees_the_request(client, gateway):
    with refused("timeout", code=grpc.StatusCode.DEADLINE_EXCEEDED):
        client.generate(**ENDLESS, timeout=0.3)
    with grpc.insecure_channel(gateway.address) as channel, pytest.raises(grpc.RpcError) as caught:
        list(GatewayStub(channel).Generate(pb.Request(**ENDLESS), timeout=0.3))
    assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    wait_until_idle(client)


def test_a_client_that_vanishes_frees_its_request(client, gateway, running):
    program = f"import flowtick; flowtick.Client({gateway.address!r}).generate(**{ENDLESS!r})"
    caller = running.run(sys.executable, "-c", program)
    eventually(lambda: stages(client, "denoiser")[0].active_requests)
    caller.stop()
    wait_until_idle(client)


def test_abort_all_ends_what_is_in_flight(client):
    streams = [client.stream(**ENDLESS) for _ in range(3)]
    for stream in streams:
        denoising(stream)
    assert client.abort_all() == 3 and client.status().active_requests == 0
    for stream in streams:
        with refused(None, "abort_all", grpc.StatusCode.ABORTED):
            stream.result()
    assert client.abort_all() == 0 and client.generate(**QUICK).images


def test_a_stalled_reader_holds_no_ones_turn_and_is_dropped_in_the_end(client, gateway):
    expected = client.rollout(**QUICK)
    with grpc.insecure_channel(gateway.address) as channel:
        stalled = GatewayStub(channel).Rollout(pb.Request(**QUICK, extra_args={"fault": "bulk"}))
        next(event for event in stalled if event.HasField("tensor"))
        assert_same_bits(client.rollout(**QUICK), expected)
        wait_until_idle(client)
        with pytest.raises(grpc.RpcError, match="unread"):
            list(stalled)


@pytest.mark.slow
def test_a_short_request_starts_within_two_ticks_behind_a_full_queue(running, bare_stages):
    denoiser = running.denoiser("--token-budget=200", "--memory-budget=3000000")
    client = running.client(running.gateway([bare_stages[0], denoiser]))
    long = [client.stream(**ENDLESS, num_outputs_per_prompt=16) for _ in range(30)]
    for stream in long:
        next(stream)
    eventually(lambda: client.status().queued_requests >= 20)
    for _ in range(4):
        queued, first, *_ = client.stream("b", num_inference_steps=2)
        assert first.step == 1 and first.tick - queued.tick <= 2
    with refused("num_outputs_per_prompt", "--memory-budget"):
        client.generate("a", num_outputs_per_prompt=256)
    with refused("num_outputs_per_prompt", "--memory-budget"):
        client.check("generate", "a", num_outputs_per_prompt=256)
    for stream in long[::-1]:  # the queued ones first
        stream.close()
    wait_until_idle(client)
