"""The kit computes the function of the user's own model, or raises and names the module."""

import copy
import functools
import random
import re

import diffusers
import pytest
import torch
from accelerate.utils.operations import convert_outputs_to_fp32
from diffusers.hooks import apply_group_offloading
from diffusers.models.transformers import transformer_qwenimage
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from flowtick import training
from flowtick.client import uploads
from flowtick.models.qwen_image import QwenImage
from flowtick.models.qwen_image.transformer import QwenImageTransformer
from flowtick.nn import numerics
from flowtick.nn.structure import Structure
from tests.support import modifications
from tests.support.adapters import received
from tests.support.checks import assert_same_bits, refused
from tests.support.families import FAMILIES, Served
from tests.support.local import Local

# One for each of our forward passes over a model of diffusers'.
ARCHITECTURES = ["qwen_image", "qwen_image_21", "sd3.5", "flux dev", "flux2 klein base", "z_image", "wan 2.1 i2v"]
ARCHITECTURES += [pytest.param(name, marks=pytest.mark.slow) for name in ("ltx 2.3", "krea2")]
WINDOW = {"num_inference_steps": 2, "sde_steps": [0], "seed": 0}
PATCHES = "tests.support.modifications"


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    return functools.cache(lambda name: Served(FAMILIES[name], tmp_path_factory.mktemp("family") / "model"))


@pytest.fixture
def qwen(families):
    return families("qwen_image")


def rollout(served, local=None, **keywords):
    return training.collate((local or served.local).rollout(**served.plain | WINDOW | keywords))


def apart(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


def with_lora(model, **config):
    """With its norms trained too, as training would leave it."""
    torch.manual_seed(0)
    policy = get_peft_model(model, LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | config))
    for name, weight in policy.named_parameters():
        is_trained = (weight.ndim == 1 and "norm" in name) or name.endswith(("table", "token", "gate", "gain"))
        if is_trained and "original_module" not in name:
            weight.requires_grad_()
        if weight.requires_grad and "lora_A" not in name:
            weight.data += torch.randn_like(weight) * 0.03
    return policy


def gradient(policy, batch, **options):
    weights = [weight for weight in policy.parameters() if weight.requires_grad]
    found = torch.autograd.grad(training.log_prob(policy, batch, **options).sum(), weights, materialize_grads=True)
    return torch.cat([one.flatten() for one in found])


@pytest.mark.parametrize("name", ARCHITECTURES)
@torch.no_grad()
def test_a_random_change_before_or_after_the_first_call_is_refused_by_name_and_a_prepared_model_runs_it(families, name):
    served = families(name)
    batch, stock = rollout(served), served.base()
    unchanged = training.velocity(stock, batch, exact=False)
    visible = 0
    for seed, change in enumerate(modifications.ALL):
        rng = random.Random(f"{name} {seed}")
        model = copy.deepcopy(stock)
        if rng.random() < 0.5:
            assert training.drift(model, batch) == 0
        module = change(model, rng)
        own = training.velocity(model, batch, exact=False)
        with refused("model", f"transformer.({re.escape(module)}|side).*--patch.*exact=False"):
            training.log_prob(model, batch)
        prepared = training.velocity(training.prepare(model), batch, exact=False)
        assert apart(prepared, own) < 3e-6, change
        visible += apart(own, unchanged) > 1e-5
    assert visible >= 6  # in a tiny random model, some modules hardly count


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_with_the_same_patch_on_both_sides_the_drift_is_zero_and_the_gradient_is_the_models_own(families, name):
    served = families(name)
    for dtype in (torch.bfloat16, torch.float32):
        local = served.serve(dtype, patch=f"{PATCHES}:everything")
        model = served.base()  # in bf16, these are fp32 masters
        modifications.everything(model)
        model.enable_gradient_checkpointing()
        policy = with_lora(model)
        local.load_adapter("a", policy)
        batch = rollout(served, local, adapter="a", num_outputs_per_prompt=2)
        assert torch.equal(training.log_prob(policy, batch), batch.log_probs)
    assert training.drift(policy, batch, exact=False) < 1e-5
    assert apart(gradient(policy, batch), gradient(policy, batch, exact=False)) < 1e-3
    with refused("model", "the stack's transformer.* call the stack's --patch function"):
        training.drift(served.base(), batch)


