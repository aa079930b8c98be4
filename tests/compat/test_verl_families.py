"""verl-omni's SD3.5 and Qwen-Image-Edit recipes: what its agent loop sends, and what its training adapters read."""

import asyncio
import itertools
import json
import subprocess
import sys

import diffusers
import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model_state_dict

import flowtick
from flowtick import training
from flowtick.compat.verl_omni.server import ADAPTER, RolloutServer
from flowtick.models.qwen_image.edit import TEMPLATE
from flowtick.models.qwen_image.vision import IMAGE_SLOT
from tests.compat.test_verl_server import THEIRS
from tests.support import forks
from tests.support.checks import assert_same_bits, counter, refused
from tests.support.families import FAMILIES, Served, load_stock, random_image
from tools import random_families, reference, stock_rollout

WINDOW = {"num_inference_steps": 4, "sde_window_size": 2, "sde_window_range": (0, 3), "seed": 7, "noise_level": 0.8}
PHOTO = random_image(50, 26)


class InProcess:
    """The two calls that a rollout makes of an AsyncClient."""

    def __init__(self, local):
        self.local = local

    async def capabilities(self):
        return self.local.capabilities

    async def rollout(self, **request):
        return self.local.rollout(**request)


@pytest.mark.parametrize("family", ["sd3.5", "sd3 without T5"])
def test_sd3_reads_each_encoders_own_ids_and_returns_the_pooled_embeddings(family, tmp_path):
    served = Served(FAMILIES[family], tmp_path / "model")
    same = served.family.small | WINDOW | {"sde_type": "cps"}

    def ids(text):
        return dict.fromkeys(("clip", "t5"), served.stock.tokenizer.encode(text))

    def generate(sampling, **changes):
        sent = {"extra_prompt_ids": ids("a red circle"), "negative_extra_prompt_ids": ids("blue")} | changes
        asked = THEIRS | same | {"true_cfg_scale": 1.0} | sampling
        server = RolloutServer(InProcess(served.local))
        return asyncio.run(server.generate([1, 2], asked, "a", negative_prompt_ids=[3], image_data=None, **sent))

    for scale in (None, 3.0):
        output = generate({"guidance_scale": scale, "output_type": "both"})
        prompts = {"prompt": "a red circle", "negative_prompt": "blue"}
        expected = stock_rollout.rollout(served.stock, **prompts, **same, guidance_scale=scale or 1.0)
        np.testing.assert_allclose(output.extra_fields["all_latents"][1:], expected["after"][0], atol=1e-4, rtol=0)
        np.testing.assert_allclose(output.log_probs, expected["log_probs"][0], atol=1e-5, rtol=0)
    _, _, *pooled = served.stock.encode_prompt("a red circle", None, None, negative_prompt="blue")
    for name, vector in zip(("pooled_prompt_embeds", "negative_pooled_prompt_embeds"), pooled, strict=True):
        torch.testing.assert_close(output.extra_fields[name], vector[0], atol=1e-5, rtol=0)
    latents = generate({"guidance_scale": 3.0, "output_type": "latent"}).diffusion_output
    assert torch.equal(output.extra_fields["latents_clean"], latents) and output.diffusion_output.shape == (3, 16, 24)
    with refused("extra_prompt_ids", "extra_tokenizers"):
        generate({}, extra_prompt_ids={"clip": [1]})


@pytest.fixture(scope="module")
def edit(tmp_path_factory):
    """A client, and the stock pipeline."""
    folder = FAMILIES["qwen_image_edit 2511"].write(tmp_path_factory.mktemp("edit") / "model")
    with forks.serve(folder, device="cpu", threads=1) as stack, flowtick.Client(stack.address) as client:
        yield client, load_stock(folder)


@torch.no_grad()
def test_an_edits_fields_give_the_trainers_transformer_the_same_log_prob(edit):
    client, stock = edit
    text = TEMPLATE.format(f"Picture 1: {IMAGE_SLOT}make it red")
    ids = stock.processor(text=[text], images=[PHOTO])["input_ids"][0]

    async def generate():
        async with flowtick.AsyncClient(client.address) as connected:
            asked = THEIRS | WINDOW | {"true_cfg_scale": 1.0, "sde_window_range": [0, 2]}
            return await RolloutServer(connected).generate(ids, asked, "a", image_data=[PHOTO], video_data=None)

    output = asyncio.run(generate())
    found = output.extra_fields
    assert found["img_shapes"] == [(1, 2, 4), (1, 2, 6)] and "image_latents" not in found
    before, after, _ = found["all_latents"]
    velocity = stock.transformer(
        torch.cat([before, found["condition_image_latents"]])[None],
        found["prompt_embeds"][None],
        timestep=found["all_timesteps"][:1] / 1000,
        img_shapes=[found["img_shapes"]],
    ).sample[0, : len(before)]
    mean, std = reference.sde_step(before, velocity, found["all_timesteps"] / 1000, 0, "sde", 0.8)
    log_prob = torch.distributions.Normal(mean, std).log_prob(after).mean()
    torch.testing.assert_close(output.log_probs[0], log_prob, atol=1e-5, rtol=0)


