"""The gateway's CPU time for a rollout of one output: `python -m benchmarks.gateway_cost`.

A gateway is one process, so this bounds how many GPUs it can feed. The models are tiny but for their embeddings.
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil

import flowtick
from benchmarks import measure
from tools import random_families

# The width of SD3.5's embeddings, and one at which their size does not matter.
PUBLISHED_WIDTH = 4096
NARROW_WIDTH = 32
# The outputs of one prompt, each asked for on its own, as verl-omni asks.
GROUP = 16
ROLLOUT: dict[str, Any] = {
    "height": 16,
    "width": 16,
    "num_inference_steps": 2,
    "guidance_scale": 4.5,
    "max_sequence_length": 256,
    "output_type": "np",
}


def milliseconds(client: flowtick.Client, gateway: psutil.Process, prompts: list[str], **keywords: Any) -> float:
    """Of the gateway's CPU time, in all its threads and in the kernel, for each of these prompts."""
    before = sum(gateway.cpu_times()[:2])
    for _, result in client.rollout_many(prompts, **ROLLOUT, **keywords):
        if isinstance(result, flowtick.Error):
            raise result
    return 1000 * (sum(gateway.cpu_times()[:2]) - before) / len(prompts)


def costs(folder: Path, width: int, rounds: int, requests: int) -> tuple[dict[str, float], float]:
    """The median milliseconds of each kind of request, and the megabytes of a request's embeddings."""
    model = random_families.write(folder / f"{width}", random_families.sd3, layers=1, joint_attention_dim=width)
    with flowtick.serve(model, device="cpu", dtype="bfloat16", threads=1) as stack:
        children = psutil.Process().children(recursive=True)
        (gateway,) = [child for child in children if "gateway" in child.cmdline()]
        with flowtick.Client(stack.address) as client:
            first = client.rollout("a circle", **ROLLOUT)
            megabytes = sum(array.nbytes for name, array in first.tensors.items() if name.endswith("embeds")) / 1e6
            found: dict[str, list[float]] = {"repeated": [], "not returned": [], "new": []}
            for number in range(rounds):
                new = list(_prompts(range(3 * number * requests, 3 * (number + 1) * requests)))
                repeated = [new[index // GROUP] for index in range(requests)]
                found["repeated"].append(milliseconds(client, gateway, repeated))
                repeated = [new[requests + index // GROUP] for index in range(requests)]
                found["not returned"].append(milliseconds(client, gateway, repeated, outputs=["all_latents"]))
                found["new"].append(milliseconds(client, gateway, new[-requests:]))
    return {kind: statistics.median(values) for kind, values in found.items()}, megabytes


def _prompts(numbers: Iterable[int]) -> Iterable[str]:
    """Each has other tokens, in a vocabulary that may lack digits."""
    return (" ".join("red" if bit == "1" else "blue" for bit in f"{number:b}") for number in numbers)


def report(folder: Path, rounds: int, requests: int = 8 * GROUP) -> str:
    narrow, _ = costs(folder, NARROW_WIDTH, rounds, requests)
    wide, megabytes = costs(folder, PUBLISHED_WIDTH, rounds, requests)
    names = {
        "repeated": f"a prompt {GROUP} times",
        "not returned": "the same, embeddings not returned",
        "new": "each prompt once",
    }
    parts = []
    for kind, name in names.items():
        for_each = (wide[kind] - narrow[kind]) / megabytes
        parts.append(f"{name}: **{wide[kind]:.1f} ms** ({narrow[kind]:.1f} ms and {for_each:.2f} for each MB)")
    return f"With {megabytes:.1f} MB of embeddings, {'; '.join(parts)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=8 * GROUP, help="of each kind, in a round")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(f"{measure.machine()}\n{report(Path(scratch), flags.rounds, flags.requests)}")
