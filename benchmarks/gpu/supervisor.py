"""Runs each part in a worker of its own, so that one that fails, crashes or hangs costs only itself."""

import contextlib
import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.gpu.results import Book

_ROOT = Path(__file__).parents[2]
_LOG_TAIL = 1500
# Kills its process group once its input ends. That is when the supervisor closes the pipe, or dies by any means.
_GUARD = ["sh", "-c", "read -r _; kill -s KILL 0"]


def run(worker: list[str], parts: list[str], book: Book, seconds: float, part_seconds: float) -> list[str]:
    """Returns the parts that failed. One that the run's end cuts short is left for the next run.

    `worker` is a command that takes a part's name, and writes its result to the book.
    """
    deadline = time.monotonic() + seconds
    book.file.parent.mkdir(parents=True, exist_ok=True)
    failed = []
    for part in parts:
        left = deadline - time.monotonic()
        if left <= 0:
            break
        written = len(book.lines())
        log = book.file.with_name(f"{part}.log")
        status = None
        with _started([*worker, part], log) as process, contextlib.suppress(subprocess.TimeoutExpired):
            status = process.wait(min(left, part_seconds))
        if len(book.lines()) == written:
            if status is None and left < part_seconds:
                break
            ending = "ran out of time" if status is None else f"ended with status {status}"
            book.write(part, {"error": ending, "log": log.read_text(errors="replace")[-_LOG_TAIL:]})
        if "error" in book.read()[part]:
            failed.append(part)
    return failed


@contextlib.contextmanager
def _started(command: list[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Afterwards nothing of it holds the GPU. A stack's services are in other groups, and follow their parent."""
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0) as guard, log.open("w") as errors:
        process = subprocess.Popen(
            command, cwd=_ROOT, env=environment, stdin=subprocess.DEVNULL, stderr=errors, process_group=guard.pid
        )
        try:
            yield process
        finally:
            if process.poll() is None:
                for descendant in psutil.Process(process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        descendant.kill()
                process.kill()
                process.wait()
