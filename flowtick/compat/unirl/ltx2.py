"""UniRL's LTX-2, from text. Its states are tokens, and the sound's are a segment's `aux_latents`."""

from typing import Any, ClassVar

from torch import Tensor
from unirl.types.conditions import TextEmbedCondition
from unirl.types.primitives import Audio, Audios, Video, Videos

from flowtick.compat.unirl.families import Family, Tensors
from flowtick.models.ltx2 import recipes, video_tokens
from flowtick.protocol.parameters import NEGATIVE

# UniRL has these written into its code.
_FPS = 24
_AUDIO_CHANNELS = 8


class Ltx2(Family):
    text_tensors: ClassVar = {"embeds": "prompt_embeds", "audio_embeds": "audio_prompt_embeds"}
    # Otherwise UniRL's sound counts in no log-prob, and its trainer rounds the states.
    fixed: ClassVar = {"enable_audio": True, "audio_joint_sde": True, "trajectory_precision": "fp32"}

    def schedule(self) -> Any:
        from unirl.models.ltx2.schedule import build_ltx2_schedule_policy

        return build_ltx2_schedule_policy(self.config.shift)

    def keywords(self, params: Any) -> dict[str, Any]:
        own = super().keywords(params) | {"num_frames": params.num_frames, "fps": _FPS}
        return own | recipes.plain_guidance(own[self.scale])

    def outputs(self, params: Any) -> list[str]:
        return [*super().outputs(params), "audio"]

    def conditions(self, tensors: Tensors, prompt: str, params: Any) -> dict[str, Any]:
        conditions = {}
        for prefix in ("", "audio_", NEGATIVE, f"{NEGATIVE}audio_"):
            if f"{prefix}prompt_embeds" in tensors:
                conditions[f"{prefix}text"] = TextEmbedCondition(embeds=tensors[f"{prefix}prompt_embeds"])
        return conditions

    def other_noise(self, recipe: Any, params: Any) -> Tensors:
        from unirl.models.ltx2.diffusion import audio_latent_shape

        tokens = recipe.resolve(salt="audio", latent_shape=audio_latent_shape(params))
        return {"audio_latents": tokens.unflatten(2, (_AUDIO_CHANNELS, -1)).transpose(1, 2)}

    def state(self, latents: Tensor, params: Any) -> Tensor:
        return video_tokens(latents)

    def primitives(self, pixels: Tensor) -> dict[str, Any]:
        return {"video": Videos.from_list([Video(frames=clip) for clip in pixels])}


def sounds(waveforms: Tensor) -> Any:
    """Its rewards read one channel."""
    return Audios.from_list([Audio(waveform=channels.mean(0)) for channels in waveforms])
