"""`python -m benchmarks.gpu --small`, from a checkout that is not installed, with the packages in the manual."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from benchmarks.gpu import results, supervisor
from benchmarks.gpu.__main__ import PARTS
from tests.support import bare_python, services
from tests.support.checks import eventually
from tests.support.services import ROOT

WORKER = """
import os, pathlib, subprocess, sys, time
from benchmarks.gpu import results
file, part = pathlib.Path(sys.argv[1]), sys.argv[2]
if part == "hangs":
    helper = subprocess.Popen(["sleep", "600"])
    file.with_name("pids").write_text(f"{os.getpid()} {helper.pid}")
    helper.wait()
{"raises": lambda: 1 / 0, "dies": lambda: os._exit(9)}.get(part, int)()
results.Book(file, "small").write(part, {"pid": os.getpid()})
"""
SUPERVISOR = """
import pathlib, signal, sys
from benchmarks.gpu import results, supervisor
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit it as ignored
book = results.Book(pathlib.Path(sys.argv[2]), "small")
supervisor.run([sys.executable, "-c", *sys.argv[1:]], ["hangs"], book, 600, 600)
"""
# The figures that each kind of part must report.
ITERATION = ("seconds", "rollouts_seconds", "update_seconds")
FIGURES = {
    **dict.fromkeys(("qwen", "sd3", "int8_qwen", "int8_sd3"), (*ITERATION, "push_seconds", "gradient_error")),
    **dict.fromkeys(("stock_qwen", "compiled_qwen", "stock_sd3", "compiled_sd3"), ITERATION),
    **dict.fromkeys(("step", "int8_step", "stock_step", "compiled_step"), ("ms", "lora_ms")),
    **dict.fromkeys(("probe", "small_workspace"), ("batch_invariant", "matmul_first_ms")),
    **dict.fromkeys(("rollouts", "int8_rollouts", "offload"), ("per_second",)),
    "tests": ("pytest",),
    "kernels": ("no-exact",),
    **dict.fromkeys(("profile", "int8_profile"), ("launches", "top")),
    "sleep": ("sleep_seconds", "wake_seconds"),
    "two_gpus": ("--cfg-parallel", "--sequence-parallel 2"),
}


@pytest.fixture(scope="module")
def benchmark(tmp_path_factory):
    listed = re.search(r"^pip install (.*?)\n```", (ROOT / "docs/gpu.md").read_text(), re.MULTILINE | re.DOTALL)
    python = bare_python.create(tmp_path_factory.mktemp("bare"), listed[1].replace("\\", "").split())
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "PYTEST"))}
    for absent in ("flowtick", "hypothesis", "av", "openai", "playwright"):
        assert subprocess.run([python, "-I", "-c", f"import {absent}"], capture_output=True).returncode

    def run(out, *words):
        command = [python, "-m", "benchmarks.gpu", "--small", f"--out={out}", "--part-seconds=800", "--seconds=850"]
        ran = subprocess.run([*command, *words], cwd=ROOT, env=environment, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return {line["part"]: line for line in map(json.loads, ran.stdout.splitlines())}

    return run


@pytest.mark.slow
@pytest.mark.parametrize("part", PARTS)
def test_each_part_passes_alone(benchmark, part, tmp_path):
    printed = benchmark(tmp_path, part)
    assert list(printed) == [part, "summary"]
    result, summary = printed.values()
    assert [figure for figure in FIGURES[part] if not result.get(figure)] == [] or "skipped" in result
    assert summary["not_run"] == [other for other in PARTS if other != part]
    if part in ("qwen", "sd3"):
        assert summary["drift"] == {part: 0} and result["numerics"]["kernels"] in ("native", "triton")
        assert summary["baselines_lacking"] == [f"stock_{part}", f"compiled_{part}"]


@pytest.mark.slow
def test_a_default_run_goes_on_where_earlier_ones_stopped_and_adds_to_their_results(benchmark, tmp_path):
    book = results.Book(tmp_path / "results.jsonl", "small")
    for part in set(PARTS) - {"probe"}:
        book.write(part, {"machine": "earlier"})
    assert list(benchmark(tmp_path)) == ["probe", "summary"]
    assert book.read().keys() == set(PARTS)


def test_the_main_question_comes_first_and_what_failed_last():
    assert results.unfinished({}, PARTS)[:4] == ["qwen", "int8_qwen", "stock_qwen", "compiled_qwen"]
    assert results.unfinished({"a": {"error": "hung"}, "b": {}}, ["a", "b", "c"]) == ["c", "a"]


def test_a_summary_compares_with_each_baseline_and_names_those_that_it_lacks(tmp_path):
    book = results.Book(tmp_path / "results.jsonl", "full")
    for part, seconds, machine in (
        *(("qwen", 9, "H100"), ("qwen", 2, "H100"), ("stock_qwen", 3, "H100")),
        *(("sd3", 4, "H100"), ("stock_sd3", 9, "A100"), ("compiled_sd3", 5, "H100")),
    ):
        book.write(part, {"seconds": seconds, "machine": machine})
        with book.file.open("a") as file:
            file.write('{"part": "cut sh')
    results.Book(book.file, "small").write("compiled_qwen", {"seconds": 1, "machine": "H100"})
    summary = results.summary(book.read(), PARTS)
    assert summary["times_stock"] == {"qwen_seconds": {"eager": 1.5}, "sd3_seconds": {"compiled": 1.25}}
    assert summary["baselines_lacking"] == ["compiled_qwen", "stock_sd3"]


def test_a_part_that_raises_dies_or_hangs_costs_only_itself(tmp_path):
    book = results.Book(tmp_path / "results.jsonl", "small")
    worker = [sys.executable, "-c", WORKER, str(book.file)]
    assert supervisor.run(worker, ["a", "raises", "dies", "b"], book, seconds=600, part_seconds=100) == [
        "raises",
        "dies",
    ]
    assert supervisor.run(worker, ["hangs", "late"], book, seconds=0.3, part_seconds=100) == []
    assert list(book.read()) == ["a", "raises", "dies", "b"]
    assert supervisor.run(worker, ["hangs"], book, seconds=600, part_seconds=0.3) == ["hangs"]
    found = book.read()
    assert found["a"]["pid"] != found["b"]["pid"]
    assert "ZeroDivisionError" in found["raises"]["log"] and found["hangs"]["error"] == "ran out of time"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_no_worker_outlives_its_run_even_if_it_is_frozen(running, tmp_path, number):
    run = running.run(sys.executable, "-c", SUPERVISOR, WORKER, tmp_path / "results.jsonl")
    noted = tmp_path / "pids"
    pids = [int(word) for word in eventually(lambda: noted.exists() and noted.read_text().split())]
    psutil.Process(pids[0]).suspend()
    run.process.send_signal(number)
    eventually(lambda: services.gone(pids))