def test_a_new_prompt_for_the_same_image_is_all_that_the_encoder_computes(edit):
    client, _ = edit
    client.encode("a", image=PHOTO, cache_salt="new")
    misses = counter(client, "encoder", "cache_misses_total")
    client.encode("b", image=PHOTO, cache_salt="new")
    assert counter(client, "encoder", "cache_misses_total") == misses + 1


def test_a_batch_job_of_edits_saves_rollouts_that_train(edit, tmp_path):
    client, stock = edit
    PHOTO.save(tmp_path / "photo.png")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "make it red", "image": "photo.png", "seed": 1}))
    flags = ["--num-inference-steps=3", "--num-outputs-per-prompt=2", f"--prompts={tmp_path / 'rows.jsonl'}"]
    command = [sys.executable, "-m", "flowtick", "rollout", f"--server={client.address}", f"--output={tmp_path}/out"]
    subprocess.run([*command, *flags], check=True)
    saved = flowtick.load(tmp_path / "out/000000.safetensors")
    live = client.rollout("make it red", image=PHOTO, seeds=saved.seeds, num_inference_steps=3, output_type="np")
    assert_same_bits(saved, live)
    assert saved.pixels.shape == (2, 32, 96, 3) and saved.tensors["image_latents"].shape == (1, 12, 64)
    assert training.drift(stock.transformer, saved) < 1e-5


def test_wan_refuses_an_image_that_verls_trainer_would_leave_out_of_its_log_probs(tmp_path):
    server = RolloutServer(InProcess(Served(FAMILIES["wan 2.2 5b"], tmp_path / "model").local))
    with refused("image_data"):
        asyncio.run(server.generate([11, 12, 2], THEIRS, "a", image_data=[PHOTO]))


@torch.no_grad()
@pytest.mark.parametrize("family", ["wan 2.2 5b", "wan 2.1 with euler"])
def test_wans_dance_grpo_recipe_gives_its_trainer_the_same_log_probs(family, tmp_path):
    served = Served(FAMILIES[family], tmp_path / "model")
    server = RolloutServer(InProcess(served.local), algorithm="dance_grpo")
    recipe = THEIRS | {"true_cfg_scale": 5.0, "guidance_scale": 5.0, "num_frames": 8, "max_sequence_length": 1024}
    recipe |= {"num_inference_steps": 10, "noise_level": 1.2, "sde_type": "dance_sde", "sde_window_range": [0, 2]}

    def generate(ids=(11, 12, 2), **changes):
        with pytest.warns(UserWarning, match="8 makes 9 frames"):
            return asyncio.run(server.generate(list(ids), recipe | changes, "a", negative_prompt_ids=[2]))

    output = generate()
    found = output.extra_fields
    assert output.diffusion_output.shape == (3, 9, 32, 64) and found["prompt_embeds"].shape == (1024, 16)
    # Its trainer finds each step by an equal timestep, in the schedule that it makes for itself.
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_config(served.stock.scheduler.config)
    plain = torch.from_numpy(np.linspace(1, 0, 11)).float()[:10]
    scheduler.set_timesteps(10, sigmas=(5 * plain / (1 + 4 * plain)).numpy())
    assert torch.equal(found["all_timesteps"], scheduler.timesteps[:2])
    for step, (before, after) in enumerate(itertools.pairwise(found["all_latents"])):
        positive, negative = (
            served.stock.transformer(before[None], found["all_timesteps"][step, None], found[name][None]).sample[0]
            for name in ("prompt_embeds", "negative_prompt_embeds")
        )
        velocity = negative + 5 * (positive - negative)
        mean, std = reference.sde_step(before, velocity, scheduler.sigmas, step, "dance_sde", 1.2)
        log_prob = torch.distributions.Normal(mean, std).log_prob(after).mean()
        torch.testing.assert_close(output.log_probs[step], log_prob, atol=1e-5, rtol=0)
    quick = {"num_inference_steps": 2, "max_sequence_length": 8}
    others = [generate(**quick | changes) for changes in ({"seed": 8}, {"global_steps": 4}, {"ids": [13, 2]})]
    same_start = [torch.equal(other.extra_fields["all_latents"][0], found["all_latents"][0]) for other in others]
    assert same_start == [True, False, False]
    assert generate(**quick, noise_level=0.0, logprobs=False).log_probs is None
    with refused("true_cfg_scale", "guidance_scale"):
        asyncio.run(server.generate([11], recipe | {"true_cfg_scale": 1.0}, "a"))


