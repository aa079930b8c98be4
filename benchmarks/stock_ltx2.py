"""The baseline for LTX-2, whose state has a clip and its sound, and whose step is three calls."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import trainers
from tools.ltx2_reference import OneState

# The pipeline's defaults for the video and the audio. Spatio-temporal guidance has the scale 1.
_CFG_SCALES = (3.0, 7.0)
_MODALITY_SCALE = 3.0
_RESCALE = 0.7


class StockLtx2(trainers.Stock):
    # A perturbed block branches on a tensor.
    is_one_graph = False

    def __init__(self, policy: Any, checkpoint: Path) -> None:
        super().__init__(policy, checkpoint)
        self.pipeline = OneState(self.pipeline)

    def generate(self, generators: list[torch.Generator], **keywords: Any) -> Any:
        (generator,) = generators
        return self.pipeline(**keywords, generator=generator)

    def velocity(self, step: trainers.Step) -> Tensor:
        """As the pipeline guides it: in the clean latents that each branch predicts."""
        both, perturbed, isolated = (self.policy(**keywords) for keywords in step.calls)
        sigma = step.sigmas[step.number]
        sizes = [part[:1].numel() for part in both]
        channels = self.pipeline.components["audio_vae"].config.latent_channels
        velocities = []
        for part, state in enumerate(step.before.split(sizes, 1)):
            outputs = torch.cat([both[part], perturbed[part], isolated[part]]).float()
            by_channel = outputs.unflatten(2, (channels, -1)).transpose(1, 2) if part else outputs.mT
            negative, positive, skipped, alone = state - sigma * by_channel.flatten(1)
            guided = positive + (_CFG_SCALES[part] - 1) * (positive - negative) + (positive - skipped)
            guided = guided + (_MODALITY_SCALE - 1) * (positive - alone)
            guided = guided * (_RESCALE * positive.std() / guided.std() + 1 - _RESCALE)
            velocities.append((state - guided) / sigma)
        return torch.cat(velocities, 1)
