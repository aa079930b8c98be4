import io
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from flowtick.client.request import build
from flowtick.errors import Error
from flowtick.models.sensenova import pixels
from flowtick.models.sensenova.transformer import SenseNovaTransformer
from flowtick.nn.kv_cache import PART_TOKENS
from flowtick.options import Limits
from gateway.admission import admit
from tests.data.sensenova.token_head import write_u1
from tests.support.checks import refused
from tests.support.driver import Driver, assert_identical
from tests.support.sensenova_cases import CASES, DATA, MODEL, NINE
from tests.support.weight_files import edit_json

PLAIN, THINK, TEXT, EDIT = (CASES[name].keywords for name in ("plain", "think_closed", "text", "edit"))


@pytest.fixture(scope="module")
def driver():
    return Driver(MODEL)


@pytest.fixture(scope="module")
def drivers(driver, tmp_path_factory):
    return {"u1.5": driver, "u1": Driver(write_u1(tmp_path_factory.mktemp("u1") / "model"))}


def png(image: Image.Image, **options) -> bytes:
    image.save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


@pytest.mark.parametrize("name", CASES)
def test_result_matches_vllm_omni(drivers, name):
    state = drivers[CASES[name].model].run(**CASES[name].keywords)
    CASES[name].check(state.text, state.tensors.get("pixels"))


@pytest.mark.parametrize("model", ["u1", "u1.5"])
def test_result_is_bit_identical_alone_and_in_a_batch(drivers, model):
    requests = [case.keywords for case in NINE.values()] if model == "u1.5" else [PLAIN]
    requests += [
        PLAIN | {"height": 32, "width": 32, "true_cfg_scale": 1},
        THINK | {"height": 96, "num_outputs_per_prompt": 3, "temperature": 0.9, "max_tokens": 9},
    ]
    requests = [keywords | {"output_type": "latent"} for keywords in requests]
    for keywords, batched in zip(requests, drivers[model].together(requests, most_samples=2), strict=True):
        assert_identical(drivers[model].run(**keywords), batched)


def test_bf16_is_independent_of_the_batch_and_near_fp32(driver):
    bf16 = Driver(MODEL, torch.bfloat16)
    requests = [PLAIN | {"num_outputs_per_prompt": 2}, TEXT]
    batched = bf16.together(requests)
    for keywords, state in zip(requests, batched, strict=True):
        assert_identical(bf16.run(**keywords), state)
    exact = driver.run(**requests[0]).tensors["pixels"]
    assert (batched[0].tensors["pixels"].float() - exact).abs().mean() < 4


def test_an_output_of_a_group_is_the_image_of_its_seed(driver):
    group = driver.run(**PLAIN | {"num_outputs_per_prompt": 2}).tensors["pixels"]
    assert not torch.equal(group[0], group[1])
    assert torch.equal(group[1], driver.run(**PLAIN | {"seed": 2}).tensors["pixels"][0])


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        (THINK, "think_end"),
        (CASES["think_ended"].keywords, "stop"),
        (THINK | {"max_tokens": 3}, "length"),
        (THINK | {"max_tokens": 0}, "length"),
    ],
)
def test_a_thought_is_cached_without_its_turn_end_before_the_image(driver, keywords, reason):
    state = driver.undecoded(**keywords)
    written = len(state.context.writer.tokens) + len(driver.denoiser.tokenizer.encode("\n\n<img>"))
    assert state.finish_reason == reason
    assert state.context.full.length == len(state.job.conditioning["prompt_embeds"][0]) + written
    assert driver.finish([state])[0].tensors["pixels"].shape == (1, 64, 96, 3)


def test_text_runs_past_the_end_of_a_thought_and_stops_at_the_end_of_the_turn(driver, monkeypatch):
    script = iter([50, driver.denoiser.think_end, 51, driver.denoiser.turn_end])
    monkeypatch.setattr(driver.denoiser, "_logits", lambda rows: [torch.eye(400)[next(script)] for _ in rows])
    state = driver.run(**TEXT)
    assert (state.context.writer.tokens, state.finish_reason) == ([50, driver.denoiser.think_end, 51], "stop")