@pytest.mark.parametrize("name", ["flux dev", "sd3 without T5", "wan 2.1"])
def test_a_lora_on_fused_projections_is_refused_and_then_trains_under_the_patch(families, name):
    served = families(name)
    model = served.base()
    model.fuse_qkv_projections()
    policy = with_lora(model, target_modules=["to_qkv"])
    with refused("model", "to_qkv was added|fused_projections=True"):
        training.drift(policy, rollout(served))
    local = served.serve(patch=f"{PATCHES}:fuse")
    local.load_adapter("a", policy)
    batch = rollout(served, local, adapter="a")
    assert training.drift(policy, batch) == 0
    training.log_prob(policy, batch).sum().backward()
    assert all(weight.grad.any() for key, weight in policy.named_parameters() if re.search(r"\.0\..*lora_", key))


@pytest.mark.parametrize("name", [*ARCHITECTURES, "qwen_image_layered", "a user's own"])
def test_all_that_is_trained_beside_a_lora_reaches_the_denoiser_and_no_other_request_in_the_tick(families, name):
    served = families(name)
    local, model = served.serve(torch.bfloat16), served.base(torch.bfloat16)
    layers = [key for key, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    convolutions = [key for key, module in model.named_modules() if "Conv" in type(module).__name__]
    tables = [key for key, module in model.named_modules() if isinstance(module, torch.nn.Embedding)]
    policy = with_lora(model, target_modules=layers[2:] + convolutions, modules_to_save=layers[:1] + tables, bias="all")
    local.load_adapter("a", policy)
    requests = [served.guided | WINDOW | one for one in ({"adapter": "a"}, {}, {"adapter": "a", "lora_scale": 0.5})]
    crowd = local.finish([local.start("rollout", **request) for request in requests])
    for result, request in zip(crowd, requests, strict=True):
        assert_same_bits(result, local.rollout(**request))
    assert training.drift(policy, crowd[0]) == 0 == training.drift(served.base(torch.bfloat16), crowd[1])
    with policy.disable_adapter():
        assert training.drift(policy, crowd[0]) > 0
    assert training.drift(policy, crowd[0]) == 0


def test_an_adapter_that_peft_saved_with_other_modules_and_biases_is_served_whole(qwen, tmp_path):
    config = LoraConfig(target_modules=["to_q"], modules_to_save=["norm_out"], bias="all", init_lora_weights=False)
    policy = get_peft_model(qwen.base(), config)
    for weight in filter(lambda weight: weight.requires_grad, policy.parameters()):
        weight.data += 0.05
    policy.save_pretrained(tmp_path)
    upload = uploads.adapter("a", tmp_path, None)
    qwen.local.adapters["a"] = qwen.local.denoiser.read_adapter(received(upload), upload.header.lora)
    assert training.drift(policy, rollout(qwen, adapter="a")) == 0


def test_a_processor_that_raises_is_named_and_a_changed_setting_of_it_is_too(qwen):
    class Raising:
        def __call__(self, *arguments, **keywords):
            raise NotImplementedError

    model = qwen.base()
    model.set_attn_processor(Raising())
    with refused("model", r"transformer_blocks\.0\.attn has processor=.*Raising"):
        training.drift(model, rollout(qwen))
    modifications.damp_attention(model := qwen.base())
    batch = rollout(qwen, qwen.serve(patch=f"{PATCHES}:damp_attention"))
    assert training.drift(model, batch) == 0 == training.drift(model, batch)
    assert model.transformer_blocks[1].attn.processor.calls == 2
    model.transformer_blocks[1].attn.processor.factor = 0.7
    with refused("model", "factor=0.5"):
        training.drift(model, batch)


@pytest.mark.parametrize(
    ("owner", "name", "cause"),
    [
        (transformer_qwenimage.QwenImageTransformerBlock, "_modulate", "transformer_blocks.0 runs .*changed"),
        (transformer_qwenimage.QwenDoubleStreamAttnProcessor2_0, "__call__", "attn runs .*changed"),
        (diffusers.models.embeddings, "get_timestep_embedding", "code of diffusers' .* computes something else"),
    ],
)
def test_a_change_to_diffusers_own_code_is_noticed_after_the_first_call(qwen, monkeypatch, owner, name, cause):
    model, batch = qwen.base(), rollout(qwen)
    assert training.drift(model, batch) == 0
    original = getattr(owner, name)

    @functools.wraps(original)
    def changed(*arguments, **keywords):
        return modifications._scaled(original(*arguments, **keywords), 1.01)

    monkeypatch.setattr(owner, name, changed)
    with refused("model", cause):
        training.drift(model, batch)
    assert training.drift(model, rollout(qwen, qwen.serve())) == 0  # a denoiser then runs that code too


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: model.pos_embed.pos_freqs.mul_(0.5), "pos_embed has other numbers in pos_freqs"),
        (lambda model: model.register_to_config(new_feature=True), "new_feature=True in its config"),
        (lambda model: model.register_to_config(zero_cond_t=True), "zero_cond_t"),
        (lambda model: model.transformer_blocks.pop(1), "transformer_blocks.1 was removed"),
        (lambda model: model.register_forward_hook(print), "transformer has a hook"),
        (lambda model: model.img_in.register_full_backward_hook(lambda *_: None), "img_in has a hook"),
        (lambda model: torch.nn.utils.parametrizations.weight_norm(model.img_in), "img_in was replaced by a Param"),
        (lambda model: model.enable_layerwise_casting(compute_dtype=torch.float32), "linear_1.weight is quantised"),
    ],
)
def test_other_changes_are_named_and_exact_false_runs_them(qwen, change, cause):
    model, batch = qwen.base(), rollout(qwen)
    assert training.drift(model, batch) == 0
    change(model)
    with refused("model", f"{cause}.*exact=False"):
        training.drift(model, batch)
    assert training.log_prob(model, batch, exact=False).isfinite().all()


