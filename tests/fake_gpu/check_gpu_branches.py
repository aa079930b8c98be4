"""The code that only a GPU reaches, on the fake one."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
from diffusers import QwenImageTransformer2DModel
from torch._dynamo.utils import counters

import flowtick
from denoise_svc.budgets import Budgets
from flowtick import training
from flowtick.checkpoint import DEMO
from flowtick.device.placement import Placement
from flowtick.nn import kernels, numerics, offloading
from flowtick.nn.architecture import Architecture
from flowtick.nn.kernels.attention import LONG_SEQUENCE
from flowtick.options import DenoiserOptions, ModelOptions
from tests.support import fake_gpu
from tests.support.checks import LORA, assert_same_bits, refused
from tests.support.driver import Driver
from tests.support.fake_gpu import DEVICE
from tests.support.families import FAMILIES, Served, random_image
from tests.support.local import Local
from tests.support.sensenova_cases import CASES, MODEL

BF16 = torch.bfloat16
WINDOW = {"num_inference_steps": 3, "sde_steps": [0, 1], "seed": 0}
# A tick ends with one check for NaN, and so does a request, whose result is then copied out.
MAY_WAIT = {"_finite", "require_finite", "wait"}
LONGER = "a large yellow triangle near the top edge"


@pytest.fixture(scope="module", params=[name for name, family in FAMILIES.items() if not family.variant])
def served(request, tmp_path_factory):
    return Served(FAMILIES[request.param], tmp_path_factory.mktemp("family") / "model")


@pytest.fixture
def probed():
    """Kernels that are chosen and probed anew, and that no later test gets."""
    caches = kernels.choose, numerics._kernels_digest
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def warnings_in(caplog):
    return [record.message for record in caplog.records if (record.name, record.levelname) == ("flowtick", "WARNING")]


@contextlib.contextmanager
def nothing_waits_or_builds(gpu):
    gpu.waits.clear()
    built = set(gpu.built)
    yield
    waits = {place for function, place in gpu.waits if function not in MAY_WAIT}
    assert (waits, gpu.built - built, counters["frames"]["total"]) == (set(), set(), 0)


def test_the_fake_refuses_mixed_devices_and_sees_waits(gpu):
    x = torch.ones(3, device=DEVICE)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    for wait in (x.cpu, x.tolist, x.sum().item, lambda: x[x > 0], lambda: torch.ones(3).to(DEVICE)):
        with pytest.raises(AssertionError), nothing_waits_or_builds(gpu):
            wait()


def test_after_the_warm_up_no_step_waits_or_builds_and_the_trainer_gets_the_same_bits(served, gpu):
    kernels.choose.cache_clear()
    gpu.built.clear()
    local, policy = served.serve(BF16, device=DEVICE), served.policy(BF16)
    assert local.capabilities.numerics.kernels == "triton"
    assert served.family.pipeline or local.denoiser.rank.bound.architecture
    local.load_adapter("a", policy)
    side = local.capabilities.size_multiple
    other_shape = {"width": 5 * side} if "width" in served.plain else {"image": random_image(70, 26)}
    requests = [
        served.guided | WINDOW | {"adapter": "a", "num_outputs_per_prompt": 2},
        served.plain | WINDOW | {"adapter": "a", "prompt": LONGER},
        served.guided | WINDOW | other_shape | {"adapter": "a", "lora_scale": 0.5},
        served.plain | WINDOW,
    ]
    built = set(gpu.built)
    local.tick([local.start("rollout", **requests[1])])  # an adapter's first step probes the shapes of its factors
    assert gpu.built == built
    started = [local.start("rollout", **request) for request in requests]
    with nothing_waits_or_builds(gpu):
        local.ticker.finish([one.state for one in started])
    results = local.finish(started)
    assert_same_bits(results[1], local.rollout(**requests[1]))

    batch = training.collate(results[:2])
    with refused("batch", "computed on cuda, and the model is on cpu"):
        training.drift(policy, batch)
    assert training.drift(policy.to(DEVICE).requires_grad_(False), batch) == 0
    on_cpu = served.serve(BF16)
    on_cpu.load_adapter("a", policy.cpu())
    assert np.abs(on_cpu.rollout(**requests[0]).all_latents - results[0].all_latents).mean() < 0.02


def test_prompts_of_any_lengths_and_images_of_any_sizes_share_one_pass(served):
    if served.family.pipeline:
        pytest.skip("a user's own model takes one sample at a time")
    local = served.serve(BF16, device=DEVICE)
    other_shape = (
        {"height": 2 * served.plain["height"]} if "height" in served.plain else {"image": random_image(70, 26)}
    )
    requests = served.guided, served.plain | {"prompt": LONGER, "max_sequence_length": 200} | other_shape
    started = [local.start("rollout", **request | WINDOW) for request in requests]
    with mock.patch.object(Architecture, "run", autospec=True, side_effect=Architecture.run) as run:
        local.tick(started)
    assert run.call_count == 1 and len(run.call_args.args[0].samples) > 1


def test_long_sequences_go_to_cudnn_on_plans_that_the_warm_up_built(gpu, monkeypatch):
    monkeypatch.setattr("denoise_svc.sampler.pipeline._PLANNED_SIZES", 256)
    local = Local("demo", BF16, device=DEVICE)
    assert local.capabilities.numerics.attention == "cudnn"
    long = {"prompt": "a red circle", "height": 1024, "width": LONG_SEQUENCE // 4, "output_type": "latent"}
    quick = WINDOW | {"num_inference_steps": 2, "sde_steps": [0]}
    requests = [long | quick, long | quick | {"prompt": LONGER}, {"prompt": "a"} | quick]
    started = [local.start("rollout", **request) for request in requests]
    with nothing_waits_or_builds(gpu):
        local.ticker.finish([one.state for one in started])
    assert_same_bits(local.finish(started)[2], local.rollout(**requests[2]))


@pytest.mark.parametrize("exact", [True, False])
def test_a_matmul_that_varies_with_its_rows_is_given_a_fixed_number(gpu, monkeypatch, caplog, probed, exact):
    monkeypatch.setattr(gpu, "splitting_shapes", {(96, 96)})
    local = Local("demo", BF16, device=DEVICE, exact=exact)
    request = {"prompt": "a red circle", **WINDOW}
    crowd = local.finish([local.start("rollout", **request, num_outputs_per_prompt=count) for count in (1, 8)])
    assert np.array_equal(crowd[0].all_latents, local.rollout(**request).all_latents) == exact
    assert torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction_split_k  # as a trainer had it
    fallback = "cuBLAS varies with the batch for weights of 96×96: using calls of 512 rows"
    assert crowd[0].numerics["fallbacks"] == [fallback] * exact == warnings_in(caplog)


def test_attention_that_switches_kernels_by_length_gives_way_to_one_that_does_not(gpu, monkeypatch, caplog, probed):
    monkeypatch.setattr(gpu, "flash_switches_above", 128)
    local = Local("demo", BF16, device=DEVICE)
    numerics = local.capabilities.numerics
    expected = [f"{name} attention varies with the batch: using sdpa" for name in ("cudnn", "flash2")]
    assert (numerics.attention, numerics.fallbacks) == ("sdpa", expected) and warnings_in(caplog) == expected
    named = Local("demo", BF16, device=DEVICE, attention="flash2")
    assert named.capabilities.numerics.fallbacks == [
        "flash2 attention varies with the batch: using a call for each sample"
    ]
    request = {"prompt": "a red circle", **WINDOW}
    for side in (local, named):
        crowd = side.finish([side.start("rollout", **request, width=width) for width in (64, 640)])
        assert_same_bits(crowd[0], side.rollout(**request, width=64))


def test_loading_an_adapter_does_not_use_the_gpu_which_may_be_asleep_or_decoding(gpu, probed):
    local = Local("demo", BF16, device=DEVICE)
    assert local.capabilities.numerics.fallbacks == []
    with mock.patch.object(fake_gpu.OnGpu, "__new__", side_effect=AssertionError):
        local.load_adapter("a", LORA)
    assert not np.array_equal(*(local.rollout("a", **WINDOW, adapter=name).all_latents for name in ("a", None)))


@pytest.mark.parametrize("offload", [False, True])
def test_sleep_empties_the_gpu_and_wake_restores_the_results_with_an_update_made_meanwhile(gpu, offload):
    local = Local("demo", BF16, device=DEVICE, offload_modulation=offload)
    model, placement = local.denoiser.model.parts["transformer"], local.denoiser.placement
    request = {"prompt": "a red circle", **WINDOW}
    before = local.rollout(**request)
    for update in ({"proj_out.bias": torch.ones(64)}, {"proj_out.bias": None}):
        placement.move(local.denoiser.move, asleep=True)
        assert not any(weight.is_cuda for weight in model.parameters())
        local.update_weights(update)
        placement.move(local.denoiser.move, asleep=False)
        for name, weight in model.named_parameters():
            assert weight.is_cuda != (offload and "_mod." in name)
        assert np.array_equal(local.rollout(**request).all_latents, before.all_latents) == (None in update.values())


@pytest.mark.parametrize("placing", [{}, {"offload_modulation": True}, {"offload": True}], ids=str)
def test_in_int8_no_step_waits_and_an_update_in_sleep_needs_no_gpu_and_the_trainer_gets_the_same_bits(gpu, placing):
    local = Local("demo", BF16, device=DEVICE, quantization="int8", **placing)
    assert (local.capabilities.numerics.kernels, local.capabilities.numerics.fallbacks) == ("triton", [])
    model = QwenImageTransformer2DModel.from_pretrained(DEMO / "transformer", dtype=BF16).requires_grad_(False)
    update = {name: weight.mul_(0.9) for name, weight in model.named_parameters() if "blocks.1." in name}
    local.denoiser.placement.move(local.denoiser.move, asleep=True)
    with mock.patch.object(fake_gpu.OnGpu, "__new__", side_effect=AssertionError):
        local.update_weights(update)
    local.denoiser.placement.move(local.denoiser.move, asleep=False)
    started = [local.start("rollout", prompt=LONGER, **WINDOW, width=width) for width in (32, 64)]
    with contextlib.nullcontext() if "offload" in placing else nothing_waits_or_builds(gpu):
        local.ticker.finish([one.state for one in started])
    result, _ = local.finish(started)
    assert (
        training.drift(torch.nn.Module.to(model, DEVICE), result)
        == 0
        == training.drift(training.quantize(model), result)
    )


def test_a_model_that_fits_only_in_int8_loads_without_its_floats_on_the_gpu(gpu, monkeypatch):
    floats = 2 * on_gpu(Local("demo", BF16, device=DEVICE).denoiser.model.parts["transformer"])
    monkeypatch.setattr(gpu, "free_bytes", int(0.7 * floats))
    with refused("model", "--quantization int8"):
        Local("demo", BF16, device=DEVICE)
    model = Local("demo", BF16, device=DEVICE, quantization="int8").denoiser.model.parts["transformer"]
    assert (
        all(weight.is_cuda for weight in model.parameters())
        and sum(one.nbytes for one in model.parameters()) < 0.6 * floats
    )


def on_gpu(module):
    return sum(weight.numel() for weight in module.parameters() if weight.is_cuda)


def test_offloading_keeps_two_blocks_at_most_on_the_gpu_and_gives_the_same_bits(served):
    local, policy = served.serve(BF16, device=DEVICE, offload=True), served.policy(BF16)
    whole = served.serve(BF16, device=DEVICE)
    parts = [*local.denoiser.model.parts.items(), *local.encoder.model.parts.items()]
    decoders = ("vae", *local.denoiser.model.audio_decoders)
    models = [part for name, part in parts if isinstance(part, torch.nn.Module) and name not in decoders]
    seen = []
    for model in models:
        for blocks in offloading.block_lists(model):
            for block in blocks:
                assert not on_gpu(block)
                block.register_forward_hook(lambda *_, model=model: seen.append((model, on_gpu(model))))
    for side in (local, whole):
        side.load_adapter("a", policy)
    request = served.guided | WINDOW | {"adapter": "a"}
    assert_same_bits(local.rollout(**request), whole.rollout(**request))
    assert len({model for model, _ in seen}) > 1
    assert all(count <= offloading.parameters_on_device(model, BF16) for model, count in seen)


def test_an_offloaded_tick_streams_each_block_once_and_an_update_after_a_failed_pass_is_kept():
    local, whole = Local("demo", BF16, device=DEVICE, offload=True), Local("demo", BF16, device=DEVICE)
    blocks, calls = local.denoiser.model.parts["transformer"].transformer_blocks, []
    local.load_adapter("a", LORA)
    request = {"prompt": "a red circle", "negative_prompt": "", **WINDOW}
    with blocks[1].register_forward_hook(lambda *_: calls.append(on_gpu(blocks[2]))):
        local.tick([local.start("rollout", **request | more) for more in ({"adapter": "a"}, {"width": 32})])
    assert len(calls) == 1 and calls[0] > 0  # the next block is on its way
    with blocks[1].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(flowtick.Error):
        local.rollout(**request)
    assert on_gpu(blocks[1])
    for side in (local, whole):
        side.update_weights({"transformer_blocks.1.attn.to_v.weight": torch.eye(96)})
        for stage in (side.denoiser, side.encoder):
            side.denoiser.placement.move(stage.move, asleep=True)
            side.denoiser.placement.move(stage.move, asleep=False)
    assert not on_gpu(blocks) and not on_gpu(local.encoder.model.language_model.layers)
    for _ in range(2):
        assert_same_bits(local.rollout(**request), whole.rollout(**request))


def test_a_model_that_does_not_fit_is_refused_with_flags_that_make_it_fit(gpu, monkeypatch):
    monkeypatch.setattr(
        gpu, "free_bytes", 2 * on_gpu(Local("demo", BF16, device=DEVICE).denoiser.model.parts["transformer"])
    )
    with refused("model", "--offload, .*; or --sequence-parallel [24] --shard-weights"):
        Local("demo", BF16, device=DEVICE)
    assert Local("demo", BF16, device=DEVICE, offload=True).rollout("a red circle", **WINDOW).pixels.any()


def test_each_denoiser_takes_its_own_run_of_gpus():
    with mock.patch.object(torch.cuda, "device_count", return_value=5):
        assert [Placement.choose(ModelOptions(threads=1), replica, 2).device.index for replica in range(3)] == [0, 2, 0]
        with refused("device", "needs 2 GPUs from cuda:4 on"):
            Placement.choose(ModelOptions(device="cuda:4"), 0, 2)


def test_a_sample_whose_branches_do_not_fit_together_takes_them_in_turn():
    local, request = Local("demo", BF16, device=DEVICE), {"prompt": "a red circle", "negative_prompt": "", **WINDOW}
    expected = local.rollout(**request)

    refusals = []

    def room_for_one(architecture, _run=Architecture.run):
        if len(architecture.samples) > 1:
            refusals.append(architecture)
            raise torch.OutOfMemoryError
        return _run(architecture)

    with mock.patch.object(Architecture, "run", room_for_one):
        assert_same_bits(local.rollout(**request), expected)
    assert refusals


def test_an_idle_denoiser_follows_the_memory_that_a_trainer_takes_and_frees(gpu, monkeypatch):
    local = Local("demo", BF16, device=DEVICE)
    runner = local.ticker
    runner._budgets = Budgets(local.denoiser, DenoiserOptions())
    largest = []
    for free in (2**24, 2**36):
        monkeypatch.setattr(gpu, "free_bytes", free)
        runner._inbox.put(lambda: None)
        runner.turn(contextlib.nullcontext)
        largest.append(runner.scheduler.largest_request)
    assert largest[0] < 2**23 and largest[1] > 2**33


def test_sensenova_generates_an_image_without_waiting(gpu):
    driver = Driver(MODEL, BF16, DEVICE)
    request = CASES["edit_three_branches"].keywords | {"extra_args": {"cfg_norm": "global"}}
    driver.finish([driver.start(**request)])  # it has no warm-up, so its first request builds the kernels
    state = driver.start(**request)
    with nothing_waits_or_builds(gpu):
        assert driver.finish([state])[0].tensors["pixels"].is_cuda
