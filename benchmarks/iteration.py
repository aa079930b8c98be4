"""The headline: a whole training iteration at a published width, against stock diffusers with peft."""

import contextlib
import importlib.util
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import flowtick
from benchmarks import published, rollouts, trainers
from benchmarks.measure import Race
from flowtick import training
from flowtick.checkpoint import Checkpoint


@dataclass(frozen=True)
class Workload:
    blocks: int = 2
    heads: int = 24
    rank: int = 64
    side: int = 256
    steps: int = 3
    requests: int = 2
    outputs: int = 1

    def describe(self, model: published.Model) -> str:
        shape = f"{model.name}: {model.config['num_layers']} blocks {model.width:,} wide, a rank-{self.rank} LoRA"
        work = f"{self.requests} requests of {self.outputs} × {self.side}², {self.steps} steps, CFG"
        return f"{shape}; {work}, {fastest_dtype()}"

    def round(self, model: published.Model, number: int) -> rollouts.Requests:
        """A group's requests share a prompt. Round 0, which only warms up, has one."""
        size = {"height": self.side, "width": self.side, "num_outputs_per_prompt": self.outputs}
        steps = {"num_inference_steps": self.steps, "sde_steps": [number % (self.steps - 1)]}
        seeds = range(1000 * number, 1000 * number + (self.requests if number else 1))
        return [{"prompt": rollouts.PROMPTS[number], "seed": seed, **model.guidance, **size, **steps} for seed in seeds]


def fastest_dtype() -> torch.dtype:
    """For both sides: bf16 where the processor has matmuls in it."""
    has_bf16 = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if has_bf16 else torch.float32


def race(model: published.Model, workload: Workload, folder: Path, rounds: int, compiled: bool = True) -> str:
    """Ours in int8 and in floats. Each part is against the faster of stock's two ways: eager, and compiled."""
    config = Checkpoint("random", model.write(folder)).config("transformer/config.json")
    dtype = fastest_dtype()

    def policy() -> Any:
        return model.add_lora(published.random_transformer(config, torch.device("cpu"), dtype), workload.rank)

    flags = {"pipeline": model.pipeline, "device": "cpu", "threads": torch.get_num_threads()}
    flags["dtype"] = str(dtype).removeprefix("torch.")
    stock = trainers.Stock(policy(), folder)
    sides: dict[str, trainers.Trainer] = {"eager": stock}
    if compiled:
        stock.compile()
        sides["compiled"] = stock
    if compiled and importlib.util.find_spec("torchao"):
        sides["torchao"] = trainers.StockInt8(policy(), folder)
    with contextlib.ExitStack() as opened:
        for name, quantization in (("floats", None), ("int8", "int8")):
            stack = opened.enter_context(flowtick.serve(folder, quantization=quantization, **flags))
            client = opened.enter_context(flowtick.Client(stack.address))
            sides[name] = trainers.Ours(training.quantize(policy()) if quantization else policy(), client)
        done = _take_turns(sides, [workload.round(model, number) for number in range(rounds + 1)], dtype)
    return _report({name: iterations[1:] for name, iterations in done.items()})


def _take_turns(
    sides: dict[str, trainers.Trainer], rounds: list[rollouts.Requests], dtype: torch.dtype
) -> dict[str, list[trainers.Iteration]]:
    """Every side starts a round from the same LoRA, and must agree with eager stock."""
    done: dict[str, list[trainers.Iteration]] = {name: [] for name in sides}
    order = list(sides)
    for number, requests in enumerate(rounds):
        start = [weight.detach().clone() for weight in sides["floats"].weights]
        for name in order[number % len(order) :] + order[: number % len(order)]:
            for weight, value in zip(sides[name].weights, start, strict=True):
                weight.data.copy_(value)
            with torch.compiler.set_stance("force_eager" if name == "eager" else "default"):
                done[name].append(sides[name].iterate(requests))
        for name in ("floats", "int8"):
            trainers.check(done[name][-1], done["eager"][-1], rounded=name == "int8" or dtype != torch.float32)
    return done


def _report(done: dict[str, list[trainers.Iteration]]) -> str:
    stock = {}
    for part in ("rollouts", "update"):
        ways = [_seconds(done[name], part) for name in ("eager", "compiled") if name in done]
        stock[part] = min(ways, key=statistics.median)
    totals = [sum(pair) for pair in zip(*stock.values(), strict=True)]
    lines = []
    for name in ("int8", "floats"):
        ours = done[name]
        parts = ", ".join(f"{part} {Race(_seconds(ours, part), stock[part]).ratio}" for part in stock)
        push = statistics.median(_seconds(ours, "push"))
        lines.append(f"In {name} {Race([one.total for one in ours], totals)}; {parts}, push {push:.2f} s")
    if "torchao" in done:
        both = Race(_seconds(done["int8"], "rollouts"), _seconds(done["torchao"], "rollouts"))
        lines.append(f"Rollouts against torchao's int8 {both}")
    return ". ".join(lines)


def _seconds(iterations: list[trainers.Iteration], part: str) -> list[float]:
    return [one.seconds[part] for one in iterations]