@pytest.mark.parametrize("config", [{"use_dora": True}, {"lora_bias": True}])
def test_an_adapter_that_is_no_plain_lora_is_named_and_exact_false_runs_it(qwen, config):
    policy, batch = get_peft_model(qwen.base(), LoraConfig(target_modules=["to_q"], **config)), rollout(qwen)
    with refused("model", r"transformer_blocks\.0\.attn\.to_q.*exact=False"):
        training.drift(policy, batch)
    assert training.drift(policy, batch, exact=False) < 1e-5


def _in_checkpoints(model):
    for index, block in enumerate(model.transformer_blocks):
        model.transformer_blocks[index] = checkpoint_wrapper(block)


def _as_accelerate_prepares_it(model):
    mixed = torch.autocast("cpu", torch.bfloat16)(model.forward.__func__)
    model.forward = convert_outputs_to_fp32(mixed).__get__(model)


@pytest.mark.parametrize(
    "wrap",
    [
        _in_checkpoints,
        _as_accelerate_prepares_it,
        lambda model: apply_group_offloading(model, "cpu", num_blocks_per_group=1),
        lambda model: apply_group_offloading(model, "cpu", offload_type="leaf_level"),
        lambda model: model.set_attention_backend("_native_math"),
        lambda model: model.compile_repeated_blocks(),
        lambda model: setattr(model, "__class__", type("WithANewMethod", (type(model),), {"describe": lambda _: 1})),
    ],
)
@pytest.mark.parametrize("patch", [None, "damp_attention"])
def test_wrappers_and_attention_backends_are_no_modification(qwen, patched_qwen, wrap, patch):
    model = qwen.base()
    if patch:
        modifications.damp_attention(model)
    with diffusers.attention_backend("native"):  # which undoes a change of the backend for the whole process
        wrap(model)
        batch = rollout(qwen, patch and patched_qwen)
        log_probs = training.log_prob(model, batch)
        log_probs.sum().backward()
    assert torch.equal(log_probs, batch.log_probs) and model.img_in.weight.grad.any()


@pytest.fixture(scope="module")
def patched_qwen(families):
    return families("qwen_image").serve(patch=f"{PATCHES}:damp_attention")


def test_the_kit_leaves_nothing_in_the_model_after_a_pass_a_backward_pass_or_a_failure(qwen, patched_qwen):
    def attributes(model):
        return [{key: value for key, value in vars(one).items() if key != "_flowtick"} for one in model.modules()]

    def own_velocity(model, rows):
        return training.velocity(model, rows, exact=False)

    for patch, local in ((id, qwen.local), (modifications.damp_attention, patched_qwen)):
        patch(model := qwen.base())
        _in_checkpoints(model)
        batch = rollout(qwen, local)
        stock = training.velocity(model, batch, exact=False)
        before = attributes(model)
        log_probs = training.log_prob(model, batch, own_velocity)
        assert torch.equal(log_probs, batch.log_probs) and attributes(model) == before
        log_probs.sum().backward()
        failing = model.img_in.weight.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            training.log_prob(model, batch).sum().backward()
        failing.remove()
        assert attributes(model) == before
        assert torch.equal(training.velocity(model, batch, exact=False), stock)


