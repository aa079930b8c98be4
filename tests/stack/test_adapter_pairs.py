"""Wan 2.2's pairs of LoRA files, as lightx2v publishes them, through a real stack."""

import asyncio
import subprocess

import numpy as np
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

import flowtick
from tests.support import forks
from tests.support.adapters import Lora, deltas, save, written
from tests.support.checks import assert_same_bits, refused
from tests.support.families import FAMILIES, Served
from tests.support.services import COMMAND
from tests.support.weight_files import store_adapter
from tools import stock_rollout

ROLLOUT = {"prompt": "a red circle", "height": 16, "width": 32, "num_frames": 5, "max_sequence_length": 16}
ROLLOUT |= {"num_inference_steps": 4, "sde_steps": [0, 1, 2], "seed": 0}
FILES = {"transformer": "high_noise_model.safetensors", "transformer_2": "low_noise_model.safetensors"}
LAYERS = {"blocks.0.cross_attn.v": (24, 24), "blocks.0.ffn.0": (32, 24), "time_projection.1": (144, 24)}
DIFFERENCES = {
    "blocks.0.self_attn.q.diff_b": ("blocks.0.self_attn.q.bias", (24,)),
    "blocks.0.norm3.diff": ("blocks.0.norm3.weight", (24,)),
    "blocks.0.diff_m": ("blocks.0.modulation", (1, 6, 24)),
    "head.head.diff": ("head.head.weight", (16, 24)),
    "patch_embedding.diff": ("patch_embedding.weight", (24, 4, 1, 2, 2)),
}


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return Served(FAMILIES["wan 2.2 a14b"], tmp_path_factory.mktemp("wan") / "model")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pair")


@pytest.fixture(scope="module")
def added(folder):
    """Writes the two files, and returns what each adds to its transformer."""
    torch.manual_seed(0)
    found = {}
    for transformer, file in FILES.items():
        loras = {layer: Lora.random(shape, rank=4, alpha=0.2) for layer, shape in LAYERS.items()}
        tensors = written(loras, "diffusion_model.")
        merged = deltas(loras)
        for key, (name, shape) in DIFFERENCES.items():
            merged[name] = tensors[f"diffusion_model.{key}"] = torch.randn(shape) / 10
        save(tensors, folder / file)
        found[transformer] = convert_wan_transformer_to_diffusers(merged)
    return found


@pytest.fixture(scope="module")
def client(wan, folder, added, tmp_path_factory):
    state_dir = tmp_path_factory.mktemp("state")
    store_adapter(state_dir, "stored", folder / FILES["transformer"])  # an earlier gateway stored no transformer
    options = {"device": "cpu", "threads": 1, "state_dir": str(state_dir), "adapter": {"both": str(folder)}}
    with forks.serve(wan.folder, **options) as stack, flowtick.Client(stack.address) as client:
        yield client


def assert_equals_stock(result, wan, added):
    both = wan.base()
    for transformer, differences in added.items():
        for name, difference in differences.items():
            both[transformer].get_parameter(name).data += difference
    expected = stock_rollout.rollout(wan.stock_on(both), **ROLLOUT)
    np.testing.assert_allclose(result.all_latents[:, 1:], expected["after"], atol=1e-4, rtol=0)


def digests(client):
    return {adapter.name: adapter.digest for adapter in client.status().adapter_details}


def test_each_file_lands_on_the_transformer_that_it_is_loaded_for(client, wan, folder, added):
    client.load_adapter("high", folder / FILES["transformer"], transformer="transformer")
    words = ["adapter", "load", "low", folder / FILES["transformer_2"], "--transformer", "transformer_2"]
    subprocess.run([*COMMAND, *words, "--server", client.address], check=True)
    result = client.rollout(**ROLLOUT, adapter=["high", "low"])
    assert_equals_stock(result, wan, added)
    assert_same_bits(client.rollout(**ROLLOUT, adapter="both"), result)
    assert_equals_stock(client.rollout(**ROLLOUT, adapter="low"), wan, {"transformer_2": added["transformer_2"]})


def test_a_file_that_does_not_say_is_refused_and_changes_nothing(client, folder, tmp_path):
    version = client.status().weights_version
    as_diffusers = written({"transformer.blocks.0.attn1.to_q": Lora.random((24, 24))})
    for file in (folder / FILES["transformer_2"], save(as_diffusers, tmp_path / "lora.safetensors")):
        with refused("transformer", "two transformers"):
            client.load_adapter("unsaid", file)
    assert client.status().weights_version == version


def test_an_adapter_that_an_earlier_release_stored_keeps_its_meaning_and_its_digest(client, wan, folder, added):
    assert_equals_stock(client.rollout(**ROLLOUT, adapter="stored"), wan, {"transformer": added["transformer"]})

    async def load(transformer):
        async with flowtick.AsyncClient(client.address) as other:
            await other.load_adapter(transformer, folder / FILES["transformer"], transformer=transformer)

    for transformer in FILES:
        asyncio.run(load(transformer))
    found = digests(client)
    assert found["stored"] == found["transformer"] != found["transformer_2"]
