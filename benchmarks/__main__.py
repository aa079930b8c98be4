"""The CPU benchmarks: `python -m benchmarks [NAME ...]` prints the tables of docs/performance.md."""

import argparse
import contextlib
import dataclasses
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch

import flowtick
from benchmarks import (
    algorithms,
    gateway_cost,
    host_time,
    iteration,
    layouts,
    load,
    matmul,
    measure,
    published,
    rollouts,
    thinker,
)
from tools import random_model, reference

# The commit that the `host` row is measured against.
RELEASE = "e883b29"


def main(
    names: list[str],
    rounds: int,
    compiled: bool,
    workload: iteration.Workload,
    folder: Path,
    closing: contextlib.ExitStack,
) -> None:
    details = []

    @cache
    def bench() -> rollouts.Bench:
        model = random_model.write(folder / "model", layers=4, heads=4, head_dim=128)
        stack = closing.enter_context(flowtick.serve(model, device="cpu", threads=torch.get_num_threads()))
        return rollouts.Bench(closing.enter_context(flowtick.Client(stack.address)), reference.load(model), rounds)

    def race(name: str, make: Callable[[int], rollouts.Requests]) -> str:
        ratio, detail = bench().race(make)
        details.append(f"| {name} | {detail} |")
        return ratio

    def two_ranks() -> str:
        model = random_model.write(folder / "split", layers=4, heads=8, head_dim=128)
        races = layouts.races(model, 768, 2, rounds, device="cpu", threads=1)
        return "; ".join(f"`{flags}` {one.ratio}" for flags, one in races.items())

    qwen = published.QWEN_IMAGE.resized(workload.blocks, workload.heads)
    # Its blocks are a quarter of the size, so it has twice as many.
    sd3 = published.SD3.resized(2 * workload.blocks, workload.heads)
    ltx2 = published.LTX2.resized(workload.blocks, workload.heads * 4 // 3)
    # Its tiny VAE makes a token of 8×8 pixels, and a step has four branches.
    clips = dataclasses.replace(workload, side=workload.side // 4, requests=1, outputs=1)
    workloads: dict[str, tuple[str, Callable[[], str]]] = {
        "qwen": (workload.describe(qwen), lambda: iteration.race(qwen, workload, folder / "qwen", rounds, compiled)),
        "sd3": (workload.describe(sd3), lambda: iteration.race(sd3, workload, folder / "sd3", rounds, compiled)),
        "ltx2": (clips.describe(ltx2), lambda: iteration.race(ltx2, clips, folder / "ltx2", rounds, compiled)),
        "host": (
            f"The host's time for a pass of full-size Qwen-Image with a LoRA, launches stubbed, against `{RELEASE}`",
            lambda: host_time.race(RELEASE, 3 * rounds),
        ),
        "gateway": ("The gateway's CPU time for a rollout of one output", lambda: gateway_cost.report(folder, rounds)),
        "matmul": ("A block's matmuls on 1,024 rows, by width", lambda: matmul.race(3 * rounds)),
        "groups": ("Small model: groups of 8 at 256²", lambda: race("groups", rollouts.groups)),
        "shared": (
            "Small model: the same with `share_initial_noise`",
            lambda: race("shared", lambda number: rollouts.groups(number, share_initial_noise=True)),
        ),
        "tree": (
            "Small model: a tree of 16 with a short tail, against a plain group of 16 (other work)",
            lambda: algorithms.tree(bench()),
        ),
        "singles": (
            "Small model: 32 concurrent single requests, 64² to 192²",
            lambda: race("singles", rollouts.singles),
        ),
        "ranks": ("Two ranks of one thread, against one: 4 blocks 1,024 wide, one 768² image, CFG", two_ranks),
        "vae": ("VAE decode, `base_dim` 32", lambda: rollouts.vae(folder / "vae", rounds)),
        "thinker": ("8 concurrent texts of 64 tokens, SmolLM2-135M", lambda: thinker.race(min(rounds, 3))),
        "idle": ("Denoiser idle under load", lambda: load.idle(bench().client)),
        "newcomer": ("A short request's first step", lambda: load.newcomer(bench().client)),
        "growth": ("Ten times the requests; 1,000 in a row", lambda: load.growth(bench().client)),
    }
    if unknown := set(names) - workloads.keys():
        raise SystemExit(f"no benchmark is named {', '.join(unknown)}; choose from {', '.join(workloads)}")
    print(f"{measure.machine()}; {rounds} rounds\n")
    print("| Name | Workload | Measured |\n|---|---|---|")
    for name in names or workloads:
        heading, run = workloads[name]
        print(f"| {name} | {heading} | {run()} |", flush=True)
    if details:
        print("\n| Name | GFLOP/s | A request's seconds | The baseline's | Peak MiB |\n|---|---|---|---|---|")
        print("\n".join(details))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="the first column's names (default: all)")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--eager-stock", action="store_true", help="leave out compiled stock, which is slow to start")
    sizes = parser.add_argument_group("the size of the `qwen`, `sd3` and `ltx2` rows")
    for field in dataclasses.fields(iteration.Workload):
        sizes.add_argument(f"--{field.name}", type=int, default=field.default, help="(default: %(default)s)")
    flags = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as opened:
        chosen = flags.pop("names"), flags.pop("rounds"), not flags.pop("eager_stock")
        main(*chosen, iteration.Workload(**flags), Path(scratch), opened)
