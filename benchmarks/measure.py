"""Timing two sides against each other, turn by turn, so that a machine's moods touch both alike."""

import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch


@dataclass
class Race:
    """Seconds, for each round."""

    ours: list[float] = field(default_factory=list)
    baseline: list[float] = field(default_factory=list)

    @classmethod
    def run(
        cls,
        ours: Callable[[int], Any],
        baseline: Callable[[int], Any],
        check: Callable[[Any, Any], None],
        rounds: int,
        pause: float = 0,
    ) -> "Race":
        """Each side is given the round's number. Round 0 warms both up. Neither it nor the pauses are counted."""
        race = cls()
        for number in range(rounds + 1):
            results = {}
            for name, side in [("ours", ours), ("baseline", baseline)][:: -1 if number % 2 else 1]:
                time.sleep(pause)
                began = time.perf_counter()
                results[name] = side(number)
                if number:
                    getattr(race, name).append(time.perf_counter() - began)
            check(results["ours"], results["baseline"])
        return race

    @property
    def ratio(self) -> str:
        ratios = [theirs / ours for ours, theirs in zip(self.ours, self.baseline, strict=True)]
        return f"**{statistics.median(ratios):.2f}×** ({min(ratios):.2f}–{max(ratios):.2f})"

    def __str__(self) -> str:
        return f"{self.ratio}: {statistics.median(self.ours):.3g} s against {statistics.median(self.baseline):.3g} s"


def transformer_flops(config: Any, image_tokens: int, text_tokens: int) -> int:
    """Of one sequence through the stock model's blocks."""
    width, tokens = config["num_attention_heads"] * config["attention_head_dim"], image_tokens + text_tokens
    return int(config["num_layers"] * (24 * tokens * width**2 + 4 * tokens**2 * width))


def machine() -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    processor = names[0].partition(":")[2].strip() if names else platform.processor()
    return f"{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}"
