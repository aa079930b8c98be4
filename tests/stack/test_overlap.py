"""What lets a trainer keep the stack busy: groups that end in order, pinned policies, suspending, and scouting."""

import asyncio
import gc
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest

import flowtick
from flowtick import training
from flowtick.client import backlog
from tests.support import forks
from tests.support.checks import (
    LORA,
    assert_same_bits,
    counter,
    denoising,
    eventually,
    refused,
    stages,
    wait_until_idle,
)

GONE = grpc.StatusCode.FAILED_PRECONDITION
QUICK = {"prompt": "a red circle", "seed": 0, "num_inference_steps": 4}
SLOW = QUICK | {"num_inference_steps": 20, "extra_args": {"fault": "slow"}, "noise_level": 0.7}


def scaled(factor):
    return {name: factor * values for name, values in LORA.items()}


@pytest.fixture
def own(running, bare_stages):
    """A client of a gateway with no history."""
    return running.client(running.gateway(bare_stages))


def test_groups_finish_in_order_and_a_small_newcomer_does_not_wait_for_them(own):
    group = QUICK | {
        "height": 128,
        "width": 128,
        "num_outputs_per_prompt": 16,
        "negative_prompt": "",
        "noise_level": 0.7,
    }
    streams = []
    for seed in range(12):
        streams.append(own.stream(**group | {"seed": seed, "extra_args": {"fault": "slow"}}))
        next(streams[-1])
    queued, first, *_ = (event.tick for event in own.stream(**QUICK) if event.phase)
    ends = [max(event.tick for event in stream if event.phase) for stream in streams]
    assert first <= queued + 2 and ends == sorted(ends)
    assert len(set(ends)) == len(ends) and ends[-1] - ends[0] >= 2 * len(ends)


@pytest.mark.parametrize("most_unread", [backlog.MOST_UNREAD_BYTES, 0])
def test_a_list_runs_before_it_is_read_until_its_results_hold_too_much(own, monkeypatch, most_unread):
    monkeypatch.setattr(backlog, "MOST_UNREAD_BYTES", most_unread)
    before = counter(own, "denoiser", "samples_total")
    finished = own.rollout_many([{"seed": seed} for seed in range(9)], 2, **QUICK)
    expected = 4 * (9 if most_unread else 2)
    eventually(lambda: counter(own, "denoiser", "samples_total") - before >= expected)
    wait_until_idle(own)
    assert counter(own, "denoiser", "samples_total") - before == expected
    assert [result.seeds for _, result in sorted(finished)] == [[seed] for seed in range(9)]


def test_another_iterable_starts_at_once_and_is_read_on_the_callers_thread_alone(own):
    readers = []

    def endless():
        while True:
            readers.append(threading.current_thread())
            yield {}

    finished = own.rollout_many(endless(), 3, **QUICK)
    assert len(readers) == 3
    for _ in range(5):
        next(finished)
    finished.close()
    assert len(readers) <= 8 and set(readers) == {threading.current_thread()}


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_requests_that_are_never_read_are_cancelled_by_both_clients(own, ending):
    long = SLOW | {"num_inference_steps": 2000}

    async def main():
        async with flowtick.AsyncClient(own.address) as client:
            held = [own.rollout_many([{}] * 9, 2, **long), client.rollout_many([{}] * 9, 2, **long)]
            await asyncio.to_thread(eventually, lambda: own.status().active_requests == 4)
            if ending == "close":
                held[0].close()
                await held[1].aclose()
            else:
                held.clear()
                gc.collect()
            await asyncio.to_thread(wait_until_idle, own)

    asyncio.run(main())


def test_an_asynchronous_list_runs_before_it_is_read(own):
    before = counter(own, "denoiser", "samples_total")

    async def main():
        async with flowtick.AsyncClient(own.address) as client:
            finished = client.rollout_many([{}, {"height": 7}, {}, {}, {}], 2, **QUICK)
            await asyncio.to_thread(eventually, lambda: counter(own, "denoiser", "samples_total") - before == 16)
            return {index: type(outcome) async for index, outcome in finished}

    assert asyncio.run(main()) == dict.fromkeys(range(5), flowtick.Result) | {1: flowtick.Error}


