"""One recipe on one seed: how far it must train to reach the goal, and how long that takes."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

import flowtick
from benchmarks.learning.stock import StockTrainer
from examples import train_flow_grpo as example
from flowtick.models.transformer import Transformer
from tools import shapes

GOAL = 0.9
FEWEST_RIGHT = 21
# A backward pass counts as two forward passes.
_TRAINED_ROW = 3


class Recipe(NamedTuple):
    algorithm: example.Algorithm
    stock: bool = False

    def changed(self, **settings: Any) -> "Recipe":
        return self._replace(algorithm=self.algorithm._replace(**settings))


class Point(NamedTuple):
    iteration: int
    passes: int
    reward: float
    right: int

    @property
    def reached(self) -> bool:
        return self.reward >= GOAL and self.right >= FEWEST_RIGHT


def right(pixels: np.ndarray) -> int:
    """How many of the held-out images show their prompt's colour and shape."""
    count = 0
    for (_, prompt), image in zip(example.HELD_OUT, pixels, strict=True):
        seen = shapes.judge(image)
        count += prompt == f"a {seen.colour} {seen.shape}"
    return count


def curve(client: flowtick.Client, recipe: Recipe, seed: int, most_iterations: int, out: Path) -> list[Point]:
    """Held-out results until the goal is reached or half of the shapes are ruined: more often near the goal.

    The last LoRA is saved in `out`.
    """
    points: list[Point] = []
    passes = 0
    due = 0
    with _training(client, recipe, seed) as trainer, _counting(client, trainer) as spent:
        for iteration in range(most_iterations + 1):
            if iteration in (due, most_iterations):
                client.load_adapter("evaluated", trainer.model)
                found = example.evaluate(client, iteration, "evaluated")
                points.append(Point(iteration, passes, found.held_out_reward, right(found.pixels)))
                if points[-1].reached or points[-1].right < len(example.HELD_OUT) / 2 or iteration == most_iterations:
                    break
                due += 2 + int(15 * max(GOAL - found.held_out_reward, 0))
            passes += spent(trainer.iterate)
    client.unload_adapter("evaluated")
    trainer.model.save_pretrained(out)
    return points


def seconds_per_iteration(client: flowtick.Client, recipe: Recipe, iterations: int) -> float:
    """With no evaluation, during which rollouts could run unseen. Every iteration does the same work."""
    with _training(client, recipe, 0) as trainer:
        trainer.iterate()
        began = time.perf_counter()
        for _ in range(iterations):
            trainer.iterate()
        return (time.perf_counter() - began) / iterations


@contextlib.contextmanager
def _training(client: flowtick.Client, recipe: Recipe, seed: int) -> Iterator[Any]:
    if recipe.stock:
        yield StockTrainer(recipe.algorithm, seed)
        return
    with contextlib.closing(example.Trainer(client, recipe.algorithm, seed)) as trainer:
        yield trainer


@contextlib.contextmanager
def _counting(client: flowtick.Client, trainer: Any) -> Iterator[Any]:
    """Gives a function that runs an iteration, and returns its passes of one sample through the transformer."""
    own = []

    def served() -> int:
        return int(sum(stage.counters.get("samples_total", 0) for stage in client.status().stages))

    def note(rows: Any) -> None:
        own.append(len(rows) * (_TRAINED_ROW if torch.is_grad_enabled() else 1))

    def call(transformer: Transformer, rows: Any, _uncounted: Any = Transformer.call) -> Any:
        note(rows)
        return _uncounted(transformer, rows)

    def spent(iterate: Any) -> int:
        own.clear()
        before = served()
        iterate()
        for _, group in getattr(trainer, "next_groups", ()):
            group.result()
        return served() - before + sum(own)

    if isinstance(trainer, StockTrainer):
        counter = trainer.model.get_base_model().register_forward_hook(lambda _, __, output: note(output[0]))
    else:  # a hook would make the model another than the served one
        counter = mock.patch.object(Transformer, "call", call)
    with counter:
        yield spent
