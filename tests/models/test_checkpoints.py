"""Checkpoints as people have them: every pipeline reads the weights that stock would, or names the cause."""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from hypothesis import given, settings

import flowtick
from flowtick.checkpoint import accounting, parts
from flowtick.models import registry
from flowtick.models.qwen_image import QwenImage
from flowtick.models.sensenova import model as sensenova
from tests.support.checkpoint_copies import CPU, FLUX, READERS, Copy, write_originals
from tests.support.checks import refused
from tests.support.driver import Driver
from tests.support.strategies import faults
from tests.support.weight_files import edit, edit_json, read, spoil, to_scaled_fp8


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return write_originals(tmp_path_factory)


@pytest.fixture(params=READERS)
def copy(request, originals, tmp_path):
    return Copy(originals, request.param, tmp_path)


def test_a_stray_file_is_not_read_a_lone_variant_is_and_among_several_the_flag_chooses(copy):
    clean, stem = copy.load(), copy.file.stem
    copy.save_other_weights(f"{stem}_old.safetensors")
    copy.save_other_weights(f"{stem}.ema.safetensors")
    assert copy.load() == clean != copy.load(variant="ema")
    copy.file.rename(copy.file.with_name(f"{stem}.fp16.safetensors"))
    with refused("variant", "ema, fp16; choose with --variant"):
        copy.load()
    copy.file.with_name(f"{stem}.ema.safetensors").unlink()
    assert copy.load() == clean


def test_fp8_with_scales_is_refused_as_quantised(copy):
    edit(copy.file, to_scaled_fp8)
    with refused("model", f"{copy.part} is quantised"):
        copy.load()


def test_a_part_under_other_names_is_refused_by_its_own(copy):
    edit(copy.file, lambda tensors: {f"first_stage.{name}": tensor for name, tensor in tensors.items()})
    with refused("model", f"{copy.part} lacks .* holds 'first_stage"):
        copy.load()


def test_a_lora_left_inside_a_part_is_refused(copy):
    layer = max(name for name in read(copy.file) if name.endswith(".weight") and "visual" not in name)
    edit(copy.file, lambda tensors: tensors | {layer.replace(".weight", ".lora_A.weight"): torch.ones(2, 4)})
    with refused("model", "lora_A.* unused"):
        copy.load()


def test_a_whole_head_that_is_never_run_earns_a_warning(originals, tmp_path, monkeypatch):
    copy, logged = Copy(originals, "a family's encoder", tmp_path), []
    clean = copy.load()
    monkeypatch.setattr(accounting, "log", lambda level, _, **fields: logged.append((level, fields["first"])))
    edit(copy.file, lambda tensors: tensors | {"classifier.weight": torch.ones(2, 4)})
    assert copy.load() == clean and logged == [("warning", "classifier.weight")]


@pytest.mark.parametrize("reader", ["a family's transformer", "a family's encoder"])
@pytest.mark.parametrize("variant", [None, "fp16"])
def test_of_a_single_file_and_shards_the_one_that_stock_reads_is_chosen(originals, tmp_path, reader, variant):
    copy = Copy(originals, reader, tmp_path)
    kind = parts.class_of(copy.checkpoint(), copy.part)
    other = kind.from_pretrained(copy.file.parent).requires_grad_(False)
    for weight in other.parameters():
        weight.data = weight + 1
    other.save_pretrained(tmp_path / "shards", max_shard_size="20KB", variant=variant)
    shutil.copytree(tmp_path / "shards", copy.file.parent, dirs_exist_ok=True)
    stock = kind.from_pretrained(copy.file.parent, variant=variant).state_dict()
    checkpoint = copy.checkpoint(variant=variant)
    with checkpoint.reading(copy.part) as tensor:
        assert all(torch.equal(tensor(name), stock[name]) for name in checkpoint.shapes(copy.part))


def test_what_is_no_weights_file_is_refused_with_its_cause(originals, tmp_path):
    copy = Copy(originals, "a family's VAE", tmp_path)
    with refused("variant", "no files of the variant 'fp16'"):
        copy.load(variant="fp16")
    with refused("revision", "is local"):
        copy.load(revision="main")
    copy.file.write_text("version https://git-lfs.github.com/spec/v1\n")
    file = copy.file
    for name, cause in [(file.name, "git lfs pull"), ("ae.safetensors", "name the file"), ("ae.gguf", "quantised")]:
        file = file.rename(file.with_name(name))
        with refused("model", cause):
            copy.load()


