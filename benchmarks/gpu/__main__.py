"""Tests and benchmarks on a GPU of 80 GB, on full-size random weights. Run it again to go on where it stopped."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu import results, supervisor

# The main question comes first: for one model, the drift, and an iteration beside stock's, eager and compiled.
PARTS = [
    *("qwen", "int8_qwen", "stock_qwen", "compiled_qwen"),
    *("int8_rollouts", "int8_step", "probe", "tests", "rollouts"),
    *("sd3", "int8_sd3", "stock_sd3", "compiled_sd3"),
    *("step", "stock_step", "compiled_step"),
    *("kernels", "profile", "int8_profile", "small_workspace", "sleep", "offload", "two_gpus"),
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    text = f"of {', '.join(PARTS)} (default: those that have not passed yet)"
    parser.add_argument("parts", nargs="*", metavar="PART", help=text)
    parser.add_argument("--out", type=Path, help="for results.jsonl and the logs (default: out/gpu, or out/gpu-small)")
    parser.add_argument("--small", action="store_true", help="a tiny model, on the CPU if there is no GPU")
    parser.add_argument("--seconds", type=float, default=530, help="for the whole run (default: %(default)s)")
    parser.add_argument("--part-seconds", type=float, default=400, help="for any one part (default: %(default)s)")
    flags = parser.parse_args()
    if unknown := set(flags.parts) - set(PARTS):
        parser.error(f"no part is named {', '.join(unknown)}; choose from {', '.join(PARTS)}")
    size = "small" if flags.small else "full"
    folder = flags.out or Path("out/gpu-small" if flags.small else "out/gpu")
    book = results.Book(folder.resolve() / "results.jsonl", size)
    chosen = flags.parts or results.unfinished(book.read(), PARTS)
    with tempfile.TemporaryDirectory(prefix="flowtick-") as scratch:
        worker = [sys.executable, "-m", "benchmarks.gpu.parts", size, scratch, str(book.file)]
        failed = supervisor.run(worker, chosen, book, flags.seconds, flags.part_seconds)
    summary = results.summary(book.read(), PARTS)
    book.file.with_name("summary.json").write_text(json.dumps(summary, indent=1))
    print(json.dumps({"part": "summary", **summary}))
    sys.exit(f"these parts failed: {', '.join(failed)}; their logs are in {folder}" if failed else 0)
