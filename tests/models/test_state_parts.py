"""A state of several named parts, as a clip with sound has."""

import numpy as np
import pytest
import torch

import flowtick
from flowtick import training
from tests.support import forks
from tests.support.checks import refused
from tests.support.families import FAMILIES, Served
from tools import reference

OUTPUTS = ["pixels", "latents", "all_latents", "all_log_probs", "all_velocities"]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    return Served(FAMILIES["a user's own"], tmp_path_factory.mktemp("family") / "model")


@pytest.fixture(scope="module")
def client(served):
    with (
        forks.serve(served.folder, pipeline="tests.support.two_parts:WithSound", device="cpu", threads=1) as stack,
        flowtick.Client(stack.address) as connected,
    ):
        yield connected


def test_both_parts_take_sde_steps_and_the_log_prob_is_the_mean_over_all_their_numbers(served, client, tmp_path):
    import tests.support.two_parts  # noqa: F401 (so that the kit knows its family)

    prompts = ["prompt_embeds", "negative_prompt_embeds"]
    window = {"num_inference_steps": 4, "sde_steps": [1, 2], "sde_branches": [1, 2], "seed": 0}
    result = client.rollout(**served.guided, **window, outputs=OUTPUTS + prompts)
    tensors = result.torch()
    assert tensors["all_audio_latents"].shape == (2, 3, 3, 3) and tensors["audio_latents"].shape == (2, 3, 3)
    assert result.pixels.shape == (2, 16, 24, 3)
    assert not torch.equal(*tensors["all_audio_latents"][:, 2])
    densities = []
    for part in ("", "audio_"):
        states, velocity = tensors[f"all_{part}latents"], tensors[f"all_{part}velocities"][:, 1]
        mean, std = reference.sde_step(states[:, 1], velocity, torch.from_numpy(result.sigmas), 2, "sde", 0.7)
        densities.append(torch.distributions.Normal(mean, std).log_prob(states[:, 2]).flatten(1))
    np.testing.assert_allclose(result.all_log_probs[:, 1], torch.cat(densities, 1).mean(1), atol=1e-5, rtol=0)
    result.save(tmp_path / "one.safetensors")
    model = served.base()
    assert training.drift(model, flowtick.load(tmp_path / "one.safetensors")) == 0
    assert training.drift(model, result, exact=False) < 1e-5
    assert training.collate_clean(result).latents.shape == (2, result.latents[0].size + 9)


def test_such_a_state_cannot_start_from_the_latents_of_one_part(served, client):
    with refused("start_step", "several parts"):
        client.generate(**served.plain, start_step=1)
