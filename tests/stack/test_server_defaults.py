"""`serve --default`: values for what a request leaves unset, such as a Lightning LoRA and its few steps."""

import numpy as np
import pytest

import flowtick
from flowtick.client import defaults
from flowtick.client.request import build
from flowtick.options import Limits
from flowtick.protocol.parameters import keywords
from gateway.admission import admit, with_server_defaults
from tests.stack.test_batch_job import plan, run
from tests.support import forks
from tests.support.checks import LORA, assert_same_bits, refused
from tests.support.families import random_image

LIGHTNING = {"adapter": "fast", "lora_scale": 0.5, "num_inference_steps": 3, "flow_shift": 3.0, "width": 32}


@pytest.fixture(scope="module")
def lightning():
    flags = {"device": "cpu", "threads": 1, "adapter": {"fast": LORA}, "default": LIGHTNING}
    with forks.serve(**flags) as stack, flowtick.Client(stack.address) as client:
        yield client


def test_a_request_takes_the_defaults_and_its_result_says_so(lightning):
    result = lightning.generate("a red circle", seed=0)
    assert result.parameters.items() >= LIGHTNING.items() and not result.warnings
    assert keywords(lightning.capabilities().defaults).items() >= LIGHTNING.items()
    np.testing.assert_allclose(result.sigmas, [1, 6 / 7, 0.6, 0], atol=1e-6)
    assert_same_bits(result, lightning.generate("a red circle", seed=0, **LIGHTNING))


@pytest.mark.parametrize("none", ["", []])
def test_a_request_can_ask_for_no_adapter(lightning, client, none):
    result = lightning.generate("a red circle", seed=0, adapter=none)
    assert result.adapter_version is None
    assert_same_bits(result, client.generate("a red circle", **result.parameters))
    assert_same_bits(result, lightning.generate("a red circle", **result.parameters))
    assert not np.array_equal(result.pixels, lightning.generate("a red circle", seed=0).pixels)


def test_a_batch_counts_the_default_adapter_and_resumes_only_with_the_defaults_that_it_began_with(
    lightning, client, tmp_path
):
    rows = plan(num_inference_steps=None)
    assert run(lightning, tmp_path, rows) == [0, 1]
    with refused("output", "the default num_inference_steps was 3 and is now 50"):
        run(client, tmp_path, rows)
    lightning.load_adapter("fast", LORA, alpha=2)
    with refused("output", "adapters was"):
        run(lightning, tmp_path, rows)


def admitted(client, flags, method="generate", **asked):
    served, _ = with_server_defaults(defaults.read(flags), client.capabilities(), None, Limits())
    result = admit(method, build({"prompt": "a", **asked}), served, None, Limits())
    assert not result.warnings
    return keywords(result.job.request) if "image" not in asked else result.job.request


@pytest.mark.parametrize(
    ("flags", "method", "asked", "expected"),
    [
        (["negative_prompt=[blurry], a=b"], "rollout", {}, {"negative_prompt": "[blurry], a=b", "true_cfg_scale": 4}),
        (["negative_prompt=blurry"], "generate", {"true_cfg_scale": 1}, {"negative_prompt": None}),
        (["negative_prompt=blurry"], "generate", {"negative_prompt_ids": [9]}, {"negative_prompt": None}),
        (["sigmas=[1, 0.5]"], "generate", {}, {"num_inference_steps": 2, "sigmas": [1, 0.5]}),
        (["sigmas=[1, 0.5]"], "generate", {"num_inference_steps": 3}, {"sigmas": None}),
        (["num-inference-steps=8"], "generate", {"sigmas": [1.0]}, {"num_inference_steps": 1}),
        (["seed=7"], "generate", {}, {"seeds": [7]}),
        (["seed=7"], "generate", {"seeds": [1]}, {"seeds": [1]}),
        (["sde_window_size=2"], "rollout", {}, {"sde_window_size": 2, "sde_window_range": [0, 5]}),
        (["sde_window_size=2"], "rollout", {"sde_steps": [1]}, {"sde_window_size": None}),
        (["sde_window_size=2"], "generate", {}, {"sde_window_size": None}),
        (["sde_steps=[1, 2]", "sde_branches=[2, 3]"], "rollout", {}, {"num_outputs_per_prompt": 6}),
        (['adapter=["a", "b"]', "lora_scale=[1, 2]"], "generate", {}, {"adapter": ["a", "b"], "lora_scale": [1, 2]}),
        (['adapter=["a", "b"]', "lora_scale=[1, 2]"], "generate", {"adapter": "c"}, {"adapter": "c", "lora_scale": 1}),
        (["adapter=a"], "generate", {"lora_scale": 2}, {"adapter": "a", "lora_scale": 2}),
        (["adapter=a"], "generate", {"adapter": ["b", "c"]}, {"adapter": ["b", "c"], "lora_scale": None}),
        (["strength=0.3", "cfg_normalize=False"], "generate", {}, {"strength": None, "cfg_normalize": False}),
    ],
)
def test_a_default_gives_way_to_whatever_a_request_says_of_the_same_thing(client, flags, method, asked, expected):
    found = admitted(client, flags, method, **asked)
    assert {name: found.get(name) for name in expected} == expected
    again = [flag.removeprefix("--default=") for flag in defaults.as_flags(defaults.read(flags))]
    assert defaults.read(again) == defaults.read(flags)


def test_a_default_size_is_the_area_of_img2img(client):
    request = admitted(client, ["height=128", "width=128", "strength=0.3"], image=random_image(40, 10))
    assert (request.width, request.height, request.strength) == (256, 64, 0.3)


@pytest.mark.parametrize(
    ("default", "message"),
    [
        (["steps"], "NAME=VALUE"),
        (["num_steps=8"], "did you mean"),
        (["width=wide"], "whole numbers"),
        (["width=16", "width=32"], "twice"),
        ({"prompt": "a"}, "one request"),
        ({"stop_step": 2}, "one request"),
    ],
)
def test_a_bad_default_is_refused_before_anything_starts(default, message):
    with refused("default", message):
        flowtick.serve(default=default)


@pytest.mark.parametrize("flag", ["guidance_scale=3", "width=1000", "sde_type=ode", "think=true", "sigmas=[0.5, 1]"])
def test_a_default_that_the_model_does_not_take_is_refused_by_name(client, flag):
    with pytest.raises(flowtick.Error, match=f"^default: {flag.partition('=')[0]}: "):
        admitted(client, [flag])


@pytest.mark.slow
def test_such_a_default_stops_the_start():
    with pytest.raises(flowtick.Error, match="default: guidance_scale: is not supported"):
        flowtick.serve(device="cpu", threads=1, default={"guidance_scale": 3})
