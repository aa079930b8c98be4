"""The results' file: a line of JSON for each part, written as the part ends. Runs add to it."""

import contextlib
import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Result = dict[str, Any]
_COMPARED = (("qwen", "seconds"), ("sd3", "seconds"), ("step", "ms"), ("step", "lora_ms"))
# By the prefix of their parts' names.
_BASELINES = {"stock_": "eager", "compiled_": "compiled"}


@dataclass(frozen=True)
class Book:
    """The results of one size, "full" or "small"."""

    file: Path
    size: str

    def write(self, part: str, result: Result) -> None:
        line = json.dumps({"part": part, "size": self.size, **result})
        with self.file.open("a") as lines:
            if lines.tell() and not self.file.read_bytes().endswith(b"\n"):  # a killed worker left half a line
                print(file=lines)
            print(line, file=lines)
        print(line, flush=True)

    def lines(self) -> list[Result]:
        found = []
        for line in self.file.read_text().splitlines() if self.file.exists() else []:
            with contextlib.suppress(json.JSONDecodeError):
                found.append(json.loads(line))
        return [result for result in found if result.get("size") == self.size]

    def read(self) -> dict[str, Result]:
        """Each part's latest."""
        return {result["part"]: result for result in self.lines()}


def unfinished(results: dict[str, Result], parts: list[str]) -> list[str]:
    """Those that failed go last, so that one which hangs does not take the time of every run."""
    return [part for part in parts if part not in results] + _failed(results, parts)


def summary(results: dict[str, Result], parts: list[str]) -> Result:
    """Our speed as a multiple of each baseline's. One that ran on another kind of machine does not count."""
    ratios: dict[str, dict[str, float]] = {}
    lacking = []
    for kind, (part, figure) in itertools.product(("", "int8_"), _COMPARED):
        ours = results.get(kind + part, {})
        if figure not in ours:
            continue
        found = ratios[f"{kind}{part}_{figure}"] = {}
        for prefix, baseline in _BASELINES.items():
            theirs = results.get(prefix + part, {})
            if figure in theirs and theirs["machine"] == ours["machine"]:
                found[baseline] = round(theirs[figure] / ours[figure], 3)
            elif prefix + part not in lacking:
                lacking.append(prefix + part)
    return {
        "drift": {part: result["drift"] for part, result in results.items() if "drift" in result},
        "times_stock": ratios,
        "baselines_lacking": lacking,
        "failed": _failed(results, parts),
        "not_run": [part for part in parts if part not in results],
    }


def _failed(results: dict[str, Result], parts: list[str]) -> list[str]:
    return [part for part in parts if "error" in results.get(part, {})]
