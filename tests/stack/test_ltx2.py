"""LTX-2 through a real stack: the sound in each kind of result, its guidance, and what it refuses."""

import io
import json
import subprocess
import sys

import av
import numpy as np
import pytest
import torch

import flowtick
from flowtick import training
from flowtick.media import mp4
from tests.support import forks
from tests.support.checks import refused
from tests.support.families import FAMILIES, NO_LTX_GUIDANCE, Served
from tests.support.local import Local

CLIP = {"prompt": "a red circle", "negative_prompt": "", "height": 32, "width": 48, "num_frames": 9, "fps": 8}
CLIP |= {"num_inference_steps": 3, "max_sequence_length": 16, "seed": 0}


@pytest.fixture(scope="module")
def ltx(tmp_path_factory):
    return Served(FAMILIES["ltx 2.3"], tmp_path_factory.mktemp("ltx") / "model")


@pytest.fixture(scope="module")
def client(ltx):
    with forks.serve(ltx.folder, device="cpu", threads=1) as stack, flowtick.Client(stack.address) as client:
        yield client


def heard(file):
    with av.open(io.BytesIO(file)) as container:
        starts = [stream.start_time for stream in container.streams]
        frames = list(container.decode(audio=0))
    assert starts == [0, 0]
    return np.concatenate([frame.to_ndarray() for frame in frames], 1), frames[0].sample_rate


def assert_has_sound(file, waveform, rate):
    found, found_rate = heard(file)
    assert found_rate == rate and 0 <= found.shape[1] - waveform.shape[1] <= 1024
    assert np.corrcoef(found[0, : waveform.shape[1]], waveform[0])[0, 1] > 0.9


def test_a_click_in_a_file_comes_with_its_frame():
    frames, waveform = np.zeros((24, 32, 32, 3), np.uint8), np.zeros((2, 48000), np.float32)
    frames[12], waveform[:, 24000] = 255, 1
    file = mp4.encode(frames, 24, sound=mp4.Sound(waveform, 48000))
    with av.open(io.BytesIO(file)) as container:
        flash = next(frame.time for frame in container.decode(video=0) if frame.to_ndarray(format="gray").mean() > 128)
    assert (flash, np.abs(heard(file)[0][0]).argmax() / 48000) == (0.5, 0.5)
    assert mp4.is_whole(io.BytesIO(file)) and file == mp4.encode(frames, 24, sound=mp4.Sound(waveform, 48000))


def test_the_sound_comes_as_a_tensor_in_an_mp4_from_its_latents_and_from_a_saved_file(client, tmp_path):
    result = client.generate(**CLIP, num_outputs_per_prompt=2, output_type="mp4")
    assert (result.audio.dtype, result.audio.shape[:2], result.audio_sample_rate) == (np.float32, (2, 2), 16000)
    assert result.audio.shape[2] / 16000 == pytest.approx(9 / 8, abs=0.05)
    for file, waveform in zip(result.mp4, result.audio, strict=True):
        assert_has_sound(file, waveform, 16000)
    state = client.generate(**CLIP, num_outputs_per_prompt=2, output_type="latent")
    size = {"height": 32, "width": 48, "fps": 8}
    decoded = client.decode(state.latents, audio_latents=state.audio_latents, **size)
    assert state.audio is None and client.decode(state.latents, **size).audio is None
    np.testing.assert_array_equal(decoded.audio, result.audio)
    decoded.save(tmp_path / "clip.safetensors")
    assert flowtick.load(tmp_path / "clip.safetensors").clip(1) == result.mp4[1]


@pytest.mark.slow
def test_the_command_and_a_batch_job_write_clips_with_their_sound(client, tmp_path):
    expected = client.generate(**CLIP)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in CLIP.items() if name != "prompt"]
    command = [sys.executable, "-m", "flowtick", "generate", *flags, f"--server={client.address}"]
    subprocess.run([*command, CLIP["prompt"], "-o", tmp_path / "one.mp4"], check=True)
    assert_has_sound((tmp_path / "one.mp4").read_bytes(), expected.audio[0], 16000)
    (tmp_path / "prompts.txt").write_text("a red circle\n")
    subprocess.run([*command, "--prompts", tmp_path / "prompts.txt", "-o", tmp_path / "batch"], check=True)
    (clip,), (stored,) = ((tmp_path / "batch").glob(pattern) for pattern in ("**/*.mp4", "**/*.safetensors"))
    assert_has_sound(clip.read_bytes(), flowtick.load(stored).audio[0], 16000)


