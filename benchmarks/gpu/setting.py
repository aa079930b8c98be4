"""What every part shares: the sizes, the checkpoints, and the clock."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from benchmarks import published
from benchmarks.rollouts import PROMPTS, Requests
from flowtick.checkpoint import Checkpoint
from flowtick.device.placement import Placement
from flowtick.options import ModelOptions
from tools import random_model

# So that the denoiser's copy and the trainer's fit one GPU, as the whole and a shard of it would.
_HALF_QWEN = published.QWEN_IMAGE.resized(30)


@dataclass(frozen=True)
class Size:
    qwen: published.Model = published.QWEN_IMAGE
    trained_qwen: published.Model = _HALF_QWEN
    sd3: published.Model = published.SD3
    published_vae: bool = True
    rank: int = 64
    step_side: int = 1024
    rounds: int = 7
    # verl-omni's rollouts.
    side: int = 512
    steps: int = 10
    group: int = 16


_TINY_QWEN = published.QWEN_IMAGE.resized(2, heads=2)
_TINY_SD3 = published.SD3.resized(2, heads=1)
SIZES = {
    "full": Size(),
    "small": Size(_TINY_QWEN, _TINY_QWEN, _TINY_SD3, False, rank=4, step_side=48, rounds=2, side=32, steps=4, group=2),
}


@dataclass
class Setting:
    size: Size
    scratch: Path

    @cached_property
    def placement(self) -> Placement:
        with torch.enable_grad():  # `choose` turns gradients off, as a stage wants, and a trainer does not
            return Placement.choose(ModelOptions(dtype="bfloat16"))

    @property
    def compiler(self) -> str:
        """On a CPU, Inductor would spend minutes on C++ that says nothing of a GPU. Dynamo still traces."""
        return "inductor" if self.placement.cuda else "eager"

    def checkpoint(self, model: published.Model) -> Checkpoint:
        folder = self.scratch / f"{model.family.__name__}-{model.config['num_layers']}"
        if not folder.exists():
            model.write(self.scratch / f"draft-{time.monotonic_ns()}", self.size.published_vae).rename(folder)
        return Checkpoint("random", folder)

    def policy(self, model: published.Model) -> Any:
        """The model with a LoRA, as a trainer holds it."""
        config = self.checkpoint(model).config("transformer/config.json")
        transformer = published.random_transformer(config, self.placement.device, self.placement.dtype)
        transformer.enable_gradient_checkpointing()
        return model.add_lora(transformer, self.size.rank)

    def lora(self) -> dict[str, torch.Tensor]:
        """For the whole Qwen-Image, without a copy of the model."""
        factors = random_model.lora(self.size.qwen.config, self.size.rank, seed=0)
        return {name: factor.bfloat16() for name, factor in factors.items()}

    def embeds(self) -> list[torch.Tensor]:
        """Qwen-Image's, of a prompt and of the empty negative one."""
        width = self.checkpoint(self.size.qwen).config("transformer/config.json")["joint_attention_dim"]
        generator = torch.Generator().manual_seed(0)
        return [torch.randn(1, length, width, generator=generator).bfloat16() for length in self.size.qwen.text_tokens]

    def groups(self, model: published.Model, *numbers: int) -> Requests:
        size = self.size
        shape = {"height": size.side, "width": size.side, "num_outputs_per_prompt": size.group}
        steps = {"num_inference_steps": size.steps, "sde_steps": [1, 2]}
        return [{"prompt": PROMPTS[number], "seed": number, **model.guidance, **shape, **steps} for number in numbers]

    def seconds(self, action: Callable[[], object]) -> float:
        began = time.perf_counter()
        action()
        self.placement.wait()
        return time.perf_counter() - began

    def milliseconds(self, step: Callable[[], object], prefix: str = "") -> dict[str, float]:
        """The first call, which pays for what is built on demand, and the median of the later ones."""
        first, *later = (1e3 * self.seconds(step) for _ in range(1 + self.size.rounds))
        return {f"{prefix}first_ms": round(first, 2), f"{prefix}ms": round(statistics.median(later), 2)}
