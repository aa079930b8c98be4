"""One denoiser on several devices, or on a small one, gives the bits of one large device. Gloo stands in for NCCL."""

import contextlib
import os
import signal

import numpy as np
import psutil
import pytest
import torch

import flowtick
from flowtick import training
from flowtick.launcher import ray
from tests.support import forks, layouts, ranks, services
from tests.support.checks import LORA, assert_same_bits, denoising, eventually, refused, stages
from tests.support.families import FAMILIES, Served
from tests.support.local import Local
from tests.support.sensenova_cases import MODEL as SENSENOVA
from tests.support.trainer import requests

BF16 = torch.bfloat16
REQUEST = {"prompt": "a red circle", "negative_prompt": "", "seed": 0, "num_inference_steps": 30, "adapter": "a"}


@pytest.mark.slow
@pytest.mark.parametrize("quantization", [(), ("int8",)], ids=["floats", "int8"])
def test_each_layout_gives_every_family_one_devices_bits_and_sharding_halves_the_weights(quantization, tmp_path):
    first, second = ranks.run("tests.support.layouts", tmp_path, *quantization)
    for name in layouts.NAMES:
        assert len(first[name]) == (2 if FAMILIES[name].pipeline else 4)
        for layout, found in first[name].items():
            assert found["differing"] == 0, (name, layout)
            assert found["share"] + second[name][layout]["share"] == pytest.approx(1 if "sharded" in layout else 2)
            assert found["share"] < 0.55 or "sharded" not in layout


# Four ranks are slow to start, so these stand for the rest: two experts, input images, and no architecture of ours.
@pytest.mark.slow
@pytest.mark.parametrize("name", ["wan 2.2 a14b", "qwen_image_layered", "a user's own"])
def test_through_a_gateway_all_layouts_at_once_give_those_bits_and_a_drift_of_zero(name, tmp_path):
    served = Served(FAMILIES[name], tmp_path / "model")
    policy = served.policy(BF16)
    asked = [one | {"seed": 0, "adapter": "policy"} for rank in (0, 1) for one in requests(served.family, rank)]
    layout = {"sequence_parallel": 1 if served.family.pipeline else 2, "cfg_parallel": True, "shard_weights": True}
    flags = {
        "pipeline": served.family.pipeline,
        "dtype": "bfloat16",
        "device": "cpu",
        "threads": torch.get_num_threads(),
    }
    with forks.serve(served.folder, **flags, **layout) as stack, flowtick.Client(stack.address) as client:
        training.push(client, policy)
        results = dict(client.rollout_many(asked))
    local = served.serve(BF16)
    local.load_adapter("policy", policy)
    for index, request in enumerate(asked):
        expected = local.rollout(**request)
        for tensor in ("all_latents", "all_log_probs", "pixels"):
            np.testing.assert_array_equal(results[index].tensors[tensor], expected.tensors[tensor])
        assert training.drift(policy, results[index]) == 0


@pytest.mark.parametrize(
    ("name", "quantization"), [*((name, None) for name in layouts.NAMES), ("wan 2.2 a14b", "int8")]
)
def test_offloading_gives_the_same_bits(name, quantization, tmp_path):
    served = Served(FAMILIES[name], tmp_path / "model")
    request = served.guided | {"num_inference_steps": 4, "seed": 0, "adapter": "a"}
    policy = served.policy(BF16)
    results = []
    for offload in (False, True):
        local = served.serve(BF16, offload=offload, quantization=quantization)
        local.load_adapter("a", policy)
        results.append(local.rollout(**request))
    assert_same_bits(*results)


@pytest.fixture(scope="module")
def split():
    flags = {"device": "cpu", "threads": 1, "pipeline": "tests.support.faulty:Faulty"}
    flags |= {"sequence_parallel": 2, "shard_weights": True}
    with forks.serve(**flags) as stack, flowtick.Client(stack.address) as client:
        client.load_adapter("a", LORA)
        yield client


