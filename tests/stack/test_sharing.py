"""Training and serving on one stack: damage stays local, every wait has a reason, and every byte a bound."""

import asyncio
import contextlib
import resource
import shutil
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
from google.protobuf.empty_pb2 import Empty

import flowtick
from flowtick import v1 as pb
from flowtick.options import MIB
from flowtick.v1 import stages_pb2_grpc
from flowtick.v1.gateway_pb2_grpc import GatewayStub
from tests.support.checks import LORA, assert_same_bits, denoising, eventually, refused, stages, wait_until_idle

QUICK = {"prompt": "a red circle", "seed": 1, "num_inference_steps": 2, "height": 32, "width": 32}
ENDLESS = {"prompt": "a", "num_inference_steps": 2000, "height": 16, "width": 16, "extra_args": {"fault": "slow"}}
BIAS = {"proj_out.bias": np.full(64, 0.1, np.float32)}


@pytest.fixture
def start(running, bare_stages):
    """A gateway with these flags, in place of the last one, and its client."""
    gateways = []

    def restart(*flags, **options):
        for gateway in gateways:
            gateway.stop()
        gateways.append(running.gateway(bare_stages, *flags))
        return gateways[-1], running.client(gateways[-1], **options)

    return restart


def waits(client, words):
    return any(words in line for line in client.status().waiting)


