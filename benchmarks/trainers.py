"""One iteration of FlowGRPO, twice: through flowtick, and with stock diffusers and peft in one process."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import diffusers
import numpy as np
import torch
from torch import Tensor

import flowtick
from benchmarks.rollouts import Requests, in_order
from flowtick import training
from tools import reference

_NOISE_LEVEL = 0.7


@dataclass
class Iteration:
    seconds: dict[str, float] = field(default_factory=dict)
    # Each request's, for one side to be checked against the other.
    pixels: list[np.ndarray] = field(default_factory=list)
    log_probs: list[np.ndarray] = field(default_factory=list)
    gradient: Tensor = field(default_factory=torch.Tensor)
    # The largest |ratio − 1| in the update.
    drift: float = 0.0

    @property
    def total(self) -> float:
        return sum(self.seconds.values())


class Trainer:
    """An update takes one step of one request's outputs at a time, and then one step of AdamW."""

    def __init__(self, policy: Any) -> None:
        self.policy = policy
        self.weights = [weight for weight in policy.parameters() if weight.requires_grad]
        self._optimiser = torch.optim.AdamW(self.weights, 1e-4)

    def iterate(self, requests: Requests) -> Iteration:
        done = Iteration()
        self.push(done)
        with self.timing(done, "rollouts"):
            rollouts = self.roll_out(requests, done)
        with self.timing(done, "update"):
            gaps = []
            for gap in self.log_ratios(rollouts):
                advantages = torch.linspace(1, -0.5, len(gap), device=gap.device)
                (-advantages * gap.exp()).mean().backward()
                gaps.append(gap.detach())
            self._optimiser.step()
        done.drift = float(torch.cat(gaps).expm1().abs().max())
        done.gradient = torch.cat([weight.grad.flatten() for weight in self.weights if _has_gradient(weight)]).float()
        self._optimiser.zero_grad()
        return done

    def push(self, done: Iteration) -> None:
        pass

    def roll_out(self, requests: Requests, done: Iteration) -> Any:
        raise NotImplementedError

    def log_ratios(self, rollouts: Any) -> Iterator[Tensor]:
        """Of each micro-batch, with gradients."""
        raise NotImplementedError

    @contextlib.contextmanager
    def timing(self, done: Iteration, part: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        if self.policy.device.type == "cuda":
            torch.cuda.synchronize()
        done.seconds[part] = time.perf_counter() - began


class Ours(Trainer):
    def __init__(self, policy: Any, client: flowtick.Client) -> None:
        super().__init__(policy)
        self._client = client

    def push(self, done: Iteration) -> None:
        with self.timing(done, "push"):
            training.push(self._client, self.policy)

    def roll_out(self, requests: Requests, done: Iteration) -> list[flowtick.Result]:
        results = in_order(self._client.rollout_many(requests, len(requests), adapter="policy"))
        done.pixels = [result.pixels for result in results]
        done.log_probs = [result.all_log_probs for result in results]
        return results

    def log_ratios(self, rollouts: list[flowtick.Result]) -> Iterator[Tensor]:
        for result in rollouts:
            batch = training.collate(result).to(self.policy.device)
            steps = len(result.sde_steps)
            for step in range(steps):
                rows = batch[step::steps]
                yield training.log_prob(self.policy, rows) - rows.log_probs


class Step(NamedTuple):
    """A step of stock's window, for a request's outputs."""

    # The keywords of the transformer's calls.
    calls: list[dict[str, Any]]
    scale: float
    sigmas: Tensor
    number: int
    before: Tensor
    after: Tensor


class Stock(Trainer):
    """The stock pipeline with an SDE step in its scheduler. It takes its old log-probs from its own rollouts."""

    is_one_graph = True

    def __init__(self, policy: Any, checkpoint: Path) -> None:
        super().__init__(policy)
        diffusers.logging.set_verbosity_error()
        self.pipeline: Any = diffusers.DiffusionPipeline.from_pretrained(
            checkpoint, transformer=policy, dtype=policy.dtype
        )
        self.pipeline.to(policy.device)
        self.pipeline.set_progress_bar_config(disable=True)

    def compile(self, backend: str = "inductor") -> None:
        """Once for all blocks and prompt lengths, as diffusers advises."""
        torch._dynamo.config.recompile_limit = 64
        for block in self.policy.transformer_blocks:
            block.compile(backend=backend, fullgraph=self.is_one_graph, dynamic=True)

    def roll_out(self, requests: Requests, done: Iteration) -> list[tuple[Step, Tensor]]:
        window = []
        for request in requests:
            pixels, steps = self._roll_out(**request)
            done.pixels.append(pixels)
            done.log_probs.append(torch.stack([log_probs for _, log_probs in steps], 1).cpu().numpy())
            window += steps
        return window

    def log_ratios(self, rollouts: list[tuple[Step, Tensor]]) -> Iterator[Tensor]:
        for step, old in rollouts:
            yield _log_probs(step, self.velocity(step)) - old

    def velocity(self, step: Step) -> Tensor:
        return _guided([self.policy(**keywords)[0].float() for keywords in step.calls], step.scale)

    def generate(self, generators: list[torch.Generator], **keywords: Any) -> Any:
        return self.pipeline(**keywords, num_images_per_prompt=len(generators), generator=generators)

    def _roll_out(
        self, seed: int, sde_steps: list[int], num_outputs_per_prompt: int, **keywords: Any
    ) -> tuple[np.ndarray, list[tuple[Step, Tensor]]]:
        scheduler = self.pipeline.scheduler
        generators = [torch.Generator().manual_seed(one) for one in reference.group_seeds(seed, num_outputs_per_prompt)]
        scale = keywords.get("true_cfg_scale") or keywords["guidance_scale"]
        index = 0
        calls: list[dict[str, Any]] = []
        window = []

        def step(velocity: Tensor, timestep: Tensor, latents: Tensor, return_dict: bool) -> tuple[Tensor]:
            nonlocal index
            sigmas = scheduler.sigmas
            before, velocity = latents.float(), velocity.float()
            noise = torch.stack([torch.randn(before.shape[1:], generator=one) for one in generators])
            if index in sde_steps:
                mean, std = reference.sde_step(before, velocity, sigmas, index, "sde", _NOISE_LEVEL)
                after = mean + std * noise.to(mean.device)
                taken = Step(list(calls), scale, sigmas, index, before, after)
                window.append((taken, _log_probs(taken, velocity)))
            else:
                after = before + (sigmas[index + 1] - sigmas[index]) * velocity
            calls.clear()
            index += 1
            return (after.to(latents.dtype),)

        def note(_: Any, given: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            if "true_cfg_scale" in keywords:
                # In bf16, Qwen-Image's pipeline rounds a timestep twice, and a random model is not smooth in it.
                time = (scheduler.timesteps[index] / 1000).to(named["timestep"])
                named["timestep"] = time.expand_as(named["timestep"])
            calls.append(named)
            return given, named

        noting = self.policy.register_forward_pre_hook(note, with_kwargs=True)
        with noting, mock.patch.object(scheduler, "step", step):
            made = self.generate(generators, **keywords)
        return np.stack(made.images), window


class StockInt8(Stock):
    """Compiled, with torchao's int8 in its blocks. It has no backward pass, so an iteration is only the rollouts."""

    def __init__(self, policy: Any, checkpoint: Path) -> None:
        from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

        def is_base(layer: torch.nn.Module, name: str) -> bool:
            return isinstance(layer, torch.nn.Linear) and "lora_" not in name

        super().__init__(policy, checkpoint)
        quantize_(policy.transformer_blocks, Int8DynamicActivationInt8WeightConfig(set_inductor_config=False), is_base)
        self.compile()

    def iterate(self, requests: Requests) -> Iteration:
        done = Iteration()
        with self.timing(done, "rollouts"):
            self.roll_out(requests, done)
        return done


def check(ours: Iteration, stock: Iteration, rounded: bool = False) -> None:
    """For two iterations from the same weights: in fp32, or else `rounded` to bf16 or int8 along the way."""
    if ours.drift != 0:
        raise AssertionError(f"the drift is {ours.drift}")
    gaps = np.abs(np.array(ours.pixels, int) - stock.pixels)
    if not (gaps.mean() < 4 if rounded else gaps.max() <= 1):
        raise AssertionError(f"the images are {gaps.mean():.2g} grey levels apart, and {gaps.max()} at most")
    np.testing.assert_allclose(ours.log_probs, stock.log_probs, atol=1e-5, rtol=0)
    if not (error := gradient_error(ours, stock)) < (0.1 if rounded else 1e-3):
        raise AssertionError(f"the gradients are {error:.2g} apart")


def gradient_error(ours: Iteration, stock: Iteration) -> float:
    return float((ours.gradient - stock.gradient).norm() / stock.gradient.norm())


def _has_gradient(weight: Any) -> bool:
    """Stock gives none to the last block's text layers, and we give them zeros."""
    return weight.grad is not None and bool(weight.grad.any())


def _guided(outputs: list[Tensor], scale: float) -> Tensor:
    """SD3 has both branches in one call. Qwen-Image makes two, and keeps the length of each token's velocity."""
    if len(outputs) == 1:
        negative, positive = outputs[0].chunk(2)
        return negative + scale * (positive - negative)
    positive, negative = outputs
    mixed = negative + scale * (positive - negative)
    return mixed * positive.norm(dim=-1, keepdim=True) / mixed.norm(dim=-1, keepdim=True)


def _log_probs(step: Step, velocity: Tensor) -> Tensor:
    mean, std = reference.sde_step(step.before, velocity, step.sigmas, step.number, "sde", _NOISE_LEVEL)
    each = -((step.after - mean) ** 2) / (2 * std**2) - (std * math.sqrt(2 * math.pi)).log()
    return each.flatten(1).mean(1)
