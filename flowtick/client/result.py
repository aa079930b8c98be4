"""What a request returns."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from flowtick.client.kv_cache import KVCache
from flowtick.errors import invalid
from flowtick.media import mp4, png
from flowtick.protocol.parameters import FRAME_COUNTS
from flowtick.protocol.tensors import BFLOAT16

if TYPE_CHECKING:
    import torch


class _Array:
    """One of a result's tensors, or None if it was not sent. bf16 widens to fp32, which loses nothing."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, result: "Result", owner: type | None = None) -> Any:
        if result is None:
            return self
        array = result.tensors.get(self.name)
        if array is not None and array.dtype == BFLOAT16:
            shared = array.strides[0] == 0  # one prompt's rows, broadcast over the group
            array = np.broadcast_to(array[:1].astype(np.float32), array.shape) if shared else array.astype(np.float32)
        result.__dict__[self.name] = array
        return array


@dataclass(eq=False, repr=False)
class Result:
    """What a request returns.

    docs/api.md has the shapes, in which B is the number of outputs.
    """

    # By name, in the dtypes that they were made in.
    tensors: dict[str, np.ndarray] = field(default_factory=dict)
    # With output_type="png": a file for each image, output by output, which `metadata` fills with its settings.
    png: list[bytes] = field(default_factory=list)
    # The request as it ran, with defaults filled in, and without its prompts, tensors and images.
    parameters: dict[str, Any] = field(default_factory=dict)
    seeds: list[int] = field(default_factory=list)
    sigmas: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    sde_steps: list[int] = field(default_factory=list)
    text: str | None = None
    finish_reason: str = "stop"
    warnings: list[str] = field(default_factory=list)
    stage_durations: dict[str, float] = field(default_factory=dict)
    peak_memory_mb: float = 0.0
    weights_version: int = 0
    request_id: str = ""
    # What `load_adapter` returned for the request's adapter, or for each of a list; None without one.
    adapter_version: int | list[int] | None = None
    pipeline: str = ""
    # The prompts' tensors that the model read, and that `outputs` did not name.
    left_out: list[str] = field(default_factory=list)
    # With these output types: a file for each image, or for each clip.
    jpeg: list[bytes] = field(default_factory=list)
    webp: list[bytes] = field(default_factory=list)
    mp4: list[bytes] = field(default_factory=list)
    # The deviation of the initial noise, by which a window's noise is scaled too.
    noise_scale: float = 1.0
    # With `return_kv`: what goes with the tensor of `past_key_values`.
    kv_metadata: dict[str, Any] | None = None
    # How the denoiser computed, for the trainer kit: status.proto describes it.
    numerics: dict[str, Any] | None = None
    # Of `audio`, which is [B, channels, samples] in fp32. None without sound.
    audio_sample_rate: int | None = None

    audio = _Array()
    audio_latents = _Array()
    all_audio_latents = _Array()
    all_next_audio_latents = _Array()
    audio_prompt_embeds = _Array()
    negative_audio_prompt_embeds = _Array()
    latents = _Array()
    all_latents = _Array()
    all_next_latents = _Array()
    all_log_probs = _Array()
    all_timesteps = _Array()
    all_means = _Array()
    all_stds = _Array()
    all_velocities = _Array()
    nodes = _Array()
    pooled_prompt_embeds = _Array()
    negative_pooled_prompt_embeds = _Array()
    prompt_embeds = _Array()
    prompt_embeds_mask = _Array()
    negative_prompt_embeds = _Array()
    negative_prompt_embeds_mask = _Array()
    trajectory_latents = _Array()
    trajectory_timesteps = _Array()
    trajectory_decoded = _Array()
    token_ids = _Array()
    token_log_probs = _Array()
    text_prompt_ids = _Array()

    @property
    def past_key_values(self) -> KVCache | None:
        return KVCache(self.tensors["past_key_values"], self.kv_metadata) if self.kv_metadata else None

    @property
    def files(self) -> list[bytes]:
        """The images' files, in whichever format they were asked for."""
        return self.png or self.jpeg or self.webp or self.mp4

    @property
    def frames(self) -> int | None:
        """How many frames or layers each output has. None if it is one image."""
        return next((self.parameters[name] for name in FRAME_COUNTS if name in self.parameters), None)

    @cached_property
    def pixels(self) -> Any:
        """[B, H, W, channels] uint8, or [B, frames, H, W, channels]; or None."""
        if self.mp4:
            return np.stack([mp4.decode(file) for file in self.mp4])
        return np.array(self.images) if self.files else self.tensors.get("pixels")

    @cached_property
    def images(self) -> list[Any]:
        """For each output, a PIL image; or the list of its frames or layers."""
        if self.files and not self.mp4:
            images = [png.decode(file) for file in self.files]
        elif self.pixels is not None:
            images = [Image.fromarray(one) for one in self.pixels.reshape(-1, *self.pixels.shape[-3:])]
        else:
            return []
        if self.frames is None:
            return images
        return [images[start : start + self.frames] for start in range(0, len(images), self.frames)]

    def clip(self, output: int = 0, settings: dict[str, Any] | None = None) -> bytes:
        """Return one output as an MP4 file, with its sound, whatever the `output_type` was."""
        if self.mp4:
            return self.mp4[output]
        if "fps" not in self.parameters or self.pixels is None:
            raise invalid("output", "this result has no frames of a clip; ask a video model for pixels")
        sound = mp4.Sound(self.audio[output], self.audio_sample_rate) if self.audio_sample_rate else None
        return mp4.encode(self.pixels[output], self.parameters["fps"], settings, sound)

    def torch(self) -> "dict[str, torch.Tensor]":
        """Return every tensor, on the host; bf16 stays bf16."""
        from flowtick.device.placement import to_torch

        arrays = self.tensors | ({"pixels": self.pixels} if self.files else {})
        return {name: to_torch(array) for name, array in arrays.items()}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.safetensors` file that `flowtick.load` reads."""
        from flowtick.client import result_file

        result_file.save(self, path)

    def __repr__(self) -> str:
        parts = [f"{name}={array.dtype.name}{list(array.shape)}" for name, array in self.tensors.items()]
        shown = ("text", "seeds", "sde_steps", "warnings")
        parts += [f"{name}={value!r}" for name in shown if (value := getattr(self, name))]
        return f"Result({', '.join([*parts, f'weights_version={self.weights_version}'])})"