def test_a_pinned_version_outlives_one_replacement_and_a_restart_and_is_then_refused(running, bare_stages, tmp_path):
    gateway = running.gateway(bare_stages, f"--state-dir={tmp_path}")
    client = running.client(gateway)
    first = client.load_adapter("a", LORA)
    expected = client.rollout(**QUICK, adapter="a")
    second = client.load_adapter("a", scaled(2))
    gateway.stop()
    client = running.client(running.gateway(bare_stages, f"--state-dir={tmp_path}"))
    pinned, newest = (client.rollout(**QUICK, adapter="a", adapter_version=version) for version in (first, None))
    assert_same_bits(pinned, expected)
    assert not np.array_equal(newest.all_latents, pinned.all_latents)
    assert training.collate([pinned, newest]).adapter_version.unique().tolist() == [first, second]
    assert list(client.status().adapter_details[0].kept_versions) == [first]

    in_flight = denoising(client.stream(**SLOW, adapter="a", adapter_version=first))
    third = client.load_adapter("a", scaled(3))
    mixed = [{"adapter_version": version} for version in (first, second, third, third + 1)]
    gone, *served, unborn = (outcome for _, outcome in sorted(client.rollout_many(mixed, **QUICK, adapter="a")))
    assert [result.adapter_version for result in (in_flight.result(), *served)] == [first, second, third]
    assert (gone.code, gone.field, unborn.code) == (GONE, "adapter_version", GONE)
    assert f"no version {first}, only {second}, {third}" in str(gone) and "--keep-versions" in str(gone)

    other = client.load_adapter("b", LORA)
    both = client.rollout(**QUICK, adapter=["a", "b"], adapter_version=[second, other])
    assert both.adapter_version == [second, other]
    for wrong in ({}, {"adapter": ["a", "b"]}):
        with refused("adapter_version", "`adapter`"):
            client.rollout(**QUICK, **wrong, adapter_version=second)
    for name in "ab":
        client.unload_adapter(name)
    assert not list(tmp_path.glob("updates/*"))


@pytest.mark.parametrize(("flags", "kept"), [([0, 9], []), ([3, 9], [2, 3, 4]), ([3, 3], [3, 4]), ([3, 1], [])])
def test_the_newest_versions_are_kept_within_both_limits(running, bare_stages, flags, kept):
    size = sum(values.nbytes for values in LORA.values())
    limits = f"--keep-versions={flags[0]}", f"--max-adapter-bytes={flags[1] * size}"
    client = running.client(running.gateway(bare_stages, *limits))
    for number in range(5):
        client.load_adapter("a", scaled(number))
    assert list(client.status().adapter_details[0].kept_versions) == kept


def test_suspended_requests_go_on_with_their_bits_and_their_adapter_and_base_weights_wait_for_them(own):
    version = own.load_adapter("a", LORA)
    requests = [SLOW | {"seed": seed, "adapter": "a", "prompt": f"a circle {seed}"} for seed in range(6)]
    expected = dict(own.rollout_many(requests, extra_args={"fault": ""}))
    begun = denoising(own.stream(**requests[0]))
    others = own.rollout_many([*requests[1:], requests[0] | {"tag": "unwanted"}])
    eventually(lambda: own.status().active_requests == 7)
    own.sleep(suspend=True)
    steps = counter(own, "denoiser", "samples_total")
    for factor in (2, 3):
        own.load_adapter("a", scaled(factor))
    with refused("weights", "7 suspended requests.*wake", GONE):
        own.update_weights({"proj_out.bias": np.ones(64, np.float32)})
    with pytest.raises(flowtick.Error, match="asleep"):
        own.rollout(**QUICK)
    own.sleep()
    assert own.abort_all("unwanted") == 1
    status = own.status()
    assert status.suspended and status.active_requests == 6 and counter(own, "denoiser", "samples_total") == steps
    own.wake()
    *results, aborted = [begun.result(), *(outcome for _, outcome in sorted(others))]
    assert aborted.code == grpc.StatusCode.ABORTED and not own.status().suspended
    for index, result in enumerate(results):
        assert_same_bits(result, expected[index])
        assert result.adapter_version == version


