"""What the GPU path is made of: on the fake GPU, in 16 bits on a CPU, and with `make test-gpu` on a real one."""

import copy
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import flowtick
from flowtick import training
from flowtick.checkpoint import DEMO
from flowtick.nn import kernels
from flowtick.nn.kernels import attention
from tests.support.checks import assert_same_bits, grey_levels_apart
from tests.support.families import FAMILIES, Served
from tests.support.local import Local
from tests.support.services import ROOT, program
from tools import reference

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
GUIDED = {"prompt": "a red circle", "negative_prompt": "", "num_inference_steps": 6, "sde_steps": [1, 2], "seed": 0}


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")
def test_the_gpu_branches_pass_on_the_fake_gpu():
    program("c++")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/fake_gpu/check_gpu_branches.py"]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if not family.variant])
def test_in_bf16_velocities_and_gradients_are_as_close_to_fp32s_as_stocks_are(name, device, tmp_path):
    served = Served(FAMILIES[name], tmp_path / "model")
    local, half = served.serve(torch.bfloat16, device=device), served.policy(torch.bfloat16).to(device)
    local.load_adapter("a", half)
    asked = served.guided | {"num_inference_steps": 6, "sde_steps": [0, 1, 3], "num_outputs_per_prompt": 3, "seed": 0}
    batch = training.collate(local.rollout(**asked, adapter="a"))

    def outcome(model, exact):
        step = training.step(model, batch, exact=exact)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(step.log_prob.sum(), weights, materialize_grads=True)
        return step.velocity.detach(), torch.cat([gradient.flatten() for gradient in gradients])

    truths, stocks = outcome(copy.deepcopy(half).float(), False), outcome(half, False)
    assert training.drift(half, batch) == 0
    # On models this small, the ratio of the gradients' errors varies from 0.9 to 2 with the seed.
    for truth, stock, ours, slack in zip(truths, stocks, outcome(half, True), (1.25, 2), strict=True):
        assert (ours - truth).norm() / slack < (stock - truth).norm() < 0.16 * truth.norm()


@pytest.mark.parametrize("device", DEVICES)
def test_in_bf16_the_stored_states_are_the_sampled_ones_in_any_crowd(device):
    local = Local("demo", torch.bfloat16, device=device)
    alone = local.rollout(**GUIDED)
    others = GUIDED | {"prompt": "a blue square " * 99, "width": 160}, GUIDED | {"width": 16, "num_inference_steps": 9}
    assert_same_bits(local.finish([local.start("rollout", **one) for one in (*others, GUIDED)])[-1], alone)
    assert {alone.all_latents.dtype, alone.all_log_probs.dtype, alone.all_timesteps.dtype} == {np.dtype("float32")}
    states = alone.torch()["all_latents"]
    assert not torch.equal(states, states.bfloat16().float())


def test_without_a_compiler_the_plain_kernels_give_close_numbers_and_are_still_exact(monkeypatch, stock_demo):
    native = Local("demo")
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(kernels, "choose", kernels.choose.__wrapped__)
    plain = Local("demo")
    assert native.capabilities.numerics.kernels == ("native" if shutil.which("cc") else "eager")
    assert plain.capabilities.numerics.kernels == "eager"
    crowd = plain.finish([plain.start("rollout", **GUIDED | {"prompt": text}) for text in ("a red circle", "a")])
    np.testing.assert_allclose(crowd[0].all_latents, native.rollout(**GUIDED).all_latents, atol=1e-4)
    assert training.drift(stock_demo.transformer, crowd, size=3) == 0


def test_tiling_depends_on_the_size_and_the_flag_alone(stock_demo):
    whole, tiled, stock = Local("demo"), Local("demo", vae_tile_above=320 * 320 - 1), copy.copy(stock_demo)
    stock.vae = copy.deepcopy(stock.vae)
    stock.vae.enable_tiling()
    large, small = torch.randn(1, 400, 64), torch.randn(1, 380, 64)
    pixels = [one.decode(large, height=320, width=320).pixels for one in (tiled, whole)]
    with torch.no_grad():
        assert grey_levels_apart(pixels[0], reference.decode(stock, large, 320, 320)) <= 1
    assert not np.array_equal(*pixels) and tiled.denoiser.numerics != whole.denoiser.numerics
    assert np.array_equal(*(one.decode(small, height=320, width=304).pixels for one in (tiled, whole)))


@pytest.mark.gpu
@pytest.mark.parametrize("offload", [False, True])
def test_a_step_never_waits_for_the_gpu(offload):
    local = Local("demo", torch.bfloat16, device="cuda:0", offload_modulation=offload)
    assert local.capabilities.numerics.kernels == "triton" and local.denoiser.rank.bound.ops.kernels.batch_invariant
    started = local.start("rollout", **GUIDED), local.start("rollout", **GUIDED, width=112)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.no_grad():
            for _ in range(5):
                local.denoiser.denoise_step([(one.state, one.state.samples) for one in started])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert np.abs(local.finish(started)[0].all_latents - Local("demo").rollout(**GUIDED).all_latents).mean() < 0.05


@pytest.mark.gpu
def test_each_attention_kernel_that_the_gpu_offers_is_right_and_batch_invariant():
    device = torch.device("cuda:0")
    for name in attention.offered(device, torch.bfloat16, 128):
        chosen = kernels.choose(device, torch.bfloat16, attention_name=name)
        assert chosen.attention_name == name and chosen.batch_invariant


@pytest.mark.gpu
def test_sleep_gives_the_memory_back_and_wake_restores_the_results():
    local = Local(DEMO, torch.bfloat16, device="cuda:0")
    expected = local.rollout(**GUIDED)
    awake = torch.cuda.memory_allocated()
    local.denoiser.placement.move(local.denoiser.move, asleep=True)
    assert awake - torch.cuda.memory_allocated() > 2_000_000
    local.denoiser.placement.move(local.denoiser.move, asleep=False)
    assert_same_bits(local.rollout(**GUIDED), expected)


@pytest.mark.gpu
def test_a_stack_on_the_gpu_generates_what_the_cpu_does_and_a_trainer_gets_its_bits(client):
    with flowtick.serve() as stack, flowtick.Client(stack.address) as on_gpu:
        result = on_gpu.rollout(**GUIDED)
        assert on_gpu.capabilities().dtype == "bfloat16" and result.torch()["prompt_embeds"].dtype == torch.bfloat16
    assert np.abs(result.pixels.astype(int) - client.rollout(**GUIDED).pixels).mean() < 4
    assert training.drift(reference.load(DEMO).transformer.cuda(), result) == 0
