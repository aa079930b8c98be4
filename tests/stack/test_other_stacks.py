"""Pipelines without an encoder half, through the gateway."""

import diffusers
import numpy as np
import pytest
import torch

import flowtick
from tests.support.checks import refused
from tests.support.tiny_models import write_diffusers_model


def test_the_adapter_draws_what_stock_flux_draws_and_refuses_all_but_text_and_generate(tmp_path):
    keywords = {"prompt": "a red sign", "height": 16, "width": 24, "num_inference_steps": 2}
    stock = diffusers.DiffusionPipeline.from_pretrained(write_diffusers_model(tmp_path, "flux"))
    expected = [stock(**keywords, generator=torch.Generator().manual_seed(seed)).images[0] for seed in (3, 4)]
    with flowtick.serve(model=tmp_path, device="cpu", threads=1) as stack, flowtick.Client(stack.address) as client:
        np.testing.assert_allclose(
            client.generate(**keywords, seeds=[3, 4]).pixels, np.stack(expected, dtype=int), atol=1
        )
        capabilities = client.capabilities()
        assert capabilities.methods == ["generate"] and capabilities.HasField("supports_pre_tokenized_prompt_ids")
        for call, arguments, field in [
            (client.generate, {"prompt_ids": [0]}, "prompt_ids"),
            (client.generate, {"prompt_token_ids": [5]}, "prompt_token_ids"),
            (client.generate, keywords | {"output_type": "latent"}, "output_type"),
            (client.rollout, keywords, "method"),
            (client.encode, {"prompt": "a"}, "method"),
        ]:
            with refused(field):
                call(**arguments)


def test_the_example_pipeline_is_served_by_its_name():
    serving = flowtick.serve(pipeline="examples.custom_pipeline:ColourPipeline", device="cpu", threads=1)
    with serving as stack, flowtick.Client(stack.address) as client:
        assert np.array_equal(client.generate("teal", width=5, height=3).pixels, np.full((1, 3, 5, 3), (0, 128, 128)))
        with pytest.raises(flowtick.Error, match="not a colour"):
            client.generate("a red circle")
