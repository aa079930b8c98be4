"""The benchmarks that no GPU or quiet machine runs in CI, at a small size, so that they work when one does."""

import dataclasses

import numpy as np
import pytest
import torch

from benchmarks import counts, iteration, matmul, published, trainers
from benchmarks.counting import Launch
from benchmarks.measure import Race, transformer_flops
from flowtick.nn.kernels.native import NativeKernels
from tests.support import forks


@pytest.mark.slow
@pytest.mark.parametrize("model", [published.QWEN_IMAGE, published.SD3], ids=lambda model: model.name)
def test_the_iteration_agrees_with_stocks_at_a_small_size_and_one_that_differs_is_refused(model, tmp_path, monkeypatch):
    compared, check = [], trainers.check
    monkeypatch.setattr(trainers, "check", lambda *sides, **how: compared.append(sides) or check(*sides, **how))
    monkeypatch.setattr(iteration, "fastest_dtype", lambda: torch.float32)
    workload = iteration.Workload(rank=4, side=32, outputs=2)
    with forks.forking():
        report = iteration.race(model.resized(2, heads=1), workload, tmp_path / "model", 1, compiled=False)
    _, _, (ours, stock), (in_int8, _) = compared
    assert (
        report.startswith(f"In int8 **{stock.total / in_int8.total:.2f}×**") and ours.drift == 0 and ours.gradient.any()
    )
    assert f"In floats **{stock.total / ours.total:.2f}×**" in report
    for wrong in ({"drift": 1e-7}, {"gradient": ours.gradient * 1.01}, {"log_probs": np.add(ours.log_probs, 1e-4)}):
        with pytest.raises(AssertionError):
            check(dataclasses.replace(ours, **wrong), stock)
    for wrong in ({"gradient": ours.gradient * 1.2}, {"pixels": [255 - pixels for pixels in ours.pixels]}):
        with pytest.raises(AssertionError):
            check(dataclasses.replace(in_int8, **wrong), stock, rounded=True)


def test_an_estimate_counts_the_host_and_gives_compiled_stock_our_fusion():
    product, attention = Launch("matmul", 7e12, 0), Launch("cudnn", 6.5e12, 0)
    fused, tiny = Launch("between", 0, 3 * 10**9), Launch("between", 0, 1)
    compiled = counts.as_compiled([product, attention, *[fused] * 9], [product, product, fused])
    assert counts.estimate(compiled, "compiled") == pytest.approx(10 + 10 + 1)
    assert counts.estimate([tiny] * 1000, "ours") == pytest.approx(1e6 * counts.HOST_SECONDS["ours"])


def test_a_block_takes_few_launches_and_the_flops_of_its_formula():
    def one_more_block(rank, update=False, int8=False):
        works = [counts.Work(published.QWEN_IMAGE.resized(blocks), 1, 1024, 1024, rank=rank) for blocks in (2, 2, 3)]
        # The first also makes the tables that later passes keep.
        _, fewer, more = (counts.count(work, ours=True, update=update, int8=int8) for work in works)
        return len(more) - len(fewer), sum(one.flops for one in more) - sum(one.flops for one in fewer)

    block = published.QWEN_IMAGE.resized(1)
    flops = sum(transformer_flops(block.config, 4096, text) for text in block.text_tokens)
    # For each stream: seven matmuls, two norms, two gates, a GELU, three scatters and a gather; and one attention.
    # A LoRA adds two matmuls for each of its 12 layers.
    assert one_more_block(rank=0) == (33, pytest.approx(flops, rel=1e-3))
    assert one_more_block(rank=64) == (57, pytest.approx(flops * 1.03, rel=0.01))
    # In int8 its second one ends the large matmul, and only attention's output is rounded in a launch of its own.
    assert one_more_block(rank=64, int8=True)[0] == 57 - 12 + 2
    assert 3 * flops < one_more_block(rank=64, update=True)[1] < 4 * flops


def test_the_matmuls_race_reports_what_it_timed_and_refuses_a_wrong_product(monkeypatch):
    def with_known_times(*arguments, _run=Race.run):
        assert len(_run(*arguments).ours) == 2
        return Race(ours=[1e-6, 2e-6], baseline=[3e-6, 4e-6])

    monkeypatch.setattr(Race, "run", with_known_times)
    # 2 × 10 rows × 12 × 25² weights, in a microsecond.
    assert matmul.race(rounds=2, widths=(25,), rows=10) == "25: **2.50×** (2.00–3.00), 150 GFLOP/s at best"
    monkeypatch.setattr(NativeKernels, "matmul", lambda _, x, weight, bias: x @ weight.T)
    with pytest.raises(AssertionError, match="not close"):
        matmul.race(rounds=2, widths=(25,), rows=10)
