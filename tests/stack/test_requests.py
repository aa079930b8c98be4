"""What requests return: prompts in every form, seeds, hand-offs, streams and files."""

import asyncio
import json
import pickle
import shutil

import grpc
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import flowtick
from encoder_svc import family
from flowtick import v1 as pb
from flowtick.checkpoint import DEMO, Checkpoint
from flowtick.device.placement import Placement
from flowtick.models.qwen_image import TEMPLATE
from flowtick.v1.gateway_pb2_grpc import GatewayStub
from tests.support.checks import assert_same_bits, counter, grey_levels_apart, refused, wait_until_idle
from tools import reference
from tools.shapes import Scene, judge

QUICK = {"seed": 5, "num_inference_steps": 6}
PROMPT = "a blue square on the left"


@pytest.fixture(scope="module")
def ids(stock_demo):
    assert stock_demo.prompt_template_encode == TEMPLATE
    return lambda text: stock_demo.tokenizer.encode(TEMPLATE.format(text))


def test_the_demo_model_generates_the_caption_at_its_own_size(client):
    result = client.generate(PROMPT, seed=0)
    assert result.images[0].size == (64, 64) and judge(result.pixels[0]) == Scene("blue", "square", "left")
    assert len(result.sigmas) == 51 and result.sigmas[-1] == 0 and result.peak_memory_mb > 0
    assert {"encode", "queue", "denoise", "decode", "total"} == result.stage_durations.keys()


def test_every_form_of_a_prompt_gives_the_texts_result(client, ids):
    expected = client.rollout(PROMPT, negative_prompt="", **QUICK)
    tokens, count = ids(PROMPT), len(ids(PROMPT))
    embeds, negative = client.encode(PROMPT), client.encode("")
    padded = np.pad(embeds.prompt_embeds, ((0, 0), (0, 3), (0, 0)), constant_values=7)
    for form in [
        {"prompt_ids": tokens, "negative_prompt_ids": np.array(ids(""))},
        {"prompt_token_ids": torch.tensor([tokens]), "negative_prompt": ""},
        {"prompt_ids": [0, 0, *tokens], "prompt_mask": [0, 0] + [1] * count, "negative_prompt": ""},
        {"prompt_ids": [*tokens, -100], "prompt_mask": torch.tensor([[True] * count + [False]]), "negative_prompt": ""},
        {
            "prompt_ids": [*tokens[:36], 9, *tokens[36:]],
            "prompt_mask": np.arange(count + 1) != 36,
            "negative_prompt": "",
        },
        {"prompt_embeds": embeds.prompt_embeds, "negative_prompt_embeds": negative.torch()["prompt_embeds"][0]},
        {"prompt_embeds": embeds.prompt_embeds.tolist(), "negative_prompt": ""},
        {
            "prompt_embeds": padded,
            "prompt_embeds_mask": np.pad(embeds.prompt_embeds_mask[0], (0, 3)),
            "negative_prompt": "",
        },
        {"prompt": PROMPT, "prompt_ids": [], "negative_prompt_embeds": negative.prompt_embeds},
    ]:
        assert_same_bits(client.rollout(**form, **QUICK), expected)


def test_zero_and_empty_are_values_and_unset_is_unset(client):
    first, again, drawn = (client.rollout("", num_inference_steps=2, seed=seed) for seed in (0, 0, None))
    assert_same_bits(again, first)
    assert first.seeds == [0] != drawn.seeds and first.negative_prompt_embeds is None
    assert_same_bits(client.rollout("", num_inference_steps=2, seeds=drawn.seeds), drawn)
    guided, plain = (client.rollout(PROMPT, negative_prompt=negative, **QUICK) for negative in ("", None))
    assert guided.negative_prompt_embeds is not None and not np.allclose(guided.all_latents, plain.all_latents)
    assert_same_bits(client.rollout(PROMPT, negative_prompt="", true_cfg_scale=1, **QUICK), plain)


def test_each_output_has_its_own_noise_and_replays_alone(client):
    group = client.rollout(PROMPT, seed=2**63 - 1, num_inference_steps=6, num_outputs_per_prompt=4, sde_window_size=2)
    assert group.seeds == reference.group_seeds(2**63 - 1, 4)
    assert len({latents.tobytes() for latents in group.all_latents[:, 0]}) == 4
    window = {"sde_window_size": 2, "sde_window_range": (group.sde_steps[0], group.sde_steps[0] + 2)}
    for index, seed in enumerate(group.seeds):
        alone = client.rollout(PROMPT, seed=seed, num_inference_steps=6, **window)
        for name in alone.tensors.keys() - {"nodes"}:
            np.testing.assert_array_equal(alone.tensors[name][0], group.tensors[name][index])
        assert (group.nodes[index] == index).all()


