"""The compose files, resolved by Docker's own tool; their commands then run here, without containers."""

import json
import os
import subprocess
import sys

import openai
import pytest

import flowtick
from denoise_svc.__main__ import claim_replica
from tests.support import services
from tests.support.checks import eventually, stages


def resolve(*files, **environment):
    flags = [f"--file={file}" for file in files]
    command = [services.program("docker-compose"), *flags, "config", "--format=json"]
    done = subprocess.run(command, cwd=services.ROOT, env=os.environ | environment, capture_output=True, check=True)
    return json.loads(done.stdout)["services"]


@pytest.mark.parametrize("files", [["compose.yaml"], ["compose.yaml", "compose.gpu.yaml"]])
def test_only_the_gateway_and_the_http_server_are_published_and_denoisers_can_scale(files):
    resolved = resolve(*files)
    published = {name: [port["host_ip"] for port in service.get("ports", [])] for name, service in resolved.items()}
    assert published == {"http": ["127.0.0.1"], "gateway": ["127.0.0.1"], "encoder": [], "denoiser": []}
    for name, service in resolved.items():
        addresses = [f"{port['host_ip']}:{port['published']}" for port in service.get("ports", [])]
        assert f"--published={''.join(addresses) or 'none'}" in service["command"], name
    (volume,) = resolved["gateway"]["volumes"]
    assert f"--state-dir={volume['target']}" in resolved["gateway"]["command"]
    assert volume["source"] == ("demo-state" if len(files) == 1 else "state")
    assert "container_name" not in resolved["denoiser"]
    assert "\nUSER flowtick\n" in (services.ROOT / "Dockerfile").read_text()
    if len(files) == 2:
        assert resolved["denoiser"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
        assert all(resolved[name]["volumes"] for name in ("gateway", "encoder", "denoiser"))
        assert resolved["denoiser"]["depends_on"]["encoder"]["condition"] == "service_healthy"


@pytest.mark.parametrize(("variable", "service"), [("FLOWTICK_PUBLISH", "gateway"), ("FLOWTICK_HTTP_PUBLISH", "http")])
@pytest.mark.slow
def test_a_port_that_is_published_beyond_loopback_needs_a_token(variable, service, tmp_path):
    resolved = resolve("compose.yaml", **{variable: "0.0.0.0:9000"})[service]
    words = [word.replace("/home/flowtick", str(tmp_path)) for word in resolved["command"][1:]]
    environment = os.environ | resolved["environment"]
    done = subprocess.run([sys.executable, *words], env=environment, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "0.0.0.0:9000" in done.stderr and "set FLOWTICK_TOKEN" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "token"), [(["compose.yaml"], ""), (["compose.yaml", "compose.gpu.yaml"], "from-compose")]
)
def test_the_resolved_commands_serve_an_image(running, tmp_path, files, token):
    def here(words):
        """In place of the image's Python and home folder, and of the one name that gRPC looks up itself."""
        words = [word.replace("--gateway=gateway:", "--gateway=127.0.0.1:") for word in words]
        # No container stands between these processes and the network.
        words = [word.replace("--host=0.0.0.0", "--host=127.0.0.1") for word in words]
        return [sys.executable, *(word.replace("/home/flowtick", str(tmp_path)) for word in words[1:])]

    flags = {"FLOWTICK_DENOISER_FLAGS": "--sequence-parallel 2 --offload", "FLOWTICK_ENCODER_FLAGS": "--offload"}
    resolved = resolve(*files, FLOWTICK_TOKEN=token, FLOWTICK_MODEL="demo", **flags)
    (hosts := tmp_path / "hosts.json").write_text(json.dumps({name: ["127.0.0.1"] for name in resolved}))
    probes = [here(service["healthcheck"]["test"][1:]) for service in resolved.values()]
    assert all(subprocess.run(probe).returncode == 1 for probe in probes)
    started = {
        name: running.run(*here(service["command"]), environment=service["environment"] | services.with_names(hosts))
        for name, service in resolved.items()
    }
    assert started["gateway"].address and started["http"].address
    eventually(lambda: all(subprocess.run(probe).returncode == 0 for probe in probes))
    with openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key=token or "none") as sdk:
        assert sdk.images.generate(prompt="a red circle", extra_body={"num_inference_steps": 2}).data
    with flowtick.Client(f"127.0.0.1:{resolved['gateway']['ports'][0]['target']}", token=token or None) as client:
        assert client.generate("a red circle", num_inference_steps=4).images and stages(client, "denoiser")[0].healthy
    for service in started.values():
        service.process.terminate()
        assert service.process.wait() == 0


def test_scaled_denoisers_take_different_gpus(tmp_path):
    claims = [claim_replica(tmp_path) for _ in range(3)]
    assert [number for number, _ in claims] == [0, 1, 2]