def test_blocks_compiled_as_whole_graphs_still_run_after_a_call_of_the_kit(qwen):
    model, batch = qwen.base(), rollout(qwen)
    model.compile_repeated_blocks(fullgraph=True, backend="eager")
    assert training.drift(model, batch) == 0
    assert training.drift(model, batch, exact=False) < 1e-5


def test_a_model_is_bound_once_whatever_a_trainer_switches(qwen, monkeypatch):
    policy, batch = qwen.policy(), rollout(qwen)
    for _ in range(2):
        training.drift(policy, batch)
    monkeypatch.delattr(Structure, "of")
    with policy.train().disable_adapter():
        assert training.drift(policy, batch) == 0
    policy.enable_gradient_checkpointing()
    training.log_prob(policy.eval(), batch).sum().backward()
    assert training.drift(policy, batch) > 0


def test_a_prepared_model_refuses_a_call_that_its_own_forward_would_and_a_batch_if_it_is_modified(families, qwen):
    flux = families("flux dev")
    batch = rollout(flux)
    (row,) = batch.family.branches(batch.sample_steps(torch.float32)[0])
    with refused("guidance", "missing"):
        training.prepare(flux.base())(**batch.family.arguments(row) | {"guidance": None})
    modifications.damp_attention(model := training.prepare(qwen.base()))
    with refused("model", "processor=Damped.*one sample at a time"):
        training.drift(model, rollout(qwen, num_outputs_per_prompt=2), exact=False)


def test_a_prepared_model_runs_our_forward_pass_inside_the_models_own_hooks(qwen):
    model, batch = training.prepare(qwen.base()), rollout(qwen, num_outputs_per_prompt=2)
    plain = training.velocity(model, batch)
    model.register_forward_hook(modifications._halve)
    assert torch.equal(2 * training.velocity(model, batch, exact=False), plain)


class Halved(QwenImageTransformer):
    def forward(self):
        return [output / 2 for output in super().forward()]

    @classmethod
    def miniature(cls, config):
        return None


class HalvedQwen(QwenImage):
    architecture = Halved


def test_a_familys_subclass_runs_its_own_architecture_on_both_sides_under_another_digest(qwen):
    ours = rollout(qwen, Local(qwen.folder, pipeline=f"{__name__}:HalvedQwen"))
    plain, model = rollout(qwen), qwen.base()
    assert training.drift(model, ours) == 0
    assert torch.equal(2 * training.velocity(model, ours), training.velocity(model, plain))
    assert ours.settings[0].numerics["digest"] != plain.settings[0].numerics["digest"]


@pytest.mark.parametrize("file", ["nn/blocks.py", "models/qwen_image/transformer.py", "nn/kernels/matmul.c"])
def test_an_edit_to_one_of_our_forward_passes_changes_the_digest(monkeypatch, file):
    before = numerics._source_digest.__wrapped__(QwenImage)
    read = numerics.Path.read_bytes
    monkeypatch.setattr(numerics.Path, "read_bytes", lambda path: read(path) + b" " * str(path).endswith(file))
    assert numerics._source_digest.__wrapped__(QwenImage) != before


@pytest.mark.parametrize(
    ("patch", "cause"),
    [
        ("missing", "cannot be loaded"),
        ("broken", "no such layer"),
        ("returning_another", "in place"),
        ("ALL", "no func"),
    ],
)
def test_a_bad_patch_is_refused_at_the_start(qwen, patch, cause):
    with refused("patch", cause):
        qwen.serve(patch=f"{PATCHES}:{patch}")


def test_the_weights_that_a_patch_added_can_be_updated_and_restored(qwen):
    local = qwen.serve(patch=f"{PATCHES}:everything")
    before = local.rollout(**qwen.plain, **WINDOW)
    local.update_weights({"side.gain": local.denoiser.model.parts["transformer"].side.gain * 3})
    assert (local.rollout(**qwen.plain, **WINDOW).all_latents != before.all_latents).any()
    local.update_weights({"side.gain": None})
    assert_same_bits(local.rollout(**qwen.plain, **WINDOW), before)
