"""KV caches between requests, between stacks, and from preparers to denoisers."""

import dataclasses
import os
import signal
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file

import flowtick
from flowtick.options import MIB
from tests.support import faulty_sensenova as faulty
from tests.support import forks
from tests.support.checks import assert_same_bits, eventually, grey_levels_apart, refused, stages, wait_until_idle
from tests.support.sensenova_cases import CASES, MODEL, NINE
from tests.support.services import COMMAND

PLAIN = CASES["plain"].keywords
THINK = CASES["think_closed"].keywords | {"temperature": 0.9, "max_tokens": 8}
ENDLESS = THINK | {"seed": faulty.ENDLESS, "max_tokens": 16000}
# A thought that lasts long enough for something to happen during it.
LONG = ENDLESS | {"max_tokens": 500}
PROMPT = ("prompt", "image", "think", "max_tokens", "temperature")
QUEUE_BYTES = 96 * MIB
LAYER = "language_model.model.layers.0.self_attn.k_proj"


def serve(**flags):
    return forks.serve(MODEL, pipeline="tests.support.faulty_sensenova:Pipeline", device="cpu", threads=1, **flags)


@pytest.fixture(scope="module")
def whole():
    with serve() as stack, flowtick.Client(stack.address) as client:
        yield client


@pytest.fixture(scope="module")
def split():
    with (
        serve(preparers=1, max_queue_bytes=QUEUE_BYTES) as stack,
        flowtick.Client(stack.address, queue_wait=0) as client,
    ):
        yield client


def image_fields(keywords):
    return {name: value for name, value in keywords.items() if name not in PROMPT}


def lora(seed):
    random = torch.Generator().manual_seed(seed)
    shapes = {"A": (2, 64), "B": (32, 2)}
    return {f"{LAYER}.lora_{name}.weight": torch.randn(shape, generator=random) for name, shape in shapes.items()}


def stage(client, role):
    return stages(client, role)[0]


def until_thinking(stream):
    next(event for event in stream if event.kind == "text")


@pytest.mark.parametrize(
    "keywords", [PLAIN, THINK, CASES["edit_three_branches"].keywords], ids=["plain", "think", "edit"]
)
def test_two_halves_on_two_stacks_equal_the_whole(whole, split, keywords, tmp_path):
    keywords = keywords | {"output_type": "latent"}
    expected, first = whole.generate(**keywords), whole.generate(**keywords, return_kv=True)
    assert (first.text, first.finish_reason, first.latents) == (expected.text, expected.finish_reason, None)
    first.save(tmp_path / "cache.safetensors")
    cache = flowtick.load(tmp_path / "cache.safetensors").past_key_values
    second = split.generate(**image_fields(keywords), past_key_values=cache)
    assert np.array_equal(second.latents, expected.latents) and not second.warnings
    rollout = split.rollout(**image_fields(keywords), past_key_values=cache)
    assert np.array_equal(rollout.all_log_probs, whole.rollout(**keywords).all_log_probs)


def test_the_command_hands_a_cache_over_in_a_file(whole, tmp_path):
    flags = [*COMMAND, "generate", "--server", whole.address, "--height=32", "--width=32", "--seed=1"]
    for own in (["a sign", "--return-kv", "-o", "kv.safetensors"], ["--past-key-values=kv.safetensors"]):
        subprocess.run([*flags, *own], cwd=tmp_path, check=True)
    expected = whole.generate("a sign", height=32, width=32, seed=1)
    assert np.array_equal(flowtick.Result(png=[(tmp_path / "out.png").read_bytes()]).pixels, expected.pixels)


def test_a_cache_that_holds_the_sampled_fingerprint_of_the_first_release_is_taken(whole):
    cache = flowtick.load(MODEL.parents[1] / "sampled_fingerprints/kv_cache.safetensors").past_key_values
    keywords = {"true_cfg_scale": 1, "height": 32, "width": 32, "seed": 0, "num_inference_steps": 2}
    assert (
        grey_levels_apart(
            whole.generate(past_key_values=cache, **keywords).pixels, whole.generate("a", **keywords).pixels
        )
        <= 1
    )


def test_a_prompt_beside_a_cache_earns_a_warning(whole):
    cache = whole.generate(**THINK, return_kv=True).past_key_values
    result = whole.generate(**THINK | {"prompt": "another"}, past_key_values=cache)
    assert "prompt" in result.warnings[0] and np.array_equal(result.pixels, whole.generate(**THINK).pixels)


def test_a_cache_that_does_not_fit_is_refused_by_name(whole, client):
    cache = whole.generate(**PLAIN, return_kv=True).past_key_values
    tensor, metadata = cache.tensor, cache.metadata
    for changes, cause in [
        ({"tensor": tensor[:1]}, "shape"),
        ({"tensor": tensor[..., 1:, :]}, "shape"),
        ({"tensor": tensor.astype(np.float16)}, "dtype"),
        ({"tensor": tensor * np.nan}, "NaN"),
        ({"metadata": metadata | {"fingerprint": "0" * 16}}, "another model"),
        ({"metadata": metadata | {"branches": metadata["branches"][::-1]}}, "branches"),
        ({"metadata": metadata | {"ropes": 3}}, "metadata"),
    ]:
        with refused("past_key_values", cause):
            whole.generate(**image_fields(PLAIN), past_key_values=dataclasses.replace(cache, **changes))
    unguided = whole.generate(**PLAIN, true_cfg_scale=1, return_kv=True).past_key_values
    with refused("past_key_values", "true_cfg_scale"):
        whole.generate(**image_fields(PLAIN), past_key_values=unguided)
    with refused("past_key_values", "return_kv"):
        whole.generate(**image_fields(PLAIN), past_key_values=tensor)
    with refused("past_key_values", "not supported"):
        client.generate(past_key_values=cache)
    with refused("return_kv"):
        whole.generate("a", modalities=["text"], return_kv=True)


