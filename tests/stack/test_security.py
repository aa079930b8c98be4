"""Tokens, TLS, and what can be seen from outside: logs and metrics."""

import json
import subprocess
import sys
import urllib.error
import urllib.request

import grpc
import pytest
from grpc_reflection.v1alpha import reflection_pb2
from prometheus_client.parser import text_string_to_metric_families

import flowtick
from flowtick import v1 as pb
from flowtick.options import ServerOptions
from flowtick.service import server
from flowtick.service.probe import healthy
from flowtick.v1 import gateway_pb2, stages_pb2
from flowtick.v1.gateway_pb2_grpc import GatewayStub
from tests.support import services
from tests.support.checks import eventually, refused

TOKEN = "s3cret"


def named(service):
    return service.address.replace("127.0.0.1", "localhost")


@pytest.fixture(scope="module")
def guarded(certificate):
    """All three services, each behind the token and TLS."""
    flags = f"--token={TOKEN}", f"--tls-cert={certificate}", f"--tls-key={certificate.with_name('key.pem')}"
    with services.Services() as running:
        encoder, denoiser = running.stages(*flags)
        targets = f"--encoder={named(encoder)}", f"--denoiser={named(denoiser)}", f"--stage-ca={certificate}"
        yield {"Encoder": encoder, "Denoiser": denoiser, "Gateway": running.start("gateway", *targets, *flags)}


@pytest.mark.slow
def test_every_call_but_health_needs_the_token(guarded, certificate):
    credentials = grpc.ssl_channel_credentials(certificate.read_bytes())
    declared = {**gateway_pb2.DESCRIPTOR.services_by_name, **stages_pb2.DESCRIPTOR.services_by_name}
    for name, service in guarded.items():
        assert healthy(named(service), str(certificate))
        with grpc.secure_channel(named(service), credentials) as channel:
            for method in [
                *declared[name].methods,
                *reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"].methods,
            ]:
                for metadata in ([], [("authorization", f"Bearer {TOKEN}x")], [("authorization", TOKEN)]):
                    call = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
                    with pytest.raises(grpc.RpcError) as caught:
                        list(call(iter([b""]), metadata=metadata))
                    assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED, method.name


@pytest.mark.slow
def test_the_client_sends_the_token_over_tls(guarded, certificate, monkeypatch):
    address = named(guarded["Gateway"])
    with flowtick.Client(address, tls=certificate) as client, refused("token", code=grpc.StatusCode.UNAUTHENTICATED):
        client.generate("a")
    for tls in (False, True):  # no TLS, and the system's authorities
        with flowtick.Client(address, TOKEN, tls) as client, refused(None, "TLS", grpc.StatusCode.UNAVAILABLE):
            client.status()
    with flowtick.Client(address, token=TOKEN, tls=certificate) as client:
        assert client.generate("a", num_inference_steps=2).images
    monkeypatch.setenv("FLOWTICK_TOKEN", TOKEN)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{services.free_port()}")
    with flowtick.Client(address, tls=certificate) as client:
        assert client.capabilities().methods


@pytest.mark.parametrize(
    "command",
    [
        ["flowtick", "serve"],
        ["flowtick.http"],
        ["gateway", "--denoiser=127.0.0.1:1"],
        ["gateway", "--denoiser=127.0.0.1:1", "--published=50051"],
        ["encoder_svc"],
        ["denoise_svc"],
    ],
    ids=" ".join,
)
@pytest.mark.slow
def test_nothing_starts_beyond_loopback_without_a_token(command):
    flags = "--host=0.0.0.0", "--port=0"
    done = subprocess.run([sys.executable, "-m", *command, *flags], capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "set FLOWTICK_TOKEN" in done.stderr and not done.stdout


def test_in_a_container_the_published_address_decides_whether_a_token_is_needed():
    for published in ("none", "127.0.0.1:50051", "[::1]:8000", "127.0.0.1:"):
        server.check(ServerOptions(host="0.0.0.0", port=0, published=published))
    for published in ("50051", "0.0.0.0:50051", "[::]:8000", "192.0.2.1:8000", ""):
        server.check(ServerOptions(port=0, published=published, token=TOKEN))
        with refused("token", "FLOWTICK_TOKEN"):
            server.check(ServerOptions(port=0, published=published))


@pytest.mark.parametrize("asked", [False, True])
def test_one_request_id_runs_through_all_logs_and_prompts_stay_out_unless_asked_for(running, bare_stages, asked):
    gateway = running.gateway(bare_stages, *["--log-prompts"] * asked)
    prompt, request_id = 'confidential"}\n{"event": "forged', f"trace-{asked}"
    with grpc.insecure_channel(gateway.address) as channel:
        call = GatewayStub(channel).Generate(
            pb.Request(prompt=prompt, num_inference_steps=1), metadata=[("x-request-id", request_id)]
        )
        assert list(call)[-1].result.request_id == request_id
    for service in (*bare_stages, gateway):
        eventually(lambda service=service: request_id in service.log)
        assert ("confidential" in service.log) == (asked and service is gateway)
    lines = [json.loads(line) for line in gateway.log.splitlines()]
    assert [line.get("prompt") for line in lines if line.get("request_id") == request_id] == [prompt if asked else None]


def test_prometheus_reads_the_whole_stack_behind_the_token(running, bare_stages):
    port = services.free_port()
    client = running.client(running.gateway(bare_stages, f"--metrics-port={port}", f"--token={TOKEN}"), token=TOKEN)
    for _ in range(2):
        client.generate("metrics", num_inference_steps=2)
    client.status()
    direct, url = urllib.request.build_opener(urllib.request.ProxyHandler({})), f"http://127.0.0.1:{port}/metrics"
    with pytest.raises(urllib.error.HTTPError, match="401"):
        direct.open(url)
    page = direct.open(urllib.request.Request(url, headers={"Authorization": f"Bearer {TOKEN}"})).read().decode()
    samples = {
        sample.name: sample.value for family in text_string_to_metric_families(page) for sample in family.samples
    }
    assert samples["flowtick_requests_total"] == samples["flowtick_stage_seconds_count"] == 2
    assert samples["flowtick_queued_requests"] == samples["flowtick_retries_total"] == 0
    for name in ("ticks", "tick_seconds", "tokens", "offered_tokens", "cache_hits"):
        assert samples[f"flowtick_replica_{name}_total"] > 0
