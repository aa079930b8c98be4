"""Diffusers' LTX-2 pipelines with their authors' corrections, made to look like a pipeline with one state.

That state is a vector of the video's latents, [C, F, h, w], and then the audio's, [C, L, bins]. So `stock_rollout` can
replace its steps as it does any other pipeline's. It shares no code with the service.
"""

import math
from types import SimpleNamespace
from typing import Any

import diffusers
import numpy as np
import torch
import torch.nn.functional as F
from diffusers.pipelines.ltx2.utils import DEFAULT_NEGATIVE_PROMPT
from torch import Tensor

# What the authors have put before diffusers' negative prompt.
_NEGATIVE = "has_subtitles, has_blurbox, transition from black, transition to black, speech_ending_short, "


class OneState:
    def __init__(self, pipeline: Any) -> None:
        self.components = pipeline.components
        self.transformer = pipeline.transformer
        self.config: dict[str, Any] = {}
        # The authors shift the schedule as for 4,096 tokens at any size.
        config = pipeline.scheduler.config
        self.scheduler = type(pipeline.scheduler).from_config(config, base_shift=config.max_shift)
        # The waveform of each call so far, and which numbers of the latest call's state may move.
        self.sounds: list[np.ndarray] = []
        self.free = torch.empty(0)

    def defaults(self) -> dict[str, Any]:
        steps = 30 if self.transformer.config.cross_attn_mod else 40
        last = [self.transformer.config.num_layers - 1]  # of a model that has fewer blocks than the published ones
        negative = _NEGATIVE + DEFAULT_NEGATIVE_PROMPT
        return {"negative_prompt": negative, "num_inference_steps": steps, "spatio_temporal_guidance_blocks": last}

    def __call__(self, fps: int = 24, **keywords: Any) -> Any:
        animates = "image" in keywords
        kind = diffusers.LTX2ImageToVideoPipeline if animates else diffusers.LTX2Pipeline
        pipeline = kind(**self.components | {"transformer": self._perturbable()})
        pipeline.set_progress_bar_config(disable=True)
        vae, audio_vae = pipeline.vae, pipeline.audio_vae
        grid = [keywords[side] // vae.spatial_compression_ratio for side in ("height", "width")]
        given = math.prod(grid) * animates
        # Video's tensors are [1, tokens, C], and audio's [1, L, C · bins].
        velocities: dict[int, Tensor] = {}
        states: dict[int, Tensor] = {}
        to_clean, to_velocity = pipeline.convert_velocity_to_x0, pipeline.convert_x0_to_velocity

        def clean(x: Tensor, velocity: Tensor, step: int, scheduler: Any) -> Tensor:
            """The authors' first frame has the timestep 0 here too, which counts in the rescale."""
            found = to_clean(x, velocity, step, scheduler)
            return torch.cat([x[:, :given], found[:, given:]], 1) if scheduler is pipeline.scheduler else found

        def velocity(x: Tensor, found: Tensor, step: int, scheduler: Any) -> Tensor:
            moving = to_velocity(x, found, step, scheduler)
            part = int(scheduler is not pipeline.scheduler)
            states[part], velocities[part] = (one.flatten(2).mT if one.ndim == 5 else one for one in (x, moving))
            return moving

        def joined(video: Tensor, audio: Tensor) -> Tensor:
            by_channel = audio.unflatten(2, (audio_vae.config.latent_channels, -1)).transpose(1, 2)
            return torch.cat([video.mT.flatten(1), by_channel.flatten(1)], 1)

        def step_both(_: Tensor, timestep: Tensor, x: Tensor, return_dict: bool) -> tuple[Tensor]:
            video, audio = states[0], states[1]
            is_free = torch.arange(video.shape[1])[:, None] >= given
            self.free = joined(is_free.expand(video.shape), torch.ones_like(audio, dtype=torch.bool))
            moving = joined(velocities[0], velocities[1]) * self.free
            (after,) = self.scheduler.step(moving, timestep, joined(video, audio), return_dict=False)
            of_video, of_audio = after.split([video.numel(), audio.numel()], 1)
            states[0] = of_video.view(video.mT.shape).mT
            return (of_audio.view(1, audio_vae.config.latent_channels, audio.shape[1], -1).transpose(1, 2).flatten(2),)

        vars(pipeline).update(convert_velocity_to_x0=clean, convert_x0_to_velocity=velocity)
        vars(pipeline)["scheduler"] = _Waiting(self.scheduler, step_both)
        pipeline.video_processor.preprocess = _covering
        pipeline.check_inputs = lambda **_: None  # which takes every VAE to shrink a side by 32
        made = pipeline(**keywords, frame_rate=fps, callback_on_step_end=lambda *_: {"latents": states[0]})
        self.sounds.append(made.audio[0].float().numpy())
        return SimpleNamespace(images=made.frames)

    def _perturbable(self) -> Any:
        """For LTX-2's own config, diffusers ignores spatio-temporal guidance."""
        if self.transformer.config.perturbed_attn:
            return self.transformer
        model = type(self.transformer).from_config(self.transformer.config, perturbed_attn=True)
        model.load_state_dict(self.transformer.state_dict())
        return model.eval()


class _Waiting:
    """The video's scheduler, whose step does nothing. The pipeline's copy of it is the audio's, which steps both."""

    def __init__(self, scheduler: Any, step_both: Any) -> None:
        self._scheduler = scheduler
        self._step_both = step_both

    def __getattr__(self, name: str) -> Any:
        return getattr(self._scheduler, name)

    def __deepcopy__(self, _: Any) -> "_Waiting":
        for_audio = _Waiting(self._scheduler, None)
        vars(for_audio)["step"] = self._step_both
        return for_audio

    def step(self, velocity: Tensor, timestep: Tensor, x: Tensor, return_dict: bool) -> tuple[Tensor]:
        return (x,)


def _covering(image: Any, height: int, width: int) -> Tensor:
    """The authors scale bilinearly until the image covers the size, and cut it at the centre."""
    pixels = torch.tensor(np.asarray(image)).permute(2, 0, 1)[None].float()
    scale = max(height / image.height, width / image.width)
    scaled = F.interpolate(pixels, (math.ceil(image.height * scale), math.ceil(image.width * scale)), mode="bilinear")
    top, left = (scaled.shape[2] - height) // 2, (scaled.shape[3] - width) // 2
    return scaled[..., top : top + height, left : left + width] / 127.5 - 1
