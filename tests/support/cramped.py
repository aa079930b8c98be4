"""Qwen-Image, on a follower rank whose device has room for a few rows only."""

import sys

import torch

from flowtick.device.placement import Placement
from flowtick.models import calls
from flowtick.models.qwen_image import QwenImage


class Cramped(QwenImage):
    def load(self, names, placement):
        super().load(names, placement)
        if sys.argv[0].endswith("follower.py"):
            calls.velocities = velocities
            Placement.free_bytes = lambda _: 2**19


def velocities(transformers, rows, _real=calls.velocities):
    if len(rows) > 4:
        torch.empty(2**60, dtype=torch.uint8)
    return _real(transformers, rows)
