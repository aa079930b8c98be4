"""--quantization int8 with adapters, updates and changed models, and the trainer kit's side of it."""

import copy
import functools

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn

from flowtick import training
from flowtick.nn import quantized
from tests.support import modifications
from tests.support.checks import assert_same_bits, refused
from tests.support.families import FAMILIES, Served
from tests.support.local import Local
from tests.support.tiny_models import write_language_model

BF16 = torch.bfloat16
WINDOW = {"num_inference_steps": 3, "sde_steps": [0, 1], "seed": 0}
WEIGHT = "transformer_blocks.0.attn.to_v.weight"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return Served(FAMILIES["qwen_image"], tmp_path_factory.mktemp("family") / "model")


@pytest.fixture
def local(qwen):
    return qwen.serve(BF16, quantization="int8")


@pytest.fixture
def rollout(qwen, local):
    return functools.partial(local.rollout, **qwen.guided, **WINDOW)


def test_the_blocks_hold_integers_alone_and_the_embedders_and_the_last_layer_floats(qwen, local, rollout):
    held = local.denoiser.model.parts["transformer"].state_dict()
    matrices = {name: tensor.dtype for name, tensor in held.items() if tensor.ndim == 2}
    assert {name.startswith("transformer_blocks.") for name in matrices} == {True, False}
    assert all((dtype == torch.int8) == name.startswith("transformer_blocks.") for name, dtype in matrices.items())
    floats = qwen.serve(BF16).rollout(**qwen.guided, **WINDOW)
    assert (rollout().numerics["quantization"], floats.numerics["quantization"]) == ("int8", "")
    assert rollout().numerics["digest"] != floats.numerics["digest"]
    with refused("batch", "mixes rollouts"):
        training.drift(qwen.base(BF16), [rollout(), floats])


def test_one_float_model_follows_rollouts_of_both_kinds_and_a_change_through_data(qwen, rollout):
    model = qwen.base().requires_grad_(False)
    in_int8, in_floats = rollout(), qwen.serve(BF16).rollout(**qwen.guided, **WINDOW)
    assert [training.drift(model, one) for one in (in_int8, in_floats, in_int8)] == [0, 0, 0]
    model.get_parameter(WEIGHT).data[0] *= 3
    assert training.drift(model, in_int8) > 0


def test_full_fine_tuning_has_no_drift_and_a_gradient_near_that_in_floats_and_an_update_can_be_undone(
    qwen, local, rollout
):
    model, before = qwen.base(), rollout()
    model.enable_gradient_checkpointing()
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(2):
        batch = training.collate(rollout())
        gradients = []
        for exact in (False, True):
            optimiser.zero_grad()
            step = training.step(model, batch, exact=exact)
            step.velocity.square().mean().backward()
            gradients.append(model.get_parameter(WEIGHT).grad.flatten())
        assert torch.equal(step.log_prob, batch.log_probs) and torch.cosine_similarity(*gradients, 0) > 0.99
        optimiser.step()
        local.update_weights({name: weight.detach().clone() for name, weight in model.named_parameters()})
    local.update_weights(dict.fromkeys(model.state_dict()))
    assert_same_bits(rollout(), before)


@pytest.mark.parametrize("patch", [None, "tests.support.modifications:damp_attention"])
def test_an_adapters_difference_is_added_to_the_floats_before_they_are_rounded_after_an_update_too(qwen, patch):
    local, model = qwen.serve(BF16, quantization="int8", patch=patch), qwen.base(BF16).requires_grad_(False)
    if patch:
        modifications.damp_attention(model)
    weight = model.get_parameter(WEIGHT)
    difference = torch.randn_like(weight) / 50
    local.load_adapter("a", {WEIGHT.replace(".weight", ".diff"): difference})
    for base in (weight.clone(), weight * 2):
        weight.copy_(base + difference * 0.5)
        started = [
            local.start("rollout", **qwen.guided, **WINDOW, **one) for one in ({"adapter": "a", "lora_scale": 0.5}, {})
        ]
        edited, plain = local.finish(started)
        assert training.drift(model, edited) == 0 < training.drift(model, plain)
        local.update_weights({WEIGHT: base * 2})
        weight.copy_(base)


