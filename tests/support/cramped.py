"""Qwen-Image, on a follower rank whose device has room for a few rows only."""

import sys

import torch

from flowtick.device.placement import Placement
from flowtick.models.qwen_image import QwenImage
from flowtick.models.transformer import Transformer


class Cramped(QwenImage):
    def load(self, names, placement):
        super().load(names, placement)
        if sys.argv[0].endswith("follower.py"):
            Transformer.velocities = velocities
            Placement.free_bytes = lambda _: 2**19


def velocities(transformer, rows, _real=Transformer.velocities):
    if len(rows) > 4:
        torch.empty(2**60, dtype=torch.uint8)
    return _real(transformer, rows)
