"""The services under heavy requests: their memory against their budgets, a small request beside them, and their costs
at ten times the usual size. It counts bytes and the CPU time of its own processes, so a busy machine changes little.
"""

import argparse
import contextlib
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

import flowtick
from benchmarks import footprint
from benchmarks.footprint import Footprint, photo
from flowtick.checkpoint import DEMO, Checkpoint, identity
from flowtick.options import MIB
from tools import random_families, random_model

SMALL: dict[str, Any] = {"prompt": "a red circle", "seed": 0, "num_inference_steps": 4}
EDIT = {"prompt": "a", "num_inference_steps": 1, "height": 32, "width": 48}
CLIP = {"prompt": "a", "num_inference_steps": 1, "height": 128, "width": 192, "max_sequence_length": 8}
Work = Callable[[flowtick.Client], object]


@contextlib.contextmanager
def serving(model: str | Path = "demo", **flags: Any) -> Iterator[flowtick.Client]:
    with (
        flowtick.serve(model, device="cpu", threads=1, log_level="error", **flags) as stack,
        flowtick.Client(stack.address) as client,
    ):
        yield client


def at_once(client: flowtick.Client, works: list[Work]) -> None:
    with ThreadPoolExecutor(len(works)) as threads:
        list(threads.map(lambda work: work(client), works))


def generating(**parameters: Any) -> Work:
    return lambda client: client.generate(**parameters)