def test_layers_that_are_trained_beside_a_lora_keep_their_floats_and_a_second_lora_adds_its_part(qwen, local, rollout):
    config = LoraConfig(r=2, target_modules=["to_q"], modules_to_save=["to_k"], init_lora_weights=False)
    policy = get_peft_model(qwen.base(BF16), config)
    policy.base_model.model.get_parameter(WEIGHT).requires_grad_()
    training.quantize(policy)
    for weight in policy.parameters():
        if weight.requires_grad:
            weight.data *= 1.1
    local.load_adapter("a", policy)
    assert training.drift(policy, rollout(adapter="a")) == 0
    policy.add_adapter("b", LoraConfig(r=3, target_modules=["to_q"], init_lora_weights=False))
    both = qwen.policy(BF16)
    both.add_adapter("b", LoraConfig(r=3, target_modules=["to_q"], init_lora_weights=False))
    for name in ("default", "b"):
        both.set_adapter(name)
        local.load_adapter(name, both)
    both.base_model.set_adapter(["default", "b"])
    batch = training.collate(rollout(adapter=["default", "b"]))
    assert training.drift(both, batch) == 0
    downs = [both.base_model.model.transformer_blocks[0].attn.to_q.lora_A[name].weight for name in ("default", "b")]
    found = [
        torch.autograd.grad(training.velocity(both, batch, exact=exact).square().sum(), downs)
        for exact in (True, False)
    ]
    assert all(
        torch.cosine_similarity(ours.flatten(), theirs.flatten(), 0) > 0.98 for ours, theirs in zip(*found, strict=True)
    )


def test_a_patched_model_runs_in_int8_but_for_layers_with_code_of_their_own(qwen):
    local = qwen.serve(BF16, quantization="int8", patch="tests.support.modifications:everything")
    model = qwen.base()
    modifications.everything(model)
    policy = get_peft_model(model, LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False))
    local.load_adapter("a", policy)
    result = local.rollout(**qwen.guided, **WINDOW, adapter="a")
    assert training.drift(policy, result) == 0 < training.drift(policy, result, exact=False) < 0.05
    assert training.drift(training.quantize(policy, BF16), result) == 0


def test_quantize_halves_the_blocks_and_the_lora_saves_in_pefts_format_for_the_float_model(
    qwen, local, rollout, tmp_path
):
    model = qwen.base(BF16).requires_grad_(False)
    floats = sum(tensor.nbytes for tensor in model.transformer_blocks.state_dict().values())
    training.quantize(training.quantize(model))
    assert sum(tensor.nbytes for tensor in model.transformer_blocks.state_dict().values()) < 0.7 * floats
    policy = get_peft_model(model, LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False))
    policy.save_pretrained(tmp_path)
    local.load_adapter("a", policy)
    result = rollout(adapter="a")
    for trained in (policy, copy.deepcopy(policy), PeftModel.from_pretrained(qwen.base(BF16), tmp_path)):
        assert training.drift(trained, result) == 0
    assert training.drift(policy, result, exact=False) < 0.05
    with refused("model", "held in int8 alone.*load the float model again"):
        policy.merge_adapter()


def test_a_prepared_model_computes_in_int8_when_told_or_once_it_has_met_such_a_stack(qwen, rollout):
    result = rollout()
    assert training.drift(training.prepare(qwen.base(BF16), quantization="int8"), result, exact=False) == 0
    assert (
        training.drift(training.prepare(training.quantize(qwen.base(BF16).requires_grad_(False))), result, exact=False)
        == 0
    )
    model = training.prepare(qwen.base(BF16))
    assert training.drift(model, result, exact=False) > 0
    assert training.drift(model, result) == 0 == training.drift(model, result, exact=False)
    with refused("quantization", "int8"):
        training.prepare(model, quantization="fp8")


def test_a_model_without_its_floats_is_refused_where_it_cannot_match(qwen, rollout):
    with refused("model", "no frozen linear layers.*full fine-tuning"):
        training.quantize(qwen.base())
    masters = qwen.base().requires_grad_(False)
    with refused("model", r"quantised from torch.float32.*training.quantize\(model, torch.bfloat16\)"):
        training.drift(training.quantize(copy.deepcopy(masters)), rollout())
    assert training.drift(training.quantize(masters, "bfloat16"), rollout()) == 0
    with refused("model", "serve with --quantization int8"):
        training.drift(masters, qwen.serve(BF16).rollout(**qwen.guided, **WINDOW))


def test_a_list_of_layers_in_an_embedder_is_no_list_of_blocks():
    mlp = nn.ModuleList([nn.Sequential(nn.Linear(4, 4)), nn.Dropout(), nn.Linear(4, 4)])
    blocks = nn.ModuleList([nn.ModuleDict({"mlp": copy.deepcopy(mlp)})])
    assert quantized.int8_layers(nn.ModuleDict({"embedder": mlp, "blocks": blocks})) == [
        blocks[0].mlp[0][0],
        blocks[0].mlp[2],
    ]


def test_what_cannot_run_in_int8_is_refused_at_the_start(qwen, tmp_path):
    with refused("quantization", "families that make rollouts"):
        Local(write_language_model(tmp_path / "model", "qwen3"), quantization="int8")
    with refused("model", "reads or changes the float weight"):
        qwen.serve(quantization="int8", patch="tests.support.modifications:read_a_weight")