def test_shared_noise_is_computed_once_up_to_the_window(client):
    before = counter(client, "denoiser", "samples_total")
    group = client.rollout(PROMPT, **QUICK, num_outputs_per_prompt=4, sde_steps=[2, 3], share_initial_noise=True)
    assert counter(client, "denoiser", "samples_total") - before == 3 + 4 * 3
    assert [len({state.tobytes() for state in group.all_latents[:, j]}) for j in range(3)] == [1, 4, 4]


def test_one_step_gives_a_finite_image(client):
    result = client.generate(PROMPT, num_inference_steps=1, seed=0)
    assert result.sigmas.tolist() == [1, 0] and result.pixels.std() > 2


def test_a_validation_run_without_noise_is_generate(client):
    result = client.rollout(PROMPT, noise_level=0, logprobs=False, **QUICK)
    assert result.all_log_probs is None
    np.testing.assert_array_equal(result.pixels, client.generate(PROMPT, **QUICK).pixels)


def test_a_prompt_of_5000_tokens_is_cut_with_a_warning(client, stock_demo):
    result = client.encode(text := "red " * 5000)
    assert "max_sequence_length=1024" in result.warnings[0]
    with torch.no_grad():
        expected = stock_demo.encode_prompt(text, max_sequence_length=1024)[0]
    np.testing.assert_allclose(result.prompt_embeds, expected, atol=1e-5, strict=False)
    assert result.prompt_embeds.shape == (1, 1024, 64)


def test_equal_prompts_are_encoded_once_unless_their_salts_differ(client):
    def encoded(**salt):
        before = counter(client, "encoder", "cache_misses_total")
        requests = client.rollout_many(["once " * 500] * 6, negative_prompt="only once", num_inference_steps=2, **salt)
        assert all(isinstance(result, flowtick.Result) for _, result in requests)
        return counter(client, "encoder", "cache_misses_total") - before

    assert [encoded(), encoded(), encoded(cache_salt="mine")] == [2, 0, 2]


@pytest.mark.parametrize("shared", [False, True])
def test_two_halves_equal_the_whole(client, shared):
    common = {"prompt": PROMPT, "negative_prompt": "", "num_outputs_per_prompt": 3, **QUICK}
    whole = client.generate(**common, return_trajectory_latents=True)
    first = client.generate(**common, stop_step=2, output_type="latent")
    assert first.pixels is None
    np.testing.assert_array_equal(first.latents, whole.trajectory_latents[:, 2])
    np.testing.assert_array_equal(client.generate(**common, latents=first.latents, start_step=2).pixels, whole.pixels)
    window = {"sde_steps": [3, 4], "share_initial_noise": shared}
    start = first.latents[:1] if shared else first.latents
    assert_same_bits(
        client.rollout(**common, **window, latents=start, start_step=2), client.rollout(**common, **window)
    )


def test_trajectories_hold_every_state(client, stock_demo):
    flags = {"return_trajectory_latents": True, "return_trajectory_decoded": True, "share_initial_noise": True}
    result = client.rollout(PROMPT, **QUICK, num_outputs_per_prompt=2, sde_steps=[2, 3], **flags)
    assert result.trajectory_decoded.shape == (2, 7, 64, 64, 3)
    np.testing.assert_array_equal(result.trajectory_latents[:, 2:5], result.all_latents)
    np.testing.assert_array_equal(result.trajectory_timesteps[1], result.sigmas * 1000)
    with torch.no_grad():
        expected = reference.decode(stock_demo, torch.from_numpy(result.trajectory_latents[1]), 64, 64)
    assert grey_levels_apart(result.trajectory_decoded[1], expected) <= 1


def test_outputs_names_the_tensors_to_send(client):
    names = {"all_log_probs", "latents", "prompt_embeds_mask"}
    assert client.rollout(PROMPT, **QUICK, outputs=sorted(names)).tensors.keys() == names | {"nodes"}


def test_a_stream_gives_progress_and_previews_and_then_the_result(client):
    *events, last = client.stream(PROMPT, **QUICK, num_outputs_per_prompt=2, preview_every=3)
    assert [(event.step, event.total) for event in events if event.phase == "denoise"] == [(i + 1, 6) for i in range(6)]
    previews = [event for event in events if event.kind == "preview"]
    assert [(event.step, event.output) for event in previews] == [(3, 0), (3, 1), (6, 0), (6, 1)]
    assert judge(np.asarray(previews[0].image)).colour == "blue"
    assert_same_bits(last.result, client.generate(PROMPT, **QUICK, num_outputs_per_prompt=2))
    assert client.stream(PROMPT, **QUICK, sde_window_size=2).result().all_log_probs.shape == (1, 2)


@pytest.mark.parametrize("method", ["generate", "rollout"])
def test_a_png_carries_the_settings_that_reproduce_it(client, method):
    result = getattr(client, method)(
        "红色 <b>circle</b>\n🎈", num_inference_steps=3, num_outputs_per_prompt=2, output_type="png", metadata=True
    )
    settings = json.loads(result.images[1].text["flowtick"])
    again = getattr(client, settings["method"])(**settings["parameters"])
    np.testing.assert_array_equal(again.pixels[settings["output"]], result.pixels[1])


