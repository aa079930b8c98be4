"""The engine in this process, against UniRL's own SD3 pipeline."""

import pytest
import torch
from unirl.models.sd3.conditions import SD3Conditions
from unirl.models.sd3.config import SD3PipelineConfig
from unirl.models.sd3.pipeline import SD3Pipeline
from unirl.sde import kernels
from unirl.train.configs import FSDPConfig, LoraConfig
from unirl.types.primitives import Texts
from unirl.types.sample import Part, Sample
from unirl.types.sampling import DiffusionSamplingParams

from flowtick.compat.unirl import Backend, RolloutEngine, samples
from flowtick.compat.unirl.backend import QUANTIZATION
from tests.support.checks import refused

SMALL = {"height": 32, "width": 64, "num_inference_steps": 5, "guidance_scale": 3.0, "eta": 0.7}


@pytest.fixture(scope="module")
def config(model):
    return SD3PipelineConfig(str(model), model_precision="fp32", trajectory_precision="fp32", shift=2.0)


@pytest.fixture(scope="module")
def pipeline(config):
    return SD3Pipeline.from_config(config)


@pytest.fixture(scope="module")
def engine(config):
    made = RolloutEngine(model_config=config, strategy=kernels.FlowSDEStrategy(), flags={"threads": 1})
    yield made
    made.shutdown()


def request(**changes):
    params = DiffusionSamplingParams(init_noise_latent_shape=[16, 4, 8], **SMALL | changes)
    prompts = Part.input(["a", "b"], primitives={"text": Texts(texts=["a red circle", "a square"])})
    return Sample(parts=[prompts]).fork(2, sampling_params=params)


def test_without_noise_it_gives_the_images_of_unirls_own_pipeline(engine, pipeline):
    asked = request(sde_indices=[])
    ours = engine.generate(asked).parts[-1]
    with torch.no_grad():
        theirs = pipeline.generate(asked).parts[-1]
    assert ours.segment.sde_indices is None and ours.segment.indices.tolist() == theirs.segment.indices.tolist()
    torch.testing.assert_close(ours.segment.latents, theirs.segment.latents, atol=1e-4, rtol=0)
    pixels = [part.primitives["image"].packed_pixels for part in (ours, theirs)]
    torch.testing.assert_close(*pixels, atol=1 / 255, rtol=0)


@pytest.mark.parametrize(
    ("strategy", "steps", "scale"),
    [
        (kernels.FlowSDEStrategy(), [0, 1, 2, 3, 4], 3.0),
        (kernels.CPSSDEStrategy(), [0, 1, 3], 1.0),
        (kernels.DanceSDEStrategy(), [2], 3.0),
    ],
)
def test_unirls_replay_finds_the_log_probs_of_each_kind_of_step(engine, pipeline, monkeypatch, strategy, steps, scale):
    monkeypatch.setattr(engine, "_sde_type", samples.sde_type(strategy))
    monkeypatch.setattr(pipeline.diffusion, "strategy", strategy)
    part = engine.generate(request(sde_indices=steps, guidance_scale=scale, init_same_noise=True)).parts[-1]
    with torch.no_grad():
        conditions = SD3Conditions.from_dict(part.conditions)
        replayed = pipeline.diffusion.replay(conditions, segment=part.segment, params=part.sampling_params)
    torch.testing.assert_close(part.segment.sde_logp, replayed.log_probs, atol=1e-5, rtol=0)
    before, after = part.segment.latents_at(steps[0]), part.segment.latents_at(steps[0] + 1)
    assert torch.equal(before[0], before[1]) and not torch.equal(after[0], after[1])


@pytest.mark.parametrize(
    "change",
    [{"strength": 0.5}, {"sampler_kwargs": {"a": 1}}, {"sde_strategy": kernels.CPSSDEStrategy()}, {"height": 40}],
)
def test_a_sampling_setting_that_cannot_be_honoured_is_refused_by_name(engine, change):
    with refused(*change):
        engine.generate(request(sde_indices=[0], **change))


@pytest.mark.parametrize(
    "change", [{"pp_size": 2}, {"ep_size": 2}, {"strategy": kernels.DPM2Strategy()}, {"model_config": object()}]
)
def test_an_engine_setting_that_cannot_be_honoured_is_refused_by_name(config, change):
    with refused(*change):
        RolloutEngine(**{"model_config": config, "strategy": kernels.FlowSDEStrategy()} | change)


def test_weights_from_a_trainer_in_int8_are_refused_by_a_stack_in_floats(engine):
    with refused("quantization"):
        engine.update_weights({}, "int8")
    with refused("quantization"):
        engine.set_lora_from_tensors("default", {}, peft_config={QUANTIZATION: "int8"})


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("param_dtype", {"fsdp_cfg": FSDPConfig("bf16")}),
        ("use_torch_compile", {"fsdp_cfg": FSDPConfig("fp32", use_torch_compile=True)}),
        ("lora_cfg.dropout", {"fsdp_cfg": FSDPConfig("fp32"), "lora_cfg": LoraConfig(dropout=0.1)}),
    ],
)
def test_a_backend_whose_ratio_would_not_be_one_is_refused_by_name(pipeline, field, change):
    with refused(field):
        Backend(bundle=pipeline.bundle, **change)