def test_a_family_whose_config_is_quantised_is_left_to_diffusers_whose_refusal_says_so(originals, tmp_path):
    copy = Copy(originals, "a family's transformer", tmp_path)
    edit_json(copy.file.with_name("config.json"), quantization_config={"quant_method": "of next year"})
    assert registry.for_checkpoint(copy.checkpoint(), None) is None
    with refused("model", "transformer is quantised"):
        copy.load()


@pytest.mark.parametrize("kind", ["StableDiffusionXLInstructPix2PixPipeline", "Kandinsky5I2IPipeline"])
def test_a_pipeline_known_to_need_an_image_is_refused_before_any_weights_are_read(tmp_path, kind):
    (tmp_path / "model_index.json").write_text(json.dumps({"_class_name": kind}))
    with refused("model", "from text alone"):
        Driver(tmp_path)


def test_any_other_that_takes_an_image_is_tried_without_one_at_start_up(tmp_path, monkeypatch):
    class Optional(diffusers.FluxPipeline):
        def __call__(self, prompt, height, width, num_inference_steps, generator, output_type, image=None):
            keywords = {"generator": generator, "output_type": output_type, "max_sequence_length": 8}
            return super().__call__(prompt, height=height, width=width, num_inference_steps=1, **keywords)

    class Needed(diffusers.FluxPipeline):
        def __call__(self, prompt, height, width, num_inference_steps, generator, output_type, image=None):
            return image.size

    index = shutil.copytree(FLUX, tmp_path / "model") / "model_index.json"
    edit_json(index, _class_name="NewPipeline")
    monkeypatch.setattr(diffusers, "NewPipeline", Needed, raising=False)
    with refused("model", "from text alone"):
        Driver(index.parent)
    monkeypatch.setattr(diffusers, "NewPipeline", Optional)
    assert Driver(index.parent).run(prompt="a", height=16, width=16).tensors["pixels"].shape == (1, 16, 16, 3)


def stock_tensors(kind, folder):
    """None if stock fails, or makes up a tensor."""
    with contextlib.suppress(Exception):
        model, report = kind.from_pretrained(folder, output_loading_info=True)
        return None if report["missing_keys"] else model.state_dict()


def ours_and_stocks(copy):
    """Two state dicts under the same names."""
    checkpoint, folder = copy.checkpoint(), copy.folder / copy.part
    if copy.part == "":
        kind = transformers.AutoModelForCausalLM
        return parts.load_model(kind, checkpoint, "", torch.float32, True).state_dict(), stock_tensors(kind, folder)
    kind = parts.class_of(checkpoint, copy.part)
    if kind is transformers.Qwen2_5_VLForConditionalGeneration:
        ours = QwenImage(checkpoint).load_part(copy.part, CPU).state_dict()
        # Stock may make up the vision tower, which no prompt reaches.
        model = kind.from_pretrained(folder, ignore_mismatched_sizes=True).model.language_model
        return ours, model.state_dict()
    return parts.load(checkpoint, copy.part, CPU).state_dict(), stock_tensors(kind, folder)


@pytest.mark.parametrize(
    "reader", ["Qwen's transformer", "Qwen's encoder", "a family's VAE", "a family's encoder", "language model"]
)
@settings(max_examples=20)
@given(fault=faults)
def test_a_spoilt_part_gives_stocks_weights_or_an_error(originals, reader, fault):
    with tempfile.TemporaryDirectory() as folder:
        copy = Copy(originals, reader, Path(folder))
        spoil(copy.file, *fault)
        try:
            ours, stock = ours_and_stocks(copy)
        except flowtick.Error as error:
            assert error.field == "model" and fault[0] != "stray file"
        else:
            torch.testing.assert_close(dict(ours), dict(stock), rtol=0, atol=0)


@settings(max_examples=40)
@given(fault=faults)
def test_a_spoilt_sensenova_gives_the_clean_files_weights_or_an_error(originals, fault):
    with tempfile.TemporaryDirectory() as folder:
        copy = Copy(originals, "SenseNova's encoder", Path(folder))
        clean = read(copy.file)
        spoil(copy.file, *fault)
        try:
            checkpoint = copy.checkpoint()
            decoder = sensenova.SenseNovaModel.empty(checkpoint)
            with torch.device("meta"):
                tower = sensenova.vision_tower(checkpoint.plain_shapes(), "vision_model")
        except flowtick.Error as error:
            assert error.field == "model" and fault[0] != "stray file"
        else:
            loaded = {}
            for prefix, module in (("", decoder), ("vision_model", tower)):
                loaded |= sensenova.fill(module, checkpoint, prefix, CPU.device, CPU.dtype).named_parameters(prefix)
            torch.testing.assert_close(loaded, clean, rtol=0, atol=0, check_dtype=False)
