"""The rollout server, called as verl-omni calls it, but without verl."""

import asyncio
import copy

import grpc
import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict

import flowtick
from flowtick import training
from flowtick.compat.verl_omni.server import ADAPTER, RolloutServer
from tests.support.checks import refused, wait_until_idle

OURS = {"height": 32, "width": 64, "num_inference_steps": 4, "true_cfg_scale": 4.0, "noise_level": 1.0, "seed": 7}
OURS |= {"sde_type": "sde", "sde_window_size": 2, "sde_window_range": [0, 4], "max_sequence_length": 512}
# Every key that verl-omni's agent loop sends.
THEIRS = OURS | {"output_type": "image", "guidance_scale": None, "num_frames": 1, "frame_rate": 24.0}
THEIRS |= {"aspect_ratio": None, "video_flow_shift": 12.0, "sde_contiguous": True, "sample_strategy": "random"}
THEIRS |= {"iters_per_group": 1, "sde_window_seed": 0, "logprobs": True, "global_steps": 3}
ENDLESS = {"num_inference_steps": 2000, "height": 256, "width": 256}


@pytest.fixture
def run(stack):
    """Runs a coroutine function on a new server."""

    def run(scenario, **options):
        async def main():
            async with flowtick.AsyncClient(stack.address) as connected:
                return await scenario(RolloutServer(connected, **options))

        return asyncio.run(main())

    return run


@pytest.fixture(scope="module")
def generate(stock_demo):
    def ids(text):
        return stock_demo.tokenizer.encode(stock_demo.prompt_template_encode.format(text))

    def generate(server, sampling=(), **changes):
        arguments = {"request_id": "a", "prompt_ids": ids("a red circle"), "negative_prompt_ids": ids(" ")}
        arguments |= dict.fromkeys(("image_data", "video_data", "extra_prompt_ids", "negative_extra_prompt_ids"))
        return server.generate(sampling_params=THEIRS | dict(sampling), **arguments | changes)

    return generate


async def until_active(server, count):
    while (await server.client.status()).active_requests < count:
        await asyncio.sleep(0.01)


def test_an_output_is_the_rollout_without_its_batch_axis(run, generate, client):
    async def scenario(server):
        await server.set_global_steps(5)
        return await generate(server)

    output, expected = run(scenario), client.rollout("a red circle", negative_prompt=" ", **OURS)
    np.testing.assert_array_equal(output.diffusion_output.numpy(), expected.pixels[0].transpose(2, 0, 1), strict=True)
    np.testing.assert_array_equal(output.log_probs, expected.all_log_probs[0])
    for name in expected.tensors.keys() - {"pixels", "all_log_probs"}:
        np.testing.assert_array_equal(output.extra_fields[name], expected.tensors[name][0])
    assert (output.stop_reason, output.extra_fields["global_steps"]) == ("completed", 5)


def test_a_validation_run_has_no_noise_and_no_log_probs(run, generate, client):
    validation = {"noise_level": 0.0, "logprobs": False, "output_type": "latent", "true_cfg_scale": 1.0}
    output = run(
        lambda server: generate(server, validation | {"guidance_scale": 1.0}, negative_prompt_ids=[], image_data=[])
    )
    plain = client.generate("a red circle", seed=7, height=32, width=64, num_inference_steps=4, output_type="latent")
    np.testing.assert_array_equal(output.diffusion_output, plain.latents[0])
    assert output.log_probs is None and output.extra_fields["negative_prompt_embeds"] is None


