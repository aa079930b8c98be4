"""The image that an LTX-2 clip starts from."""

import io
import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from flowtick.media import mp4
from flowtick.media.sizing import Size

# The model was trained on frames of videos, and hardly moves an image that lacks their artefacts. One thread, since
# x264's result depends on their number.
_X264_OPTIONS = {"crf": "33", "preset": "veryfast", "threads": "1"}


def pixels(image: Image.Image, size: Size) -> np.ndarray:
    """[3, H, W] from -1 to 1, as the authors make it: compressed, scaled until it covers the size, and cut to it."""
    whole = torch.from_numpy(_compressed(np.asarray(image))).permute(2, 0, 1)
    width, height = size
    scale = max(height / whole.shape[1], width / whole.shape[2])
    covering = [math.ceil(side * scale) for side in whole.shape[1:]]
    top, left = (covering[0] - height) // 2, (covering[1] - width) // 2
    bands = [F.interpolate(band[None, None].float(), covering, mode="bilinear")[0, 0] for band in whole]
    return (torch.stack(bands)[:, top : top + height, left : left + width] / 127.5 - 1).numpy()


def encode(vae: Any, frame: np.ndarray, device: torch.device) -> Tensor:
    """Normalised latents, [1, C, 1, h, w]."""
    latents = vae.encode(torch.from_numpy(frame).to(device, vae.dtype)[None, :, None]).latent_dist.mode().float()
    return (latents - vae.latents_mean.view(-1, 1, 1, 1)) / vae.latents_std.view(-1, 1, 1, 1)


def _compressed(frame: np.ndarray) -> np.ndarray:
    av = mp4.library("image")
    height, width = (side // 2 * 2 for side in frame.shape[:2])
    if not (height and width):
        return frame.copy()
    mp4.check_size(height, width, "image", "scale it down")
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=1, options=dict(_X264_OPTIONS))
        stream.height, stream.width = height, width
        even = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame[:height, :width]), format="rgb24")
        container.mux(stream.encode(even.reformat(format="yuv420p")))
        container.mux(stream.encode())
    return mp4.decode(file.getvalue())[0]
