"""Every family under a trainer of two ranks, through a gateway with default flags."""

import pytest

import flowtick
from tests.support import forks, ranks
from tests.support.families import FAMILIES, SENSENOVA
from tests.support.trainer import LAYOUTS, UPDATES, WITHOUT_FLOATS
from tools import random_model

OTHERS = [name for name, family in FAMILIES.items() if not family.variant and name != "qwen_image"] + ["sensenova"]


@pytest.mark.parametrize("name", ["qwen_image", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_two_ranks_recompute_every_log_prob_to_the_bit_after_each_update(name, tmp_path):
    family = FAMILIES.get(name, SENSENOVA)
    folder = family.write(tmp_path / "model")
    with forks.serve(folder, pipeline=family.pipeline, dtype="bfloat16", device="cpu") as stack:
        first, second = ranks.run("tests.support.trainer", stack.address, folder, name)
    for report in (first, second):
        if not family.pipeline:  # a user's own model computes on torch's kernels, which depend on the threads
            assert report["own calls"] == [0, 0]
        for layout in LAYOUTS:
            found = report[layout]
            assert found["gaps"] == [0] * 2 * UPDATES and min(found["stale"]) > 0, layout
            assert found["versions"] == first[layout]["versions"] == sorted(set(found["versions"]))
            assert found["gradient_error"] < 0.02, layout


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen_image", *OTHERS])
def test_in_int8_two_ranks_recompute_every_log_prob_to_the_bit_after_each_update(name, tmp_path):
    family = FAMILIES.get(name, SENSENOVA)
    folder = family.write(tmp_path / "model")
    chosen = [*WITHOUT_FLOATS, *LAYOUTS] if name == "qwen_image" else ["FSDP2, LoRA on integers", "FSDP2, fp32 masters"]
    with forks.serve(folder, pipeline=family.pipeline, dtype="bfloat16", device="cpu", quantization="int8") as stack:
        for report in ranks.run("tests.support.trainer", stack.address, folder, name, *chosen):
            for layout in chosen:
                found = report[layout]
                assert found["gaps"] == [0] * 2 * UPDATES and min(found["stale"]) > 0, layout
                assert found["gradient_error"] < 0.03, layout


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-4), pytest.param("bfloat16", 0.1, marks=pytest.mark.slow)]
)
def test_two_fsdp2_ranks_train_a_custom_processor_and_norms_under_the_patch_with_the_models_own_gradients(
    dtype, tolerance
):
    """The model's own forward runs in fp32 either way."""
    with forks.serve(patch="tests.support.modifications:damp_attention", dtype=dtype, device="cpu") as stack:
        for report in ranks.run("tests.support.patched_trainer", stack.address):
            assert report["drifts"] == [0] * 3 and min(report["stale"]) > 0 and report["norm_moved"], report
            assert report["gradient_error"] < tolerance


def test_without_the_patch_the_same_trainer_stops_on_every_rank_and_names_the_processor(stack, client):
    version = client.status().weights_version
    for report in ranks.run("tests.support.patched_trainer", stack.address):
        assert "transformer_blocks.0.attn has processor=Damped" in report and "--patch" in report
    assert client.status().weights_version == version


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("quantization", "layout"), [(None, "FSDP2, LoRA"), ("int8", "FSDP2, LoRA on integers")])
def test_at_the_published_width_two_ranks_under_fsdp2_recompute_the_tuned_paths_log_probs_to_the_bit(
    quantization, layout, tmp_path
):
    folder = random_model.write(tmp_path / "model", layers=2, heads=24, head_dim=128)
    serving = forks.serve(folder, dtype="bfloat16", device="cpu", quantization=quantization)
    with serving as stack, flowtick.Client(stack.address) as client:
        numerics = client.capabilities().numerics
        assert (numerics.kernels, numerics.quantization) == ("native", quantization or "")
        for report in ranks.run("tests.support.trainer", stack.address, folder, "qwen_image", layout):
            found = report[layout]
            assert found["gaps"] == [0] * 2 * UPDATES and min(found["stale"]) > 0 and found["gradient_error"] < 0.02
