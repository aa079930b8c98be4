"""`flowtick rollout` and `flowtick generate --prompts`, as processes."""

import html
import json
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import flowtick
from tests.support.checks import assert_same_bits, eventually, wait_until_idle

SMALL = ["--height=32", "--width=32", "--num-inference-steps=3"]


def command(server, method, output, *flags):
    return [sys.executable, "-m", "flowtick", method, "-o", output, "--server", server.address, *SMALL, *flags]


def run(*arguments, status=0, stdin=""):
    ended = subprocess.run(command(*arguments), input=stdin, capture_output=True, encoding="utf-8")
    assert ended.returncode == status and "Traceback" not in ended.stderr, ended.stderr
    return ended.stderr


def manifest(folder):
    return [json.loads(line) for line in (folder / "manifest.jsonl").read_text(encoding="utf-8").splitlines()]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_prompt_file_gives_the_clients_rollouts_a_manifest_and_a_sheet(stack, client, tmp_path):
    markup = "../<script>alert(1)</script> & {{ 红 }}\u2028🎨"
    geneval = {"tag": "<i>counting</i>", "include": [{"class": "circle", "count": 2}]}
    clashing = {"file": "mine.jpg", "index": "a", "columns": 3}
    rows = [{"prompt": markup, "seed": 2**63 - 1, **geneval}, {"prompt": "a", "negative_prompt": "", **clashing}]
    (file := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    said = run(stack, "rollout", tmp_path, "--prompts", file, "--num-outputs-per-prompt=2")
    assert "outputs/s" in said

    first, second = lines = manifest(tmp_path)
    assert first | geneval == first and (first["prompt"], first["seeds"][0]) == (markup, 2**63 - 1)
    assert (second["columns"], second["file"], second["index"]) == (clashing, "000001.safetensors", 1)
    page = (tmp_path / "index.html").read_text(encoding="utf-8")
    assert "<script" not in page and "<i>" not in page and markup in html.unescape(page)
    for line, row in zip(lines, rows, strict=True):
        asked = {"height": 32, "width": 32, "num_inference_steps": 3, "negative_prompt": row.get("negative_prompt")}
        expected = client.rollout(row["prompt"], seed=line["seeds"][0], num_outputs_per_prompt=2, **asked)
        loaded = flowtick.load(tmp_path / line["file"])
        assert_same_bits(loaded, expected)
        np.testing.assert_array_equal(loaded.sigmas, expected.sigmas, strict=True)
        assert (loaded.seeds, loaded.sde_steps) == (expected.seeds, expected.sde_steps)
        shown = [*expected.seeds, *line["images"], *(f"{value:.4f}" for value in expected.all_log_probs.flat)]
        assert all(str(item) in page for item in shown)


def test_a_png_of_a_piped_prompt_carries_the_settings_that_reproduce_it_only_when_asked(stack, client, tmp_path):
    run(stack, "generate", tmp_path, "--prompts", "-", stdin=(prompts := "a red circle, left\n\na blue square\n"))
    assert b"blue square" not in (tmp_path / "000001-0.png").read_bytes()
    (tmp_path / "000001.safetensors").unlink()
    run(stack, "generate", tmp_path, "--prompts", "-", "--metadata-in-files", stdin=prompts)
    assert [line["prompt"] for line in manifest(tmp_path)] == ["a red circle, left", "a blue square"]
    image = Image.open(tmp_path / "000001-0.png")
    settings = json.loads(image.text["flowtick"])
    np.testing.assert_array_equal(client.generate(**settings["parameters"]).pixels[settings["output"]], image)


def test_one_prompt_gets_the_seed_as_given(stack, tmp_path):
    run(stack, "rollout", tmp_path, "a red circle", "--seed=7")
    assert [(line["prompt"], line["seeds"]) for line in manifest(tmp_path)] == [("a red circle", [7])]


def test_a_bad_row_is_reported_with_its_line_before_any_work(stack, tmp_path):
    rows = "prompt,width\na,32\n\nb,1000\n"
    said = run(stack, "rollout", tmp_path / "out", "--prompts", "-", stdin=rows, status=1)
    assert "line 4: width: 1000 is not a multiple of 16; use 992 or 1008" in said
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_an_interrupted_batch_ends_with_the_files_of_one_that_was_not(stack, client, tmp_path, ocr_prompts):
    (file := tmp_path / "prompts.txt").write_text("\n".join(ocr_prompts[:24]), encoding="utf-8")
    folder, flags = tmp_path / "out", ["--prompts", file]

    def saved():
        return {path.name: path.stat().st_mtime_ns for path in folder.glob("*.safetensors")}

    for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        before = saved()
        with subprocess.Popen(command(stack, "rollout", folder, *flags, "--concurrency=1")) as process:
            eventually(lambda: len(saved()) > len(before))  # noqa: B023
            process.send_signal(signal.SIGSTOP)
            try:
                if number == signal.SIGKILL:
                    assert "another run is using" in run(stack, "rollout", folder, *flags, status=1)
            finally:
                process.send_signal(number)
                process.send_signal(signal.SIGCONT)
        assert process.returncode == status
    before = saved()
    assert f"already holds {len(before)} of 24" in run(stack, "rollout", folder, *flags)
    assert len(before) < 24 and before.items() < saved().items()

    drawn = json.loads((folder / "batch.json").read_text())["seed"]
    run(stack, "rollout", tmp_path / "whole", *flags, f"--seed={drawn}")
    assert contents(folder) == contents(tmp_path / "whole")
    wait_until_idle(client)


def test_a_row_that_fails_loses_no_other_and_is_tried_again(stack, tmp_path):
    rows = "prompt,timeout,num_inference_steps\na,,\nb,{},20\nc,,\n"
    said = run(stack, "generate", tmp_path, "--prompts", "-", stdin=rows.format("1e-6"), status=1)
    assert "line 3 failed: timeout" in said and "1 of 3 prompts failed" in said
    lines = manifest(tmp_path)
    assert [bool(line["file"]) for line in lines] == [True, False, True] and "timeout" in lines[1]["error"]
    assert "already holds 2 of 3" in run(stack, "generate", tmp_path, "--prompts", "-", stdin=rows.format(""))
    assert all(line["file"] and "error" not in line for line in manifest(tmp_path))


@pytest.mark.parametrize(
    ("method", "output", "flags", "message"),
    [
        ("rollout", "out", [], "prompt: is missing"),
        ("rollout", "out", ["a cat", "--prompts", "-"], "prompt: was given with --prompts"),
        ("generate", "out.png", ["--prompts", "-"], "output: must name a folder"),
        ("generate", "out.png", ["a cat", "--column", "text"], "column: is for a file of prompts"),
    ],
)
def test_flags_that_do_not_fit_together_are_refused(stack, tmp_path, method, output, flags, message):
    assert message in run(stack, method, tmp_path / output, *flags, status=1)


def test_help_loads_no_heavy_library():
    arguments = [sys.executable, "-X", "importtime", "-m", "flowtick", "rollout", "--help"]
    log = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    loaded = {line.split("|")[-1].strip() for line in log.splitlines()}
    assert "argparse" in loaded and loaded.isdisjoint({"numpy", "ml_dtypes", "PIL", "pyarrow", "jinja2", "torch"})