@pytest.mark.slow
def test_damage_fails_only_those_who_need_the_update_and_sending_it_again_mends_it(start, tmp_path):
    _, client = start(kept := f"--state-dir={tmp_path}")
    files = {}
    for alpha, name in enumerate(("flipped", "cut", "whole"), 1):
        client.load_adapter(name, LORA, alpha)
        (files[name],) = set(tmp_path.glob("updates/*")) - set(files.values())
    expected = {name: client.rollout(**QUICK, adapter=name) for name in (*files, None)}
    files["flipped"].write_bytes((data := files["flipped"].read_bytes())[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    files["cut"].write_bytes(files["cut"].read_bytes()[:-1])
    start()[1].rollout(**QUICK)  # after which the denoiser holds no update, as if it had restarted
    _, client = start(kept)
    for name in ("whole", None):
        assert_same_bits(client.rollout(**QUICK, adapter=name), expected[name])
    for alpha, name in enumerate(("flipped", "cut"), 1):
        with refused(None, f"'{name}' is damaged.*{files[name].name}", grpc.StatusCode.DATA_LOSS):
            client.rollout(**QUICK, adapter=name)
        assert name in client.status().damaged[0] + client.status().damaged[-1]
        version = client.load_adapter(name, LORA, alpha)
        assert_same_bits(result := client.rollout(**QUICK, adapter=name), expected[name])
        assert (result.adapter_version, result.pipeline) == (version, "qwen_image")
    assert not client.status().damaged and expected[None].adapter_version is None


def test_a_folder_of_format_2_opens_and_its_damaged_base_update_is_mended(start, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "data/state_format_2", tmp_path, dirs_exist_ok=True)
    _, client = start(kept := f"--state-dir={tmp_path}")
    expected = client.rollout(**QUICK, adapter="policy")
    assert (expected.adapter_version, expected.weights_version) == (1, 2)
    min(tmp_path.glob("updates/*"), key=lambda file: file.stat().st_size).unlink()
    _, client = start(kept)
    with refused(None, "is missing.*proj_out.bias", grpc.StatusCode.DATA_LOSS):
        client.rollout(**QUICK)
    assert client.encode("a").prompt_embeds.size
    client.update_weights(BIAS)
    assert_same_bits(client.rollout(**QUICK, adapter="policy"), expected)


def test_wake_and_unload_work_on_a_full_disk_and_are_saved_when_it_has_room(start, tmp_path):
    gateway, client = start(f"--state-dir={tmp_path}")
    client.load_adapter("a", LORA)
    client.sleep()
    process = psutil.Process(gateway.process.pid)
    limits = process.rlimit(resource.RLIMIT_FSIZE)
    process.rlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    with refused(None, "make room", grpc.StatusCode.RESOURCE_EXHAUSTED):
        client.load_adapter("b", LORA)
    client.wake()
    assert client.unload_adapter("a") == 2 and client.generate(**QUICK).images
    assert waits(client, "room in --state-dir") and not list(tmp_path.glob("updates/*"))
    process.rlimit(resource.RLIMIT_FSIZE, limits)
    eventually(lambda: not client.status().waiting)
    assert '"weightsVersion": "2"' in (tmp_path / "state.json").read_text()


def test_adapters_load_while_an_update_or_a_sleep_waits_and_status_says_why(start):
    gateway, client = start()
    with ThreadPoolExecutor(2) as threads, denoising(client.stream(**ENDLESS, tag="long")):
        update = threads.submit(client.update_weights, BIAS)
        eventually(lambda: waits(client, "update_weights (version 1) waits") and waits(client, "request(s) to finish"))
        assert client.load_adapter("a", LORA) == 2
        later = threads.submit(client.rollout, **QUICK, adapter="a", tag="short")
        eventually(lambda: waits(client, "to take on the new weights"))
        assert not update.done() and client.abort_all(tag="other") == 0 and client.abort_all(tag="long") == 1
        assert update.result() == 1 and later.result().adapter_version == 2
    with denoising(client.stream(**ENDLESS)), grpc.insecure_channel(gateway.address) as channel:
        sleep = GatewayStub(channel).Sleep.future(Empty())
        eventually(lambda: waits(client, "sleep waits"))
        assert client.load_adapter("b", LORA) == 3
        sleep.cancel()
        eventually(lambda: not client.status().waiting)
        assert client.generate(**QUICK).images and not client.status().asleep
        client.wake()


def test_the_generate_token_cannot_change_the_stack_and_adapters_are_bounded_and_shown(start):
    size = sum(factor.nbytes for factor in LORA.values())
    flags = "--token=all", "--generate-token=some", f"--max-adapter-bytes={2 * size}", "--metrics-port=0"
    gateway, owner = start(*flags, token="all")
    for name in ("a", 'b"', "a"):
        owner.load_adapter(name, LORA)

    async def load_large():
        async with flowtick.AsyncClient(gateway.address, "all") as client:
            await client.load_adapter("c", LORA | {"large": np.zeros(4 * MIB)})

    with refused("weights", "--max-adapter-bytes"):
        asyncio.run(load_large())
    with flowtick.Client(gateway.address, token="some") as guest:
        assert guest.generate(**QUICK, adapter="a").adapter_version == 3 and guest.check("generate", "a") == []
        status = guest.status()
        for change, arguments in [
            (guest.load_adapter, ("a", LORA)),
            (guest.unload_adapter, ("a",)),
            (guest.update_weights, (BIAS,)),
            *[(call, ()) for call in (guest.sleep, guest.wake, guest.abort_all)],
            (guest.abort_all, ("tag",)),
        ]:
            with refused("token", "generate token", grpc.StatusCode.PERMISSION_DENIED):
                change(*arguments)
    shown = [(adapter.name, adapter.rank, adapter.bytes, adapter.version) for adapter in status.adapter_details]
    assert shown == [("a", 1, size, 3), ('b"', 1, size, 2)]
    asked = urllib.request.Request(f"http://127.0.0.1:{status.metrics_port}", headers={"Authorization": "Bearer all"})
    page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(asked).read().decode()
    assert 'flowtick_adapter_version{adapter="a"} 3.0' in page and f'bytes{{adapter="b\\""}} {size}.0' in page
    with refused("generate_token", "--token"):
        flowtick.serve(generate_token="alone")


@pytest.mark.slow
def test_the_gateway_holds_at_most_twice_its_queue_bytes(start):
    gateway, client = start(f"--max-queue-bytes={96 * MIB}", queue_wait=0)
    client.generate(**QUICK)
    embeds = np.zeros((8192, client.capabilities().embedding_width), np.float32)
    process = psutil.Process(gateway.process.pid)
    idle, peak = process.memory_info().rss, 0
    request = {"prompt_embeds": embeds, "negative_prompt_embeds": embeds, "max_sequence_length": 8192}
    count = 300 * MIB // (2 * embeds.nbytes)
    # Behind an update that waits, so that the requests queue and no model runs on them.
    with ThreadPoolExecutor(count + 1) as threads, denoising(client.stream(**ENDLESS)):
        threads.submit(client.update_weights, BIAS)
        eventually(lambda: waits(client, "update_weights"))
        calls = [threads.submit(client.generate, **request) for _ in range(count)]

        def settled():
            nonlocal peak
            peak = max(peak, process.memory_info().rss)
            queued = sum(int(line.partition("×")[2].strip(")") or 0) for line in client.status().waiting)
            return queued + sum(call.done() for call in calls) == count

        eventually(settled)
        held = client.status().queue_bytes
        client.abort_all()
    errors = [call.exception() for call in calls]
    print(f"the gateway grew by {(peak - idle) / MIB:.0f} MiB")
    assert 80 * MIB < held <= 96 * MIB and peak - idle < 2 * 96 * MIB
    assert all(error.retry_after or error.code == grpc.StatusCode.ABORTED for error in errors)
    assert client.status().queue_bytes == 0


class InFront(stages_pb2_grpc.EncoderServicer):
    """Passes calls on to a real encoder."""

    def __init__(self, running, encoder):
        channel = running.enter_context(grpc.insecure_channel(encoder.address, [("grpc.enable_http_proxy", 0)]))
        self.encoder = stages_pb2_grpc.EncoderStub(channel)
        server = grpc.server(running.enter_context(ThreadPoolExecutor(2)))
        stages_pb2_grpc.add_EncoderServicer_to_server(self, server)
        self.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        running.callback(server.stop, None)

    def Describe(self, asked, context):
        return self.encoder.Describe(asked)


def test_embeddings_that_have_no_room_never_leave_the_encoder(running, bare_stages):
    sent = []
    ended = threading.Event()

    class Larger(InFront):
        def Encode(self, jobs, context):
            context.add_callback(ended.set)
            for part in self.encoder.Encode(jobs):
                sent.append([field.name for field, _ in part.ListFields()])
                yield pb.Conditioning(offered_bytes=2 * MIB)

    encoder, denoiser = bare_stages
    client = running.client(running.gateway((Larger(running, encoder), denoiser), f"--max-queue-bytes={MIB}"))
    with refused("request", "--max-queue-bytes"):
        client.generate(**QUICK)
    assert ended.wait(30) and sent == [["offered_bytes", "keys"]]


def test_a_repeated_prompts_embeddings_leave_the_encoder_once(running, bare_stages):
    sent = []

    class Counting(InFront):
        def Encode(self, jobs, context):
            for part in self.encoder.Encode(jobs):
                sent.extend(part.tensors)
                yield part

    encoder, denoiser = bare_stages
    client = running.client(running.gateway((Counting(running, encoder), denoiser)))
    guided = QUICK | {"negative_prompt": "blue"}
    first = client.rollout(**guided)
    assert_same_bits(client.rollout(**guided), first)
    assert len(sent) == 2
    swapped = client.rollout(**guided | {"prompt": "blue", "negative_prompt": "a square"})
    assert len(sent) == 3 and np.array_equal(swapped.prompt_embeds, first.negative_prompt_embeds)
    client.rollout(**guided, cache_salt="another caller")
    assert len(sent) == 5


def test_a_client_that_leaves_a_result_unread_leaves_no_traceback(start, bare_stages):
    gateway, client = start()
    logged = len(bare_stages[1].log)
    request = pb.Request(prompt="a", num_inference_steps=1, num_outputs_per_prompt=64, output_type="latent")
    for events in (1, 3, 4):
        with grpc.insecure_channel(gateway.address, [("grpc.http2.bdp_probe", 0)]) as channel:
            reply = GatewayStub(channel).Generate(request)
            with contextlib.suppress(StopIteration):
                for _ in range(events):
                    next(reply)
            eventually(lambda: not stages(client, "denoiser")[0].active_requests)
        wait_until_idle(client)
    assert "Traceback" not in gateway.log + bare_stages[1].log[logged:]


def test_odd_keywords_are_explained(client):
    with refused("generator", "seed="):
        client.generate("a", generator=object())
    for depth, says in ((5000, "30 levels"), (31, "30 levels"), (30, "fault")):
        nested = 1
        for _ in range(depth):
            nested = {"fault": nested}
        with pytest.raises(flowtick.Error, match=f"extra_args.*({says})"):
            client.generate("a", extra_args=nested)
