"""A full-size tick and iteration on an H100, estimated from counts: `python -m benchmarks.counts`."""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor

from benchmarks import published
from benchmarks.counting import CountedKernels, Counter, Launch
from flowtick.models import Inputs
from flowtick.models.transformer import Transformer
from flowtick.nn import quantized
from flowtick.nn.binding import BoundModel
from flowtick.nn.ops import Ops
from flowtick.nn.structure import Structure

_META = torch.device("meta")
# verl-omni's rollouts, and the steps of each that it trains on.
STEPS = 10
WINDOW = 2
# The host's time for each launch, which is assumed.
HOST_SECONDS = {"ours": 30e-6, "eager": 20e-6, "compiled": 15e-6}


class Work(NamedTuple):
    model: published.Model
    samples: int
    height: int
    width: int
    frames: int = 1
    rank: int = 64

    def __str__(self) -> str:
        size = f"{self.height}×{self.width}" + (f"×{self.frames}" if self.frames > 1 else "")
        return f"{self.model.name}, {self.samples} of {size}" + (", LoRA" if self.rank else "")

    def rows(self) -> list[list[Inputs]]:
        """Each guidance branch's."""
        config = self.model.config
        rows, columns = self.height // 8, self.width // 8
        shapes = {
            published.QWEN_IMAGE.name: (rows * columns // 4, 64),
            published.SD3.name: (16, rows, columns),
            published.WAN.name: (16, (self.frames + 3) // 4, rows, columns),
        }
        latents = _empty(1, *shapes[self.model.name])
        timesteps = torch.empty(1, device=_META)
        branches = []
        for length in self.model.text_tokens:
            prompt = {"prompt_embeds": _empty(1, length, config.get("joint_attention_dim", 4096))}
            if "pooled_projection_dim" in config:
                prompt["pooled_prompt_embeds"] = _empty(1, config["pooled_projection_dim"])
            branches.append([Inputs(latents, timesteps, prompt, None, self.height, self.width)] * self.samples)
        return branches


def count(work: Work, ours: bool, update: bool, int8: bool = False) -> list[Launch]:
    """One guided pass; with `update`, also its backward pass, under gradient checkpointing."""
    model = published.random_transformer(work.model.config, _META, torch.bfloat16)
    if work.rank:
        work.model.add_lora(model, work.rank)
    for layer in quantized.int8_layers(model) if int8 else ():
        with mock.patch.object(quantized, "rounded", _empty_integers):
            quantized.drop_floats(layer, torch.bfloat16)
    model.enable_gradient_checkpointing()
    counter = Counter()
    family = work.model.family
    ops = Ops(CountedKernels(counter, int8), _META, torch.bfloat16)
    transformer = Transformer(
        family, model, BoundModel(model, Structure.of(model, family.architecture), ops) if ours else None
    )
    positive, negative = work.rows()
    rows = positive + negative
    with torch.set_grad_enabled(update), counter.counting("flash2" if ours else "cudnn"), _without_autocast():
        together = ours or len(set(work.model.text_tokens)) == 1
        velocities = [one for own in ([rows] if together else [positive, negative]) for one in transformer.call(own)]
        if update:
            torch.stack(velocities).sum().backward()
    return counter.launches


def milliseconds(launches: list[Launch], *kinds: str) -> float:
    return 1e3 * sum(launch.seconds for launch in launches if launch.kind in kinds or not kinds)


def as_compiled(stock: list[Launch], ours: list[Launch]) -> list[Launch]:
    """Stock under torch.compile: its own matmuls and attention, and what lies between them fused as well as ours is."""
    kept = [launch for launch in stock if launch.kind != "between"]
    return kept + [launch for launch in ours if launch.kind == "between"]


def estimate(launches: list[Launch], side: str) -> float:
    """In milliseconds. The host launches ahead of the GPU, so a pass takes the longer of their times."""
    return max(milliseconds(launches), 1e3 * HOST_SECONDS[side] * len(launches))


def table(work: Work) -> list[str]:
    lines = []
    totals: dict[str, tuple[float, ...]] = {}
    for name in ("tick", "update") if work.rank else ("tick",):
        ours, stock = (count(work, side, update=name == "update") for side in (True, False))
        totals[name] = estimate(ours, "ours"), estimate(stock, "eager"), estimate(as_compiled(stock, ours), "compiled")
        totals[name] += (estimate(count(work, True, name == "update", int8=True), "ours"),)
        parts = [milliseconds(ours, *kinds) for kinds in (["matmul"], ["cudnn", "flash2"], ["between"])]
        parts.append(1e3 * HOST_SECONDS["ours"] * len(ours))
        counted = [len(ours), sum(launch.flops for launch in ours) / 1e12, *parts]
        lines.append(_line(f"{work}: {name}", " | ".join(f"{number:,.0f}" for number in counted), *totals[name]))
    if work.rank:
        whole = [STEPS * tick + WINDOW * update for tick, update in zip(totals["tick"], totals["update"], strict=True)]
        lines.append(_line(f"{work}: iteration", " | " * 5, *whole))
    return lines


def _line(name: str, parts: str, ours: float, eager: float, compiled: float, int8: float) -> str:
    baselines = " | ".join(f"{theirs:,.0f}: {theirs / ours:.2f}×" for theirs in (eager, compiled))
    return f"| {name} | {parts} | **{ours:,.0f}** | {baselines} | **{int8:,.0f}**: {compiled / int8:.2f}× |"


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, device=_META, dtype=torch.bfloat16)


def _empty_integers(weight: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    return {
        "integers": torch.empty_like(weight, dtype=torch.int8),
        "scales": weight.new_empty(len(weight), dtype=torch.int32),
    }


def _without_autocast() -> contextlib.AbstractContextManager[object]:
    """Torch has no autocast for the meta device, and refuses even to turn it off."""
    return mock.patch.object(torch, "autocast", lambda *_, **__: contextlib.nullcontext())


if __name__ == "__main__":
    print("| Work | Launches | TFLOP | Matmuls, ms | Attention | Between | Host | Ours | Eager | Compiled | Int8 |")
    print("|---" * 11 + "|")
    for one in (
        Work(published.QWEN_IMAGE, 1, 1024, 1024, rank=0),
        Work(published.QWEN_IMAGE, 16, 512, 512),
        Work(published.QWEN_IMAGE, 1, 512, 512),
        Work(published.SD3, 16, 512, 512),
        Work(published.WAN, 1, 480, 832, frames=81, rank=0),
        Work(published.WAN, 8, 240, 416, frames=33),
    ):
        print("\n".join(table(one)), flush=True)
