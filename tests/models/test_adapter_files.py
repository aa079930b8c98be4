"""Adapters as people have them: each generates what stock generates with it, or is refused with its cause."""

import copy
import shutil
import tempfile
from pathlib import Path

import ml_dtypes
import peft
import pytest
import torch
from hypothesis import given, settings
from safetensors.torch import save_file

import flowtick
from flowtick import adapters
from flowtick import v1 as pb
from flowtick.checkpoint import DEMO
from flowtick.client import uploads
from tests.support.adapters import dense, merge, received, save
from tests.support.adapters import read as read_upload
from tests.support.checks import grey_levels_apart, refused
from tests.support.local import Local
from tests.support.strategies import faults
from tests.support.weight_files import edit, edit_json, read, spoil, to_scaled_fp8

SMALL = {"prompt": "a red circle", "height": 32, "width": 32, "num_inference_steps": 2}


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = torch.nn.Linear(8, 12), torch.nn.Linear(12, 8)

    def forward(self, x):
        return self.second(self.first(x))


SHAPES = {"first": (12, 8), "second": (8, 12)}


def trained(**config):
    model = peft.get_peft_model(
        Layers(), peft.LoraConfig(**{"r": 2, "lora_alpha": 6, **config}, target_modules=[*SHAPES])
    )
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data += torch.randn_like(weight) / 4
    return model


def merged(source, alpha=None):
    """The plain model with our reading of an adapter in it."""
    model = Layers()
    return merge(dense(read_upload(source, {"transformer": model}, alpha)["transformer"], model), model)


