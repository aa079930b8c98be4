"""A request's sigmas, shifted by the checkpoint's own scheduler."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler

from flowtick import v1 as pb
from flowtick.checkpoint import Checkpoint
from flowtick.errors import invalid


class Schedule(NamedTuple):
    sigmas: list[float]  # N + 1, ending in 0
    timesteps: torch.Tensor  # 1000·σ in fp32
    # What the model is given: timestep / 1000, rounded to its dtype as a trainer's is.
    times: list[float]


class Schedules:
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self._config, self._dtype = checkpoint.config("scheduler/scheduler_config.json"), dtype
        flow_matching = self._config.get("_class_name") == FlowMatchEulerDiscreteScheduler.__name__
        if not flow_matching or self._config.get("invert_sigmas") or self._config.get("stochastic_sampling"):
            raise invalid("model", "its scheduler is not supported; use Qwen-Image's FlowMatchEulerDiscreteScheduler")
        self._cached = lru_cache(256)(self._make)

    def of(self, request: pb.Request, tokens: int) -> Schedule:
        return self._cached(tuple(request.sigmas), request.num_inference_steps, tokens)

    def _make(self, given: tuple[float, ...], steps: int, tokens: int) -> Schedule:
        plain = np.array(given) if given else np.linspace(1, 1 / steps, steps)
        if plain.tolist() == [1]:
            sigmas = torch.tensor([1.0, 0.0])  # which shift_terminal would divide by zero
        else:
            scheduler = FlowMatchEulerDiscreteScheduler.from_config(self._config)
            config = scheduler.config
            slope = (config.max_shift - config.base_shift) / (config.max_image_seq_len - config.base_image_seq_len)
            with np.errstate(all="ignore"):
                scheduler.set_timesteps(
                    sigmas=plain, mu=tokens * slope + (config.base_shift - slope * config.base_image_seq_len)
                )
            sigmas = scheduler.sigmas
        if not (sigmas.diff() < 0).all():
            field = "sigmas" if given else "num_inference_steps"
            raise invalid(field, "two steps are equal in fp32 after the model's shift; space the steps further apart")
        timesteps = sigmas * 1000
        return Schedule(sigmas.tolist(), timesteps, (timesteps / 1000).to(self._dtype).tolist())
