"""Each limit, at its edge and just past it, on a gateway whose memory is capped."""

import io
import resource
import sys
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
from PIL import Image

import flowtick
from benchmarks import footprint
from benchmarks.footprint import Footprint
from flowtick import v1 as pb
from flowtick.client import request as requests
from flowtick.options import GIB, MIB, Limits
from flowtick.v1.gateway_pb2_grpc import GatewayStub
from gateway.admission import admit
from tests.support import services
from tests.support.checks import counter, refused, wait_until_idle

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="caps and reads memory as Linux does"),
    pytest.mark.timeout(90),
]
DEFAULT = Limits()


@pytest.fixture(scope="module")
def gateway(bare_stages):
    with services.Services() as running:
        started = running.gateway(bare_stages, "--max-queue=2", f"--max-request-bytes={4 * MIB}")
        process = psutil.Process(started.process.pid)
        assert started.address
        process.rlimit(resource.RLIMIT_DATA, (cap := process.memory_info().data + GIB, cap))
        yield started


@pytest.fixture(scope="module")
def client(gateway):
    with flowtick.Client(gateway.address) as connected:
        yield connected


def peak_megabytes(gateway):
    """The kernel's own record where it keeps one; sandboxes may not."""
    lines = Path(f"/proc/{gateway.process.pid}/status").read_text().splitlines()
    return max(int(line.split()[1]) for line in lines if line.startswith(("VmHWM", "VmRSS"))) / 1024