def assert_same_function(ours, stock):
    x = torch.randn(5, 8, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(ours(x), stock(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("start", [True, False, "gaussian", "orthogonal", "mica", "nora"])
def test_a_start_that_leaves_the_base_weights_gives_pefts_result(tmp_path, start):
    (model := trained(init_lora_weights=start)).save_pretrained(tmp_path)
    assert_same_function(merged(tmp_path), model)


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_4", "olora"])
def test_a_start_that_changes_the_base_weights_is_refused_and_the_remedy_works(tmp_path, start):
    config = peft.LoraConfig(r=2, target_modules=[*SHAPES], init_lora_weights=start)
    model = peft.get_peft_model(Layers(), config)
    config.init_lora_weights = True  # as peft's guide has it, or loading this would split the weights again
    model.save_pretrained(tmp_path / "start")
    config.init_lora_weights = start
    model.base_model.model.first.lora_B.default.weight.data += 0.3
    model.save_pretrained(tmp_path / "trained")
    with refused("weights", "path_initial_model_for_weight_conversion"):
        merged(tmp_path / "trained")
    model.save_pretrained(tmp_path / "plain", path_initial_model_for_weight_conversion=str(tmp_path / "start"))
    assert_same_function(merged(tmp_path / "plain"), model)


@pytest.mark.parametrize(
    "config",
    [
        *({"init_lora_weights": start} for start in ("corda", "loftq", "lora_ga", "of next year")),
        *({"use_dora": True}, {"alora_invocation_tokens": [1]}, {"layer_replication": [[0, 1]]}),
        {"peft_type": "ADALORA"},
    ],
)
def test_a_config_that_asks_for_other_arithmetic_is_refused(tmp_path, config):
    trained().save_pretrained(tmp_path)
    edit_json(tmp_path / "adapter_config.json", **config)
    with refused("weights", "peft's"):
        merged(tmp_path)


def test_an_alpha_of_zero_is_refused_and_the_remedy_works(tmp_path):
    (model := trained()).save_pretrained(tmp_path)
    edit_json(tmp_path / "adapter_config.json", lora_alpha=0)
    with refused("alpha", "would change nothing"):
        merged(tmp_path)
    assert_same_function(merged(tmp_path, alpha=6), model)


def test_a_dict_of_pefts_tensors_needs_its_alpha_and_each_remedy_works(tmp_path):
    model = trained(r=8, lora_alpha=16)
    saved = peft.get_peft_model_state_dict(model)
    live = {name: tensor for name, tensor in model.named_parameters() if "lora_" in name}
    as_diffusers = {name.replace("base_model.model.", "transformer."): tensor for name, tensor in saved.items()}
    for tensors in (saved, live, as_diffusers, saved | {"base_model.model.first.alpha": torch.tensor(16)}):
        with refused("alpha", r"load_adapter\(name, model\)"):
            merged(tensors)
    model.save_pretrained(tmp_path)
    for ours in (merged(model), merged(tmp_path), merged(saved, alpha=16)):
        assert_same_function(ours, model)


def test_a_file_without_an_alpha_has_its_rank_for_one_and_so_has_a_dict_that_peft_did_not_write(tmp_path):
    model = trained(r=4, lora_alpha=4)
    saved = peft.get_peft_model_state_dict(model)
    assert_same_function(merged(save(saved, tmp_path / "lora.safetensors")), model)
    assert_same_function(merged({k.replace("base_model.model", "diffusion_model"): x for k, x in saved.items()}), model)


@pytest.mark.parametrize("tensors", [{"first.diff_b": 12}, {"first.lora_A.weight": (2, 8), "first.alpha": ()}])
def test_an_alpha_that_would_be_ignored_is_refused(tensors):
    with refused("alpha", "leave"):
        merged({name: torch.ones(shape) for name, shape in tensors.items()}, alpha=2)


def test_pefts_lora_bias_is_scaled_as_peft_scales_it(tmp_path):
    (model := trained(lora_bias=True)).save_pretrained(tmp_path)
    assert_same_function(merged(tmp_path), model)


@pytest.mark.parametrize("config", [{"r": 1}, {"r": 8}, {"r": 2, "rank_pattern": {"first": 4}}])
def test_pefts_lokr_gives_pefts_result_from_its_folder_and_is_refused_as_a_dict(tmp_path, config):
    config = peft.LoKrConfig(alpha=3, alpha_pattern={"second": 5}, target_modules=[*SHAPES], **config)
    model = peft.get_peft_model(Layers(), config)
    for name, weight in model.named_parameters():
        if "lokr_" in name:
            weight.data += torch.randn_like(weight) / 2
    model.save_pretrained(tmp_path)
    assert_same_function(merged(tmp_path), model)
    with refused("weights", "save_pretrained"):
        merged(peft.get_peft_model_state_dict(model), alpha=3)


def pair():
    return torch.nn.ModuleDict({"transformer": Layers(), "transformer_2": Layers()})


def merged_pair(source, **options):
    both = pair()
    for name, changes in read_upload(source, dict(both.items()), **options).items():
        merge(dense(changes, both[name]), both[name])
    return both


@pytest.mark.parametrize("name", ["transformer", "transformer_2"])
def test_transformer_chooses_for_a_model_a_file_and_a_dict(tmp_path, name):
    (model := trained()).save_pretrained(tmp_path)
    as_diffusers = {f"transformer.{key}": x for key, x in peft.get_peft_model_state_dict(model).items()}
    for source, alpha in ((model, None), (tmp_path, None), (as_diffusers, 6)):
        for place, ours in merged_pair(source, alpha=alpha, transformer=name).items():
            assert_same_function(ours, model if place == name else Layers())


@pytest.mark.parametrize(
    "prefix", ["transformer_2.module.base_model.model.", "module._orig_mod.base_model.model.transformer_2."]
)
def test_keys_name_the_second_transformer_among_any_wrappers(prefix):
    model = trained()
    tensors = {key.replace("base_model.model.", prefix): x for key, x in peft.get_peft_model_state_dict(model).items()}
    both = merged_pair(tensors, alpha=6)
    assert_same_function(both["transformer"], Layers())
    assert_same_function(both["transformer_2"], model)
    with refused("transformer", "belongs to transformer_2"):
        merged_pair(tensors, alpha=6, transformer="transformer")
    base = adapters.read_base({f"{prefix}first.bias": torch.ones(12)}, shapes_of(both))
    assert {name: list(own) for name, own in base.items()} == {"transformer_2": ["first.bias"]}


def shapes_of(models):
    return {name: {key: tuple(x.shape) for key, x in model.state_dict().items()} for name, model in models.items()}


def test_a_pair_of_models_says_which_has_the_lora():
    both = pair()
    both["transformer"] = trained()
    for source in (both, dict(both.items())):
        assert uploads.adapter("a", source, None).header.lora.transformer == "transformer"
        with refused("transformer", "has its LoRA on transformer"):
            uploads.adapter("a", source, None, "transformer_2")
    assert not uploads.adapter("a", trained(), None).header.lora.transformer


@pytest.mark.parametrize("name", ["transformer_2", "low", "", 2])
def test_a_transformer_that_the_model_lacks_is_refused(name):
    with refused("transformer"):
        read_upload(trained(), {"transformer": Layers()}, transformer=name)


def test_an_alpha_pattern_for_one_transformer_leaves_the_other_its_alpha(tmp_path):
    patterns = {"transformer.first": 1, "transformer_2.second": 9}
    config = peft.LoraConfig(
        r=2, lora_alpha=6, alpha_pattern=patterns, target_modules=[*SHAPES], init_lora_weights=False
    )
    model = peft.get_peft_model(pair(), config)
    model.save_pretrained(tmp_path)
    for name, ours in merged_pair(tmp_path).items():
        assert_same_function(ours, model.base_model.model[name])


@pytest.mark.parametrize("names", [("high_noise_model", "low_noise_model"), ("highway_HIGH", "highway_LOW")])
def test_a_folder_with_a_high_noise_and_a_low_noise_file_is_one_adapter(tmp_path, names):
    models = trained(), trained(r=3)
    models[0].peft_config["default"].save_pretrained(tmp_path)
    for name, model in zip(names, models, strict=True):
        save(peft.get_peft_model_state_dict(model), tmp_path / f"{name}.safetensors")
    for ours, model in zip(merged_pair(tmp_path).values(), models, strict=True):
        assert_same_function(ours, model)
    (tmp_path / f"{names[1]}.safetensors").rename(tmp_path / "slow.safetensors")
    with refused("weights", "holds 2 .safetensors files"):
        merged_pair(tmp_path)


def test_an_update_from_a_folder_sends_both_transformers(tmp_path):
    both = pair()
    both["transformer_2"].first.bias.data += 1
    for name, model in both.items():
        (tmp_path / name).mkdir()
        save(model.state_dict(), tmp_path / name / "diffusion_pytorch_model.safetensors")
        (tmp_path / name / "config.json").write_text("{}")
    found = adapters.read_base(received(uploads.base(tmp_path)), shapes_of(both))
    torch.testing.assert_close(found, {name: dict(model.state_dict()) for name, model in both.items()})


def test_an_adapter_may_be_named_like_another_format():
    model = trained()
    live = {name.replace(".default.", ".vera_style."): x for name, x in model.named_parameters() if "lora_" in name}
    assert_same_function(merged(live, alpha=6), model)


def test_a_layer_that_is_named_like_a_prefix_is_found():
    model = torch.nn.ModuleDict({"dit": Layers(), "first": torch.nn.Linear(8, 12)})
    tensors = {"base_model.model.dit.first.diff_b": torch.ones(12)}
    assert list(read_upload(tensors, {"transformer": model})["transformer"].differences) == ["dit.first.bias"]


def test_a_whole_state_dict_is_refused_by_both_calls_with_a_split_that_works():
    state = (model := trained()).state_dict()
    shapes = {name: tuple(tensor.shape) for name, tensor in Layers().state_dict().items()}
    for call in (
        lambda weights: merged(weights, alpha=6),
        lambda weights: adapters.read_base(weights, {"transformer": shapes}),
    ):
        with refused("weights", 'give load_adapter the tensors whose names contain "lora_"'):
            call(state)
    lora = {name: tensor for name, tensor in state.items() if "lora_" in name}
    assert_same_function(merged(lora, alpha=6), model)
    base = adapters.read_base({name: state[name] for name in state.keys() - lora.keys()}, {"transformer": shapes})[
        "transformer"
    ]
    torch.testing.assert_close(base, dict(Layers().state_dict()))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_a_lora_in_fp8_is_read_exactly_from_a_file_a_tensor_or_an_array(tmp_path, dtype):
    small = {name: x.to(getattr(torch, dtype)) for name, x in peft.get_peft_model_state_dict(trained()).items()}
    wide = {name: tensor.float() for name, tensor in small.items()}
    save_file(small, tmp_path / "lora.safetensors")
    for source in (tmp_path, small, {name: x.numpy().astype(getattr(ml_dtypes, dtype)) for name, x in wide.items()}):
        torch.testing.assert_close(received(uploads.adapter("a", source, 6)), wide, rtol=0, atol=0)


def test_a_lora_in_fp8_generates_what_stock_generates_with_it(stock_demo, tmp_path):
    random = torch.Generator().manual_seed(0)
    shapes = {"lora_A": (2, 96), "lora_B": (64, 2)}
    lora = {f"transformer.proj_out.{name}.weight": torch.randn(x, generator=random) / 8 for name, x in shapes.items()}
    save_file({name: x.to(torch.float8_e4m3fn) for name, x in lora.items()}, tmp_path / "lora.safetensors")
    stock = type(stock_demo)(**{**stock_demo.components, "transformer": copy.deepcopy(stock_demo.transformer)})
    stock.load_lora_weights(tmp_path, weight_name="lora.safetensors")
    expected = stock(**SMALL, generator=torch.Generator().manual_seed(0)).images[0]
    local = Local(DEMO, eager=True)
    local.load_adapter("a", received(uploads.adapter("a", tmp_path, None)))
    adapted, plain = (local.generate(**SMALL, seed=0, adapter=name).pixels[0] for name in ("a", None))
    assert grey_levels_apart(adapted, expected) <= 1 < grey_levels_apart(plain, expected)


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("lycoris_first.lokr_t2", "LoKr with a Tucker core"),
        ("lora_unet_first.lora_mid.weight", "LoCon"),
        ("lora_unet_first.oft_blocks", "OFT"),
        ("lycoris_first.a1.weight", "GLoRA"),
        ("base_model.model.first.ia3_l", "IA3"),
        ("base_model.model.first.lora_E", "AdaLoRA"),
        ("base_model.model.first.vera_lambda_b", "VeRA"),
        ("base_model.model.first.lora_embedding_A", "embedding table"),
        ("bundle_emb.word.clip_l", "textual inversion"),
        ("lycoris_first.hada_w1_a", "LoHa"),
        ("lora_unet_first.dora_scale", "DoRA"),
        ("diffusion_model.first.set_weight", "ComfyUI patch"),
        ("lora_te_layers_0_q_proj.lora_down.weight", "text encoder"),
        ("lora_te1_text_model_encoder_layers_0_mlp_fc1.lora_down.weight", "text encoder"),
        ("text_encoder_2.block.0.q.lora_A.weight", "text encoder"),
        ("first.lora_A.weight_scale", "quantised"),
    ],
)
def test_a_refusal_names_the_format_or_the_text_encoder(key, cause):
    weights = {"lycoris_first.alpha": torch.tensor(1.0), key: torch.ones(2, 2)}
    with refused("weights", cause):
        adapters.read_adapter(weights, pb.LoraConfig(), {"transformer": Layers()})


def test_an_update_reads_the_file_that_stock_would_and_refuses_scaled_fp8(tmp_path):
    file = shutil.copytree(DEMO / "transformer", tmp_path / "part") / "diffusion_pytorch_model.safetensors"
    clean = read(file)
    spoil(file, "stray file", 0)
    torch.testing.assert_close(received(uploads.base(file.parent)), clean, rtol=0, atol=0)
    edit(file, to_scaled_fp8)
    with refused("weights", "quantised"):
        adapters.read_base(
            received(uploads.base(file.parent)), {"transformer": {name: x.shape for name, x in clean.items()}}
        )


@settings(max_examples=60)
@given(fault=faults)
def test_a_spoilt_adapter_gives_pefts_result_or_an_error(fault):
    with tempfile.TemporaryDirectory() as folder:
        (model := trained()).save_pretrained(folder)
        spoil(Path(folder, "adapter_model.safetensors"), *fault, prefix="module.")
        try:
            ours = merged(folder)
        except flowtick.Error as error:
            assert error.field == "weights" and fault[0] != "stray file"
        else:
            assert_same_function(ours, model)
