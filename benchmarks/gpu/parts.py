"""The worker: `SIZE SCRATCH RESULTS PART ...`. It ends at its first failure, after which CUDA may be of no use."""

import platform
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu import ours, results
from benchmarks.gpu.setting import SIZES, Setting


def machine() -> results.Result:
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    versions = {"torch": torch.__version__, "cudnn": torch.backends.cudnn.version()}
    return {"card": card, **versions, "python": platform.python_version()}


def tests() -> results.Result:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu", "tests/unit", "tests/models"]
    ran = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    print(ran.stdout, file=sys.stderr)
    ran.check_returncode()
    return {"pytest": ran.stdout.splitlines()[-1]}


def parts(setting: Setting) -> dict[str, Callable[[], results.Result]]:
    @cache
    def model() -> ours.Ours:
        return ours.Ours(setting)

    @cache
    def stock(compiled: bool) -> Any:
        from benchmarks.gpu import stock  # which alone needs peft

        return stock.Stock(setting, compiled)

    return {
        "machine": machine,
        "step": lambda: model().step(),
        "attention": lambda: model().attention(),
        "profile": lambda: model().profile(),
        "invariance": lambda: model().invariance(),
        "sleep": lambda: model().sleep(),
        "rollouts": lambda: ours.rollouts(setting),
        "stock_step": lambda: stock(False).step(),
        "stock_rollouts": lambda: stock(False).rollouts(),
        "drift": lambda: stock(False).drift(),
        "tests": tests,
        "compiled_step": lambda: stock(True).step(),
        "compiled_rollouts": lambda: stock(True).rollouts(),
    }


if __name__ == "__main__":
    size, scratch, file, *names = sys.argv[1:]
    if size == "full" and not torch.cuda.is_available():
        sys.exit("the full size needs a CUDA card of 80 GB; --small runs on a CPU")
    known = parts(Setting(SIZES[size], Path(scratch)))
    for name in names:
        results.write(Path(file), name, known[name]())
