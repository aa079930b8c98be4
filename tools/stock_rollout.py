"""A rollout from any stock pipeline, with its Euler step replaced. It shares no code with the service.

Every output is computed whole and alone, even where a tree would share the work.
"""

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import Any
from unittest import mock

import diffusers
import numpy as np
import torch
from torch import Tensor

from tools import authors
from tools.reference import group_seeds, sde_step


def generate(pipeline: Any, **keywords: Any) -> np.ndarray:
    """One output's pixels, with the authors' defaults: an image, a clip or layers."""
    return _generate(pipeline, authors.defaults(pipeline, keywords))


def _generate(pipeline: Any, keywords: dict[str, Any]) -> np.ndarray:
    """`sigmas` also reaches a pipeline that has no such keyword."""
    if not isinstance(pipeline, diffusers.WanPipeline | diffusers.WanImageToVideoPipeline):
        return np.array(pipeline(**keywords).images[0])
    pipeline = authors.for_request(pipeline, keywords)
    sigmas, scheduler = keywords.pop("sigmas", None), pipeline.scheduler
    given = {} if sigmas is None else {"sigmas": np.array(sigmas)}
    with mock.patch.object(scheduler, "set_timesteps", partial(scheduler.set_timesteps, **given)):
        return np.array(pipeline(**keywords, output_type="pil").frames[0])


@torch.no_grad()
def rollout(
    pipeline: Any,
    *,
    seed: int,
    num_inference_steps: int,
    num_outputs_per_prompt: int = 1,
    noise_level: float = 0.7,
    sde_type: str = "sde",
    sde_window_size: int | None = None,
    sde_window_range: tuple[int, int] = (0, 5),
    sde_steps: Sequence[int] | None = None,
    sde_branches: Sequence[int] | None = None,
    tail_steps: int | None = None,
    **keywords: Any,
) -> dict[str, Any]:
    """`before`, `after`, `means` and `velocities` are [B, W, ...]. Other keywords are the pipeline's own."""
    if isinstance(pipeline.scheduler, diffusers.UniPCMultistepScheduler):  # as verl-omni's Wan recipe replaces it
        pipeline = copy.copy(pipeline)
        vars(pipeline)["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0)
        keywords["sigmas"] = np.linspace(1, 0, num_inference_steps + 1)[:-1]
    seeds, scheduler = group_seeds(seed, num_outputs_per_prompt), pipeline.scheduler
    window = list(sde_steps or range(num_inference_steps - 1))
    counts = list(sde_branches or [1] * (sde_window_size or len(window)))
    kept: dict[str, list[Tensor]] = {
        name: [] for name in ("before", "after", "means", "velocities", "stds", "log_probs")
    }
    position = {"output": 0, "step": 0}
    has_first_frame = pipeline.config.get("expand_timesteps") and "image" in keywords

    def after_latents(output: int, shape: torch.Size) -> tuple[torch.Generator, int]:
        generator = torch.Generator().manual_seed(seeds[output])
        torch.randn(shape, generator=generator)
        if not sde_window_size:
            return generator, 0
        low, high = sde_window_range
        return generator, int(torch.randint(low, high - sde_window_size + 1, (1,), generator=generator))

    def step(v: Tensor, timestep: Tensor, x: Tensor, return_dict: bool) -> tuple[Tensor]:
        at, sigmas, dtype = position["step"], scheduler.sigmas, x.dtype
        position["step"] += 1
        x, v = x.float(), v.float()
        free = getattr(pipeline, "free", torch.ones_like(x, dtype=torch.bool))
        if has_first_frame:
            free[:, :, 0] = False
        v = v * free
        if sde_window_size and not at:
            start = after_latents(0, x.shape)[1]
            window[:] = range(start, start + sde_window_size)
        if at not in window:
            return ((x + (sigmas[at + 1] - sigmas[at]) * v).to(dtype),)
        leaves = math.prod(counts[window.index(at) + 1 :])
        generator, _ = after_latents(position["output"] // leaves * leaves, x.shape)
        noise = [torch.randn(x.shape, generator=generator) for _ in range(at + 1)][-1]
        mean, std = sde_step(x, v, sigmas, at, sde_type, noise_level)
        mean = mean.where(free, x)
        after = mean + std * noise.to(x.device) * free
        log_prob = -((after - mean)[free] ** 2)
        if sde_type != "cps":
            log_prob = log_prob / (2 * std**2) - (std * math.sqrt(2 * math.pi)).log()
        for name, value in zip(kept, (x[0], after[0], mean[0], v[0], std, log_prob.mean()), strict=True):
            kept[name].append(value)
        return (after.to(dtype),)

    set_timesteps = scheduler.set_timesteps

    def with_tail(
        num_inference_steps: int | None = None, device: Any = None, sigmas: Any = None, mu: Any = None
    ) -> None:
        set_timesteps(num_inference_steps, device, sigmas, mu)
        if tail_steps:
            assert sde_steps, "a tail needs a window that is known beforehand"
            end = sde_steps[-1] + 1
            left = len(scheduler.timesteps) - end
            states = [*range(end + 1), *(end + math.floor(j * left / tail_steps) for j in range(1, tail_steps + 1))]
            scheduler.sigmas, scheduler.timesteps = scheduler.sigmas[states], scheduler.timesteps[states[:-1]]

    images = []
    with mock.patch.multiple(scheduler, step=step, set_timesteps=with_tail):
        for output in range(len(seeds)):
            position.update(output=output, step=0)
            root = torch.Generator().manual_seed(seeds[output - output % math.prod(counts)])
            given = keywords | {"num_inference_steps": num_inference_steps, "generator": root}
            images.append(_generate(pipeline, authors.defaults(pipeline, given, negative=False)))
    stacked = {name: torch.stack(values).unflatten(0, (len(seeds), -1)).cpu().numpy() for name, values in kept.items()}
    return stacked | {"window": window, "sigmas": scheduler.sigmas.cpu().numpy(), "pixels": np.stack(images)}
