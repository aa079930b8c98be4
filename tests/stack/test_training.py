"""The trainer kit against the service, with stock diffusers and peft as the trainer."""

import base64
import copy
import dataclasses
import io
import math
import pickle
import re

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image

import flowtick
from flowtick import training
from tests.support.checks import refused
from tests.support.services import ROOT
from tools import reference

LONG = "please draw a picture of a large yellow triangle near the top edge, on a dark background, high quality"
QUICK = {"seed": 0, "num_inference_steps": 4, "num_outputs_per_prompt": 2}
GUIDED = QUICK | {"negative_prompt": ""}
# No two agree on prompt length, schedule, window, guidance or SDE type.
MIXED = [
    GUIDED | {"prompt": "a red circle", "sde_window_size": 2, "sde_window_range": (0, 3)},
    GUIDED | {"prompt": LONG, "num_inference_steps": 6, "sde_steps": [0, 2, 5], "true_cfg_scale": 2.5},
    QUICK | {"prompt": "a blue square on the left", "sde_type": "cps", "num_outputs_per_prompt": 1},
    QUICK
    | {"prompt": "white", "negative_prompt": LONG, "cfg_normalize": False, "sigmas": [0.9, 0.7, 0.4, 0.2]}
    | {"sde_type": "dance_sde", "noise_level": 0.3, "include_logprob_normalizer": False, "sde_steps": [1]},
    GUIDED | {"prompt": "a ball", "true_cfg_scale": 1.0, "share_initial_noise": True, "sde_steps": [1, 2]},
]


@pytest.fixture(scope="module")
def model(stock_demo):
    return copy.deepcopy(stock_demo.transformer)


@pytest.fixture(scope="module")
def rollouts(client):
    return [client.rollout(**request) for request in MIXED]


@pytest.fixture(scope="module")
def batch(rollouts):
    return training.collate(rollouts)


def test_a_padded_batch_of_mixed_steps_and_settings_has_a_ratio_of_one(model, batch):
    assert not batch.prompts()[1].all() and not batch.prompts(negative=True)[1].all()
    with torch.no_grad():
        ratio = (training.log_prob(model, batch) - batch.log_probs).exp()
    assert torch.equal(ratio, torch.ones(len(batch))) and training.drift(model, batch, exact=False) < 1e-5


def test_rows_are_the_rollouts_own_in_order(rollouts, batch):
    rows = (
        (result, output, at, step)
        for result in rollouts
        for output in range(len(result.seeds))
        for at, step in enumerate(result.sde_steps)
    )
    images = [(result, output) for result in rollouts for output in range(len(result.seeds))]
    for row, (result, output, at, step) in zip(batch.split(1), rows, strict=True):
        gaps = result.all_next_latents is not None
        after = result.all_next_latents[output, at] if gaps else result.all_latents[output, at + 1]
        np.testing.assert_array_equal(row.latents[0], result.all_latents[output, at])
        np.testing.assert_array_equal(row.next_latents[0], after)
        np.testing.assert_array_equal(row.prompts()[0][0], result.prompt_embeds[output])
        assert (row.log_probs, row.timesteps) == (result.all_log_probs[output, at], result.all_timesteps[output, at])
        assert (images[row.sample], row.step, row.weights_version) == ((result, output), step, result.weights_version)


def test_prompts_are_padded_on_the_right(rollouts):
    embeds, mask = training.collate(rollouts[:2]).prompts()
    short, long = (result.prompt_embeds.shape[1] for result in rollouts[:2])
    assert mask[0].tolist() == [True] * short + [False] * (long - short) and mask[-1].all()
    np.testing.assert_array_equal(embeds[0, :short], rollouts[0].prompt_embeds[0])


def test_shuffled_parts_keep_each_row_with_its_settings(model, batch):
    order = torch.randperm(len(batch), generator=torch.Generator().manual_seed(0))
    parts = batch[order].split(4)
    assert torch.equal(torch.cat([part.sample for part in parts]), batch.sample[order])
    assert training.drift(model, batch[order], size=4) == 0
    assert batch[batch.step == 5].step.tolist() == [5, 5] and len(batch[-1]) == 1


def test_an_image_that_is_not_square_has_a_ratio_of_one(client, model):
    assert training.drift(model, client.rollout("a red circle", height=32, width=80, **GUIDED)) == 0