@pytest.mark.slow
def test_adapters_updates_sleep_and_cancelling_work_as_on_one_device(split):
    local = Local("demo")
    local.load_adapter("a", LORA)
    with denoising(split.stream(**REQUEST, extra_args={"fault": "slow"}, noise_level=0.7)):
        assert_same_bits(split.rollout(**REQUEST, priority=-1), local.rollout(**REQUEST))
    with pytest.raises(flowtick.Error, match="a fault in a step"):
        split.rollout(**REQUEST, extra_args={"fault": "raise"})
    stronger = {name: 2 * factor for name, factor in LORA.items()}
    update = {"transformer_blocks.0.attn.to_q.weight": torch.eye(96), "proj_out.bias": torch.ones(64)}
    split.sleep()
    for side in (split, local):
        side.load_adapter("a", stronger)
        side.update_weights(update)
    split.wake()
    split.rollout(**REQUEST, extra_args={"fault": "move"})
    assert_same_bits(split.rollout(**REQUEST), local.rollout(**REQUEST))


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "number"), [(1, signal.SIGKILL), (1, signal.SIGSTOP), (0, signal.SIGKILL)])
def test_a_rank_that_dies_or_hangs_in_mid_step_restarts_the_replica_and_the_caller_gets_one_run(split, victim, number):
    request = REQUEST | {"height": 256, "width": 256, "num_outputs_per_prompt": 2, "sde_window_size": 2}
    expected = split.rollout(**request)
    (denoiser,) = stages(split, "denoiser")
    processes = [psutil.Process(denoiser.pid), *psutil.Process(denoiser.pid).children()]
    assert len(processes) == 2
    assert {one.laddr.ip for one in processes[1].net_connections()} == {"127.0.0.1"}
    stream = denoising(split.stream(**request))
    processes[victim].send_signal(number)
    assert_same_bits(stream.result(), expected)
    assert stages(split, "denoiser")[0].pid != denoiser.pid
    eventually(lambda: services.gone([process.pid for process in processes]))


@pytest.mark.slow
def test_a_rank_that_freezes_while_it_starts_is_replaced_and_none_outlives_the_stack():
    def freeze_next_follower():
        os.kill(eventually(lambda: denoisers_followers(known))[0].pid, signal.SIGSTOP)

    def denoisers_followers(others):
        found = []
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if child not in others and "denoise_svc.ranks.follower" in child.cmdline():
                    found.append(child)
        others += found
        return found

    known = []
    denoisers_followers(known)
    earlier = len(known)
    request = {"prompt": "a red circle", "seed": 0, "num_inference_steps": 2}
    flags = {"device": "cpu", "threads": 1, "cfg_parallel": True, "replica_wait": 120}
    with flowtick.serve(**flags) as stack, flowtick.Client(stack.address) as client:
        expected = client.generate(**request)
        denoisers_followers(known)[0].kill()
        freeze_next_follower()
        assert_same_bits(client.generate(**request), expected)
        denoisers_followers(known)[0].kill()
        freeze_next_follower()
    assert len(known) == earlier + 4
    eventually(lambda: services.gone([follower.pid for follower in known[earlier:]]))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"cfg_parallel": True}, {"sequence_parallel": 2}], ids=str)
def test_a_rank_that_is_short_of_memory_makes_the_ticks_smaller_and_ends_nothing(layout):
    request = {"prompt": "a red circle", "negative_prompt": "", "seed": 0, "num_inference_steps": 3}
    request["num_outputs_per_prompt"] = 8
    flags = {"device": "cpu", "threads": 1, "pipeline": "tests.support.cramped:Cramped"}
    with forks.serve(**flags, **layout) as stack, flowtick.Client(stack.address) as client:
        (before,) = stages(client, "denoiser")
        result = client.rollout(**request)
        (after,) = stages(client, "denoiser")
    assert after.pid == before.pid and after.counters["out_of_memory_total"] > 0
    np.testing.assert_array_equal(result.all_latents, Local("demo").rollout(**request).all_latents)


def test_a_layout_that_cannot_work_is_refused_at_start_up():
    with refused("sequence_parallel", r"5 does not divide the model's \d+ heads; use one of 1, 2"):
        Local("demo", sequence_parallel=5)
    for flags in ({"cfg_parallel": True}, {"offload": True}):
        with refused(*flags, "leave it out"):
            Local(SENSENOVA, **flags)
    with refused("shard_weights", "--sequence-parallel"):
        flowtick.serve(shard_weights=True)
    with refused("offload", "--shard-weights"):
        flowtick.serve(offload=True, shard_weights=True, cfg_parallel=True)
    with refused("sequence_parallel", "other bits"):
        forks.serve(device="cpu", eager=True, sequence_parallel=2)


def test_on_ray_a_denoisers_gpus_are_on_one_node():
    assert ray.assign([0.5, 4, 4], {"a": 5, "b": 4}) == ["a", "a", "b"]
    with refused("denoisers", r"up to 4 of them on one node, and the cluster has 3 \+ 3"):
        ray.assign([0.5, 4], {"a": 3, "b": 3})
