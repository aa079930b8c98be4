"""After `push`, the stack computes the model's function; and `check` says why a batch is not the model's."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

import flowtick
from flowtick import training
from tests.support import forks, modifications
from tests.support.checks import refused
from tests.support.families import FAMILIES, Served

WINDOW = {"num_inference_steps": 4, "sde_steps": [0, 3], "seed": 0}
NORM = "transformer_blocks.0.attn.norm_q.weight"


class Stack:
    def __init__(self, served, client):
        self.served, self.client, self.base = served, client, served.base

    def rollout(self, **keywords):
        return self.client.rollout(**self.served.plain | WINDOW | keywords)

    def drift(self, model, **keywords):
        return training.drift(model, self.rollout(**keywords))


def _serving(name, tmp_path_factory, **options):
    served = Served(FAMILIES[name], tmp_path_factory.mktemp("family") / "model")
    with (
        forks.serve(served.folder, device="cpu", threads=1, **options) as stack,
        flowtick.Client(stack.address) as client,
    ):
        yield Stack(served, client)


@pytest.fixture(scope="module")
def running_qwen(tmp_path_factory):
    yield from _serving("qwen_image", tmp_path_factory)


@pytest.fixture(scope="module")
def running_wan(tmp_path_factory):
    yield from _serving("wan 2.2 a14b", tmp_path_factory)


def _put_back(stack):
    for name in stack.client.status().adapters:
        stack.client.unload_adapter(name)
    training.push(stack.client, stack.base())


@pytest.fixture
def qwen(running_qwen):
    yield running_qwen
    _put_back(running_qwen)


@pytest.fixture
def wan(running_wan):
    yield running_wan
    _put_back(running_wan)


def adapted(model, **config):
    return get_peft_model(model, lora(**config))


def lora(**config):
    return LoraConfig(
        **{"r": 2, "lora_alpha": 3, "target_modules": ["to_q", "to_v"], "init_lora_weights": False} | config
    )


def update(model):
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += torch.randn_like(weight) * 0.02


def test_trained_norms_embedders_and_saved_modules_go_with_the_lora_and_leave_the_base_alone(qwen):
    policy = adapted(qwen.base(), modules_to_save=["norm_out"])
    policy.get_parameter(f"base_model.model.{NORM}").requires_grad_()
    policy.img_in.requires_grad_()
    for send in (training.push, lambda client, model: client.load_adapter("policy", model)):
        update(policy)
        send(qwen.client, policy)
        training.check(qwen.client, policy, result := qwen.rollout(adapter="policy"))
        assert training.drift(policy, result) == 0 == qwen.drift(qwen.base())


def test_frozen_weights_are_compared_once_and_again_only_where_a_merge_has_changed_them(qwen, monkeypatch):
    asked, digests = [], flowtick.Client.digests
    monkeypatch.setattr(flowtick.Client, "digests", lambda own, names: asked.append(names) or digests(own, names))
    policy = adapted(qwen.base())
    for _ in range(3):
        update(policy)
        training.push(qwen.client, policy)
    assert len(asked) == 1
    merged = policy.merge_and_unload()
    with refused("model", r"blocks\.0\.attn\.to_q\.weight is frozen, and is not the stack's.*push the model once"):
        training.push(qwen.client, policy := adapted(merged))
    assert len(asked[1]) == 4 < len(asked[0])
    training.push(qwen.client, merged := policy.unload())
    training.push(qwen.client, policy := adapted(merged))
    assert qwen.drift(policy, adapter="policy") == 0 and len(asked) == 2


def test_a_frozen_tensor_that_differs_goes_with_the_lora_once_it_requires_a_gradient_even_in_a_sleep(qwen):
    policy = adapted(qwen.base())
    norm = policy.get_parameter(f"base_model.model.{NORM}")
    norm.data[0] += 0.5
    qwen.client.sleep()
    with refused("model", f"{NORM} is frozen.*set requires_grad"):
        training.push(qwen.client, policy)
    norm.requires_grad_()
    training.push(qwen.client, policy)
    qwen.client.wake()
    assert qwen.drift(policy, adapter="policy") == 0


def test_push_sends_the_adapter_that_is_named_and_never_one_that_is_disabled(qwen):
    policy = adapted(qwen.base(), modules_to_save=["proj_out"])
    policy.add_adapter("old", lora(r=4, modules_to_save=["proj_out"]))
    policy.proj_out.modules_to_save["old"].bias.data += 1
    training.push(qwen.client, policy, "old")
    training.push(qwen.client, policy, "new")
    with policy.disable_adapter():
        with refused("weights", "disabled.*adapter="):
            training.push(qwen.client, policy)
        training.push(qwen.client, policy, "again", adapter="old")
    assert qwen.drift(policy, adapter="new") == 0 < qwen.drift(policy, adapter="old")
    policy.set_adapter("old")
    assert qwen.drift(policy, adapter="old") == 0 == qwen.drift(policy, adapter="again")
    with refused("adapter", "only .'default', 'old'."):
        training.push(qwen.client, policy, adapter="missing")


def test_a_quantised_or_modified_model_is_refused_by_name_and_its_lora_can_still_be_sent(qwen):
    integers = qwen.base().requires_grad_(False)
    integers.img_in.weight.data = (integers.img_in.weight * 127).to(torch.int8)
    with refused("model", "img_in.weight is quantised"):
        training.push(qwen.client, integers)
    (narrow := qwen.base()).enable_layerwise_casting(compute_dtype=torch.float32)
    modifications.damp_attention(modified := qwen.base())
    for model, cause in ((narrow, "is quantised"), (modified, "Damped")):
        with refused("model", f"{cause}.*client.load_adapter"):
            training.push(qwen.client, policy := adapted(model))
    assert qwen.client.status().adapters == []
    qwen.client.load_adapter("policy", policy)
    assert qwen.drift(adapted_like(policy, qwen.base()), adapter="policy") == 0


def adapted_like(policy, base):
    twin = adapted(base)
    twin.load_state_dict(policy.state_dict())
    return twin


def test_code_with_trainable_tensors_outside_the_model_is_refused(tmp_path_factory):
    for stack in _serving("qwen_image", tmp_path_factory, patch="tests.support.modifications:stray_weights"):
        modifications.stray_weights(model := stack.base())
        with refused("model", "code on proj_out has trainable tensors that are no part of the model"):
            training.push(stack.client, model)


def test_an_expert_that_is_trained_fully_is_sent_beside_the_others_lora(wan):
    both = wan.base()
    both["transformer"] = adapted(both["transformer"])
    before = wan.client.status().base_version
    training.push(wan.client, both)
    assert wan.client.status().base_version == before  # its weights were the stack's already
    for _ in range(2):
        update(both)
        training.push(wan.client, both)
        training.check(wan.client, both, result := wan.rollout(adapter="policy"))
        assert training.drift(both, result) == 0


def test_the_low_noise_expert_never_overwrites_the_high_noise_one(wan, tmp_path):
    both = wan.base()
    low = both["transformer_2"]
    with refused("model", "two transformers.*dict"):
        training.push(wan.client, low)
    with refused("transformer", "two transformers"):
        wan.client.update_weights(low.state_dict())
    folder = tmp_path / "transformer_2"
    for send in (
        lambda: training.push(wan.client, {"transformer_2": low}),
        lambda: wan.client.update_weights(low.state_dict(), transformer="transformer_2"),
        lambda: low.save_pretrained(folder) or wan.client.update_weights(folder),
        lambda: (
            save_file(low.state_dict(), folder / "one.safetensors")
            or wan.client.update_weights(folder / "one.safetensors")
        ),
    ):
        update(low)
        send()
        assert wan.drift(both) == 0


@pytest.mark.parametrize("clean", [False, True])
def test_check_names_each_cause_of_a_mismatch(qwen, clean):
    def check(model, **keywords):
        result = keywords.pop("result", None) or rollout(**keywords)
        training.check(qwen.client, model, (training.collate_clean if clean else training.collate)(result))

    def rollout(**keywords):
        return qwen.rollout(**keywords, outputs=["latents", "prompt_embeds"] if clean else None)

    policy = adapted(qwen.base())
    with refused("model", "has not been pushed"):
        check(policy)
    training.push(qwen.client, policy)
    training.push(qwen.client, adapted(qwen.base()), "other")
    check(policy, adapter="policy")
    check(policy, adapter=["policy", "other"], lora_scale=[1, 0])
    with policy.disable_adapter():
        check(policy)
    for keywords, cause in (
        ({}, "without an adapter; give the rollouts adapter='policy'"),
        ({"adapter": "other"}, "another adapter, 'other'.*adapter='policy'"),
        ({"adapter": ["policy", "other"]}, "'policy', 'other', and the model has 1 active"),
        ({"adapter": "policy", "lora_scale": 0.5}, "lora_scale=0.5"),
    ):
        with refused("batch", cause):
            check(policy, **keywords)
    with refused("batch", "model has 0 active"):
        check(qwen.base(), adapter="policy")
    earlier = rollout(adapter="policy")
    for _ in range(2):  # while the stack keeps that version, and once it does not
        update(policy)
        with refused("model", r"has not been pushed as it is now: transformer\.transformer_blocks"):
            check(policy, adapter="policy")
        training.push(qwen.client, policy)
        with refused("batch", "older version"):
            check(policy, result=earlier)
    other = copy.deepcopy(policy)
    other.img_in.bias.data += 1
    with refused("model", "another base.*img_in.bias"):
        check(other, adapter="policy")


def test_check_follows_full_fine_tuning(qwen):
    model, earlier = qwen.base(), qwen.rollout()
    training.check(qwen.client, model, earlier)
    update(model)
    with refused("model", "has not been pushed"):
        training.check(qwen.client, model, earlier)
    training.push(qwen.client, model)
    training.check(qwen.client, model, qwen.rollout())
    with refused("batch", "older version"):
        training.check(qwen.client, model, earlier)