def test_gradients_equal_those_of_the_plain_formula(stock_demo, rollouts):
    result, weight = rollouts[0], stock_demo.transformer.img_in.weight
    tensors, step = result.torch(), result.sde_steps[1]
    x, after = tensors["all_latents"][:, 1], tensors["all_latents"][:, 2]
    positive, negative = (
        reference.velocity(stock_demo, x, tensors["all_timesteps"][0, 1], tensors[name], 64, 64)
        for name in ("prompt_embeds", "negative_prompt_embeds")
    )
    mixed = negative + 4 * (positive - negative)
    guided = mixed * positive.norm(dim=-1, keepdim=True) / mixed.norm(dim=-1, keepdim=True)
    mean, std = reference.sde_step(x, guided, torch.from_numpy(result.sigmas), step, "sde", 0.7)
    (expected,) = torch.autograd.grad(torch.distributions.Normal(mean, std).log_prob(after).mean((1, 2)).sum(), weight)
    rows = training.collate(result)
    (found,) = torch.autograd.grad(training.log_prob(stock_demo.transformer, rows[rows.step == step]).sum(), weight)
    assert (found - expected).norm() < 1e-3 * expected.norm()


def test_the_ratio_is_one_before_each_update_and_not_after(client, model):
    torch.manual_seed(0)
    lora = LoraConfig(r=4, lora_alpha=12, init_lora_weights="gaussian", target_modules="all-linear")
    policy = get_peft_model(copy.deepcopy(model), lora)
    optimiser = torch.optim.AdamW([weight for weight in policy.parameters() if weight.requires_grad], 1e-3)
    try:
        for seed in range(3):
            version = client.load_adapter("policy", policy)
            rows = training.collate(client.rollout(**one | {"seed": seed}, adapter="policy") for one in MIXED[:2])
            assert training.drift(policy, rows) == 0 and (rows.adapter_version == version).all()
            optimiser.zero_grad()
            training.log_prob(policy, rows).sum().backward()
            optimiser.step()
            assert training.drift(policy, rows) > 1e-4
    finally:
        client.unload_adapter("policy")


def test_drift_flags_a_dropped_mask(model, rollouts):
    class Unmasked(torch.nn.Sequential):
        def forward(self, encoder_hidden_states_mask, **inputs):
            return self[0](**inputs)

    wrapped = Unmasked(copy.deepcopy(model))
    assert training.drift(wrapped, rollouts[:2], exact=False) > 1e-3
    assert training.drift(wrapped, rollouts[:2]) == 0  # since each row then has a call to itself, and no padding


def test_drift_flags_a_dropped_cfg_rescale(model, rollouts):
    def unscaled(model, batch):
        settings = tuple(dataclasses.replace(one, cfg_normalize=False) for one in batch.settings)
        return training.velocity(model, dataclasses.replace(batch, settings=settings))

    assert training.drift(copy.deepcopy(model), rollouts[0], unscaled) > 1e-3


def test_where_the_ratio_cannot_be_one_the_kit_says_why_and_exact_false_runs_the_model_as_it_is(model, rollouts):
    def served(**changes):
        return dataclasses.replace(rollouts[0], numerics=rollouts[0].numerics | changes)

    dropping = get_peft_model(copy.deepcopy(model), LoraConfig(target_modules=["to_q"], lora_dropout=0.1)).train()
    for trained, given, field, cause in (
        (copy.deepcopy(model).to(torch.bfloat16), rollouts[0], "model", "bfloat16, and the stack serves torch.float32"),
        (dropping, rollouts[0], "model", "dropout of 0.1"),
        (model, served(exact=False), "batch", "--no-exact"),
        (model, served(device="cuda"), "batch", "computed on cuda"),
        (model, served(kernels="triton"), "batch", "the triton kernels"),
        (model, served(digest="0"), "batch", "give other bits"),
        (model, [rollouts[0], served(digest="0")], "batch", "compute in different ways"),
    ):
        with refused(field, f"{cause}.*exact=False"):
            training.drift(trained, given)
        assert training.drift(trained, given, exact=False) < 2e-2
    assert training.drift(dropping.eval(), rollouts[0]) == 0


