"""A stage stays within twice its budget above idle, whatever is queued. The kernel reports its peak."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from benchmarks import footprint, stress
from benchmarks.footprint import photo
from flowtick.options import MIB
from tests.support.checks import counter, eventually, refused, stages
from tools import random_families

BUDGET = 512 * MIB


@pytest.mark.slow
def test_24_queued_photos_are_decoded_only_as_they_fit_and_a_small_edit_passes_them(tmp_path):
    model = random_families.write(tmp_path / "model", random_families.qwen_image_edit)
    large = photo(6000, 4000)
    with stress.serving(model, encoder_memory_budget=BUDGET) as client, ThreadPoolExecutor(24) as threads:
        used = footprint.of_stage(client, "encoder")
        edits = [threads.submit(client.generate, **stress.EDIT, image=large, cache_salt=str(n)) for n in range(24)]
        eventually(lambda: stages(client, "encoder")[0].active_requests > 20)
        assert "room to decode the images of" in client.status().waiting[0]
        assert 8 * 6000 * 4000 < counter(client, "encoder", "image_bytes") <= BUDGET
        assert client.generate(**stress.EDIT, image=photo(60, 40)).images
        assert sum(edit.done() for edit in edits) < 12
        assert all(edit.result().images for edit in edits)
        assert used.growth < 2 * BUDGET and counter(client, "encoder", "image_bytes") == 0
        # A few kilobytes, and refused from its header.
        used = footprint.of_stage(client, "encoder")
        with refused("image", "--encoder-memory-budget"):
            client.generate(**stress.EDIT, image=Image.new("1", (8192, 8192)))
        assert used.growth < 16 * MIB


@pytest.mark.slow
def test_large_files_that_wait_for_the_encoder_count_against_its_budget():
    grain = np.random.default_rng(0).integers(0, 256, (2000, 2500, 3), np.uint8)
    Image.fromarray(grain).save(file := io.BytesIO(), "BMP")
    with stress.serving(encoder_memory_budget=(budget := 96 * MIB)) as client, ThreadPoolExecutor(20) as threads:
        used = footprint.of_stage(client, "encoder")
        edits = [threads.submit(client.generate, **stress.EDIT, image=file.getvalue()) for _ in range(20)]
        assert all(edit.result().images for edit in edits)
        print(f"the encoder grew by {used.growth // MIB} MiB")
        assert used.growth < 2 * budget < 20 * file.tell()


@pytest.mark.slow
def test_a_50_megapixel_photo_with_its_mask_and_a_panorama_are_within_the_default_limits(client):
    mask = Image.new("1", size := (8660, 5774))
    mask.paste(1, (0, 0, 4000, 5774))
    assert client.generate("a", image=photo(*size), mask_image=mask, num_inference_steps=2).images
    assert client.generate("a", image=photo(24000, 2000), num_inference_steps=2).images[0].width > 128


@pytest.mark.slow
def test_decoding_large_images_stays_within_twice_the_denoisers_budget():
    with stress.serving(memory_budget=(budget := 256 * MIB)) as client:
        used = footprint.of_stage(client, "denoiser")
        stress.at_once(client, [stress.decoding(2, 1024, output_type="png")] * 6)
        with refused("height", "while it is decoded"):
            client.decode(np.zeros((1, 128 * 128, 64)), 2048, 2048)
        assert used.growth < 2 * budget


@pytest.mark.slow
def test_clips_of_five_lengths_stay_within_twice_the_budget_and_one_too_large_is_refused_at_admission(tmp_path):
    model = random_families.write(tmp_path / "model", random_families.wan)
    with stress.serving(model, memory_budget=(budget := 64 * MIB)) as client:
        used = footprint.of_stage(client, "denoiser")
        stress.at_once(client, [stress.generating(**stress.CLIP, num_frames=frames) for frames in (5, 13, 29, 61, 125)])
        with refused("num_frames", "--memory-budget"):
            client.check("generate", **stress.CLIP | {"height": 480, "width": 832}, num_frames=5)
        assert used.growth < 2 * budget
