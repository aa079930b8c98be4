"""The benchmarks that no card or quiet machine runs in CI, at a small size, so that they work when one does."""

import sys

import pytest
import torch

from benchmarks import counts, product
from benchmarks.gpu import parts, results, supervisor
from benchmarks.gpu.__main__ import PROCESSES
from benchmarks.gpu.setting import SIZES, Setting
from benchmarks.measure import transformer_flops

WORKER = """
import os, pathlib, sys, time
from benchmarks.gpu import results
for part in sys.argv[2:]:
    {"raises": lambda: 1 / 0, "dies": lambda: os._exit(9), "hangs": lambda: time.sleep(60)}.get(part, int)()
    results.write(pathlib.Path(sys.argv[1]), part, {"pid": os.getpid()})
"""


def test_every_part_of_the_gpu_benchmark_runs_at_a_small_size(tmp_path):
    known = parts.parts(Setting(SIZES["small"], tmp_path))
    assert list(known) == [part for process in PROCESSES for part in process]
    del known["tests"]
    file = tmp_path / "results.jsonl"
    # Inductor would take a minute.
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for name, part in known.items():
            results.write(file, name, part())
    found = results.read(file)
    assert results.summary(found)["times_stock"].keys() == {"step_ms", "step_lora_ms", "rollouts_seconds_each"}
    assert found["profile"]["top"] and found["attention"]["sdpa"]["ms"] > 0


def test_a_part_that_raises_dies_or_hangs_costs_only_itself(tmp_path):
    file = tmp_path / "results.jsonl"
    worker = [sys.executable, "-c", WORKER, str(file)]
    supervisor.run(worker, [["a", "b", "raises", "c", "dies"], ["hangs", "d"]], file, seconds=100, part_seconds=3)
    found = results.read(file)
    assert results.summary(found)["failed"] == ["raises", "dies", "hangs"]
    assert found["a"]["pid"] == found["b"]["pid"] != found["c"]["pid"] != found["d"]["pid"]
    assert "ZeroDivisionError" in found["raises"]["log"] and found["hangs"]["error"] == "ran out of time"
    supervisor.run(worker, [["hangs", "late"]], file, seconds=0.3, part_seconds=100)
    assert "no time was left" in results.read(file)["late"]["error"]


def test_a_block_takes_few_launches_and_the_flops_of_its_formula():
    def one_more_block(rank):
        fewer, more = (counts.tick(counts.FULL_SIZE | {"num_layers": blocks}, 1024, 1, rank) for blocks in (1, 2))
        launches = [sum(one.kind != "attention" for one in tick) for tick in (fewer, more)]
        return launches[1] - launches[0], sum(one.flops for one in more) - sum(one.flops for one in fewer)

    block = counts.FULL_SIZE | {"num_layers": 1}
    flops = sum(transformer_flops(block, 4096, text) for text in counts.TEXT_TOKENS)
    # For each stream: four products, two modulations, the scatter and the gather. A LoRA adds four downs and four ups.
    assert one_more_block(rank=0) == (16, flops)
    assert one_more_block(rank=64) == (32, pytest.approx(flops * 1.03, rel=0.01))


def test_the_products_race_runs_at_a_small_size():
    assert "GFLOP/s" in product.race(rounds=1, widths=(24,), rows=7)