def test_text_of_zero_tokens_finishes_in_its_first_step(driver, monkeypatch):
    monkeypatch.setattr(
        driver.denoiser, "_logits", lambda rows: [torch.eye(400)[driver.denoiser.turn_end] for _ in rows]
    )
    state = driver.start(**TEXT)
    driver.tick([state])
    assert (state.text, state.finish_reason, driver.tick([state])) == ("", "stop", False)
    assert driver.denoiser.prepare_steps_remaining(driver.start(**TEXT | {"max_tokens": 0})) == 0


def test_prepare_steps_remaining_counts_down_to_the_cap(driver):
    state = driver.start(**TEXT | {"prompt": "a red sign, " * 150, "max_tokens": 4})
    parts = -(-len(state.job.conditioning["prompt_embeds"][0]) // PART_TOKENS)
    counts = [driver.denoiser.prepare_steps_remaining(state)]
    while driver.tick([state]):
        counts.append(driver.denoiser.prepare_steps_remaining(state))
    assert parts > 1
    assert (counts, state.finish_reason) == (list(range(parts + 3, -1, -1)), "length")


def test_sampling_follows_the_seed_and_not_the_global_generator(driver):
    texts = []
    for global_seed, seed in [(0, 1), (1, 1), (0, 2)]:
        torch.manual_seed(global_seed)
        texts.append(driver.run(**TEXT | {"temperature": 1.5, "seed": seed}).text)
    assert texts[0] == texts[1] != texts[2]


def test_a_step_that_raises_can_run_again_with_the_same_result(driver, monkeypatch):
    keywords = THINK | {"temperature": 0.5, "max_tokens": 6, "output_type": "latent", "num_outputs_per_prompt": 2}
    expected, countdown = driver.run(**keywords), 0

    def failing(function):
        def call(*arguments):
            nonlocal countdown
            result = function(*arguments)
            if (countdown := countdown - 1) == 0:
                raise RuntimeError("a fault")
            return result

        return call

    monkeypatch.setattr(SenseNovaTransformer, "decode", failing(SenseNovaTransformer.decode))
    monkeypatch.setattr(pixels, "predicted", failing(pixels.predicted))
    # Every tick of two requests fails at this call, if it has so many. The runner then tries each alone.
    for failing_call in range(1, 9):
        states, countdown = [driver.start(**keywords) for _ in range(2)], failing_call
        while driver.tick(states):
            countdown = failing_call
        for state in driver.finish(states):
            assert_identical(state, expected)


def test_two_halves_equal_the_whole(driver):
    keywords = THINK | {"temperature": 0.7, "max_tokens": 5}
    whole = driver.run(**keywords, return_trajectory_latents=True, return_trajectory_decoded=True).tensors
    latents = driver.run(**keywords, stop_step=1).tensors["latents"]
    assert torch.equal(latents, whole["trajectory_latents"][:, 1])
    assert torch.equal(driver.run(**keywords, start_step=1, latents=latents).tensors["pixels"], whole["pixels"])
    assert torch.equal(whole["trajectory_decoded"][:, 4], whole["pixels"])


def test_a_preview_estimates_the_finished_image(driver):
    state = driver.start(**PLAIN, preview_every=1)
    while state.step < 1:
        driver.tick([state])
    one_step = driver.run(**PLAIN | {"num_inference_steps": 1}).tensors["pixels"]
    assert torch.equal(driver.denoiser.preview(state), one_step)


@pytest.mark.parametrize("keywords", [THINK, TEXT, CASES["edit_three_branches"].keywords])
def test_memory_covers_the_kv_caches(driver, keywords):
    state = driver.undecoded(**keywords | {"height": 32, "width": 32})
    held = sum(
        x.nbytes for prefix in state.context.prefixes.values() for layer in prefix.cache.layers.values() for x in layer
    )
    assert held <= driver.denoiser.memory(state.job) < 3 * held


@pytest.mark.gpu
def test_a_gpu_generates_nearly_what_the_cpu_does(driver):
    keywords = CASES["edit_equal_scales"].keywords
    state = Driver(MODEL, torch.bfloat16, "cuda:0").run(**keywords)
    assert (state.tensors["pixels"].cpu().float() - driver.run(**keywords).tensors["pixels"]).abs().mean() < 4


@pytest.mark.parametrize(
    ("keywords", "field"),
    [
        ({"prompt": None, "prompt_token_ids": [1, 2]}, "prompt"),
        ({"prompt": "x " * 33000}, "prompt"),
        ({"think": True, "max_tokens": 32700}, "max_tokens"),
        ({"img_cfg_scale": 2}, "img_cfg_scale"),
        ({"modalities": ["text"], "think": True}, "think"),
        ({"extra_args": {"cfg_norm": "loud"}}, "extra_args"),
        ({"extra_args": {"cfg_interval": [0.6, 0.2]}}, "extra_args"),
        ({"extra_args": {"cfg_interval": ["a", 1]}}, "extra_args"),
        ({"extra_args": {"cfg_interval": [0.5]}}, "extra_args"),
        ({"extra_args": {"timestep_shift": 0}}, "extra_args"),
        ({"extra_args": {"timestep_shift": 1e30}}, "extra_args"),
        ({"extra_args": {"t_eps": -1}}, "extra_args"),
        (EDIT | {"extra_args": {"cfg_norm": "cfg_zero_star"}}, "extra_args"),
        (EDIT | {"prompt": "<image> and <image>"}, "prompt"),
        (EDIT | {"prompt": "<IMG_CONTEXT>"}, "prompt"),
        ({"image": (DATA / "plain.png").read_bytes()[:5000]}, "image"),
    ],
)
def test_a_bad_request_is_refused_before_it_starts(driver, keywords, field):
    with refused(field):
        driver.denoiser.memory(driver.job(**PLAIN | keywords))


def test_a_scale_below_one_earns_a_warning_unless_it_guides_an_edit(driver):
    assert "no effect" in driver.start(**PLAIN, true_cfg_scale=0.5).warnings[0]
    assert driver.start(**EDIT, true_cfg_scale=0.5).warnings == []


def test_an_input_image_is_turned_upright_laid_on_white_and_resized(driver):
    def read(file, warnings, **keywords):
        request = build({"image": file, "extra_args": {"do_resize": False}, **keywords})
        return driver.denoiser.model.read_images(request, warnings)

    (exif := Image.Exif())[0x0112] = 6  # a quarter turn
    [clear] = read(png(Image.new("RGBA", (128, 32)), exif=exif), warnings := [])
    assert clear.shape == (1024, 256, 3) and (clear == 255).all()
    assert len(warnings) == 1 and "white" in warnings[0]
    [deep] = read(png(Image.fromarray(np.full((512, 512), 0x8000, np.uint16))), warnings := [])
    assert (deep == 128).all() and not warnings
    [large] = read(png(Image.new("1", (6000, 3000))), [])
    assert large.shape == (1440, 2880, 3)
    [small] = read(png(Image.new("1", (6000, 1500))), [], resolution=128)
    assert small.shape == (64, 256, 3)


@pytest.mark.parametrize("image", [png(Image.new("RGB", (402, 2))), [DATA / "source.png"] * 65], ids=["thin", "many"])
def test_images_past_the_models_limits_are_refused_at_admission(driver, image):
    with refused("image", "at most"):
        admit("generate", build({"prompt": "a", "image": image}), driver.denoiser.capabilities, None, Limits())


def test_a_checkpoint_that_lacks_a_tensor_is_refused_by_its_name(tmp_path):
    model = shutil.copytree(MODEL, tmp_path / "model")
    weights = load_file(MODEL / "model.safetensors")
    del weights["language_model.model.norm_mot_gen.weight"]
    save_file(weights, model / "model.safetensors")
    with pytest.raises(Error, match=r"lacks language_model\.model\.norm_mot_gen\.weight"):
        Driver(model)


def test_the_base_of_rope_may_stand_under_rope_parameters_alone_and_scaling_is_refused(tmp_path):
    config = shutil.copytree(MODEL, tmp_path / "model") / "config.json"
    language = json.loads(config.read_text())["llm_config"]
    del language["rope_theta"]
    edit_json(config, llm_config=language)
    state = Driver(config.parent).run(**PLAIN)
    CASES["plain"].check(state.text, state.tensors["pixels"])
    edit_json(config, llm_config=language | {"rope_scaling": {"rope_type": "yarn", "factor": 4}})
    with refused("model", "yarn"):
        Driver(config.parent)


def test_the_authors_deep_head_is_refused_by_its_name(tmp_path):
    config = shutil.copytree(MODEL, tmp_path / "model") / "config.json"
    edit_json(config, fm_head_layers=12, use_pixel_head=False)
    with refused("model", "fm_head_layers"):
        Driver(config.parent)