def test_a_prepared_model_gives_the_rollouts_bits_in_its_own_calls_and_still_saves_copies_and_disables(
    client, model, tmp_path
):
    def own_velocity(model, rows):
        embeds, mask = rows.prompts()
        shapes = [[(1, 4, 4)]] * len(rows)
        return model(rows.latents, embeds, mask.long(), rows.timesteps / 1000, shapes, attention_kwargs={}).sample

    base = training.prepare(copy.deepcopy(model))
    policy = get_peft_model(base, LoraConfig(r=2, init_lora_weights=False, target_modules=["to_q", "img_mod.1"]))
    client.load_adapter("prepared", policy)
    try:
        adapted, plain = (
            training.collate(client.rollout(prompt, **QUICK, adapter=name) for prompt in ("a red circle", LONG))
            for name in ("prepared", None)
        )
    finally:
        client.unload_adapter("prepared")
    policy.compile_repeated_blocks(fullgraph=True)
    for twin in (policy, torch.compile(policy, backend="eager"), copy.deepcopy(policy)):
        assert training.drift(twin, adapted, own_velocity, exact=False) == 0 == training.drift(twin, adapted)
    with policy.disable_adapter():
        assert training.drift(policy, plain, own_velocity) == 0 < training.drift(policy, adapted)
    with refused("controlnet_block_samples", "prepared model"):
        policy(adapted.latents, controlnet_block_samples=[adapted.latents])
    base = policy.unload()
    base.save_pretrained(tmp_path)
    for twin in (
        type(model).from_pretrained(tmp_path),
        pickle.loads(pickle.dumps(training.prepare(copy.deepcopy(model)))),
    ):
        assert training.drift(twin, plain, own_velocity) == 0


def test_the_kit_leaves_the_models_own_forward_as_it_was(stock_demo, batch):
    trained, part = copy.deepcopy(stock_demo.transformer), batch[:2]
    before = training.velocity(trained, part, exact=False)
    assert not torch.equal(training.velocity(trained, part), before)
    assert torch.equal(training.velocity(trained, part, exact=False), before)


def test_a_rollout_stored_by_the_first_release_still_trains(model):
    stored = flowtick.load(ROOT / "tests/data/rollout_format_1/000000.safetensors")
    assert stored.numerics is None and training.drift(model, stored) < 1e-5


def test_a_push_that_fails_raises_the_stacks_error_and_one_without_ranks_needs_no_process_group(client, model):
    wider = type(model).from_config(model.config, in_channels=32)
    with refused("model", "in_channels is 32"):
        training.push(client, wider)
    broken = copy.deepcopy(model)
    broken.img_in.weight.data[0, 0] = math.nan
    with refused("weights", "img_in"):
        training.push(client, broken)
    with refused("client", "rank 0"):
        training.push(None, model)
    policy = get_peft_model(copy.deepcopy(model), LoraConfig(target_modules=["to_q"]))
    assert training.push(client, policy, "pushed") == client.status().weights_version
    client.unload_adapter("pushed")


def test_drift_reports_nan_as_infinite(batch):
    assert training.drift(None, batch, lambda _, rows: rows.latents * math.nan) == math.inf


def test_a_rollout_with_only_the_needed_outputs_is_enough(client, model):
    outputs = ["all_latents", "all_log_probs", "prompt_embeds", "negative_prompt_embeds"]
    results = [client.rollout("a red circle", outputs=outputs, **settings) for settings in (QUICK, GUIDED)]
    assert training.drift(model, results) < 1e-5


@pytest.mark.parametrize(
    ("changes", "field", "match"),
    [
        ({"height": 32, "width": 128}, "rollouts", "number 1 is 128×32, and number 0 is 64×64"),
        ({"logprobs": False}, "logprobs", "rollout 1"),
        ({"outputs": ["all_latents", "all_log_probs", "prompt_embeds"]}, "outputs", "out negative_prompt_embeds;"),
        ({"outputs": ["all_latents"], "sde_steps": [0, 2]}, "outputs", "all_log_probs, prompt_embeds, all_next"),
    ],
)
def test_collate_names_the_rollout_that_cannot_join(client, rollouts, changes, field, match):
    other = client.rollout("a red circle", **GUIDED, **changes)
    with refused(field, match):
        training.collate([rollouts[0], other])


def test_collate_refuses_what_is_not_a_rollout_of_the_same_model(client, rollouts):
    embeds = {"prompt_embeds": rollouts[0].prompt_embeds[..., :8]}
    for given, match in (
        ([], "is empty"),
        (client.generate("a red circle", **QUICK), "not a rollout"),
        (list(enumerate(rollouts)), "without the indices"),
        ([rollouts[0], flowtick.Error("the queue is full")], r"number 1 failed \(the queue is full"),
        ([rollouts[0], dataclasses.replace(rollouts[0], tensors=rollouts[0].tensors | embeds)], "differ in width"),
    ):
        with refused("rollouts", match):
            training.collate(given)