def test_with_v0_3_a_clip_has_its_frames_first_and_its_frame_rate(tmp_path):
    local = Served(FAMILIES["wan 2.2 5b"], tmp_path / "model").local
    recipe = THEIRS | {"true_cfg_scale": 1.0, "num_frames": 5, "frame_rate": 12.0, "max_sequence_length": 8}

    def generate(**options):
        server = RolloutServer(InProcess(local), algorithm="dance_grpo", **options)
        return asyncio.run(server.generate([11, 12, 2], recipe, "a"))

    output = generate(names_media=True)
    preview = output.artifacts["video_preview"]
    assert (preview.layout, preview.fps, output.extra_fields["media_kind"]) == ("TCHW", 12.0, "video")
    assert preview.data is output.diffusion_output and preview.data.shape == (5, 3, 32, 64)
    assert torch.equal(preview.data.transpose(0, 1), generate().diffusion_output)
    assert output.artifacts["video_latent"].layout == "CTHW"


def test_a_sync_reaches_the_one_of_wans_two_transformers_that_is_trained(tmp_path):
    folder = random_families.write(tmp_path / "model", random_families.wan, two=True)
    models = {
        name: diffusers.WanTransformer3DModel.from_pretrained(folder / name)
        for name in ("transformer", "transformer_2")
    }
    config = LoraConfig(r=2, lora_alpha=4, target_modules=["to_v"], init_lora_weights=False)
    trained = models["transformer_2"]
    trained.add_adapter(config)
    trained.proj_out.bias.data += 0.5
    lora = {f"transformer.{name}": tensor for name, tensor in get_peft_model_state_dict(trained).items()}

    async def sync_and_roll_out(address):
        async with flowtick.AsyncClient(address) as client:
            server = RolloutServer(client, transformer="transformer_2")
            await server.update_weights({"transformer.proj_out.bias": trained.proj_out.bias})
            await server.update_weights(lora, config.to_dict())
            return await client.rollout("a red circle", adapter=ADAPTER, **FAMILIES["wan 2.2 a14b"].small, **steps)

    steps = {"num_inference_steps": 8, "seed": 0, "sde_steps": [0, 6]}
    with forks.serve(folder, threads=torch.get_num_threads()) as stack:
        assert training.drift(models, asyncio.run(sync_and_roll_out(stack.address))) == 0


@pytest.mark.parametrize(("contiguous", "window"), [(True, [0, 1]), (False, [0, 2])])
def test_ltx2s_states_are_both_parts_tokens_in_the_window_of_the_trainers_step(contiguous, window, tmp_path):
    """The windows are those that verl-omni's own pipeline draws at this seed and step."""
    served = Served(FAMILIES["ltx 2.3"], tmp_path / "model")
    clip = {"height": 32, "width": 48, "num_frames": 9, "num_inference_steps": 4, "max_sequence_length": 16}
    asked = THEIRS | WINDOW | clip | {"true_cfg_scale": 1.0, "guidance_scale": 4.0, "output_type": "pt"}
    asked |= {"sde_contiguous": contiguous, "sde_window_seed": 42, "global_steps": 1}
    server = RolloutServer(InProcess(served.local))
    output = asyncio.run(server.generate([1, 5, 6], asked, "a", negative_prompt_ids=[1]))
    fields = output.extra_fields
    assert (output.diffusion_output.shape, fields["video_seq_len"]) == ((9, 3, 32, 48), 72)
    assert fields["audio"].shape[1] / fields["audio_sample_rate"] == pytest.approx(9 / 24, abs=0.05)

    scheduler = served.stock.scheduler
    scheduler.set_timesteps(sigmas=np.linspace(1, 1 / 4, 4), mu=0.95 + 1.1 * (72 - 1024) / 3072)
    assert torch.equal(fields["all_timesteps"], scheduler.timesteps[window])
    states, timesteps = fields["all_latents"], fields["all_timesteps"]
    velocities = []
    for prefix in ("", "negative_"):
        prompts = (fields[f"{prefix}{name}"].expand(2, -1, -1) for name in ("prompt_embeds", "audio_prompt_embeds"))
        sizes = {"num_frames": 3, "height": 4, "width": 6, "audio_num_frames": states.shape[1] - 72}
        with torch.no_grad():
            parts = served.stock.transformer(
                states[:, :72], states[:, 72:], *prompts, timesteps, sigma=timesteps, **sizes
            )
        velocities.append(torch.cat(parts.to_tuple(), 1))
    velocity = velocities[1] + 4 * (velocities[0] - velocities[1])
    sigma, following = (scheduler.sigmas[torch.tensor(window) + shift].view(2, 1, 1) for shift in (0, 1))
    scale = 0.8 * (sigma / (1 - sigma.clamp(max=scheduler.sigmas[1]))).sqrt()
    mean = states + (following - sigma) * (velocity + scale**2 / (2 * sigma) * (states + (1 - sigma) * velocity))
    expected = torch.distributions.Normal(mean, scale * (sigma - following).sqrt()).log_prob(fields["all_next_latents"])
    torch.testing.assert_close(output.log_probs, expected.mean((1, 2)), atol=1e-5, rtol=0)
