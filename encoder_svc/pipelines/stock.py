"""The encoder half of any described family."""

from typing import Any

import torch

from flowtick import v1 as pb
from flowtick.checkpoint import Checkpoint
from flowtick.device import Placement
from flowtick.models import FlowModel, Prompt
from flowtick.parameters import NEGATIVE
from flowtick.pipeline import EncoderHalf, Job


class Pipeline(EncoderHalf[Any]):
    def __init__(self, checkpoint: Checkpoint, placement: Placement, family: type[FlowModel]) -> None:
        super().__init__(checkpoint, placement)
        self.model = family(checkpoint)
        self.model.load(self.model.encoder_parts, placement)
        # Here, so that `sleep` finds them.
        self.modules = torch.nn.ModuleList(
            part for part in self.model.parts.values() if isinstance(part, torch.nn.Module)
        )
        request = pb.Request(prompt="a picture", max_sequence_length=self.model.describe().defaults.max_sequence_length)
        self.encode(self.prompts(Job(request), [])[""])  # which warms it up

    def prompts(self, job: Job, warnings: list[str]) -> dict[str, Any]:
        sides = {prefix: Prompt.of(job.request, prefix, warnings) for prefix in ("", NEGATIVE)}
        return {prefix: self.model.tokenize(prompt) for prefix, prompt in sides.items() if prompt}

    def encode(self, prompt: Any) -> dict[str, torch.Tensor]:
        return self.model.encode(prompt, self.placement.device)
