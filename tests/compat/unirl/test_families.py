"""Each family's rollouts in fp32, against UniRL's own pipeline and its own code for the model."""

import contextlib

import pytest
import torch
from hydra.utils import get_class
from unirl.sde import kernels
from unirl.types.primitives import Image, Images, Texts
from unirl.types.sample import Part, Sample

from flowtick.compat.unirl import RolloutEngine
from tests.compat.unirl.checkpoints import FAMILIES
from tests.support.checks import refused

SMALL = {"height": 64, "width": 96, "num_inference_steps": 4, "guidance_scale": 3.0, "eta": 0.7}
PROMPTS = Texts(texts=["a red circle on the left", "a square"])
IN_CI = ("qwen_image", "qwen_image_edit_plus", "flux2_klein editing", "z_image", "wan22", "ltx2", "sensenova_u1")


class Pair:
    """flowtick's engine and UniRL's pipeline, on one checkpoint."""

    def __init__(self, name, folder, closing):
        self.family = family = FAMILIES[name]
        precisions = dict.fromkeys(["model_precision", "trajectory_precision", "autocast_precision"], "fp32")
        self.config = get_class(family.path("config", "PipelineConfig"))(str(folder), **precisions, **family.config)
        strategy = kernels.FlowSDEStrategy()
        self.pipeline = get_class(family.path("pipeline", "Pipeline")).from_config(self.config, strategy=strategy)
        self.engine = RolloutEngine(model_config=self.config, strategy=strategy, flags={"threads": 1})
        closing.callback(self.engine.shutdown)

    def request(self, **changes):
        params = get_class(self.family.sampling_class)(**SMALL | self.family.sampling | changes)
        shape = self.pipeline.latent_shape(model_config=self.config, sampling_spec=params)
        params.init_noise_latent_shape = list(shape)
        parts = [Part.input(["a", "b"], primitives={"text": PROMPTS})]
        if self.family.takes_image:
            generator = torch.Generator().manual_seed(0)
            pixels = [torch.randint(256, (3, 40, width), generator=generator) / 255 for width in (60, 40)]
            parts.append(parts[0].input_child({"image": Images.from_list([Image(pixels=one) for one in pixels])}))
        return Sample(parts=parts).fork(2, sampling_params=params)


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.slow] * (name not in IN_CI)) for name in FAMILIES if name != "sd3.5"],
)
def pair(request, checkpoint):
    with contextlib.ExitStack() as closing, torch.no_grad():
        yield Pair(request.param, checkpoint(request.param), closing)


def test_without_noise_the_latents_are_those_of_unirls_own_pipeline(pair, monkeypatch):
    # As the tiny checkpoint has them.
    monkeypatch.setattr("unirl.models.qwen_image_edit_plus.vae._VAE_IMAGE_AREA", 64**2)
    monkeypatch.setattr("unirl.models.qwen_image_edit_plus.text_embed.CONDITION_IMAGE_AREA", 24**2)
    # UniRL 0.2.0's pipeline for LTX-2 reads this, which its samples lack.
    monkeypatch.setattr(Sample, "sample_ids", property(lambda own: own.parts[-1].sample_ids), raising=False)
    asked = pair.request(sde_indices=[], eta=0.0)  # to UniRL's LTX-2, an empty list means every step
    ours = pair.engine.generate(asked).parts[-1]
    if "video" in ours.primitives:
        frames = pair.family.sampling["num_frames"]
        assert [clip.frames.shape for clip in ours.primitives["video"].to_list()] == [(frames, 3, 64, 96)] * 4
        monkeypatch.setattr(pair.pipeline.vae_decode, "decode", lambda _: ours.primitives["video"])
        if pair.family.takes_image:
            return  # UniRL's code for Wan's VAE cannot load a tiny one, so it cannot encode the image
    theirs = pair.pipeline.generate(asked).parts[-1]
    torch.testing.assert_close(ours.segment.latents[:, -1], theirs.segment.latents[:, -1], atol=1e-3, rtol=0)
    if "audio" in theirs.primitives:
        torch.testing.assert_close(
            ours.segment.aux_latents[:, -1], theirs.segment.aux_latents[:, -1], atol=1e-3, rtol=0
        )
        waveforms = [[one.waveform for one in part.primitives["audio"].to_list()] for part in (ours, theirs)]
        torch.testing.assert_close(*waveforms, atol=1e-3, rtol=0)
        assert ours.primitive_metadata == theirs.primitive_metadata
    if "image" in ours.primitives:
        pixels = [part.primitives["image"].packed_pixels for part in (ours, theirs)]
        torch.testing.assert_close(*pixels, atol=1 / 255, rtol=0)


def test_unirls_replay_finds_the_log_probs(pair):
    part = pair.engine.generate(pair.request(sde_indices=[0, 1, 3])).parts[-1]
    if pair.family.package == "sensenova_u1":  # whose own code reads KV caches of its own
        prompts = Texts(texts=[text for text in PROMPTS.texts for _ in range(2)])
        conditions = pair.pipeline.build_conditions(prompts, guidance_scale=3.0, image_shape=(64, 96))
    else:
        conditions = get_class(pair.family.conditions).from_dict(part.conditions)
    replayed = pair.pipeline.diffusion.replay(conditions, segment=part.segment, params=part.sampling_params)
    torch.testing.assert_close(part.segment.sde_logp, replayed.log_probs, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("z_image", {"vae_ckpt_path": "another"}),
        ("ltx2", {"enable_audio": False}),
        ("flux2_klein", {"qwen3_extraction_layers": [1, 2, 3]}),
        ("qwen_image_edit_plus", {"use_condition_image_prompt": False}),
    ],
)
def test_a_config_that_the_stack_would_not_follow_is_refused_by_name(name, change):
    config = get_class(FAMILIES[name].path("config", "PipelineConfig"))("model", **change)
    with refused(*change):
        RolloutEngine(model_config=config, strategy=kernels.FlowSDEStrategy())
