"""The passes and seconds that a recipe takes to reach a reward, against FlowGRPO on stock diffusers and peft."""

import argparse
import json
import math
import statistics
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
import xxhash
from matplotlib.figure import Figure

import flowtick
from benchmarks import measure
from benchmarks.learning import runs
from benchmarks.learning.runs import Point, Recipe
from examples import train_flow_grpo as example

Curve = list[Point]
BASELINE = "stock"
STOCK = Recipe(example.ALGORITHMS["flowgrpo"], stock=True)
FAST = Recipe(example.ALGORITHMS["fast"])
# What --tune chooses.
CHOSEN = {
    BASELINE: STOCK.changed(learning_rate=2e-3, updates=2, kl_weight=0.01),
    "best": FAST.changed(learning_rate=3e-3, updates=1, kl_weight=0.2),
    "second": FAST.changed(learning_rate=2e-3, updates=2, kl_weight=0.2),
}
# Stock and `fast` each try all of these.
SETTINGS: list[dict[str, Any]] = [
    {"learning_rate": rate, "updates": updates, "kl_weight": weight}
    for rate, updates in ((2e-3, 2), (3e-3, 2), (3e-3, 1))
    for weight in (0.01, 0.2)
]
TUNING_SEEDS = (100, 101, 102)
_TIMED_ROUNDS = 3
_TIMED_ITERATIONS = 6


class Runs:
    """Curves and LoRAs, kept in --out as they finish."""

    def __init__(self, client: flowtick.Client, flags: argparse.Namespace) -> None:
        self._client = client
        self._flags = flags

    def folder(self, recipe: Recipe, seed: int) -> Path:
        key = repr((recipe, seed, self._flags.iterations, self._flags.quantization))
        return self._flags.out / "runs" / xxhash.xxh64_hexdigest(key.encode())

    def curve(self, recipe: Recipe, seed: int) -> Curve:
        folder = self.folder(recipe, seed)
        file = folder / "curve.json"
        if not (self._flags.resume and file.exists()):
            curve = runs.curve(self._client, recipe, seed, self._flags.iterations, folder)
            file.write_text(json.dumps(curve))
        return [Point(*point) for point in json.loads(file.read_text())]

    def cost(self, recipe: Recipe) -> float:
        """The passes of all the tuning seeds. One that misses the goal rules the recipe out."""
        total = 0.0
        for seed in TUNING_SEEDS:
            if math.isfinite(total):
                total += passes(self.curve(recipe, seed))
        return total

    def best_settings(self, name: str, recipe: Recipe, candidates: list[dict[str, Any]]) -> dict[str, Any]:
        for settings in candidates:
            print(f"{name} with {settings}: {_shown(self.cost(recipe.changed(**settings)))} passes", flush=True)
        return min(candidates, key=lambda settings: self.cost(recipe.changed(**settings)))


def passes(curve: Curve) -> float:
    return curve[-1].passes if curve[-1].reached else math.inf


def tune(done: Runs) -> dict[str, Recipe]:
    """The other algorithms try the settings that were best for `fast`."""
    settings = done.best_settings("fast", FAST, SETTINGS)
    ours = [FAST.changed(**one) for one in SETTINGS]
    for name in ("mixgrpo", "tree", "scout"):
        recipe = Recipe(example.ALGORITHMS[name])
        ours.append(recipe.changed(**done.best_settings(name, recipe, [settings])))
    stock = STOCK.changed(**done.best_settings(BASELINE, STOCK, SETTINGS))
    ours.sort(key=done.cost)
    return {BASELINE: stock, "best": ours[0], "second": ours[1]}


def paces(client: flowtick.Client, chosen: dict[str, Recipe]) -> dict[str, float]:
    """Seconds for an iteration. The recipes take turns, and stock has one thread or two, whichever is faster."""
    rounds: dict[str, list[float]] = {name: [] for name in chosen}
    for _ in range(_TIMED_ROUNDS):
        for name, recipe in chosen.items():
            found = []
            for threads in (2, 1) if recipe.stock else (1,):
                torch.set_num_threads(threads)
                found.append(runs.seconds_per_iteration(client, recipe, _TIMED_ITERATIONS))
            rounds[name].append(min(found))
    return {name: statistics.median(seconds) for name, seconds in rounds.items()}