def test_misuse_of_a_batch_is_refused_by_name(model, rollouts, batch):
    for wrong in (rollouts[0], batch[:0]):
        with refused("batch", "collate"):
            training.log_prob(model, wrong)
    with refused("velocity", "shape of batch.latents"):
        training.log_prob(model, batch, lambda _, rows: rows.latents[:, :1])
    with refused("size"):
        batch.split(0)


def test_a_step_reports_the_services_means_and_its_kl_is_that_of_two_gaussians(client, model):
    outputs = ["all_latents", "all_log_probs", "all_means", "all_stds", "all_velocities"]
    outputs += ["prompt_embeds", "negative_prompt_embeds"]
    result = client.rollout("a red circle", **GUIDED, sde_steps=[1, 2], outputs=outputs)
    rows, served = training.collate(result), result.torch()
    step = training.step(model, rows)
    for ours, name in ((step.mean, "all_means"), (step.std, "all_stds"), (step.velocity, "all_velocities")):
        torch.testing.assert_close(ours, served[name].flatten(0, 1), atol=1e-4, rtol=0)
    other = training.step(model, rows, lambda model, rows: 0.9 * training.velocity(model, rows))
    gaussians = (torch.distributions.Normal(one.mean, one.std[:, None, None]) for one in (step, other))
    expected = torch.distributions.kl_divergence(*gaussians).mean((1, 2))
    assert expected.min() > 1e-4 and training.kl(step, other).requires_grad
    torch.testing.assert_close(training.kl(step, other), expected, atol=0, rtol=1e-3)
    with refused("reference", "same batch"):
        training.kl(step, training.step(model, rows[[1, 0, 3, 2]]))


def test_a_tree_trains_each_shared_move_once_and_knows_its_images(client, model):
    tree = client.rollout("a red circle", seed=0, num_inference_steps=4, sde_steps=[0, 1], sde_branches=[2, 2])
    rows = training.collate([tree, client.rollout("a ball", **QUICK, sde_steps=[1], share_initial_noise=True)])
    descendants = [row.nonzero().flatten().tolist() for row in rows.leaves]
    assert descendants == [[0, 1], [0], [1], [2, 3], [2], [3], [4], [5]]
    assert rows.group.tolist() == [0] * 6 + [1] * 2 and training.drift(model, rows) < 1e-5


def test_the_velocity_at_a_trainers_own_noisy_latents_is_stocks(client, stock_demo, model):
    outputs = ["latents", "prompt_embeds"]
    results = [client.rollout(prompt, **QUICK, outputs=outputs) for prompt in ("a red circle", LONG)]
    rows, sigma = training.collate_clean(results), torch.tensor([0.25, 0.5, 0.75, 1])[:, None, None]
    np.testing.assert_array_equal(rows.latents, np.concatenate([result.latents for result in results]))
    noisy = torch.lerp(rows.latents, torch.randn_like(rows.latents), sigma)
    for row, found in enumerate(training.velocity(model, rows, latents=noisy, sigma=sigma)):
        embeds = results[row // 2].torch()["prompt_embeds"][:1]
        expected = reference.velocity(stock_demo, noisy[row, None], 1000 * sigma.flatten()[row], embeds, 64, 64)
        torch.testing.assert_close(found, expected[0], atol=1e-4, rtol=0)
    for field, misuse in (
        ("batch", lambda: training.log_prob(model, rows)),
        ("sigma", lambda: training.velocity(model, rows)),
        ("sigma", lambda: training.velocity(model, rows, latents=noisy, sigma=500.0)),
        ("outputs", lambda: training.collate_clean(client.rollout("a", **QUICK))),
    ):
        with refused(field):
            misuse()


def test_a_contact_sheet_has_a_score_under_each_image_and_keeps_prompts_as_text(rollouts, tmp_path):
    page, results = tmp_path / "sheet.html", rollouts[:2]
    flowtick.contact_sheet(results, page, scores=torch.tensor([[0.25, -1.5], [3, 4]]), prompts=["<b>one", "two"])
    figures = re.findall(r'<img src="data:image/png;base64,([^"]+).*?score</span> <b>([^<]+)', page.read_text(), re.S)
    shown = [np.asarray(Image.open(io.BytesIO(base64.b64decode(data)))) for data, _ in figures]
    np.testing.assert_array_equal(shown, np.concatenate([result.pixels for result in results]))
    assert [score for _, score in figures] == ["0.25", "-1.5", "3", "4"] and "&lt;b&gt;one" in page.read_text()
    with refused("scores", "each of the 4 images"):
        flowtick.contact_sheet(results, page, scores=[1, 2, 3])
