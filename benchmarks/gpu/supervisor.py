"""Runs the parts in workers, so that one that fails, crashes or hangs costs only itself."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

from benchmarks.gpu import results

_ROOT = Path(__file__).parents[2]
_LOG_TAIL = 1500


def run(worker: list[str], processes: list[list[str]], file: Path, seconds: float, part_seconds: float) -> None:
    """`worker` is a command that takes parts' names, and writes each one's result to `file`."""
    deadline = time.monotonic() + seconds
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("")
    for parts in processes:
        while waiting := _unreported(parts, file):
            if time.monotonic() >= deadline:
                results.write(file, waiting[0], {"error": "no time was left; run this part alone"})
            else:
                _run_worker(worker, waiting, file, deadline, part_seconds)


def _unreported(parts: list[str], file: Path) -> list[str]:
    reported = results.read(file)
    return [part for part in parts if part not in reported]


def _run_worker(worker: list[str], parts: list[str], file: Path, deadline: float, part_seconds: float) -> None:
    """Until it ends or must be ended. The part that it was then in has failed."""
    log = file.with_name(f"{parts[0]}.log")
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    with log.open("w") as errors:
        process = subprocess.Popen([*worker, *parts], cwd=_ROOT, env=environment, stderr=errors, start_new_session=True)
    waiting, began = parts, time.monotonic()
    try:
        while process.poll() is None and time.monotonic() < min(deadline, began + part_seconds):
            time.sleep(0.1)
            if (left := _unreported(parts, file)) != waiting:
                waiting = left
                began = time.monotonic()
        ending = "ran out of time" if process.poll() is None else f"ended with status {process.returncode}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    if left := _unreported(parts, file):
        results.write(file, left[0], {"error": ending, "log": log.read_text(errors="replace")[-_LOG_TAIL:]})