@pytest.mark.parametrize(
    ("sampling", "arguments", "field"),
    [
        ({"num_frames": 81}, {}, "num_frames"),
        ({"aspect_ratio": "16:9"}, {}, "aspect_ratio"),
        ({"sample_strategy": "progressive"}, {}, "sample_strategy"),
        ({"sde_contiguous": False}, {}, "sde_contiguous"),
        ({"num_outputs_per_prompt": 2}, {}, "num_outputs_per_prompt"),
        ({"output_type": "video"}, {}, "output_type"),
        ({"guidance_scale": 3.5}, {}, "guidance_scale"),
        ({"sde_window_range": [0, 5]}, {}, "sde_window_range"),
        ({}, {"image_data": [np.zeros((2, 2, 3))]}, "image_data"),
        ({}, {"extra_prompt_ids": {"t5": [1]}}, "extra_prompt_ids"),
        ({}, {"priority": 1}, "priority"),
        ({}, {"prompt_ids": []}, "prompt"),
        ({}, {"prompt_ids": [0]}, "prompt_ids"),
        ({}, {"negative_prompt_ids": 0}, "negative_prompt_ids"),
        ({}, {"negative_prompt_ids": False}, "negative_prompt_ids"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(run, generate, sampling, arguments, field):
    with refused(field):
        run(lambda server: generate(server, sampling, **arguments))


def test_a_synced_lora_serves_later_requests_with_pefts_scaling(run, generate, client, stock_demo):
    torch.manual_seed(0)
    config = LoraConfig(r=4, lora_alpha=1, alpha_pattern={"to_v": 2}, use_rslora=True, init_lora_weights=False)
    config.target_modules = {"to_v", "to_out.0"}
    policy = get_peft_model(copy.deepcopy(stock_demo.transformer), config)
    weights = {f"transformer.{name}": tensor for name, tensor in get_peft_model_state_dict(policy).items()}

    async def scenario(server):
        return await server.update_weights(weights, config.to_dict()), await generate(server)

    version, output = run(scenario)
    try:
        expected = client.rollout("a red circle", negative_prompt=" ", adapter=ADAPTER, **OURS)
    finally:
        client.unload_adapter(ADAPTER)
    np.testing.assert_array_equal(output.extra_fields["all_latents"], expected.all_latents[0])
    assert training.drift(policy, expected) < 1e-5 < training.drift(stock_demo.transformer, expected)
    assert output.extra_fields["weights_version"] == version


def test_synced_base_weights_serve_later_requests(run, generate, stock_demo):
    bias = stock_demo.transformer.proj_out.bias.detach()

    async def scenario(server):
        pictures = []
        for weight in (bias + 1, bias):
            await server.update_weights({"transformer.proj_out.bias": weight})
            pictures.append((await generate(server)).diffusion_output)
        return pictures

    base, (changed, restored) = run(generate).diffusion_output, run(scenario)
    assert torch.equal(restored, base) and not torch.equal(changed, base)


def test_sleep_waits_for_requests_and_refuses_more_until_wake_up(run, generate):
    async def scenario(server):
        running = asyncio.create_task(generate(server))
        await asyncio.sleep(0)
        await server.sleep()
        try:
            with refused(None, "asleep", grpc.StatusCode.FAILED_PRECONDITION):
                await generate(server)
        finally:
            await server.wake_up(tags=["weights"])
        await server.wake_up(tags=["kv_cache"])
        assert torch.equal((await running).diffusion_output, (await generate(server)).diffusion_output)

    run(scenario)


def test_a_server_that_does_not_sleep_keeps_serving(run, generate):
    async def scenario(server):
        await server.sleep()
        return await generate(server)

    assert run(scenario, sleeps=False).stop_reason == "completed"


def test_each_way_to_abort_gives_an_aborted_output_and_frees_the_stack(run, generate, client, monkeypatch):
    monkeypatch.setenv("VERL_OMNI_ABORT_DRAIN_TIMEOUT_S", "0")

    async def scenario(server):
        running = [asyncio.create_task(generate(server, ENDLESS, request_id=name)) for name in "abc"]
        await until_active(server, 3)
        assert await server.abort_request("b") == {"aborted": True, "request_id": "b"}
        assert await server.abort_request("z") == {"aborted": False, "request_id": "z"}
        assert await server.abort_all_requests() == {"aborted_count": 2, "request_ids": ["a", "c"]}
        await asyncio.to_thread(wait_until_idle, client)
        running.append(asyncio.create_task(generate(server, ENDLESS)))
        await until_active(server, 1)
        await server.client.abort_all()
        return await asyncio.gather(*running)

    for output in run(scenario):
        assert (output.stop_reason, output.diffusion_output.numel(), output.log_probs) == ("aborted", 0, None)
    wait_until_idle(client)


def test_abort_all_requests_first_lets_requests_finish(run, generate):
    async def scenario(server):
        running = asyncio.create_task(generate(server))
        await asyncio.sleep(0)
        return (await server.abort_all_requests())["aborted_count"], (await running).stop_reason

    assert run(scenario) == (0, "completed")


def test_cancelling_a_call_cancels_its_request(run, generate, client):
    async def scenario(server):
        running = asyncio.create_task(generate(server, ENDLESS))
        await until_active(server, 1)
        running.cancel()
        await asyncio.to_thread(wait_until_idle, client)
        assert running.cancelled()

    run(scenario)