def test_a_step_gives_each_parts_log_prob_and_their_mean_is_over_all_the_numbers(client, ltx):
    result = client.rollout(**CLIP, sde_steps=[0, 1])
    step = training.step(ltx.base(), batch := training.collate(result))
    video, audio = result.all_latents[0, 0].size, result.all_audio_latents[0, 0].size
    parts = step.part_log_probs
    assert torch.equal(step.log_prob, batch.log_probs) and not torch.equal(parts["video"], parts["audio"])
    torch.testing.assert_close(step.log_prob, (parts["video"] * video + parts["audio"] * audio) / (video + audio))
    moved = torch.from_numpy(result.all_audio_latents[0, 1:]).flatten(1)
    expected = torch.distributions.Normal(step.mean[:, video:], step.std[:, None]).log_prob(moved).mean(1)
    torch.testing.assert_close(parts["audio"], expected)
    only_sound = client.rollout(**CLIP, sde_steps=[0, 1], outputs=["audio"])
    assert only_sound.pixels is None and np.array_equal(only_sound.audio, result.audio)


@pytest.mark.parametrize(
    ("scales", "branches"),
    [
        ({}, 1),
        ({"audio_guidance_scale": 2.0}, 2),
        ({"stg_scale": 1.0}, 2),
        ({"audio_modality_scale": 2.0, "guidance_scale": 2.0}, 3),
    ],
)
def test_a_branch_whose_scales_do_nothing_is_not_run(ltx, scales, branches, monkeypatch):
    rank, rows = ltx.local.denoiser.rank, []
    monkeypatch.setattr(rank, "velocities", lambda given, run=rank.velocities: rows.append(len(given)) or run(given))
    ltx.local.generate(**CLIP | NO_LTX_GUIDANCE | scales)
    assert rows == [branches] * 3


def test_decoding_goes_a_layer_at_a_time_and_its_cost_grows_with_the_frames_and_with_the_sound(ltx):
    sampler = ltx.local.denoiser

    def job(**changes):
        return ltx.local.start("rollout", **CLIP | {"sde_steps": [0]} | changes).state

    group = job()
    while group.samples:
        sampler.denoise_step([(group, 1)])
    pieces = 1
    while sampler.decode_part(group, 1):
        pieces += 1
    assert pieces == sampler.vae_cost.whole_pieces + 2 > 8
    short, long = (job(num_frames=count, outputs=["pixels"]) for count in (9, 81))
    assert sampler.working_memory(long.job) == pytest.approx(9 * sampler.working_memory(short.job), rel=0.01)
    brief, slow = (job(fps=fps, outputs=["audio"]) for fps in (8, 1))
    for cost in (sampler.working_memory, sampler.memory):
        assert cost(slow.job) > 3 * cost(brief.job) > 0
    assert sampler.decode_demand(slow)[1] > 3 * sampler.decode_demand(brief)[1]


@pytest.mark.parametrize(
    ("field", "changes", "remedy"),
    [
        ("num_frames", {"num_frames": 8}, "use 5 or 9"),
        ("width", {"width": 44}, "use 40 or 48"),
        ("num_frames", {"num_frames": 1, "fps": 240}, "too short to have a sound"),
        ("max_sequence_length", {"max_sequence_length": 15}, "use 14 or 16"),
        ("spatio_temporal_guidance_blocks", {"spatio_temporal_guidance_blocks": [2]}, "from 0 to 1"),
        ("audio_guidance_rescale", {"audio_guidance_rescale": 1.5}, "from 0 to 1"),
        ("audio_latents", {"latents": np.zeros((1, 16, 3, 4, 6))}, "both or neither"),
        ("latents", {"audio_latents": np.zeros((1, 4, 28, 4))}, "both or neither"),
        (
            "audio_latents",
            {"latents": np.zeros((1, 16, 3, 4, 6)), "audio_latents": np.zeros((1, 4, 9, 4))},
            "1, 4, 28, 4",
        ),
        ("audio_prompt_embeds", {"prompt": None, "prompt_embeds": np.ones((4, 24))}, "encode returns it"),
    ],
)
def test_what_does_not_fit_is_refused_with_what_would(client, field, changes, remedy):
    with refused(field, remedy):
        client.generate(**CLIP | changes)


def test_a_distilled_release_has_its_own_defaults_and_a_decoder_of_another_kind_is_refused(tmp_path):
    folder = FAMILIES["ltx 2"].write(tmp_path / "model")

    def change(name, **values):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | values))

    change("scheduler/scheduler_config.json", use_dynamic_shifting=False, shift_terminal=None)
    local = Local(folder)
    result = local.generate("a", height=16, width=16, num_frames=5, max_sequence_length=4)
    np.testing.assert_allclose(result.sigmas[[1, 7, 8]], [0.99375, 0.421875, 0])
    assert result.parameters["stg_scale"] == 0 and result.negative_prompt_embeds is None
    guided = local.rollout(**CLIP, stg_scale=1.0)
    model = Served.base(Served(FAMILIES["ltx 2"], tmp_path / "other"))
    assert training.drift(model, guided) == 0
    with refused("model", "would leave out stg_scale.*perturbed_attn"):
        training.drift(model, guided, exact=False)
    change("vae/config.json", timestep_conditioning=True)
    with refused("model", "as LTX-2.5's own does"):
        Local(folder)
