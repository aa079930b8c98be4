"""A file's meaning comes from that file, or it is refused: no neighbour's config, guessed alpha or dropped tensor."""

import copy
import shutil
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from diffusers import WanTransformer3DModel
from safetensors.torch import load_file, save_file

from flowtick.checkpoint import Checkpoint, accounting, parts
from flowtick.checkpoint.unscale import unscale
from flowtick.client import uploads
from flowtick.options import ModelOptions
from tests.support.checks import refused
from tests.support.tiny_models import write_language_model
from tests.support.weight_files import edit, to_scaled_fp8

LAYERS = torch.nn.Sequential(torch.nn.Linear(4, 4))


def save_with_peft(folder, rank, alpha):
    config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=["0"])
    peft.get_peft_model(copy.deepcopy(LAYERS), config).save_pretrained(folder)
    return folder / "adapter_model.safetensors"


def alpha_of(source, alpha=None):
    """None stands for the rank."""
    lora = uploads.adapter("a", source, alpha).header.lora
    return lora.alpha if lora.HasField("alpha") else None


@pytest.mark.parametrize("rank", [8, 64])
def test_a_neighbours_config_does_not_count(tmp_path, rank):
    theirs = save_with_peft(tmp_path, 64, 128)
    factors = {"transformer.0.lora_A.weight": torch.ones(rank, 4), "transformer.0.lora_B.weight": torch.ones(4, rank)}
    save_file(factors, style := tmp_path / "style.safetensors")
    assert (alpha_of(style), alpha_of(theirs), alpha_of(tmp_path)) == (None, 128, 128)


def test_a_renamed_file_takes_the_config_beside_it_only_if_it_is_alone_and_has_its_rank(tmp_path):
    mine = save_with_peft(tmp_path, 8, 32).rename(tmp_path / "mine.safetensors")
    assert alpha_of(mine) == 32
    shutil.copy(mine, other := tmp_path / "other.safetensors")
    with refused("alpha", "may or may not be"):
        alpha_of(mine)
    assert alpha_of(mine, 16) == 16
    other.unlink()
    theirs = save_with_peft(tmp_path, 64, 128)
    assert alpha_of(mine) is None
    theirs.unlink()
    assert alpha_of(mine) is None
    with refused("weights", "r=64, which is not the rank"):
        alpha_of(mine.rename(theirs))


def test_pefts_file_without_its_config_needs_an_alpha(tmp_path):
    file = save_with_peft(tmp_path, 8, 32)
    (tmp_path / "adapter_config.json").unlink()
    for source in (file, tmp_path):
        with refused("alpha", "adapter_config.json, or give alpha"):
            alpha_of(source)
        assert alpha_of(source, 32) == 32


@pytest.mark.parametrize(
    "name", ["model.layers.0.self_attn.q_norm.weight", "model.layers.1.self_attn.sinks", "model.embed_norm.weight"]
)
def test_a_language_model_with_tensors_that_its_config_leaves_out_is_refused(tmp_path, name):
    folder = write_language_model(tmp_path, "llama")
    edit(folder / "model.safetensors", lambda tensors: tensors | {name: torch.ones(8)})
    with refused("model", f"{name}.*unused"):
        parts.load_model(transformers.AutoModelForCausalLM, Checkpoint("", folder), "", torch.float32, True)


def test_a_tower_beside_a_language_model_is_still_spare():
    used = ["model.layers.0.mlp.weight", "model.norm.weight"]
    accounting.judge("", used, (), ["model.visual.blocks.0.qkv.weight", "v_head.weight"], (), allow_spare=True)


@pytest.mark.slow
def test_the_remedy_for_a_single_file_in_scaled_fp8_keeps_the_scales(tmp_path):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "text_dim": 8, "ffn_dim": 8, "num_layers": 1}
    model = WanTransformer3DModel(**sizes).requires_grad_(False)
    model.save_config(tmp_path)
    scaled = to_scaled_fp8(model.state_dict())
    as_comfy = {name.replace(".weight_scale", ".scale_weight"): tensor for name, tensor in scaled.items()}
    save_file(as_comfy | {"scaled_fp8": torch.zeros(2)}, file := tmp_path / "fp8.safetensors")
    with refused("model", "python -m flowtick.checkpoint.unscale FILE OUT"):
        Checkpoint.of(ModelOptions(model=str(file)))
    command = [sys.executable, "-m", "flowtick.checkpoint.unscale", file, out := tmp_path / "plain.safetensors"]
    subprocess.run(command, check=True)
    torch.testing.assert_close(load_file(out), unscale(scaled), rtol=0, atol=0)
    converted = WanTransformer3DModel.from_single_file(str(out), config=str(tmp_path), local_files_only=True)
    # e4m3 has three bits of mantissa.
    torch.testing.assert_close(converted.state_dict(), model.state_dict(), rtol=0.07, atol=1e-4)


def test_other_kinds_of_scales_are_not_taken_for_scaled_fp8():
    weight = torch.ones(4, 4).to(torch.float8_e4m3fn)
    for tensors in (
        {"a.weight": weight, "a.weight_scale": torch.ones(2, 2)},
        {"a.weight": weight, "a.weight_scale_inv": torch.ones(1)},
        {"a.weight": torch.ones(4, 2, dtype=torch.uint8), "a.weight_scale": torch.ones(1)},
    ):
        with refused("file", "without scales"):
            unscale(tensors)
