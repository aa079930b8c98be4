"""Our numbers against stock diffusers, and against the published single steps."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import flowtick
from flowtick import sde
from tests.support import forks
from tests.support.checks import assert_same_bits, grey_levels_apart
from tools import authors, random_model, reference

VECTORS = [json.loads(line) for line in (Path(__file__).parents[1] / "data/sde_vectors.jsonl").read_text().splitlines()]
SHAPES = {
    # Widths that are no multiple of a vector register, in many shards.
    "odd": ({"layers": 2, "heads": 3, "head_dim": 10, "vae_dim": 6, "shard": "40KB"}, {}),
    "odd-eager": ({"layers": 3, "heads": 1, "head_dim": 22, "vae_dim": 10, "vae_blocks": 2}, {"eager": True}),
    "wide": ({"layers": 2, "heads": 2, "head_dim": 128}, {"token_budget": 700}),
}
ROLLOUTS = [
    {"negative_prompt": "", "num_outputs_per_prompt": 3, "sde_window_size": 2},
    {"sde_type": "cps", "noise_level": 0.8, "num_outputs_per_prompt": 2, "width": 80},
    {"sde_type": "dance_sde", "noise_level": 0.3, "sde_steps": [0, 2, 5], "negative_prompt": "blurry", "height": 16},
    {"negative_prompt": " ", "cfg_normalize": False, "true_cfg_scale": 2.5, "include_logprob_normalizer": False},
    {"share_initial_noise": True, "num_outputs_per_prompt": 3, "sde_window_size": 2, "sde_window_range": (2, 6)},
    {"share_initial_noise": True, "num_outputs_per_prompt": 2, "negative_prompt": "", "sde_steps": [0, 3]},
]
SMALL = {"height": 48, "width": 32, "num_inference_steps": 6}


@pytest.fixture(scope="module", params=["demo", *SHAPES])
def served(request, tmp_path_factory):
    """A client, and the same checkpoint in stock diffusers."""
    if request.param == "demo":
        yield request.getfixturevalue("client"), request.getfixturevalue("stock_demo")
        return
    shape, flags = SHAPES[request.param]
    folder = random_model.write(tmp_path_factory.mktemp("model") / request.param, **shape)
    with forks.serve(folder, device="cpu", threads=2, **flags) as stack, flowtick.Client(stack.address) as client:
        yield client, reference.load(folder)


@pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: f"{vector['sde_type']}-{vector['step']}")
def test_a_step_matches_the_published_vectors(vector):
    x, velocity, noise = (torch.tensor([vector[name]]) for name in ("x", "velocity", "noise"))
    transition = sde.Transition.noisy(vector["sigmas"], vector["step"], vector["sde_type"], vector["noise_level"])
    after = transition.sample(mean := transition.mean(x, velocity), noise)
    np.testing.assert_allclose(mean[0], vector["mean"], atol=2e-6, rtol=0)
    np.testing.assert_allclose(after[0], vector["next"], atol=2e-6, rtol=0)
    assert float(transition.log_prob(mean, after)) == pytest.approx(vector["log_prob"], abs=2e-6)


def test_schedules_match_the_published_vectors(client):
    for tokens, sigmas in {vector["image_tokens"]: vector["sigmas"] for vector in VECTORS}.items():
        side = 16 * int(tokens**0.5)
        size = {"height": side, "width": side, "num_inference_steps": len(sigmas) - 1}
        result = client.generate("x", stop_step=1, output_type="latent", **size)
        np.testing.assert_allclose(result.sigmas, sigmas, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"height": 64, "width": 64, "num_inference_steps": 10},
        {"height": 48, "width": 112, "num_inference_steps": 4, "negative_prompt": ""},
        {"height": 80, "width": 16, "sigmas": [0.95, 0.7, 0.2], "negative_prompt": "text", "true_cfg_scale": 2.0},
    ],
)
def test_generate_matches_the_stock_pipeline_within_one_grey_level(served, settings, ocr_prompts):
    client, stock = served
    prompt = f"a red circle on the left. {ocr_prompts[0]}"  # the demo model generates only the shapes that it knows
    result = client.generate(prompt, seed=3, num_outputs_per_prompt=2, **settings)
    generators = [torch.Generator().manual_seed(seed) for seed in reference.group_seeds(3, 2)]
    settings = authors.defaults(stock, settings, negative=client.capabilities().model != "demo")
    images = stock(prompt, generator=generators, num_images_per_prompt=2, **settings).images
    assert grey_levels_apart(result.pixels, np.stack(images)) <= 1
    assert result.pixels.std() > 2
    np.testing.assert_array_equal(result.sigmas, stock.scheduler.sigmas)


@pytest.mark.parametrize("case", range(len(ROLLOUTS)))
def test_rollouts_match_a_plain_loop_over_stock_modules(served, case, ocr_prompts):
    client, stock = served
    settings = {**SMALL, "seed": case, **ROLLOUTS[case]}
    result = client.rollout(ocr_prompts[case], **settings)
    expected = reference.rollout(stock, ocr_prompts[case], **settings)
    gaps = "sde_steps" in settings
    before = result.all_latents if gaps else result.all_latents[:, :-1]
    after = result.all_next_latents if gaps else result.all_latents[:, 1:]
    assert result.sde_steps == expected["window"]
    np.testing.assert_allclose(before, expected["before"], atol=1e-4, rtol=0, strict=True)
    np.testing.assert_allclose(after, expected["after"], atol=1e-4, rtol=0, strict=True)
    np.testing.assert_allclose(result.all_log_probs, expected["log_probs"], atol=1e-5, rtol=0, strict=True)
    np.testing.assert_array_equal(result.all_timesteps, np.tile(expected["timesteps"], (len(before), 1)), strict=True)
    assert grey_levels_apart(result.pixels, expected["pixels"]) <= 1
    embeds = [array for array in (result.prompt_embeds, result.negative_prompt_embeds) if array is not None]
    for ours, theirs in zip(embeds, expected["embeds"], strict=True):
        np.testing.assert_allclose(ours, theirs.repeat(len(before), 0), atol=1e-5, rtol=0, strict=True)
    assert result.prompt_embeds_mask.shape == result.prompt_embeds.shape[:2] and result.prompt_embeds_mask.all()


def test_result_is_the_same_alone_and_amid_others_joined_in_mid_flight(served, ocr_prompts):
    client, _ = served
    random = torch.Generator().manual_seed(0)
    width = client.capabilities().embedding_width
    lora = {"img_in.lora_A.weight": torch.randn(2, 64, generator=random)}
    lora["img_in.lora_B.weight"] = torch.randn(served[1].transformer.inner_dim, 2, generator=random) / 10
    inner = served[1].transformer.inner_dim
    for layer, inputs, outputs in (("img_mlp.net.0.proj", inner, 4 * inner), ("txt_mod.1", inner, 6 * inner)):
        lora[f"transformer_blocks.0.{layer}.lora_A.weight"] = torch.randn(3, inputs, generator=random) / 10
        lora[f"transformer_blocks.0.{layer}.lora_B.weight"] = torch.randn(outputs, 3, generator=random) / 10
    client.load_adapter("amid", lora, alpha=3)
    requests = [{"prompt": ocr_prompts[10 + i], **SMALL, **settings} for i, settings in enumerate(ROLLOUTS)]
    requests += [
        {"prompt": "a b", **SMALL, "height": 16, "width": 16},
        {"prompt": " ".join(ocr_prompts[:3]), **SMALL, "height": 112, "width": 144, "negative_prompt": "c"},
        {"prompt_embeds": torch.randn(1, width, generator=random), **SMALL, "num_inference_steps": 9},
        {"prompt": ocr_prompts[20], **SMALL, "adapter": "amid", "num_outputs_per_prompt": 3},
        {"prompt": "a", **SMALL, "adapter": "amid", "width": 48, "negative_prompt": ""},
        {"prompt": "a", **SMALL, "adapter": "amid", "lora_scale": 0.5},
    ]
    requests = [{**request, "seed": seed} for seed, request in enumerate(requests)]
    alone = [client.rollout(**request, cache_salt="alone") for request in requests]
    with client.stream("background", **{**SMALL, "num_inference_steps": 2000}) as background:
        next(event for event in background if event.phase == "denoise")
        for order, concurrency, salt in ((requests, len(requests), "alone"), (requests[::-1], 5, "fresh")):
            for index, result in client.rollout_many(order, concurrency, cache_salt=salt):
                assert_same_bits(result, alone[order[index]["seed"]])
    client.unload_adapter("amid")
