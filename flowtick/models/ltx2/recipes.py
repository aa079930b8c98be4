"""The settings that LTX-2's authors sample each release with."""

from collections.abc import Mapping
from typing import Any

from flowtick import v1 as pb

NEGATIVE_PROMPT = (
    "has_subtitles, has_blurbox, transition from black, transition to black, speech_ending_short, blurry, out of "
    "focus, overexposed, underexposed, low contrast, washed out colors, excessive noise, grainy texture, poor "
    "lighting, flickering, motion blur, distorted proportions, unnatural skin tones, deformed facial features, "
    "asymmetrical face, missing facial features, extra limbs, disfigured hands, wrong hand count, artifacts around "
    "text, inconsistent perspective, camera shake, incorrect depth of field, background too sharp, background "
    "clutter, distracting reflections, harsh shadows, inconsistent lighting direction, color banding, cartoonish "
    "rendering, 3D CGI look, unrealistic materials, uncanny valley effect, incorrect ethnicity, wrong gender, "
    "exaggerated expressions, wrong gaze direction, mismatched lip sync, silent or muted audio, distorted voice, "
    "robotic voice, echo, background noise, off-sync audio, incorrect dialogue, added dialogue, repetitive speech, "
    "jittery movement, awkward pauses, incorrect timing, unnatural transitions, inconsistent framing, tilted camera, "
    "flat lighting, inconsistent tone, cinematic oversaturation, stylized filters, or AI artifacts."
)
# Their one-stage pipeline shifts the schedule as for this many tokens, whatever the clip's size.
SHIFT_TOKENS = 4096
_DISTILLED_SIGMAS = (1.0, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875)
_GUIDED = {"guidance_scale": 3.0, "stg_scale": 1.0, "modality_scale": 3.0, "guidance_rescale": 0.7}
_UNGUIDED = {"guidance_scale": 1.0, "stg_scale": 0.0, "modality_scale": 1.0, "guidance_rescale": 0.0}
SCALES = (*_GUIDED, *(f"audio_{name}" for name in _GUIDED))


def plain_guidance(scale: float) -> dict[str, float]:
    """Classifier-free guidance alone, with one scale for both parts, as other trainers have it."""
    scales = _UNGUIDED | {"guidance_scale": scale}
    return scales | {f"audio_{name}": value for name, value in scales.items()}


def defaults(config: Mapping[str, Any], scheduler_config: Mapping[str, Any]) -> pb.Request:
    """2.3 modulates its attention to the prompt, and a distilled release's scheduler has no shift."""
    is_later = config.get("cross_attn_mod")
    is_distilled = not scheduler_config.get("use_dynamic_shifting") and scheduler_config.get("shift", 1) == 1
    scales: dict[str, Any] = _UNGUIDED if is_distilled else _GUIDED
    request = pb.Request(height=512, width=768, num_frames=121, fps=24, **scales)
    request.MergeFrom(pb.Request(**{f"audio_{name}": scale for name, scale in scales.items()}))
    request.spatio_temporal_guidance_blocks.append(min(28 if is_later else 29, config["num_layers"] - 1))
    if is_distilled:
        request.MergeFrom(pb.Request(sigmas=_DISTILLED_SIGMAS, num_inference_steps=len(_DISTILLED_SIGMAS)))
    else:
        request.MergeFrom(pb.Request(audio_guidance_scale=7.0, num_inference_steps=30 if is_later else 40))
    return request
