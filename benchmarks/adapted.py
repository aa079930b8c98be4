"""The headline: a trainer's rollouts at the published width with a LoRA, against stock diffusers with peft."""

import statistics
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch

import flowtick
from benchmarks import rollouts
from benchmarks.measure import Race
from tools import random_model, reference


@dataclass(frozen=True)
class Workload:
    blocks: int = 2
    heads: int = 24
    rank: int = 64
    side: int = 256
    steps: int = 3
    requests: int = 2

    def __str__(self) -> str:
        model = f"{self.blocks} blocks {128 * self.heads:,} wide, a rank-{self.rank} LoRA"
        return f"{model}; {self.requests} requests of one {self.side}² output, {self.steps} steps, CFG"

    def round(self, number: int) -> rollouts.Requests:
        """A group's requests share a prompt. Round 0, which only warms up, has one."""
        size = {"height": self.side, "width": self.side, "num_inference_steps": self.steps}
        shared = {**rollouts.SETTINGS, **size, "prompt": rollouts.PROMPTS[number], "sde_window_size": 1}
        seeds = range(1000 * number, 1000 * number + (self.requests if number else 1))
        return [{**shared, "seed": seed, "sde_window_range": (0, self.steps - 1)} for seed in seeds]


def add_lora(transformer: Any, rank: int) -> None:
    transformer.add_adapter(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=list(random_model.LORA_TARGETS)))


def race(workload: Workload, folder: Path, rounds: int) -> str:
    model = random_model.write(folder, workload.blocks, workload.heads, head_dim=128)
    stock = reference.load(model)
    add_lora(stock.transformer, workload.rank)
    # Once for all blocks and prompt lengths, as diffusers advises.
    stock.transformer.compile_repeated_blocks(fullgraph=True, dynamic=True)
    with (
        flowtick.serve(model, device="cpu", threads=torch.get_num_threads()) as stack,
        flowtick.Client(stack.address) as client,
    ):

        def ours(requests: rollouts.Requests) -> list[Any]:
            return rollouts.in_order(client.rollout_many(requests, len(requests), adapter="policy"))

        def eager(requests: rollouts.Requests) -> list[Any]:
            with torch.compiler.set_stance("force_eager"):
                return compiled(requests)

        def compiled(requests: rollouts.Requests) -> list[Any]:
            return [reference.rollout(stock, **request) for request in requests]

        sides = [ours, eager, compiled]
        seconds: dict[object, list[float]] = {side: [] for side in sides}
        for number in range(rounds + 1):
            # A new policy in each round, as after a trainer's step. Its first use is timed, and its upload is not.
            policy = random_model.lora(stock.transformer.config, workload.rank, seed=number)
            peft.set_peft_model_state_dict(stock.transformer, policy)
            client.load_adapter("policy", policy)
            results = {}
            for side in sides[number % 3 :] + sides[: number % 3]:
                began = time.perf_counter()
                results[side] = side(workload.round(number))
                seconds[side].append(time.perf_counter() - began)
            rollouts.check(results[ours], results[eager])
            rollouts.check(results[ours], results[compiled])
    faster, slower = sorted((eager, compiled), key=lambda side: statistics.median(seconds[side][1:]))
    other = f"{slower.__name__} {statistics.median(seconds[slower][1:]):.3g} s"
    return f"{Race(seconds[ours][1:], seconds[faster][1:])} {faster.__name__} ({other})"