def test_a_large_trajectory_reaches_a_client_with_default_options(stack):
    request = pb.Request(prompt=PROMPT, height=256, width=256, num_inference_steps=11, num_outputs_per_prompt=16)
    request.MergeFrom(
        pb.Request(sde_steps=[10], share_initial_noise=True, return_trajectory_latents=True, output_type="latent")
    )
    with grpc.insecure_channel(stack.address) as channel:
        chunks = [event.tensor for event in GatewayStub(channel).Rollout(request)]
    assert sum(len(chunk.data) for chunk in chunks if chunk.spec.name == "trajectory_latents") == 12 * 2**20


def test_results_and_errors_cross_to_other_processes(client):
    result = client.rollout(PROMPT, **QUICK, num_outputs_per_prompt=2)
    assert_same_bits(pickle.loads(pickle.dumps(result)), result)
    assert result.torch()["prompt_embeds"].shape == result.prompt_embeds.shape == (2, *result.prompt_embeds.shape[1:])
    with refused("width"):
        try:
            client.generate(PROMPT, width=1)
        except flowtick.Error as error:
            raise pickle.loads(pickle.dumps(error)) from None


def test_rollout_many_yields_each_result_or_error_with_its_index(client):
    taken = []

    def prompts():
        for prompt in ["a", {"prompt": "b", "width": 7}, 5, {"prompt": "c", "seed": 1}, *"defgh"]:
            taken.append(prompt)
            yield prompt

    outcomes = {}
    for index, outcome in client.rollout_many(prompts(), concurrency=2, **QUICK):
        assert len(taken) <= len(outcomes) + 2
        outcomes[index] = outcome
    assert sorted(outcomes) == list(range(9)) and (outcomes[1].field, outcomes[2].field) == ("width", "prompt")
    assert_same_bits(outcomes[3], client.rollout("c", **{**QUICK, "seed": 1}))
    with refused("prompts"):
        client.rollout_many("one prompt")


def test_the_async_client_does_what_the_blocking_one_does(stack, client):
    def methods(kind):
        return {name for name in vars(kind) if not name.startswith("_")}

    async def use():
        async with flowtick.AsyncClient(stack.address) as connected:
            with refused("width"):
                await connected.generate(PROMPT, width=1)
            many = {index: result async for index, result in connected.rollout_many([PROMPT, 5], **QUICK)}
            events = [event async for event in connected.stream(PROMPT, **QUICK, noise_level=0.7)]
            endless = asyncio.create_task(
                connected.generate(PROMPT, num_inference_steps=2000, num_outputs_per_prompt=64)
            )
            while not (await connected.status()).active_requests:
                await asyncio.sleep(0.01)
            endless.cancel()
            assert many[1].field == "prompt" and (await connected.capabilities()).pipeline == "qwen_image"
            return await connected.rollout(PROMPT, **QUICK), many[0], events[-1].result

    assert methods(flowtick.AsyncClient) == methods(flowtick.Client)
    for result in asyncio.run(use()):
        assert_same_bits(result, client.rollout(PROMPT, **QUICK))
    wait_until_idle(client)


def test_another_stack_takes_over_the_embeddings_and_the_latents(client, running, bare_stages):
    other, embeds = running.client(running.gateway(bare_stages)), client.encode(PROMPT).prompt_embeds
    first = client.generate(PROMPT, **QUICK, stop_step=4)
    second = other.rollout(prompt_embeds=embeds, **QUICK, latents=first.latents, start_step=4, sde_steps=[4])
    assert_same_bits(second, client.rollout(PROMPT, **QUICK, sde_steps=[4]))


@pytest.mark.parametrize(
    "layout", [{"text": "model.", "vision": "visual."}, {"text": "model.language_model.", "vision": "model.visual."}]
)
def test_the_encoder_reads_both_layouts_and_leaves_out_the_vision_tower_and_the_head(stock_demo, layout, tmp_path):
    shutil.copytree(DEMO, folder := tmp_path / "model")
    parts = {"text": stock_demo.text_encoder.model.language_model, "vision": stock_demo.text_encoder.model.visual}
    weights = {
        layout[kind] + name: tensor for kind, part in parts.items() for name, tensor in part.state_dict().items()
    }
    save_file(weights | {"lm_head.weight": torch.zeros(1536, 64)}, folder / "text_encoder/model.safetensors")
    encoder = family.load(Checkpoint("copy", folder), None, Placement(torch.device("cpu"), torch.float32))
    assert encoder.model.parts["text_encoder"].state_dict().keys() == parts["text"].state_dict().keys()
    ids = tuple(stock_demo.tokenizer.encode(TEMPLATE.format(PROMPT)))
    torch.testing.assert_close(encoder.encode(ids)["prompt_embeds"], stock_demo.encode_prompt(PROMPT)[0])