def table(curves: dict[str, list[Curve]], pace: dict[str, float]) -> None:
    """The costs are medians, in which a run that misses the goal is endless."""
    print("| Recipe | Iterations, by seed | Seconds for each | Passes | Seconds |\n|---|---|---|---|---|")
    for name, own in curves.items():
        iterations = [curve[-1].iteration if curve[-1].reached else math.inf for curve in own]
        each = ", ".join(map(_shown, iterations))
        costs = statistics.median(map(passes, own)), statistics.median(iterations) * pace[name]
        print(f"| {name} | {each} | {pace[name]:.2f} | {' | '.join(map(_shown, costs))} |")


def _shown(cost: float) -> str:
    return f"{cost:,.0f}" if math.isfinite(cost) else "–"


def plot(curves: dict[str, list[Curve]], file: Path) -> None:
    figure = Figure((7, 3.5), layout="constrained")
    axes = figure.subplots()
    for colour, (name, own) in enumerate(curves.items()):
        for curve in own:
            rewards = [point.reward for point in curve]
            (line,) = axes.plot([point.passes for point in curve], rewards, color=f"C{colour}", alpha=0.7)
        line.set_label(name)
    axes.axhline(runs.GOAL, color="grey", linestyle=":")
    axes.set(xlabel="model passes", ylabel="held-out reward")
    axes.legend(frameon=False)
    figure.savefig(file)


def compare_in_floats(loras: dict[str, list[Path]], curves: dict[str, list[Curve]]) -> None:
    """The LoRAs that were trained on quantised rollouts, served on the float model."""
    with flowtick.serve(device="cpu", threads=1) as stack, flowtick.Client(stack.address) as client:
        for name, folders in loras.items():
            pairs = []
            for folder, curve in zip(folders, curves[name], strict=True):
                client.load_adapter(example.ADAPTER, folder)
                pairs.append(f"{curve[-1].reward:.3f} -> {example.evaluate(client, 0).held_out_reward:.3f}")
            print(f"{name}, held-out reward as trained -> on the float model: {', '.join(pairs)}")


def main(flags: argparse.Namespace) -> None:
    print(measure.machine())
    for library in (diffusers, transformers):
        library.logging.disable_progress_bar()
    torch.set_num_threads(1)
    seeds = range(flags.first_seed, flags.first_seed + flags.seeds)
    serving = flowtick.serve(device="cpu", threads=1, quantization=flags.quantization)
    with serving as stack, flowtick.Client(stack.address) as client:
        done = Runs(client, flags)
        tuned = tune(done) if flags.tune else CHOSEN
        every = tuned | {"flowgrpo": tuned[BASELINE]._replace(stock=False)}
        chosen = {name: every[name] for name in flags.recipes}
        curves = {}
        for name, recipe in chosen.items():
            print(f"{name}: {recipe.algorithm}", flush=True)
            curves[name] = [done.curve(recipe, seed) for seed in seeds]
        table(curves, paces(client, chosen))
    plot(curves, flags.out / "reward.png")
    if flags.quantization:
        ours = [name for name in chosen if name != BASELINE]
        compare_in_floats({name: [done.folder(chosen[name], seed) for seed in seeds] for name in ours}, curves)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    names = [BASELINE, "flowgrpo", "best", "second"]
    parser.add_argument("--recipes", nargs="+", choices=names, default=names, help="the rows to measure")
    parser.add_argument("--tune", action="store_true", help="choose the recipes again, on the tuning seeds")
    parser.add_argument("--quantization", help="of the stack, such as int8; stock stays in floats")
    parser.add_argument("--iterations", type=int, default=70, help="after which a run is given up")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=10)
    parser.add_argument("--out", type=Path, default=Path("out/learning"))
    parser.add_argument("--resume", action="store_true", help="keep the runs that --out holds")
    main(parser.parse_args())
