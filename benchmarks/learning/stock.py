"""The baseline: FlowGRPO on stock diffusers and peft, in one process, with each group as one batch."""

import math
import random
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from examples import train_flow_grpo as example
from flowtick import training
from flowtick.checkpoint import DEMO
from tools import reference

_SIDE = 64


class StockTrainer:
    """It takes the example's settings, and the same prompts, seeds and first weights."""

    def __init__(self, algorithm: example.Algorithm, seed: int) -> None:
        self.algorithm = algorithm
        self.pipeline = reference.load(DEMO)
        self.model = example.new_policy(seed, torch.float32)
        self.pipeline.transformer = self.model.get_base_model()
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimiser = torch.optim.AdamW(weights, algorithm.learning_rate, fused=True)
        self.rng = random.Random(seed)

    def iterate(self) -> None:
        algorithm = self.algorithm
        settings = {"height": _SIDE, "width": _SIDE, "num_inference_steps": example.SAMPLING["num_inference_steps"]}
        settings |= algorithm.rollout | {"num_outputs_per_prompt": algorithm.group_size}
        requests = example.draw_requests(self.rng)
        groups = [reference.rollout(self.pipeline, **request, **settings) for request in requests]
        scores = [example.reward(one["prompt"], group["pixels"]) for one, group in zip(requests, groups, strict=True)]
        advantages = example.advantages_of(torch.tensor(np.stack(scores), dtype=torch.float32))
        rows = _rows(groups, advantages)
        count = len(rows["step"])
        for chosen in torch.tensor(self.rng.sample(range(count), count)).split(math.ceil(count / algorithm.updates)):
            self.optimiser.zero_grad()
            self._loss(
                {name: tensor[chosen] for name, tensor in rows.items()}, torch.tensor(groups[0]["sigmas"])
            ).backward()
            self.optimiser.step()

    def _loss(self, rows: dict[str, Tensor], sigmas: Tensor) -> Tensor:
        mean, std = self._step(rows, sigmas)
        log_probs = -((rows["after"] - mean) ** 2) / (2 * std**2) - (std * math.sqrt(2 * math.pi)).log()
        ratio = (log_probs.mean((1, 2)) - rows["log_probs"]).exp()
        loss = training.clipped_loss(ratio, rows["advantage"], self.algorithm.clip).mean()
        if not self.algorithm.kl_weight:
            return loss
        with torch.no_grad(), self.model.disable_adapter():
            original, _ = self._step(rows, sigmas)
        return loss + self.algorithm.kl_weight * ((mean - original) ** 2 / (2 * std**2)).mean()

    def _step(self, rows: dict[str, Tensor], sigmas: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation of each row's step."""
        x = rows["before"]
        velocity = self.model(
            hidden_states=x,
            timestep=sigmas[rows["step"]],
            encoder_hidden_states=rows["embeds"],
            encoder_hidden_states_mask=rows["mask"],
            img_shapes=[[(1, _SIDE // 16, _SIDE // 16)]] * len(x),
        ).sample
        sigma = sigmas[rows["step"], None, None]
        dt = sigmas[rows["step"] + 1, None, None] - sigma
        noise = self.algorithm.rollout["noise_level"] * (sigma / (1 - sigma.clamp(max=sigmas[1]))).sqrt()
        return x + dt * (velocity + noise**2 / (2 * sigma) * (x + (1 - sigma) * velocity)), noise * (-dt).sqrt()


def _rows(groups: list[dict[str, Any]], advantages: Tensor) -> dict[str, Tensor]:
    """One for each step of each output."""
    rows = {}
    for name in ("before", "after", "log_probs"):
        rows[name] = torch.tensor(np.concatenate([group[name] for group in groups])).flatten(0, 1)
    window = groups[0]["window"]
    rows["step"] = torch.tensor(window).repeat(len(advantages))
    rows["advantage"] = advantages.repeat_interleave(len(window))
    embeds = [torch.tensor(group["embeds"][0][0]) for group in groups]
    each = len(rows["step"]) // len(groups)
    rows["embeds"] = pad_sequence(embeds, batch_first=True).repeat_interleave(each, 0)
    rows["mask"] = (
        pad_sequence([torch.ones(len(one)) for one in embeds], batch_first=True).repeat_interleave(each, 0) > 0
    )
    return rows