def test_a_cache_is_taken_under_the_same_weights_on_any_stack_and_under_no_others(whole, split):
    whole.load_adapter("a", lora(0), alpha=2)
    split.load_adapter("b", lora(0), alpha=2)
    cache = whole.generate(**PLAIN, adapter="a", return_kv=True).past_key_values
    same = image_fields(PLAIN) | {"past_key_values": cache}
    assert np.array_equal(split.generate(**same, adapter="b").pixels, whole.generate(**PLAIN, adapter="a").pixels)
    split.load_adapter("b", lora(1), alpha=2)
    for stack, keywords in [(whole, {}), (whole, {"adapter": "a", "lora_scale": 0.5}), (split, {"adapter": "b"})]:
        with refused("past_key_values", "other weights"):
            stack.generate(**same, **keywords)


def test_with_preparers_every_result_is_the_same(whole, split):
    requests = [case.keywords for case in NINE.values()] + [THINK | {"text_logprobs": True}]
    before = stage(split, "preparer").counters
    for index, result in split.generate_many(requests):
        expected = whole.generate(**requests[index])
        np.testing.assert_equal(result.tensors, expected.tensors)
        for name in ("text", "finish_reason", "warnings", "parameters", "kv_metadata"):
            assert getattr(result, name) == getattr(expected, name)
    assert_same_bits(split.rollout(**THINK), whole.rollout(**THINK))
    after = stage(split, "preparer").counters
    assert after["ticks_total"] > before["ticks_total"] and after["samples_total"] == 0


def test_a_denoiser_spends_no_tick_on_others_thoughts(split):
    with split.stream(**ENDLESS) as thinking:
        until_thinking(thinking)
        before = stage(split, "denoiser").counters["ticks_total"]
        steps = [event for event in split.stream(**PLAIN | {"num_inference_steps": 12}) if event.phase == "denoise"]
        assert [event.tick - before for event in steps] == [event.step for event in steps] and steps[-1].step == 12
        assert stage(split, "preparer").active_requests == 1
    wait_until_idle(split)


def test_a_bad_request_is_refused_before_its_thought(split):
    with refused("extra_args"), split.stream(**ENDLESS, extra_args={"cfg_norm": "loud"}) as stream:
        next(stream)


@pytest.mark.slow
def test_a_request_keeps_its_weights_from_the_preparer_to_the_denoiser(whole, split):
    name = "language_model.model.norm_mot_gen.weight"
    whole.load_adapter("a", lora(0), alpha=2)
    version = split.load_adapter("a", lora(0), alpha=2)
    with split.stream(**LONG, adapter="a") as stream, ThreadPoolExecutor(1) as pool:
        until_thinking(stream)
        split.load_adapter("a", lora(1), alpha=2)
        updating = pool.submit(split.update_weights, {name: torch.ones(64)})
        eventually(lambda: "before it changes its weights" in stage(split, "denoiser").waiting)
        *events, last = stream
        updating.result()
    try:
        assert "restart" not in {event.kind for event in events} and last.result.adapter_version == version
        assert_same_bits(last.result, whole.generate(**LONG, adapter="a"))
    finally:
        split.update_weights({name: load_file(MODEL / "model.safetensors")[name]})


@pytest.mark.slow
@pytest.mark.parametrize("role", ["preparer", "denoiser"])
def test_if_either_side_dies_the_caller_gets_one_whole_run(whole, split, role):
    victim = stage(split, role).pid
    with split.stream(**LONG) as stream:
        until_thinking(stream)
        os.kill(victim, signal.SIGKILL)
        *events, last = stream
    again = events[max(index for index, event in enumerate(events) if event.kind == "restart") :]
    expected = whole.generate(**LONG)
    assert "".join(event.text for event in again if event.kind == "text") == last.result.text == expected.text
    assert_same_bits(last.result, expected)
    wait_until_idle(split)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="measures a process as Linux does")
def test_a_burst_of_long_prompts_keeps_the_gateway_within_twice_its_queue_bytes(split):
    count = 150
    request = ENDLESS | {"prompt": "red sign " * 2500}  # 4 MiB, once it is encoded
    split.generate(**PLAIN)
    (gateway,) = [child for child in psutil.Process().children() if "--preparer=" in " ".join(child.cmdline())]
    sizes = [gateway.memory_info().rss]
    with ThreadPoolExecutor(count) as threads:
        calls = [threads.submit(split.generate, **request) for _ in range(count)]

        def settled():
            sizes.append(gateway.memory_info().rss)
            return stage(split, "preparer").active_requests + sum(map(Future.done, calls)) == count

        eventually(settled, 60)
        held = split.status().queue_bytes
        split.abort_all()
    errors = [call.exception() for call in calls]
    print(f"the gateway grew by {(max(sizes) - sizes[0]) / MIB:.0f} MiB")
    assert 0.9 * QUEUE_BYTES < held <= QUEUE_BYTES and max(sizes) - sizes[0] < 2 * QUEUE_BYTES
    assert all(error.retry_after or error.code == grpc.StatusCode.ABORTED for error in errors)
    wait_until_idle(split)
    assert split.status().queue_bytes == 0


def test_preparers_are_refused_for_a_model_without_a_cache():
    with pytest.raises(flowtick.Error, match=r"preparers: .*no KV cache"):
        forks.serve(pipeline="examples.custom_pipeline:ColourPipeline", device="cpu", threads=1, preparers=1)