@pytest.mark.parametrize(
    ("field", "flag", "edge", "past"),
    [
        ("width", "--max-pixels", {"height": 4096, "width": 4096}, {"height": 4096, "width": 4112}),
        ("num_inference_steps", "--max-steps", {"num_inference_steps": 2000}, {"num_inference_steps": 2001}),
        (
            "num_inference_steps",
            "--max-steps",
            {"sigmas": np.linspace(1, 0.1, 2000)},
            {"sigmas": np.linspace(1, 0.1, 2001)},
        ),
        ("num_outputs_per_prompt", "--max-outputs", {"num_outputs_per_prompt": 256}, {"num_outputs_per_prompt": 257}),
        ("num_outputs_per_prompt", "--max-outputs", {"seeds": range(256)}, {"seeds": range(257)}),
        ("prompt", "--max-prompt-bytes", {"prompt": "é" * (MIB // 2)}, {"prompt": "é" * (MIB // 2) + "a"}),
        (
            "negative_prompt_ids",
            "--max-prompt-bytes",
            {"negative_prompt_ids": [1] * (MIB // 4)},
            {"negative_prompt_ids": [1] * (MIB // 4 + 1)},
        ),
        # 256 outputs of 64 states of 1 MiB are 16 GiB.
        *[
            (
                "num_outputs_per_prompt",
                "--max-result-bytes",
                (whole := {"height": 1024, "width": 1024, "num_outputs_per_prompt": 256, "outputs": ["all_latents"]})
                | {"num_inference_steps": 64},
                whole | {"num_inference_steps": 65},
            )
        ],
    ],
)
def test_a_limit_admits_its_edge_and_refuses_what_is_past_it(client, field, flag, edge, past):
    client.check("rollout", **{"prompt": "a", **edge})
    ticks = counter(client, "denoiser", "ticks_total")
    with refused(field, flag):
        client.rollout(**{"prompt": "a", **past})
    assert counter(client, "denoiser", "ticks_total") == ticks


def test_the_limits_are_above_what_users_bring(client):
    client.check(
        "rollout", "a", height=2048, width=2048, num_inference_steps=1000, num_outputs_per_prompt=64, sde_window_size=2
    )
    assert client.capabilities().limits["max_queue"] == 2
    assert client.encode("é" * (MIB // 2)).warnings


@pytest.mark.parametrize(
    ("size", "says"),
    [((32_000_000, 1), "aspect ratio of at most 200"), ((12000, 12000), "--max-image-pixels")],
)
def test_a_small_file_of_a_huge_image_is_refused_from_its_header(client, gateway, size, says):
    Image.new("1", size).save(file := io.BytesIO(), "PNG")
    used = [Footprint(gateway.process.pid), footprint.of_stage(client, "encoder")]
    for field, images in (("image", {}), ("mask_image", {"image": Image.new("L", (8, 8))})):
        with refused(field, says):
            client.generate("a", **images, **{field: file.getvalue()})
    assert sum(one.growth for one in used) < 8 * MIB and sum(one.cpu_seconds for one in used) < 1


def test_121_frames_at_720p_are_within_the_limits():
    wan = pb.Capabilities(
        methods=["generate"],
        parameters=["prompt", "height", "width", "num_frames", "num_inference_steps"],
        defaults=pb.Request(num_inference_steps=50, num_outputs_per_prompt=1),
        frames=pb.Frames(count="num_frames", stride=4, most=4093),
        size_multiple=16,
        modalities=["image"],
    )
    clip = requests.build({"prompt": "a", "height": 720, "width": 1280, "num_frames": 121})
    assert admit("generate", clip, wan, None, DEFAULT).job.request.num_frames == 121


def test_input_images_and_text_have_limits_too():
    pipeline = pb.Capabilities(methods=["generate"], parameters=["prompt", "image", "max_tokens"], modalities=["text"])

    def ask(width=1, max_tokens=1):
        Image.new("1", (width, 8192)).save(file := io.BytesIO(), "PNG")
        admit(
            "generate",
            requests.build({"prompt": "a", "image": file.getvalue(), "max_tokens": max_tokens}),
            pipeline,
            None,
            DEFAULT,
        )

    ask(8192, DEFAULT.max_text_tokens)
    for width in (8193, 30000):
        with refused("image", "--max-image-pixels"):
            ask(width)
    with refused("max_tokens", "--max-text-tokens"):
        ask(max_tokens=DEFAULT.max_text_tokens + 1)


def test_a_request_that_is_too_large_names_its_largest_field(client):
    client.check("generate", "a", height=2048, width=2032, latents=np.zeros((1, 128 * 127, 64), np.float32))
    with refused("latents", "--max-request-bytes"):
        client.generate("a", height=2048, width=2048, latents=np.zeros((1, 128 * 128, 64), np.float32))


@pytest.mark.parametrize(
    ("size", "says"), [(DEFAULT.max_upload_bytes, "short"), (DEFAULT.max_upload_bytes + 1, "--max-upload-bytes")]
)
def test_an_upload_is_refused_by_its_header(gateway, size, says):
    header = pb.WeightsHeader(tensors=[pb.TensorSpec(name="x", dtype="uint8", shape=[size])])
    with grpc.insecure_channel(gateway.address) as channel, pytest.raises(grpc.RpcError, match=says):
        GatewayStub(channel).UpdateWeights(iter([pb.WeightsPart(header=header)]))


def test_a_full_queue_says_when_to_retry_and_the_client_does(client, gateway):
    streams = [client.stream("a", num_inference_steps=20, extra_args={"fault": "slow"}) for _ in range(2)]
    for stream in streams:
        next(stream)
    with flowtick.Client(gateway.address, queue_wait=0) as impatient, pytest.raises(flowtick.Error) as caught:
        impatient.generate("a")
    assert caught.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED and caught.value.retry_after > 0
    assert all(result.images for _, result in client.generate_many(["a"] * 6, num_inference_steps=2))
    wait_until_idle(client)


@pytest.mark.slow
def test_800_mebibytes_pass_through_a_gateway_that_stays_under_200(client, gateway):
    request = pb.Request(prompt="a", num_inference_steps=2, extra_args={"fault": "bulk"})
    peak = received = 0
    with grpc.insecure_channel(gateway.address) as channel:
        for index, event in enumerate(GatewayStub(channel).Rollout(request)):
            if event.tensor.spec.name == "all_latents":
                assert np.frombuffer(event.tensor.data, np.int32)[0] * 4 == received
                received += len(event.tensor.data)
            if index == 10:  # the reader falls behind
                client.generate("a", num_inference_steps=30, extra_args={"fault": "slow"})
            if index % 10 == 0:
                peak = max(peak, peak_megabytes(gateway))
    print(f"the gateway's peak: {peak:.0f} MiB")
    assert received == 800 * MIB and peak < 200
