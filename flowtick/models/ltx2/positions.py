"""LTX-2's RoPE. A token lies at the middle of the seconds and pixels that it covers, so video and audio share a clock.

The angles are in fp32 in any dtype: in bf16, a sound's latents after 5 s would share their places.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from flowtick.nn import embeddings
from flowtick.nn.ops import Ops


class Clip(NamedTuple):
    """In latents."""

    frames: int
    rows: int
    columns: int
    fps: float


def ropes(ops: Ops, config: Any, is_audio: bool, places: Sequence[Clip | int | Tensor]) -> tuple[Tensor, Tensor]:
    """For a side's attention to itself, and to the other: each [tokens, width / 2, (cos, sin)] in fp32.

    A sample has a `Clip`, a count of audio latents, or diffusers' [axes, tokens, (start, end)].
    """
    width = config.num_attention_heads * (config.audio_attention_head_dim if is_audio else config.attention_head_dim)
    extents = (
        [config.audio_pos_embed_max_pos]
        if is_audio
        else [config.pos_embed_max_pos, config.base_height, config.base_width]
    )
    seconds = max(config.pos_embed_max_pos, config.audio_pos_embed_max_pos)
    made = {}
    for own in dict.fromkeys(places):
        bounds = (
            own
            if isinstance(own, Tensor)
            else ops.upload(_audio(config, own) if isinstance(own, int) else _video(config, own))
        )
        middles = (bounds[..., 0].float() + bounds[..., 1].float()) / 2
        made[own] = (
            _table(ops, middles, extents, width, config.rope_theta),
            _table(ops, middles, [seconds], config.audio_cross_attention_dim, config.rope_theta),
        )
    to_itself, to_other = zip(*map(made.__getitem__, places), strict=True)
    return torch.cat(to_itself), torch.cat(to_other)


def _video(config: Any, clip: Clip) -> np.ndarray:
    starts = embeddings.grid(*map(range, clip[:3])).T
    bounds = (np.stack([starts, starts + 1], -1) * np.reshape(config.vae_scale_factors, (3, 1, 1))).astype(np.float32)
    # The first latent frame is one frame of pixels.
    bounds[0] = (bounds[0] + config.causal_offset - config.vae_scale_factors[0]).clip(0) / np.float32(clip.fps)
    return bounds


def _audio(config: Any, latents: int) -> np.ndarray:
    starts = np.arange(latents)[None]
    mels = (np.stack([starts - 1, starts], -1) * config.audio_scale_factor + config.causal_offset).clip(0)
    return (mels * config.audio_hop_length).astype(np.float32) / np.float32(config.audio_sampling_rate)


def _table(ops: Ops, middles: Tensor, extents: Sequence[int], width: int, theta: float) -> Tensor:
    """The axes take turns. Pairs that are left over come first, and do not turn."""
    shares = torch.stack([own / extent for own, extent in zip(middles, extents, strict=False)], -1) * 2 - 1
    frequencies = ops.upload(_frequencies(width // (2 * len(extents)), theta))
    angles = (shares[:, None] * frequencies[:, None]).flatten(1)
    angles = F.pad(angles, (width // 2 - angles.shape[1], 0)).double()
    return torch.stack([angles.cos().float(), angles.sin().float()], -1)


@functools.cache
def _frequencies(count: int, theta: float) -> np.ndarray:
    return (float(theta) ** np.linspace(0, 1, count) * math.pi / 2).astype(np.float32)
