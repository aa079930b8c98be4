"""SenseNova's rollouts, adapters and updates, against a plain loop under peft."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict

import flowtick
from flowtick import sde, training
from flowtick.models.sensenova import SenseNovaModel
from tests.support import forks
from tests.support.checks import assert_same_bits, refused
from tests.support.sensenova_cases import CASES, MODEL
from tools.sensenova_loop import SenseNova

PLAIN = CASES["plain"].keywords | {"sde_steps": [0, 1], "num_outputs_per_prompt": 2}
THINK = PLAIN | {"think": True, "max_tokens": 6, "temperature": 0.8, "text_logprobs": True}
ROLLOUTS = {
    "plain": PLAIN,
    "unguided": PLAIN | {"true_cfg_scale": 1, "flow_shift": 2},
    "think": THINK,
    "a tree with a tail": THINK | {"sde_branches": [1, 2], "tail_steps": 1},
    **{
        name: CASES[name].keywords | {"sde_steps": [1], "text_logprobs": True}
        for name in ("think_closed", "think_ended")
    },
    "edit": CASES["edit_three_branches"].keywords | {"sde_steps": [1]},
}


@pytest.fixture(scope="module")
def client():
    with forks.serve(model=MODEL, device="cpu", threads=1) as stack, flowtick.Client(stack.address) as client:
        yield client


@pytest.fixture(scope="module")
def policy():
    torch.manual_seed(0)
    model = get_peft_model(SenseNova(MODEL), LoraConfig(r=3, lora_alpha=5, target_modules="all-linear"))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.03)
    return model


def assert_recomputed(model, result):
    with torch.no_grad():
        np.testing.assert_allclose(model.step_log_probs(result), result.all_log_probs, atol=1e-5, rtol=0)
        if result.text is not None:
            np.testing.assert_allclose(model.text_log_probs(result), result.token_log_probs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ROLLOUTS)
def test_a_plain_loop_recomputes_the_log_probs(client, name):
    assert_recomputed(SenseNova(MODEL), client.rollout(**ROLLOUTS[name]))


def test_a_rollout_without_noise_is_the_recorded_image(client):
    result = client.rollout(**CASES["think_closed"].keywords, noise_level=0, logprobs=False)
    CASES["think_closed"].check(result.text, result.pixels)


def test_one_rollout_trains_text_and_image_generation_through_a_lora(client, policy):
    client.load_adapter("policy", get_peft_model_state_dict(policy), alpha=5)
    requests = [THINK | {"adapter": "policy"}, THINK, PLAIN | {"adapter": "policy", "lora_scale": 0.5}]
    alone = [client.rollout(**request) for request in requests]
    for index, result in client.rollout_many(requests):
        assert_same_bits(result, alone[index])
    client.unload_adapter("policy")
    result = alone[0]
    assert_recomputed(policy, result)
    assert np.abs(result.token_log_probs - alone[1].token_log_probs).max() > 1e-2

    def velocity(model, rows):
        sigmas = result.sigmas[rows.step.tolist()].tolist()
        return torch.stack([model.velocity(result, *row) for row in zip(rows.latents, sigmas, strict=True)])

    batch = training.collate(result)
    assert training.drift(policy, batch, velocity) < 1e-5
    (training.log_prob(policy, batch, velocity).sum() + policy.text_log_probs(result).sum()).backward()
    moved = [name for name, weight in policy.named_parameters() if weight.grad is not None and weight.grad.any()]
    assert any("lm_head" in name for name in moved) and any("mlp_mot_gen" in name for name in moved)
    with refused("model", "SenseNovaModel.*velocity="):
        training.drift(policy, batch)


def test_the_kits_gradient_is_the_plain_loops_and_a_modified_model_is_refused(client):
    result, loop, model = client.rollout(**THINK), SenseNova(MODEL), SenseNovaModel.from_pretrained(MODEL)
    batch = training.collate(result)
    training.check(client, model, batch)
    loop.step_log_probs(result).sum().backward()
    training.log_prob(model, batch).sum().backward()
    for name, weight in model.named_parameters():
        if weight.requires_grad and (expected := loop.get_parameter(name).grad) is not None:
            assert (weight.grad - expected).norm() <= 1e-3 * expected.norm() + 1e-9, name
    assert training.drift(model, batch, exact=False) == 0
    model.language_model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: None)
    with refused("model", r"layers\.0\.mlp\.up_proj has a hook.*no forward pass but flowtick's"):
        training.drift(model, batch)


def test_a_whole_state_dict_updates_all_but_what_the_encoder_holds(client):
    before, changed = client.rollout(**THINK), SenseNova(MODEL)
    for name, weight in changed.named_parameters():
        if not name.startswith(("vision_model.", "language_model.model.embed_tokens")):
            weight.data *= 1.05
    client.update_weights(changed.state_dict())
    try:
        assert_recomputed(changed, client.rollout(**THINK))
        changed.at("language_model.model.embed_tokens").weight.data *= 1.05
        with refused("weights", "embed_tokens.*freeze"):
            client.update_weights(changed.state_dict())
    finally:
        client.update_weights(SenseNova(MODEL).state_dict())
    assert_same_bits(client.rollout(**THINK), before)


@pytest.mark.parametrize("sde_type", ["sde", "cps", "dance_sde"])
def test_a_noisy_step_keeps_the_spread_of_a_flow_from_wider_noise(sde_type):
    """For a blank picture the latents are σ·8·noise, and the true velocity is latents / σ."""
    move = sde.Transition.noisy([1, 0.5, 0.49, 0], 1, sde_type, 0.7, noise_scale=8)
    kept = 0.5 * 8 * (move.of_latents + move.of_velocity / 0.5)
    assert np.hypot(kept, move.std) == pytest.approx(0.49 * 8, rel=5e-4)
