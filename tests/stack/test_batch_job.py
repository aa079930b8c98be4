"""A batch's promises about seeds, bad rows and its folder, in this process."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import pytest

import flowtick
from flowtick.batch import listing, reader
from flowtick.batch.folder import Folder
from flowtick.batch.job import BatchRun
from flowtick.batch.plan import Plan
from flowtick.batch.reader.rows import Row
from tests.support import services
from tests.support.checks import LORA, refused
from tests.support.families import random_image

SMALL = {"height": 16, "width": 16, "num_inference_steps": 2}
SERVED = {"fingerprint": "abc", "dtype": "float32", "weights_version": 0}


def plan(*rows, method="rollout", seed=0, **flags):
    rows = [Row(f"line {n}", {"prompt": "a red circle", **row}) for n, row in enumerate(rows or [{}, {}], 1)]
    return Plan(method, rows, SMALL | flags, seed)


def run(client, path, plan):
    """The rows that were made."""
    with Folder(path, plan) as folder:
        return sorted(index for index, _ in BatchRun(plan, folder, client).run())


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def test_no_two_outputs_share_a_seed_within_a_batch_or_across_neighbouring_batches(client, tmp_path):
    for seed in (0, 1):
        run(client, tmp_path / str(seed), plan({}, {}, {}, seed=seed, num_outputs_per_prompt=3))
    seeds = [seed for file in sorted(tmp_path.glob("*/*.safetensors")) for seed in flowtick.load(file).seeds]
    assert len(set(seeds)) == 18 and (seeds[0], seeds[9]) == (0, 1)


def test_a_column_wins_over_a_flag(client, tmp_path):
    run(client, tmp_path, plan({"width": 32, "seed": 5}, {}, {"seeds": [3, 4]}, seed=None, seeds=[1, 2]))
    first, second, third = map(flowtick.load, sorted(tmp_path.glob("*.safetensors")))
    assert (first.pixels.shape, first.seeds[0]) == ((2, 16, 32, 3), 5)
    assert (second.pixels.shape, second.seeds, third.seeds) == ((2, 16, 16, 3), [1, 2], [3, 4])


def test_every_bad_row_is_listed_and_nothing_is_made(client, tmp_path):
    bad = (
        {"width": 1000},
        {"sde_window_range": (3, 1), "sde_window_size": 2},
        {"adapter": "absent"},
        {"seed": -1},
        {"output_type": "np"},
    )
    with refused("prompts"):
        run(client, tmp_path / "new/out", plan({}, *bad))
    assert not any(tmp_path.iterdir())
    with pytest.raises(flowtick.Error) as caught:
        plan({}, *bad, {"prompt": "x" * 2**21}).check(client)
    fields = ["width", "sde_window_range", "adapter", "seed", "output_type", "prompt"]
    assert re.findall(r"line (\d): (\w+):", str(caught.value)) == [(str(n), name) for n, name in enumerate(fields, 2)]


def test_a_bad_flag_is_reported_once(client):
    with refused("width", "^line 1, with the flags given: width: 1000 .*1008$"):
        plan(width=1000).check(client)


CHANGES = {
    "the prompts or their columns differ": (plan({}, {"prompt": "a blue square"}), {}),
    "prompts was 2 and is now 3": (plan({}, {}, {}), {}),
    "noise_level was unset and is now 0.5": (plan(noise_level=0.5), {}),
    "width was 16 and is now unset": (plan(width=None), {}),
    "seed was 0 and is now 1": (plan(seed=1), {}),
    "method was 'rollout' and is now 'generate'": (plan(method="generate"), {}),
    "fingerprint was 'abc' and is now 'def'": (plan(), {"fingerprint": "def"}),
    "dtype was 'float32' and is now 'bfloat16'": (plan(), {"dtype": "bfloat16"}),
    "weights_id was unset and is now 'a'": (plan(), {"weights_id": "a"}),
    "weights_version was 0 and is now 1": (plan(), {"weights_version": 1}),
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_folder_made_with_other_settings_is_refused_untouched(tmp_path, message):
    with Folder(tmp_path, plan()) as folder:
        folder.claim("demo", SERVED)
    before, (other, served) = contents(tmp_path), CHANGES[message]
    with refused("output", message), Folder(tmp_path, other) as folder:
        folder.claim("demo", SERVED | served)
    assert contents(tmp_path) == before


def test_a_second_run_makes_only_what_is_missing_or_cut_short(client, tmp_path):
    assert run(client, tmp_path, plan({}, {}, {}, {}, seed=None, timeout=60.0)) == [0, 1, 2, 3]
    before = contents(tmp_path)
    for name in ("000000.safetensors", "000002-0.png", "manifest.jsonl"):
        (tmp_path / name).unlink()
    (tmp_path / "000003.safetensors").write_bytes(before["000003.safetensors"][:-1])
    assert run(client, tmp_path, plan({}, {}, {}, {}, seed=None)) == [0, 2, 3]
    assert contents(tmp_path) == before


@pytest.mark.parametrize("left", [0, 5, 40, 600, -1])
def test_a_png_that_was_cut_short_is_made_again(client, tmp_path, left):
    run(client, tmp_path, rows := plan(height=32, width=32))
    before = contents(tmp_path)
    assert len(before["000001-0.png"]) > left
    (tmp_path / "000001-0.png").write_bytes(before["000001-0.png"][:left])
    assert run(client, tmp_path, rows) == [1]
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--vae-tile-above=4096", "vae_tile_above was 4096 and is now unset"), ("--no-exact", "exact was False")],
)
@pytest.mark.slow
def test_a_folder_is_not_continued_without_a_flag_that_it_began_with(
    running, bare_stages, client, tmp_path, flag, message
):
    denoiser = running.start("denoise_svc", "--device=cpu", "--threads=1", flag)
    assert run(running.client(running.gateway([bare_stages[0], denoiser])), tmp_path, plan()) == [0, 1]
    (tmp_path / "000001.safetensors").unlink()
    with refused("output", message):
        run(client, tmp_path, plan())


@pytest.fixture
def photos(tmp_path):
    for seed, name in enumerate(("a.png", "b.png", "mask.png")):
        random_image(16, 16, seed).save(tmp_path / name)
    return tmp_path


def test_the_manifest_records_each_rows_input_images(client, photos):
    embedded = (photos / "b.png").read_bytes()
    rows = {"image": [photos / "a.png"], "mask_image": photos / "mask.png"}, {"image": [embedded]}, {}
    run(client, photos / "out", plan(*rows, method="generate"))
    lines = [json.loads(line) for line in (photos / "out/manifest.jsonl").read_text().splitlines()]
    first, second = (line["input_images"] for line in lines[:2])
    assert [(one["parameter"], one["file"]) for one in first] == [("image", "../a.png"), ("mask_image", "../mask.png")]
    assert all(
        hashlib.sha256((photos / "out" / one["file"]).read_bytes()).hexdigest() == one["sha256"] for one in first
    )
    assert second == [{"parameter": "image", "file": None, "sha256": hashlib.sha256(embedded).hexdigest()}]
    assert "input_images" not in lines[2]


@pytest.mark.parametrize("as_flag", [False, True])
def test_an_input_image_that_is_replaced_stops_the_run_and_the_next_by_its_name(client, photos, as_flag):
    def rows():
        given = {"image": [str(photos / "b.png")]}
        return plan({}, {}, method="generate", **given) if as_flag else plan({}, given, method="generate")

    original = (photos / "b.png").read_bytes()
    with Folder(photos / "out", begun := rows()) as folder:
        outcomes = BatchRun(begun, folder, client).run(concurrency=1)
        next(outcomes)
        shutil.copy(photos / "a.png", photos / "b.png")
        with refused("image", "b.png changed during the run"):
            next(outcomes)
    with refused("output", "b.png is none of the input images"):
        run(client, photos / "out", rows())
    (photos / "b.png").write_bytes(original)
    assert run(client, photos / "out", rows()) == [1]


@pytest.mark.parametrize("name", ["000001.safetensors", "000001-0.png", "manifest.jsonl", "index.html", "batch.json"])
@pytest.mark.parametrize("resumed", [False, True])
def test_a_file_that_is_not_the_batchs_own_is_never_overwritten(client, tmp_path, name, resumed):
    if resumed:
        run(client, tmp_path, plan())
        (tmp_path / "000001.safetensors").unlink()
    (tmp_path / name).write_text("mine")
    with refused("output", name):
        run(client, tmp_path, plan())
    assert (tmp_path / name).read_text() == "mine"


def test_a_write_that_fails_leaves_the_earlier_file(client, tmp_path):
    def parts():
        yield b"half"
        raise OSError("No space left on device")

    run(client, tmp_path, plan())
    before = contents(tmp_path)
    with pytest.raises(OSError, match="No space"), Folder(tmp_path, plan()) as folder:
        folder.write("manifest.jsonl", parts())
    assert contents(tmp_path) == before


@pytest.fixture
def tidy(client):
    yield client
    for name in client.status().adapters:
        client.unload_adapter(name)


def test_results_of_other_weights_are_not_mixed_in(tidy, tmp_path):
    tidy.load_adapter("a", LORA)
    with Folder(tmp_path, rows := plan(adapter="a")) as folder:
        job = BatchRun(rows, folder, tidy)
        tidy.load_adapter("a", LORA, alpha=2)
        with pytest.raises(flowtick.Error, match="adapters went from"):
            list(job.run())
    assert not list(tmp_path.glob("0*"))
    with refused("output", "adapters was"):
        run(tidy, tmp_path, rows)


def test_a_job_depends_only_on_the_content_of_the_weights_that_it_uses(tidy, tmp_path):
    tidy.load_adapter("a", LORA)
    with Folder(tmp_path, rows := plan({}, {"adapter": "a"}, {}, {"adapter": "a"})) as folder:
        outcomes = BatchRun(rows, folder, tidy).run(concurrency=1)
        next(outcomes)
        tidy.load_adapter("another", LORA, alpha=3)
        tidy.load_adapter("a", dict(reversed(LORA.items())))
        assert [next(outcomes)[0], next(outcomes)[0]] == [1, 2]
        outcomes.close()
    tidy.unload_adapter("another")
    assert run(tidy, tmp_path, rows) == [3]


def test_a_folder_of_format_1_resumes_at_any_weights_version(running, bare_stages, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "data/rollout_format_1", tmp_path, dirs_exist_ok=True)
    (tmp_path / "000001.safetensors").unlink()
    client = running.client(running.gateway(bare_stages))
    client.load_adapter("another", LORA)
    parameters = json.loads((tmp_path / "batch.json").read_text())["parameters"]
    rows, _ = reader.read(str(tmp_path / "prompts.jsonl"))
    assert run(client, tmp_path, Plan("rollout", rows, parameters, None)) == [1]


def test_a_job_waits_for_a_gateway_that_restarts(running, bare_stages, tmp_path):
    gateway = running.gateway(bare_stages, port := f"--port={services.free_port()}")
    with Folder(tmp_path, rows := plan({}, {}, {})) as folder:
        job = BatchRun(rows, folder, running.client(gateway))
        outcomes = job.run(concurrency=1)
        next(outcomes)
        gateway.stop()
        running.gateway(bare_stages, port)
        assert [index for index, _ in outcomes] == [2, 1] and not job.missing


def test_a_stopped_run_writes_no_page_without_a_result(tmp_path):
    many = plan(*({} for _ in range(450)))
    with Folder(tmp_path, many) as folder:
        folder.claim("demo", SERVED)
        listing.write(folder, many.rows, dict.fromkeys(range(450), "not made yet"), stopped=True)
    assert [page.name for page in tmp_path.glob("*.html")] == ["index.html"]
    assert len((tmp_path / "manifest.jsonl").read_text().splitlines()) == 450


def test_a_server_that_goes_away_stops_the_run_and_keeps_what_was_made(running, bare_stages, tmp_path):
    gateway, rows = running.gateway(bare_stages), plan({}, {}, {}, {})
    with Folder(tmp_path, rows) as folder:
        outcomes = BatchRun(rows, folder, running.client(gateway), patience=0.3).run(concurrency=1)
        next(outcomes)
        gateway.stop()
        with pytest.raises(flowtick.Error, match="no flowtick server answers"):
            next(outcomes)
    lines = map(json.loads, (tmp_path / "manifest.jsonl").read_text().splitlines())
    assert [line["file"] for line in lines] == ["000000.safetensors", None, None, None]


def test_a_batch_without_images_has_a_sheet_of_its_numbers(client, tmp_path):
    run(client, tmp_path, plan({}, outputs=["all_log_probs"], num_inference_steps=7))
    log_probs = flowtick.load(tmp_path / "000000.safetensors").all_log_probs[0]
    page = (tmp_path / "index.html").read_text()
    assert "<img" not in page and all(f"{value:.4f}" in page for value in log_probs)


def test_a_long_sheet_is_split_into_pages_that_hold_every_prompt(tmp_path):
    many = plan(*({"prompt": f"prompt-{n}."} for n in range(450)))
    with Folder(tmp_path, many) as folder:
        folder.claim("demo", SERVED)
        listing.write(folder, many.rows, dict.fromkeys(range(450), "not made yet"))
    links = re.findall(r'href="(index.*?)"', (tmp_path / "index.html").read_text())
    pages = [Path(tmp_path, name).read_text() for name in dict.fromkeys(["index.html", *links])]
    assert len(pages) == 3 and re.findall(r"prompt-(\d+)\.", "".join(pages)) == [str(n) for n in range(450)]
    assert json.loads((tmp_path / "manifest.jsonl").read_text().splitlines()[-1])["file"] is None
