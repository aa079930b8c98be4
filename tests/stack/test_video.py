"""Wan through a real stack: clips, their limits and their files."""

import io
import json
import re
import subprocess
import sys

import av
import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict

import flowtick
from flowtick import training
from flowtick.client.request import build
from flowtick.media import mp4
from flowtick.options import Limits
from gateway.admission import admit
from tests.support import forks
from tests.support.checks import assert_same_bits, counter, grey_levels_apart, refused
from tests.support.families import FAMILIES, Served
from tools import stock_rollout

CLIP = {"prompt": "a red circle", "height": 32, "width": 48, "num_frames": 9, "num_inference_steps": 4}
CLIP |= {"max_sequence_length": 16}


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return Served(FAMILIES["wan 2.2 a14b"], tmp_path_factory.mktemp("wan") / "model")


@pytest.fixture(scope="module")
def client(wan):
    with forks.serve(wan.folder, device="cpu", threads=1) as stack, flowtick.Client(stack.address) as client:
        yield client


def command(client, *words):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in CLIP.items() if name != "prompt"]
    words = [*words, CLIP["prompt"], *flags, "--seed=0", f"--server={client.address}"]
    subprocess.run([sys.executable, "-m", "flowtick", *words], check=True)


def blurred(pixels):
    """H.264 keeps the colours of random pixels only on the whole."""
    return np.asarray(pixels, float).reshape(-1, 4, 8, 6, 8, 3).mean((2, 4))


def test_every_form_of_a_clip_shows_the_stock_pipelines_frames(client, wan):
    keywords = CLIP | {"prompt": " a  red &amp; blue\ncircle", "guidance_scale_2": 2.0}
    expected = [
        stock_rollout.generate(wan.stock, **keywords, generator=torch.Generator().manual_seed(seed)) for seed in (3, 4)
    ]
    made = {
        kind: client.generate(**keywords, seeds=[3, 4], output_type=kind, fps=12, metadata=True)
        for kind in ("pil", "png", "mp4")
    }
    assert made["pil"].pixels.shape == (2, 9, 32, 48, 3) and grey_levels_apart(made["pil"].pixels, expected) <= 1
    assert np.array_equal(made["png"].pixels, made["pil"].pixels) and len(made["png"].png) == 18
    assert np.array_equal(made["pil"].images[1][8], made["pil"].pixels[1, 8])
    assert np.abs(blurred(made["mp4"].pixels) - blurred(expected)).mean() < 2
    file = made["mp4"].mp4[1]
    assert file.index(b"moov") < file.index(b"mdat")
    with av.open(io.BytesIO(file)) as container:
        (stream,) = container.streams
        assert (stream.codec_context.name, stream.pix_fmt, stream.average_rate) == ("h264", "yuv420p", 12)
        settings = json.loads(container.metadata["comment"])
    again = client.generate(**settings["parameters"]).pixels[settings["output"]]
    assert np.array_equal(again, made["pil"].pixels[1])


@pytest.mark.parametrize(
    ("field", "match", "changes"),
    [
        ("num_frames", "use 77 or 81", {"num_frames": 80}),
        ("num_frames", "use 1 or 5", {"num_frames": 2}),
        ("num_frames", "from 1 to 253", {"num_frames": 257}),
        ("num_frames", "from 1", {"num_frames": 0}),
        ("num_frames", "--max-clip-pixels", {"num_frames": 253, "height": 1024, "width": 1024, "limit": 2**27}),
        ("num_outputs_per_prompt", "result", {"num_frames": 253, "height": 1024, "num_outputs_per_prompt": 256}),
        ("fps", "from 1", {"fps": 0}),
        ("boundary_ratio", "from 0 to 1", {"boundary_ratio": 875}),
        ("latents", r"4, 3, 4, 6\]", {"latents": np.zeros((1, 4, 2, 4, 6))}),
        ("start_step", "euler", {"latents": np.zeros((1, 4, 3, 4, 6)), "start_step": 1}),
        ("solver", "euler", {"solver": "unipc", "sde_steps": [1]}),
    ],
)
def test_what_does_not_fit_is_refused_with_a_remedy(wan, field, match, changes):
    changes = dict(changes)
    limits = Limits(max_clip_pixels=changes.pop("limit", 2**28), max_result_bytes=2**30)
    method = "rollout" if "sde_steps" in changes else "generate"
    with refused(field, match):
        admit(method, build(CLIP | changes), wan.local.capabilities, None, limits)


def test_the_tick_and_the_memory_budget_count_frames(wan):
    short, long = (wan.local.start("generate", **CLIP | {"num_frames": count}).state for count in (1, 41))
    assert long.tokens - short.tokens == 2 * 10 * 2 * 3
    assert wan.local.denoiser.memory(long.job) - wan.local.denoiser.memory(short.job) > 2 * 40 * 32 * 48 * 3


def test_clips_decode_in_pieces_side_by_side_to_the_same_bits(wan):
    local = wan.local
    requests = [CLIP | {"num_frames": count, "seed": seed} for seed, count in enumerate((33, 33, 5))]
    started = [local.start("generate", **request) for request in requests]
    while local.tick(started):
        pass
    for decoded in range(9):
        left = [local.denoiser.decode_demand(one.state)[0] for one in started]
        assert left == [9 - decoded, 9 - decoded, max(2 - decoded, 0)]
        with torch.no_grad():
            for one in started:
                local.denoiser.decode_part(one.state, 1)
    for result, request in zip(local.finish(started), requests, strict=True):
        assert_same_bits(result, local.generate(**request))


