"""flowtick.compat.vllm_omni with the real package's types, and against its own pipeline."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from transformers import AutoTokenizer
from vllm_omni.diffusion.request import OmniDiffusionRequest
from vllm_omni.inputs.data import (
    OmniCustomPrompt,
    OmniDiffusionSamplingParams,
    OmniEmbedsPrompt,
    OmniTextPrompt,
    OmniTokensPrompt,
    token_inputs_omni,
)
from vllm_omni.lora.request import LoRARequest
from vllm_omni.outputs import OmniRequestOutput

from flowtick import training
from flowtick.checkpoint import DEMO
from flowtick.compat.vllm_omni import Omni
from flowtick.models.qwen_image import TEMPLATE
from tests.compat.omni import on_cpu
from tests.support.checks import grey_levels_apart, refused

RED, BLUE = "a red circle", "a big blue square on the left"
SMALL = {"height": 32, "width": 48, "num_inference_steps": 3, "seed": 0, "output_type": "latent"}
SENSENOVA = Path(__file__).parents[2] / "data/sensenova"
TOKENIZER = AutoTokenizer.from_pretrained(DEMO / "tokenizer")


def params(**changes):
    return OmniDiffusionSamplingParams(**SMALL | changes)


def ids(text):
    return TOKENIZER.encode(TEMPLATE.format(text))


def seeded(seed):
    return torch.Generator().manual_seed(seed)


@pytest.fixture(scope="module")
def omni(client):
    return Omni(client)


@pytest.fixture(scope="module")
def gives(omni, client):
    """Asserts that the outputs are, in order, those of some native requests."""

    def gives(prompts, sampling, *requests):
        outputs = omni.generate(prompts, sampling)
        for output, request in zip(outputs, requests, strict=True):
            np.testing.assert_array_equal(output.latents, client.generate(**SMALL | request).latents)

    return gives


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    with on_cpu.qwen_image(DEMO, tmp_path_factory.mktemp("omni")) as run:
        yield run


@pytest.mark.parametrize(
    ("prompt", "seeds", "changes"),
    [
        (RED, [1], {}),
        ({"prompt": BLUE, "negative_prompt": ""}, [2], {"height": 64, "width": 64, "num_inference_steps": 10}),
        ({"prompt": RED, "negative_prompt": BLUE}, [3, 4], {"true_cfg_scale": 2.5, "cfg_normalize": False}),
        (RED, [5], {"sigmas": [1.0, 0.6, 0.3], "guidance_scale": 1.0}),
        (RED, [6], {"latents": torch.randn(1, 6, 64, generator=seeded(0))}),
    ],
)
def test_latents_equal_those_of_vllm_omnis_own_pipeline(theirs, omni, prompt, seeds, changes):
    def sampling():
        generator = [seeded(seed) for seed in seeds] if len(seeds) > 1 else seeded(seeds[0])
        return params(generator=generator, num_outputs_per_prompt=len(seeds), **changes)

    (output,) = omni.generate(prompt, sampling())
    torch.testing.assert_close(output.latents, theirs(prompt, sampling()), atol=1e-4, rtol=0)


def test_each_request_gets_an_output_object_in_order(omni, client):
    prompts = [RED, OmniTextPrompt(prompt=BLUE)]
    outputs = omni.generate(prompts, [params(output_type=None, num_outputs_per_prompt=2)])
    for output, prompt, text in zip(outputs, prompts, (RED, BLUE), strict=True):
        assert isinstance(output, OmniRequestOutput) and output.finished and output.final_output_type == "image"
        assert output.prompt == prompt and isinstance(output.images[0], Image.Image)
        expected = client.generate(text, **SMALL | {"output_type": "np"}, num_outputs_per_prompt=2)
        np.testing.assert_array_equal(output.images, expected.pixels)
    assert outputs[0].request_id != outputs[1].request_id and omni.generate([]) == []
    assert omni.generate(RED)[0].images[0].size == (64, 64)


def test_every_form_of_a_prompt_gives_the_texts_result(gives, client):
    embeds = client.encode(RED).torch()["prompt_embeds"]
    padded, mask = torch.cat([embeds[0], embeds[0]]), torch.arange(2 * embeds.shape[1]) < embeds.shape[1]
    forms = [
        ids(RED),
        torch.tensor(ids(RED)),
        OmniTokensPrompt(prompt_token_ids=ids(RED)),
        token_inputs_omni(ids(RED), cache_salt="a"),
        OmniCustomPrompt(prompt_ids=[0, *ids(RED)], prompt_mask=torch.arange(len(ids(RED)) + 1) > 0),
        OmniEmbedsPrompt(prompt_embeds=embeds[0]),
        OmniEmbedsPrompt(prompt_embeds=embeds),
        {"additional_information": {"prompt_embeds": [padded], "prompt_embeds_mask": [mask]}},
        {"additional_information": {"prompt_ids": ids(RED)}},
        {"prompt": RED, "additional_information": {"prompt": [BLUE]}},
        {"prompt": RED, "prompt_ids": [], "negative_prompt_ids": [[]], "multi_modal_data": {}, "modalities": ["image"]},
        {"prompt": BLUE, "prompt_ids": ids(RED)},
        {"prompt": BLUE, "prompt_token_ids": ids(RED)},
        {"prompt": BLUE, "prompt_token_ids": ids(BLUE), "prompt_embeds": embeds},
    ]
    gives(forms, params(), *[{"prompt": RED}] * len(forms))
    gives(ids(RED), params(), {"prompt": RED})


def test_every_form_of_a_negative_prompt_gives_the_texts_result(gives, client):
    embeds = client.encode(BLUE).torch()["prompt_embeds"][0]
    forms = [{"negative_prompt": "", "negative_prompt_ids": ids(BLUE)}, {"negative_prompt_embeds": [embeds]}]
    gives([{"prompt": RED} | form for form in forms], params(), *[{"prompt": RED, "negative_prompt": BLUE}] * 2)


def test_rows_of_ids_are_requests_of_their_own(gives):
    padded = TOKENIZER.pad({"input_ids": [ids(RED), ids(BLUE)]}, return_tensors="pt")
    square = OmniCustomPrompt(
        prompt_ids=padded.input_ids, prompt_mask=padded.attention_mask, negative_prompt_ids=ids("")
    )
    gives(square, params(), *({"prompt": text, "negative_prompt": ""} for text in (RED, BLUE)))
    ragged = OmniCustomPrompt(prompt_ids=[ids(RED), ids(BLUE)], negative_prompt_ids=[ids(BLUE), ids(RED)])
    gives(ragged, params(), {"prompt": RED, "negative_prompt": BLUE}, {"prompt": BLUE, "negative_prompt": RED})


def test_a_generator_gives_its_seed_and_wins_over_seed(gives):
    pair = {"num_outputs_per_prompt": 2}
    gives(RED, params(generator=seeded(9), **pair), {"prompt": RED, "seed": 9} | pair)
    gives(RED, params(generator=seeded(2**63 + 9)), {"prompt": RED, "seed": 9})


def test_parameters_that_vllm_omni_has_filled_in_are_taken(gives):
    gives(RED, OmniDiffusionRequest(RED, params(), "0").sampling_params, {"prompt": RED})


def test_sde_settings_in_extra_args_make_a_rollout(omni, client):
    sde = {"noise_level": 0.5, "sde_window_size": 2, "sde_window_range": (0, 3), "sde_type": "dance_sde"}
    prompts = [{"prompt": RED, "extra_args": {"noise_level": 0.9}}, RED]
    for output, level in zip(omni.generate(prompts, params(extra_args=sde)), (0.9, 0.5), strict=True):
        expected = client.rollout(RED, **SMALL, **sde | {"noise_level": level})
        for name in ("latents", "log_probs", "timesteps"):
            np.testing.assert_array_equal(getattr(output, f"trajectory_{name}"), expected.tensors[f"all_{name}"])
        embeddings = output.multimodal_output["metadata"]["prompt_embeddings"]
        np.testing.assert_array_equal(embeddings["prompt_embeds"], expected.prompt_embeds)
        assert len(training.collate(output.custom_output["flowtick"])) == 2


def test_rollouts_and_plain_requests_keep_their_order(omni):
    outputs = omni.generate([{"prompt": RED, "extra_args": {"sde_steps": [0]}}, RED], params())
    assert [output.trajectory_log_probs is None for output in outputs] == [False, True]


def test_a_trajectory_holds_every_state(omni):
    (output,) = omni.generate(RED, params(return_trajectory_latents=True, return_trajectory_decoded=True))
    assert output.trajectory_latents.shape == (1, 4, 6, 64) and output.trajectory_decoded[0].shape == (4, 32, 48, 3)
    assert torch.equal(output.trajectory_latents[:, -1], output.latents)


def test_a_lora_request_is_sent_once_and_again_when_it_changes(omni, client, gives, tmp_path):
    def write(folder, seed):
        folder.mkdir(exist_ok=True)
        down, up = torch.randn(2, 96, generator=seeded(seed)), torch.randn(64, 2, generator=seeded(seed))
        save_file({"proj_out.lora_A.weight": down, "proj_out.lora_B.weight": up}, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 2}')
        client.load_adapter("same", folder)
        return str(folder)

    def uploads(lora):
        version = client.status().weights_version
        gives(RED, params(lora_request=lora, lora_scale=0.1), {"prompt": RED, "adapter": "same", "lora_scale": 0.1})
        return client.status().weights_version - version

    lora = LoRARequest("style", 1, write(tmp_path / "a", 0))
    assert (uploads(lora), uploads(lora)) == (1, 0)
    assert uploads(LoRARequest("style", 1, write(tmp_path / "a", 1), load_inplace=True)) == 1
    lora = LoRARequest("style", 2, write(tmp_path / "b", 2))
    assert uploads(lora) == 1
    client.unload_adapter("style")
    assert uploads(lora) == 1
    gives(RED, params(lora_request=lora, lora_scale=0.0), {"prompt": RED})


def test_the_gateways_warnings_are_raised(omni):
    with pytest.warns(UserWarning, match="without a negative prompt"):
        omni.generate(RED, params(true_cfg_scale=3.0))


def test_every_field_is_read_and_refused_by_name_at_a_senseless_value(omni):
    for field in dataclasses.fields(OmniDiffusionSamplingParams):
        if field.name != "guidance_scale_provided":  # which only repeats whether guidance_scale is set
            setattr(sampling := params(), field.name, torch.ones(2, 2) / 2)
            with refused(field.name):
                omni.generate(RED, sampling)


def advanced():
    torch.randn(1, generator=(generator := seeded(0)))
    return generator


@pytest.mark.parametrize(
    ("prompt", "changes", "field"),
    [
        (RED, {"num_frames": 81}, "num_frames"),
        (RED, {"layers": 2}, "layers"),
        (RED, {"kv_metadata": {"kv_lens": [1]}}, "kv_metadata"),
        (RED, {"generator_device": "cuda"}, "generator_device"),
        (RED, {"guidance_scale": 3.5}, "guidance_scale"),
        (RED, {"width": 1000}, "width"),
        (RED, {"generator": advanced()}, "generator"),
        (RED, {"generator": [seeded(0), seeded(1)]}, "generator"),
        (RED, {"generator": [seeded(0)] * 2, "num_outputs_per_prompt": 2}, "generator"),
        (RED, {"extra_args": {"noise": 1}}, "extra_args"),
        (RED, {"extra_args": {"height": 64}}, "extra_args"),
        (RED, {"lora_request": LoRARequest("a", 1, "no/such/folder")}, "lora_request"),
        (RED, {"lora_scale": 0.5}, "lora_scale"),
        (None, {}, "prompts"),
        ({"prompt_ids": []}, {}, "prompt"),
        ({"prompt": RED, "prompt_ids": [0]}, {}, "prompt_ids"),
        ({"prompt_ids": ids(RED), "prompt_token_ids": ids(BLUE)}, {}, "prompt_token_ids"),
        ({"prompt_ids": [ids(RED)] * 2, "negative_prompt_ids": [ids("")] * 3}, {}, "negative_prompt_ids"),
        ({"prompt": RED, "negative_prompt_ids": [ids("")] * 2}, {}, "negative_prompt_ids"),
        ({"prompt": RED, "multi_modal_data": {"video": [0]}}, {}, "multi_modal_data"),
        ({"prompt": RED, "multi_modal_data": {"image": [Image.new("RGB", (8, 8))] * 2}}, {}, "image"),
        ({"prompt": RED, "model_intermediate_buffer": {"a": 1}}, {}, "model_intermediate_buffer"),
        ({"prompt": RED, "additional_information": {"speaker": "a"}}, {}, "speaker"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(omni, prompt, changes, field):
    with refused(field):
        omni.generate([RED, prompt], params(**changes))


def test_parameters_for_several_stages_are_refused(omni):
    with refused("sampling_params"):
        omni.generate(RED, [params(), params()])


@pytest.mark.parametrize("name", ["prompt_ids", "negative_prompt_ids"])
@pytest.mark.parametrize("value", [[0], [[0]], 0, False, True, torch.tensor(0), torch.tensor([0])])
def test_a_pipeline_without_token_ids_refuses_any_that_are_not_empty(sensenova, name, value):
    beside = {name.replace("ids", "embeds"): torch.ones(1, 64)}
    for fields in ({name: value}, {"additional_information": {name: value}}, {name: value} | beside):
        with refused(name):
            Omni(sensenova).generate({"prompt": RED} | fields, params(width=32))


def test_empty_ids_and_the_hand_off_pass_the_gate(sensenova):
    empty = {"prompt": RED, "prompt_ids": [], "negative_prompt_ids": torch.empty(0)}
    assert Omni(sensenova).generate(empty, params(width=32))[0].images
    with refused("prompt_token_ids", "from text"):  # by the pipeline, which says why
        Omni(sensenova).generate({"prompt": RED, "prompt_token_ids": [1]}, params(width=32))


@pytest.mark.parametrize("case", json.loads((SENSENOVA / "cases.json").read_text()), ids=lambda case: case["name"])
def test_sensenova_requests_in_vllm_omnis_spelling_give_its_results(sensenova, case, recwarn):
    media = {"image": Image.open(SENSENOVA / case["input_image"])} if case["input_image"] else None
    prompt = case["request"] | {"multi_modal_data": media}
    (output,) = Omni(sensenova).generate(prompt, OmniDiffusionSamplingParams(**case["sampling"]))
    if "image" in case:
        assert grey_levels_apart(output.images[0], Image.open(SENSENOVA / case["image"])) <= 2
    assert output.multimodal_output.get("text") == case["text"]
    assert output.final_output_type == ("image" if "image" in case else "text")


def test_one_stages_cache_is_what_the_next_draws_from(sensenova):
    omni, size = Omni(sensenova), {"width": 32}
    thinking = {"think": True, "max_tokens": 4}
    (whole,) = omni.generate(RED, params(**size, extra_args=thinking))
    (first,) = omni.generate(RED, params(**size, extra_args=thinking | {"return_kv": True}))
    cache = {name: first.multimodal_output[name] for name in ("past_key_values", "kv_metadata")}
    assert not first.images and first.multimodal_output["text"] == whole.multimodal_output["text"]
    assert cache["past_key_values"].key_cache[1].shape[1:] == (2, 16)
    assert torch.equal(omni.generate({}, params(**size, **cache))[0].latents, whole.latents)
    with refused("kv_metadata"):
        omni.generate({}, params(**size, past_key_values=cache["past_key_values"]))
    cache["past_key_values"].value_cache.pop()
    with refused("past_key_values"):
        omni.generate({}, params(**size, **cache))


def test_a_familys_own_tensors_come_back_and_can_be_sent_as_a_batch(flux):
    omni, same = Omni(flux), params(extra_args={"sde_steps": [0]})
    outputs = omni.generate([RED, "a blue square"], same)
    first, second = (output.multimodal_output["metadata"]["prompt_embeddings"] for output in outputs)
    assert first["pooled_prompt_embeds"].shape == (1, 12)
    batch = {name: torch.cat([first[name], second[name]]) for name in first}
    for again, output in zip(omni.generate(batch, same), outputs, strict=True):
        assert torch.equal(again.trajectory_latents, output.trajectory_latents)


def test_each_prompt_gets_its_own_clips_in_vllm_omnis_form(wan):
    same = {"height": 16, "width": 32, "num_inference_steps": 3, "seed": 0, "num_outputs_per_prompt": 2}
    same |= {"num_frames": 5, "boundary_ratio": 0.95, "guidance_scale": 4.0, "guidance_scale_2": 2.0}
    prompts = [RED, {"prompt": BLUE, "modalities": ["video"]}]
    outputs = Omni(wan).generate(prompts, OmniDiffusionSamplingParams(**same, fps=8.0, guidance_scale_2_provided=True))
    for output, prompt in zip(outputs, (RED, BLUE), strict=True):
        (clips,) = output.images
        expected = wan.generate(prompt, negative_prompt="", **same)
        assert clips.dtype == np.float32 and np.array_equal((clips * 255).round(), expected.pixels)
        assert (output.final_output_type, output.multimodal_output["fps"]) == ("video", 8)
    (still,) = Omni(wan).generate(RED, params(output_type="pil"))
    assert [[frame.size for frame in clip] for clip in still.images] == [[(48, 32)]]
    for name, value in (("fps", 23.976), ("num_frames", 8)):
        with refused(name):
            Omni(wan).generate(RED, params(**{name: value}))


def test_each_image_gets_its_own_layers_and_caption(layered):
    same = {"layers": 2, "resolution": 32, "num_inference_steps": 2, "seed": 0, "num_outputs_per_prompt": 2}
    same |= {"use_en_prompt": True}
    photo = Image.new("RGBA", (40, 40), "red")
    prompts = [{"multi_modal_data": {"image": photo}}, {"prompt": RED, "multi_modal_data": {"image": photo.rotate(45)}}]
    captioned, told = Omni(layered).generate(prompts, OmniDiffusionSamplingParams(**same | {"use_en_prompt": False}))
    assert np.shape(told.images) == (2, 2, 32, 32, 4) and "text" not in told.multimodal_output
    assert np.array_equal(told.images, layered.generate(RED, image=photo.rotate(45), true_cfg_scale=1, **same).pixels)
    (guided,) = Omni(layered).generate(prompts[1] | {"negative_prompt": " "}, OmniDiffusionSamplingParams(**same))
    expected = layered.generate(RED, image=photo.rotate(45), cfg_normalize=False, **same)
    assert np.array_equal(guided.images, expected.pixels)
    (english,) = Omni(layered).generate(prompts[0], OmniDiffusionSamplingParams(**same))
    assert english.multimodal_output["text"] == layered.encode(image=photo, resolution=32, use_en_prompt=True).text
    assert english.multimodal_output["text"] != captioned.multimodal_output["text"]


def test_strength_and_a_mask_redraw_an_image(omni, client):
    media = {"image": Image.new("RGB", (48, 32), "red"), "mask_image": Image.linear_gradient("L").resize((48, 32))}
    (output,) = omni.generate({"prompt": BLUE, "multi_modal_data": media}, params(strength=0.9))
    assert np.array_equal(output.latents, client.generate(BLUE, **SMALL, **media, strength=0.9).latents)


def test_a_lora_goes_to_the_one_of_wans_transformers_that_is_named_for_it(wan, tmp_path):
    down, up = torch.randn(2, 2, 24, generator=seeded(0))
    tensors = {"blocks.0.attn1.to_v.lora_A.weight": down, "blocks.0.attn1.to_v.lora_B.weight": up.T.contiguous()}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 2}')
    asked = params(lora_request=LoRARequest("style", 1, str(tmp_path)))
    with refused("lora_request", "transformer"):
        Omni(wan).generate(RED, asked)
    (high,) = Omni(wan, transformers={"style": "transformer"}).generate(RED, asked)
    (low,) = Omni(wan, transformers={"style": "transformer_2"}).generate(RED, asked)
    assert not torch.equal(high.latents, low.latents)