def decoding(count: int, side: int, **parameters: Any) -> Work:
    latents = np.zeros((count, side * side // 256, 64), np.float32)
    return lambda client: client.decode(latents, side, side, **parameters)


def start_up(folder: Path) -> Iterator[str]:
    """The CPU time of a denoiser's start, and the part of it that its fingerprints take."""
    models = [DEMO, *(random_model.write(folder / f"{blocks}", blocks, 8, 128, shard="1GB") for blocks in (2, 20))]
    for model in models:
        with serving(model) as client:
            pid = next(stage.pid for stage in client.status().stages if stage.role == "denoiser")
            whole = sum(psutil.Process(pid).cpu_times()[:4])
        checkpoint = Checkpoint("", model)
        began = time.process_time()
        identity.load(checkpoint, partial(_hash_only, checkpoint))
        hashing = time.process_time() - began
        size = sum(file.stat().st_size for file in model.rglob("*.safetensors"))
        yield f"{size / MIB:.0f} MiB | {whole:.1f} s | {hashing:.2f} s | {hashing / (whole - hashing):.1%}"


def _hash_only(checkpoint: Checkpoint) -> None:
    for folder in ("transformer", "vae"):
        with checkpoint.hashing(folder):
            pass


def memory(folder: Path) -> Iterator[str]:
    """Each row has a stack of its own, since a process keeps some of the memory that it has freed."""
    edit = random_families.write(folder / "edit", random_families.qwen_image_edit)
    wan = random_families.write(folder / "wan", random_families.wan)
    photos = [generating(**EDIT, image=photo(6000, 4000, seed)) for seed in range(24)]
    large = [generating(**EDIT | {"height": 512, "width": 768}, image=photo(8660, 5774, seed)) for seed in range(6)]
    clips = [generating(**CLIP, num_frames=frames) for frames in (5, 13, 29, 61, 125) * 2]
    previews = generating(prompt="a", num_outputs_per_prompt=96, num_inference_steps=4, preview_every=1)
    rows: list[tuple[str, str | Path, str, int, list[Work]]] = [
        ("24 edits of 6000×4000 photos", edit, "encoder", 512, photos),
        ("img2img of six 50-megapixel photos", "demo", "encoder", 1024, large),
        ("12 decodes of 64 images", "demo", "denoiser", 16, [decoding(64, 64)] * 12),
        ("12 decodes of two 1024² images", "demo", "denoiser", 256, [decoding(2, 1024, output_type="png")] * 12),
        ("6 groups of 96 with a preview at each step", "demo", "denoiser", 32, [previews] * 6),
        ("10 clips of five lengths", wan, "denoiser", 64, clips),
    ]
    for name, model, role, budget, works in rows:
        flag = "encoder_memory_budget" if role == "encoder" else "memory_budget"
        with serving(model, **{flag: budget * MIB}) as client:
            used = footprint.of_stage(client, role)
            at_once(client, works)
            yield f"{name} | {role} | {budget} MiB | {used.growth / MIB:.0f} MiB | {used.growth / budget / MIB:.2f}"


def neighbours(_: Path) -> Iterator[str]:
    """The denoiser's CPU time while a small request waits for its result, and that against the first row's."""
    group = {"prompt": "a", "num_outputs_per_prompt": 96}
    rows: list[tuple[str, int, list[Work]]] = [
        ("A group of 96", 0, [generating(**group)]),
        ("The same with `preview_every=1`", 0, [generating(**group, preview_every=1)]),
        ("12 groups of 8", 0, [generating(prompt="a", num_outputs_per_prompt=8)] * 12),
        ("12 decodes of 64 images", 0, [decoding(64, 64)] * 12),
        ("12 decodes of 64 images at priority 5", -1, [decoding(64, 64, priority=5)] * 12),
        ("Nothing", 0, []),
    ]
    ordinary = None
    with serving() as client:
        for name, priority, works in rows:
            with _repeating(client, works):
                used = footprint.of_stage(client, "denoiser")
                for _round in range(12):
                    client.generate(**SMALL, priority=priority)
                seconds = used.cpu_seconds / 12
            ordinary = ordinary or seconds
            yield f"{name} | {priority} | {seconds:.2f} s | {seconds / ordinary:.2f}"


@contextlib.contextmanager
def _repeating(client: flowtick.Client, works: list[Work]) -> Iterator[None]:
    done = threading.Event()

    def repeat(work: Work) -> None:
        while not done.is_set():
            try:
                work(client)
            except flowtick.Error:
                if not done.is_set():
                    raise

    with ThreadPoolExecutor(len(works) + 1) as threads:
        running = [threads.submit(repeat, work) for work in works]
        while client.status().active_requests < len(works):
            time.sleep(0.05)
        try:
            yield
        finally:
            done.set()
            client.abort_all()
        for work in running:
            work.result()


def scaling(folder: Path) -> Iterator[str]:
    """The CPU time and the peak memory of all the services together, at a usual size and at ten times that."""
    wan = random_families.write(folder / "wan", random_families.wan)
    rollout = {"prompt": "a", "num_inference_steps": 10, "height": 128, "width": 128}
    rows: list[tuple[str, str | Path, Callable[[int], list[Work]]]] = [
        ("A photo of 5 megapixels", "demo", lambda n: [generating(**EDIT, image=photo(*_sides(5e6 * n)))]),
        ("A panorama of 6000×1000", "demo", lambda n: [generating(**EDIT, image=photo(6000 * n, 1000))]),
        ("A prompt of 100 kB", "demo", lambda n: [generating(**EDIT | {"prompt": "red circle" * 10_000 * n})]),
        ("A rollout of 16 outputs", "demo", lambda n: [lambda c: c.rollout(**rollout, num_outputs_per_prompt=16 * n)]),
        ("A rollout of 200 steps", "demo", lambda n: [lambda c: c.rollout("a", num_inference_steps=200 * n)]),
        ("A decode of 24 images", "demo", lambda n: [decoding(24 * n, 128, output_type="png")]),
        ("A decode of 640×640 pixels", "demo", lambda n: [decoding(1, 640 if n == 1 else 2032)]),
        ("A clip of 13 frames, as MP4", wan, lambda n: [generating(**CLIP, num_frames=1 + 12 * n, output_type="mp4")]),
        ("32 requests at once", "demo", lambda n: [generating(**SMALL)] * 32 * n),
        ("An adapter of 20 MiB", "demo", lambda n: [_loading_adapter(2**15 * n)]),
    ]
    for name, model, make in rows:
        with serving(model) as client:
            figures = []
            for times in (1, 10):
                works = make(times)
                used = [Footprint(child.pid) for child in psutil.Process().children()]
                at_once(client, works)
                figures.append((sum(one.cpu_seconds for one in used), sum(one.growth for one in used)))
        # The second is measured from the level that the first left, so both are added.
        (seconds, size), (more_seconds, more_size) = figures
        times_text = f"{seconds:.2f} s | {more_seconds:.2f} s"
        yield f"{name} | {times_text} | {size / MIB:.0f} MiB | {(size + more_size) / MIB:.0f} MiB"


def _sides(pixels: float) -> tuple[int, int]:
    return round((pixels * 1.5) ** 0.5), round((pixels / 1.5) ** 0.5)


def _loading_adapter(rank: int) -> Work:
    factors = {"proj_out.lora_A.weight": torch.zeros(rank, 96), "proj_out.lora_B.weight": torch.zeros(64, rank)}
    return lambda client: client.load_adapter("large", factors, alpha=1)


TABLES = {
    "start_up": (start_up, "Checkpoint | A denoiser's start | Of that, hashing | Added"),
    "memory": (memory, "Requests | Service | Budget | Growth | Times the budget"),
    "neighbours": (neighbours, "Beside | Its priority | It waits for | Against the first row"),
    "scaling": (scaling, "Usual size | CPU time | At ten times | Memory | At ten times"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(TABLES), action="append", help="a table to make (default: all)")
    for table in parser.parse_args().only or TABLES:
        make_rows, heading = TABLES[table]
        print(f"\n| {heading} |\n{'|---' * (heading.count('|') + 1)}|")
        with tempfile.TemporaryDirectory() as scratch:
            for row in make_rows(Path(scratch)):
                print(f"| {row} |", flush=True)
