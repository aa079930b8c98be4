"""Clients that we did not write: grpcurl with reflection alone, and Node with the .proto files alone."""

import base64
import json
import subprocess

import numpy as np
import pytest
from PIL import Image

from flowtick.media import png
from tests.support.services import ROOT, program


@pytest.mark.slow
def test_grpcurl_fetches_a_png_through_reflection(stack, client, tmp_path):
    def grpcurl(*arguments):
        return subprocess.run(
            [program("grpcurl"), "-plaintext", *arguments], cwd=tmp_path, capture_output=True, text=True
        )

    request = {"prompt": "a red circle", "seed": 0, "num_inference_steps": 6}
    printed = grpcurl("-d", json.dumps(request), stack.address, "flowtick.v1.Gateway/Generate").stdout
    events = json.loads("[" + printed.replace("\n}\n{", "\n},{") + "]")
    file = b"".join(base64.b64decode(event["image"]["png"]) for event in events if "image" in event)
    np.testing.assert_array_equal(png.decode(file), client.generate(**request).pixels[0])
    assert "SERVING" in grpcurl(stack.address, "grpc.health.v1.Health/Check").stdout
    refusal = grpcurl("-d", '{"prompt": "a", "width": 1000}', stack.address, "flowtick.v1.Gateway/Generate").stderr
    assert "InvalidArgument" in refusal and '"field": "width"' in refusal


@pytest.mark.slow
def test_node_makes_a_rollout_from_the_protos(stack, client, tmp_path):
    command = [program("node"), ROOT / "tests/node/client.js", ROOT / "protos", stack.address, tmp_path / "out.png"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    expected = client.rollout("a red circle", seed=0, num_inference_steps=6)
    assert json.loads(printed) == expected.all_log_probs[0].tolist()
    np.testing.assert_array_equal(Image.open(tmp_path / "out.png"), expected.pixels[0])