def test_a_base_update_is_taken_once_no_request_is_suspended_and_one_after_wake_lets_them_finish(own):
    update = {"proj_out.bias": np.ones(64, np.float32)}
    expected = own.rollout(**SLOW)
    with ThreadPoolExecutor() as threads:
        reading = threads.submit(denoising(own.stream(**SLOW)).result)
        own.sleep(suspend=True)
        own.wake()
        version = own.update_weights(update)
        assert_same_bits(reading.result(), expected)
    stream = denoising(own.stream(**SLOW))
    own.sleep(suspend=True)
    own.abort_all()
    assert own.update_weights({"proj_out.bias": 2 * update["proj_out.bias"]}) == version + 1
    own.wake()
    stream.close()
    assert own.rollout(**QUICK).weights_version == version + 1


@pytest.mark.slow
def test_a_denoiser_that_dies_while_suspended_loses_no_request():
    flags = {"device": "cpu", "threads": 1, "pipeline": "tests.support.faulty:Faulty"}
    with forks.serve(**flags) as stack, flowtick.Client(stack.address) as client:
        expected = client.rollout(**SLOW)
        stream = denoising(client.stream(**SLOW))
        client.sleep(suspend=True)
        (denoiser,) = stages(client, "denoiser")
        psutil.Process(denoiser.pid).kill()
        client.wake()
        assert_same_bits(stream.result(), expected)


def brightness(result):
    return result.pixels.mean((1, 2, 3))


def test_scouting_rolls_out_the_best_and_the_worst_seeds_as_they_were_drafted(client):
    asked = {"prompt": "a red circle", "seed": 3, "num_inference_steps": 8, "sde_window_size": 2}
    everything = client.rollout(**asked, num_outputs_per_prompt=12)
    ranked = np.argsort(brightness(everything))
    chosen = sorted([*ranked[:2], *ranked[-2:]])
    kept = client.scout(**asked, score=brightness, candidates=12, keep=4)
    assert 0 not in chosen and kept.seeds == [everything.seeds[index] for index in chosen]
    np.testing.assert_array_equal(kept.all_latents, everything.all_latents[chosen])

    async def score(drafts):
        assert len(drafts.sigmas) == 4
        return -drafts.torch()["pixels"].float().mean((1, 2, 3))

    async def main():
        async with flowtick.AsyncClient(client.address) as connected:
            return await connected.scout(**asked, score=score, candidates=12, keep=2, draft={"num_inference_steps": 3})

    drafts = client.rollout(**asked | {"num_inference_steps": 3}, num_outputs_per_prompt=12)
    result = asyncio.run(main())
    assert set(result.seeds) == {drafts.seeds[pick(brightness(drafts))] for pick in (np.argmin, np.argmax)}
    assert len(result.sigmas) == 9


def test_drafts_may_use_the_previous_version(own):
    versions = [own.load_adapter("a", scaled(factor)) for factor in (1, 2)]
    seen = []

    def score(drafts):
        seen.append(drafts.adapter_version)
        return brightness(drafts)

    kept = own.scout(**QUICK, adapter="a", score=score, candidates=4, keep=2, draft={"adapter_version": versions[0]})
    assert [*seen, kept.adapter_version] == versions


def test_a_bad_score_or_setting_is_named_and_harms_no_other_request(own):
    other = denoising(own.stream(**SLOW))
    good = {**QUICK, "score": brightness, "candidates": 4, "keep": 2}
    with pytest.raises(ZeroDivisionError):
        own.scout(**good | {"score": lambda _: 1 / 0})
    for field, match, wrong in (
        ("score", "NaN for draft 2", {"score": lambda _: [0, 1, math.nan, 3]}),
        ("score", "3 numbers", {"score": lambda _: [0, 1, 2]}),
        ("score", "one number for each", {"score": lambda drafts: drafts.pixels}),
        ("score", "one number for each", {"score": lambda _: None}),
        ("keep", "even", {"keep": 3}),
        ("candidates", "at least", {"keep": 6}),
        ("share_initial_noise", "leave it out", {"share_initial_noise": True}),
        ("sde_steps", "for the drafts", {"sde_steps": [2], "draft": {"num_inference_steps": 2}}),
    ):
        with refused(field, match):
            own.scout(**good | wrong)
    assert_same_bits(other.result(), own.rollout(**SLOW))
