"""The worker, which runs one part: `SIZE SCRATCH RESULTS PART`."""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks import measure
from benchmarks.gpu import probes, results, steps, training
from benchmarks.gpu.setting import SIZES, Setting
from flowtick.nn.kernels import attention


def machine() -> str:
    if not torch.cuda.is_available():
        return measure.machine()
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"


def tests() -> results.Result:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu"]
    ran = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    print(ran.stdout, file=sys.stderr)
    ran.check_returncode()
    return {"pytest": ran.stdout.splitlines()[-1]}


def parts(setting: Setting) -> dict[str, Callable[[], results.Result]]:
    known: dict[str, Callable[[], results.Result]] = {
        "probe": partial(probes.probe, setting),
        "small_workspace": partial(probes.small_workspace, setting),
        "rollouts": partial(training.rollouts, setting),
        "int8_rollouts": partial(training.rollouts, setting, quantization="int8"),
        "int8_step": lambda: steps.Steps(setting, quantization="int8").step(),
        "int8_profile": lambda: steps.Steps(setting, quantization="int8").profile(),
        "offload": partial(training.offloaded, setting),
        "two_gpus": partial(training.two_gpus, setting),
        "step": lambda: steps.Steps(setting).step(),
        "kernels": partial(steps.kernels, setting),
        "profile": lambda: steps.Steps(setting).profile(),
        "sleep": lambda: steps.Steps(setting).sleep(),
        "stock_step": partial(steps.stock_step, setting, compiled=False),
        "compiled_step": partial(steps.stock_step, setting, compiled=True),
        "tests": tests,
    }
    for name, model in (("qwen", setting.size.trained_qwen), ("sd3", setting.size.sd3)):
        known[name] = partial(training.iteration, setting, model)
        known[f"int8_{name}"] = partial(training.iteration, setting, model, "int8")
        known[f"stock_{name}"] = partial(training.stock_iteration, setting, model, compiled=False)
        known[f"compiled_{name}"] = partial(training.stock_iteration, setting, model, compiled=True)
    return known


if __name__ == "__main__":
    size, scratch, file, name = sys.argv[1:]
    if size == "full" and not torch.cuda.is_available():
        sys.exit("the full size needs a GPU of 80 GB; --small runs on a CPU")
    if name.startswith(("stock_", "compiled_")):  # which run with none of our settings
        del os.environ[attention.ROUNDED_PLANS]
    result = parts(Setting(SIZES[size], Path(scratch)))[name]()
    results.Book(Path(file), size).write(name, {**result, "machine": machine()})
