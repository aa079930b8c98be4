import json
import shutil

import diffusers
import numpy as np
import pytest
import torch

from flowtick.errors import Error
from tests.support.checks import refused
from tests.support.driver import Driver
from tests.support.tiny_models import write_diffusers_model
from tools import authors

SMALL = {"prompt": "a red sign", "height": 16, "width": 24, "num_inference_steps": 2, "max_sequence_length": 16}
# These two are families of ours too, so the tests ask for them to run whole.
WHOLE = "denoise_svc.pipelines.diffusers_adapter:Pipeline"
GUIDED = {"flux": {"true_cfg_scale": 3.0}, "sd3": {"guidance_scale": 3.0}}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: write_diffusers_model(tmp_path_factory.mktemp(kind), kind) for kind in GUIDED}


@pytest.fixture(scope="module")
def drivers(folders):
    return {kind: Driver(folder, pipeline=WHOLE) for kind, folder in folders.items()}


@pytest.mark.parametrize("kind", GUIDED)
def test_each_output_equals_the_stock_pipelines_for_its_seed(folders, drivers, kind):
    stock = diffusers.DiffusionPipeline.from_pretrained(folders[kind])
    requests = [SMALL, SMALL | GUIDED[kind] | {"negative_prompt": "blue", "sigmas": [1.0, 0.3]}]
    states = drivers[kind].together([keywords | {"num_outputs_per_prompt": 2} for keywords in requests], most_samples=1)
    for keywords, state in zip(requests, states, strict=True):
        keywords = authors.defaults(stock, keywords, negative=False)
        expected = [stock(**keywords, generator=torch.Generator().manual_seed(seed)).images[0] for seed in (1, 2)]
        # Torch's matmul can vary by 1e-7 with a weight's alignment, and stock maps the files where we copy them.
        apart = np.abs(state.tensors["pixels"].numpy().astype(int) - np.stack(expected))
        assert apart.max() <= 1 and apart.mean() < 0.005
        assert state.warnings == []


def test_capabilities_come_from_the_pipelines_own_signature_and_configs(drivers):
    flux, sd3 = (driver.denoiser.capabilities for driver in drivers.values())
    assert (flux.size_multiple, sd3.size_multiple) == (4, 4)
    assert (flux.defaults.height, sd3.defaults.height, sd3.defaults.guidance_scale) == (256, 32, 5)
    assert "guidance_scale" not in flux.parameters and "true_cfg_scale" not in sd3.parameters


@pytest.mark.parametrize(
    ("keywords", "warning"),
    [
        ({"prompt": "x " * 20}, "prompt was cut from 40 tokens to the 16"),
        ({"negative_prompt": "x " * 20}, "negative_prompt was cut from 40 tokens to the 16"),
    ],
)
def test_what_the_pipeline_would_drop_earns_a_warning(drivers, keywords, warning):
    assert drivers["sd3"].start(**SMALL | keywords).warnings[0].startswith(warning)


@pytest.mark.parametrize("keywords", [{"max_sequence_length": 513}, {"height": 4096}])
def test_what_the_pipeline_cannot_do_is_refused_by_name(drivers, keywords):
    with refused(*keywords):
        drivers["sd3"].run(**SMALL | keywords)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"_class_name": "OwnPipeline"}, "no pipeline"),
        ({"_class_name": "FluxImg2ImgPipeline"}, "from text alone"),
        ({"vae": ["own_vae", "Vae"]}, "never run"),
    ],
)
def test_a_checkpoint_that_needs_other_code_or_an_image_is_refused(folders, tmp_path, change, message):
    index = shutil.copytree(folders["flux"], tmp_path / "model") / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    with pytest.raises(Error, match=message):
        Driver(index.parent, pipeline=WHOLE)


def test_pickled_weights_are_refused(folders, tmp_path):
    weights = shutil.copytree(folders["flux"], tmp_path / "model") / "vae" / "diffusion_pytorch_model.safetensors"
    weights.rename(weights.with_suffix(".bin"))
    with pytest.raises(Error, match="safetensors"):
        Driver(tmp_path / "model")


def test_asleep_every_weight_lies_in_one_host_buffer_and_the_image_stays(drivers):
    driver = drivers["sd3"]
    before = driver.run(**SMALL).tensors["pixels"]
    driver.denoiser.move(torch.device("cpu"))
    parts = [part for part in driver.denoiser.pipe.components.values() if isinstance(part, torch.nn.Module)]
    assert len({weight.untyped_storage().data_ptr() for part in parts for weight in part.parameters()}) == 1
    np.testing.assert_array_equal(driver.run(**SMALL).tensors["pixels"], before)