def test_a_long_clip_takes_a_tick_for_each_frame_of_latents_that_it_decodes(client):
    before = counter(client, "denoiser", "ticks_total")
    client.generate(**CLIP | {"num_frames": 129, "num_inference_steps": 1})
    assert counter(client, "denoiser", "ticks_total") - before == 1 + 33


@pytest.mark.parametrize("family", ["wan 2.2 a14b", "wan 2.2 5b"])
def test_tiles_are_the_stock_vaes(family, tmp_path):
    served = Served(FAMILIES[family], tmp_path / "model")
    local = served.serve(vae_tile_above=1)
    for vae in (served.stock.vae, local.denoiser.model.parts["vae"]):
        vae.enable_tiling(64, 64, 48, 48)
    keywords = CLIP | {"height": 96, "width": 128, "num_frames": 5, "num_inference_steps": 1}
    expected = stock_rollout.generate(served.stock, **keywords, generator=torch.Generator().manual_seed(0))
    assert grey_levels_apart(local.generate(**keywords, seed=0).pixels[0], expected) <= 1


@pytest.mark.parametrize("name", ["transformer", "transformer_2"])
def test_a_lora_on_one_transformer_equals_stock_and_leaves_the_other_alone(client, wan, name):
    both = dict(wan.base().items())
    torch.manual_seed(0)
    both[name] = get_peft_model(both[name], LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
    weights = {f"{name}.{key}": tensor for key, tensor in get_peft_model_state_dict(both[name]).items()}
    client.load_adapter("one", weights, alpha=8, transformer=name)
    keywords = CLIP | {"sde_steps": [0, 1, 2], "seed": 0}
    result, plain = client.rollout(**keywords, adapter="one"), client.rollout(**keywords)
    expected = stock_rollout.rollout(wan.stock_on(torch.nn.ModuleDict(both)), **keywords)
    np.testing.assert_allclose(result.all_latents[:, 1:], expected["after"], atol=1e-4, rtol=0)
    unchanged = [np.array_equal(result.all_latents[:, state], plain.all_latents[:, state]) for state in (1, 3)]
    assert unchanged == [name == "transformer_2", False]
    assert training.drift(both, result) < 1e-5
    with refused("model", "transformer_2"):
        training.drift(both["transformer"], result)


def test_a_lora_in_the_authors_names_equals_diffusers_loading_it(wan):
    generator = torch.Generator().manual_seed(0)
    weights = {
        f"diffusion_model.blocks.0.self_attn.{layer}.lora_{factor}.weight": torch.randn(shape, generator=generator) / 3
        for layer in "qkvo"
        for factor, shape in (("A", (2, 24)), ("B", (24, 2)))
    }
    stock = wan.stock_on(wan.base())
    stock.load_lora_weights(dict(weights), load_into_transformer_2=True)
    wan.local.load_adapter("low", {f"transformer_2.{key}": tensor for key, tensor in weights.items()})
    expected = stock_rollout.generate(stock, **CLIP, generator=torch.Generator().manual_seed(0))
    adapted, plain = (wan.local.generate(**CLIP, seed=0, adapter=adapter).pixels[0] for adapter in ("low", None))
    assert grey_levels_apart(adapted, expected) <= 1 < grey_levels_apart(plain, expected)


def test_in_bf16_a_lora_reaches_the_layers_that_stay_in_fp32(wan):
    policy, local = wan.policy(torch.bfloat16), wan.serve(torch.bfloat16)
    local.load_adapter("a", get_peft_model_state_dict(policy), alpha=5)
    result = local.rollout(**CLIP, adapter="a", seed=0)
    assert training.drift(policy, result) < 2e-3 < training.drift(wan.base(torch.bfloat16), result)


def test_the_commands_and_the_contact_sheet_write_clips(client, tmp_path):
    expected = client.generate(**CLIP, seed=0)
    command(client, "generate", f"--output={tmp_path}/clip.mp4")
    assert np.abs(blurred(mp4.decode((tmp_path / "clip.mp4").read_bytes())) - blurred(expected.pixels)).mean() < 2
    command(client, "rollout", f"--output={tmp_path}/out", "--num-outputs-per-prompt=2")
    clip = (tmp_path / "out/000000-1.mp4").read_bytes()
    assert [size for size in range(len(clip) + 1) if not mp4.is_cut_short(clip[:size])] == [len(clip)]
    (tmp_path / "out/000000-1.mp4").write_bytes(clip[:-1])
    command(client, "rollout", f"--output={tmp_path}/out", "--num-outputs-per-prompt=2")
    assert (tmp_path / "out/000000-1.mp4").read_bytes() == clip
    page = (tmp_path / "out/index.html").read_text()
    assert re.findall('<video src="(.*?)"', page) == ["000000-0.mp4", "000000-1.mp4"]
    saved = flowtick.load(tmp_path / "out/000000.safetensors")
    assert np.array_equal(saved.pixels, client.rollout(**CLIP, seeds=saved.seeds).pixels)
    flowtick.contact_sheet([saved, expected], tmp_path / "sheet.html", scores=[1, 2, 3])
    assert (tmp_path / "sheet.html").read_text().count('<video src="data:video/mp4;base64,') == 3
