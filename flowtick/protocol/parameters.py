"""What the client, the gateway and the stages must agree on about a request's fields."""

import functools
import json
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, TypeVar

from google.protobuf.json_format import MessageToDict

from flowtick import v1 as pb

T = TypeVar("T")
METHODS = ("generate", "rollout", "encode")
_SAMPLING = ("generate", "rollout")
_ROLLOUT = ("rollout",)
_PIXELS = (*_SAMPLING, "decode")
_EVERY = (*METHODS, "decode")


class Role(Enum):
    # A prompt's forms, and what goes with them.
    TEXT = auto()
    TOKEN_IDS = auto()
    TOKEN_MASK = auto()
    EMBEDDING = auto()
    # How the prompt is read, and images that are read with it.
    ENCODING = auto()
    # What image is generated. It has no effect on text alone.
    IMAGE = auto()
    # How many outputs, from which seeds, and in what form.
    GROUP = auto()
    # A rollout's noisy steps.
    EXPLORING = auto()
    HAND_OFF = auto()
    TEXT_GENERATION = auto()
    WEIGHTS = auto()
    # How a result arrives. It does not change the result.
    DELIVERY = auto()


@dataclass(frozen=True)
class Field:
    role: Role
    methods: tuple[str, ...] = _SAMPLING
    # A tensor or a file: never echoed, and checked off the event loop.
    bulky: bool = False
    # The gateway and the services see to it, so every pipeline takes it.
    universal: bool = False


TABLE = {
    "prompt": Field(Role.TEXT, METHODS),
    "prompt_ids": Field(Role.TOKEN_IDS, METHODS),
    "prompt_token_ids": Field(Role.TOKEN_IDS, METHODS),
    "prompt_mask": Field(Role.TOKEN_MASK, METHODS),
    "prompt_embeds": Field(Role.EMBEDDING, METHODS, bulky=True),
    "prompt_embeds_mask": Field(Role.EMBEDDING, METHODS, bulky=True),
    "pooled_prompt_embeds": Field(Role.EMBEDDING, METHODS, bulky=True),
    "audio_prompt_embeds": Field(Role.EMBEDDING, METHODS, bulky=True),
    "t5_prompt_ids": Field(Role.TOKEN_IDS, METHODS),
    "negative_prompt": Field(Role.TEXT, METHODS),
    "negative_prompt_ids": Field(Role.TOKEN_IDS, METHODS),
    "negative_prompt_mask": Field(Role.TOKEN_MASK, METHODS),
    "negative_prompt_embeds": Field(Role.EMBEDDING, METHODS, bulky=True),
    "negative_prompt_embeds_mask": Field(Role.EMBEDDING, METHODS, bulky=True),
    "negative_pooled_prompt_embeds": Field(Role.EMBEDDING, METHODS, bulky=True),
    "negative_audio_prompt_embeds": Field(Role.EMBEDDING, METHODS, bulky=True),
    "negative_t5_prompt_ids": Field(Role.TOKEN_IDS, METHODS),
    "max_sequence_length": Field(Role.ENCODING, METHODS),
    "image": Field(Role.ENCODING, METHODS, bulky=True),
    "resolution": Field(Role.ENCODING, METHODS),
    "use_en_prompt": Field(Role.ENCODING, METHODS),
    "strength": Field(Role.IMAGE),
    "mask_image": Field(Role.IMAGE, bulky=True),
    "num_frames": Field(Role.IMAGE, _PIXELS),
    "fps": Field(Role.IMAGE, _PIXELS),
    "layers": Field(Role.IMAGE, _PIXELS),
    "guidance_scale_2": Field(Role.IMAGE),
    "boundary_ratio": Field(Role.IMAGE),
    "height": Field(Role.IMAGE, _PIXELS),
    "width": Field(Role.IMAGE, _PIXELS),
    "num_inference_steps": Field(Role.IMAGE),
    "sigmas": Field(Role.IMAGE),
    "flow_shift": Field(Role.IMAGE),
    "solver": Field(Role.IMAGE),
    "true_cfg_scale": Field(Role.IMAGE),
    "cfg_normalize": Field(Role.IMAGE),
    "guidance_scale": Field(Role.IMAGE),
    "img_cfg_scale": Field(Role.IMAGE),
    "stg_scale": Field(Role.IMAGE),
    "spatio_temporal_guidance_blocks": Field(Role.IMAGE),
    "modality_scale": Field(Role.IMAGE),
    "guidance_rescale": Field(Role.IMAGE),
    "audio_guidance_scale": Field(Role.IMAGE),
    "audio_stg_scale": Field(Role.IMAGE),
    "audio_modality_scale": Field(Role.IMAGE),
    "audio_guidance_rescale": Field(Role.IMAGE),
    "num_outputs_per_prompt": Field(Role.GROUP),
    "seed": Field(Role.GROUP, universal=True),
    "seeds": Field(Role.GROUP, universal=True),
    "output_type": Field(Role.GROUP, _PIXELS, universal=True),
    "modalities": Field(Role.GROUP, universal=True),
    "extra_args": Field(Role.GROUP),
    "noise_level": Field(Role.EXPLORING, _ROLLOUT),
    "sde_type": Field(Role.EXPLORING, _ROLLOUT),
    "sde_window_size": Field(Role.EXPLORING, _ROLLOUT),
    "sde_window_range": Field(Role.EXPLORING, _ROLLOUT),
    "sde_steps": Field(Role.EXPLORING, _ROLLOUT),
    "share_initial_noise": Field(Role.EXPLORING, _ROLLOUT),
    "logprobs": Field(Role.EXPLORING, _ROLLOUT),
    "include_logprob_normalizer": Field(Role.EXPLORING, _ROLLOUT),
    "outputs": Field(Role.EXPLORING, _ROLLOUT),
    "tail_steps": Field(Role.EXPLORING, _ROLLOUT),
    "sde_branches": Field(Role.EXPLORING, _ROLLOUT),
    "latents": Field(Role.HAND_OFF, _PIXELS, bulky=True),
    "audio_latents": Field(Role.HAND_OFF, _PIXELS, bulky=True),
    "start_step": Field(Role.HAND_OFF),
    "stop_step": Field(Role.HAND_OFF),
    "return_trajectory_latents": Field(Role.HAND_OFF),
    "return_trajectory_decoded": Field(Role.HAND_OFF),
    "return_kv": Field(Role.HAND_OFF),
    "past_key_values": Field(Role.HAND_OFF, bulky=True),
    "text_logprobs": Field(Role.TEXT_GENERATION),
    "think": Field(Role.TEXT_GENERATION),
    "max_tokens": Field(Role.TEXT_GENERATION),
    "temperature": Field(Role.TEXT_GENERATION),
    "adapter": Field(Role.WEIGHTS),
    "lora_scale": Field(Role.WEIGHTS),
    "adapters": Field(Role.WEIGHTS),
    "lora_scales": Field(Role.WEIGHTS),
    "adapter_version": Field(Role.WEIGHTS, universal=True),
    "adapter_versions": Field(Role.WEIGHTS, universal=True),
    "metadata": Field(Role.DELIVERY, _PIXELS, universal=True),
    "timeout": Field(Role.DELIVERY, _EVERY, universal=True),
    "progress": Field(Role.DELIVERY, _EVERY, universal=True),
    "preview_every": Field(Role.DELIVERY),
    "cache_salt": Field(Role.DELIVERY, METHODS, universal=True),
    "priority": Field(Role.DELIVERY, _EVERY, universal=True),
    "tag": Field(Role.DELIVERY, _EVERY, universal=True),
}


def with_role(*roles: Role) -> tuple[str, ...]:
    return tuple(name for name, field in TABLE.items() if field.role in roles)


FIELDS = pb.Request.DESCRIPTOR.fields_by_name
TENSORS = tuple(name for name, field in FIELDS.items() if field.message_type is pb.Tensor.DESCRIPTOR)
BULKY = tuple(name for name, field in TABLE.items() if field.bulky)
UNIVERSAL = tuple(name for name, field in TABLE.items() if field.universal)
ROLLOUT_ONLY = tuple(name for name, field in TABLE.items() if field.methods == _ROLLOUT)
PROMPTS = with_role(Role.TEXT, Role.TOKEN_IDS, Role.TOKEN_MASK, Role.EMBEDDING)
EMBEDDINGS = with_role(Role.EMBEDDING)
DELIVERY = with_role(Role.DELIVERY)
TEXT_GENERATION = with_role(Role.TEXT_GENERATION)
# Pillow's names. Its other readers are for rare formats, and some decode as they open a file, or start a program.
IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "TIFF", "BMP", "GIF")
# The values of `output_type` that ask for files.
FILE_TYPES = ("png", "jpeg", "webp", "mp4")
SDE_TYPES = ("sde", "cps", "dance_sde")
# Every flow model has these. A checkpoint's own scheduler may add "unipc", which is then its default.
SOLVERS = ("euler", "dpm2")
# The fields that may count the images of one output.
FRAME_COUNTS = ("num_frames", "layers")
# What a name of the negative prompt starts with, among fields and among a job's tensors.
NEGATIVE = "negative_"
NEGATIVE_FORMS = ("negative_prompt", "negative_prompt_ids", "negative_prompt_embeds")
# What the names of the input images' tensors start with. Both prompts share them.
IMAGE = "image_"
# One of them, [1, C, 1, h, w], for a model that takes the image's latents as the first frame of the sample itself.
FIRST_FRAME = f"{IMAGE}first_frame"
# And those of the image that img2img starts from. They are the sampler's, and the transformer never sees them.
SOURCE = "source_"
# A rollout sends these only if `outputs` names them.
_ON_REQUEST = ("pixels", "latents", "all_means", "all_stds", "all_velocities")
# The sampler's tensors that `outputs` may name. It may name a prompt's too.
OUTPUTS = ("all_latents", "all_next_latents", "all_log_probs", "all_timesteps", "nodes", *_ON_REQUEST)
# The waveform of a clip with sound. `outputs` may name that too, and a name of latents brings the sound's with it.
AUDIO = "audio"
TRAJECTORY = ("trajectory_latents", "trajectory_timesteps", "trajectory_decoded")
# The tensor that `return_kv` asks for.
CACHE = "past_key_values"
# What `text_logprobs` asks for. They travel in the Result message, and a client holds them among the tensors.
TOKENS = {"token_ids": "int64", "token_log_probs": "float32", "text_prompt_ids": "int64"}
# What a reasoning model puts round its reasoning.
THINK_START = "<think>"
THINK_END = "</think>"
# Python keywords that also take a list, and the fields that hold it.
PLURALS = {"adapter": "adapters", "lora_scale": "lora_scales", "adapter_version": "adapter_versions"}
_BLANK = pb.Request()


@functools.cache
def descriptions() -> dict[str, str]:
    """Each field's comment in request.proto, which is its help in the command and in the playground."""
    return json.loads((Path(pb.__file__).parent / "request_help.json").read_text(encoding="utf-8"))


def is_list(name: str) -> bool:
    # The descriptor's word for this differs between protobuf releases.
    return hasattr(getattr(_BLANK, name), "extend")


def given(request: pb.Request) -> list[str]:
    """The names of the fields that are set."""
    return [field.name for field, _ in request.ListFields()]


def without(request: pb.Request, *names: str) -> pb.Request:
    """A copy, which holds none of those fields' memory."""
    return pb.Request(**{field.name: value for field, value in request.ListFields() if field.name not in names})


def keywords(request: pb.Request) -> dict[str, Any]:
    """A request without tensors or images, as the Python keywords that would make it."""
    values = {}
    for field, value in request.ListFields():
        if field.name == "extra_args":
            value = MessageToDict(value)
        values[field.name] = value if isinstance(value, str | int | float | dict) else list(value)
    for keyword, plural in PLURALS.items():
        if plural in values:
            values[keyword] = values.pop(plural)
    return values


def settings(request: pb.Request) -> dict[str, Any]:
    """As a result's `parameters` has them: without the prompts, tensors and images."""
    return keywords(without(request, *PROMPTS, *BULKY))


def adapter_names(request: pb.Request) -> list[str]:
    return [request.adapter] if request.adapter else list(request.adapters)


def lora_scales(request: pb.Request) -> list[float]:
    """One for each adapter of an admitted request."""
    if request.adapter:
        return [request.lora_scale]
    return list(request.lora_scales) or [1.0] * len(request.adapters)


def adapter_versions(request: pb.Request) -> Sequence[int | None]:
    """One for each adapter of an admitted request. None asks for the newest."""
    if request.HasField("adapter_version"):
        return [request.adapter_version]
    return list(request.adapter_versions) or [None] * len(adapter_names(request))


def wants_caption(request: pb.Request) -> bool:
    """Of an admitted request, for a model that generates its own prompt in place of a blank one."""
    return request.HasField("prompt") and not request.prompt.strip()


def has_negative(request: pb.Request) -> bool:
    return not set(NEGATIVE_FORMS).isdisjoint(given(request))


def inpainting_strength(capabilities: pb.Capabilities) -> float:
    """The default `strength` of a request that has a mask."""
    return capabilities.server_defaults.strength or 1.0


def without_authors_negative(asked: Mapping[str, Any], capabilities: pb.Capabilities) -> dict[str, Any]:
    """The keywords to add so that `generate` is guided as a rollout is, and not by the authors' negative prompt."""
    rule = capabilities.guidance
    if not rule.HasField("negative_prompt") or has_negative(capabilities.server_defaults):
        return {}
    if any(asked.get(name) is not None for name in NEGATIVE_FORMS):
        return {}
    if not rule.implies_negative:
        return {rule.scale: rule.above}
    scale = asked.get(rule.scale)
    if isinstance(scale, int | float) and scale <= rule.above:
        return {}
    return {"negative_prompt": ""}


def branches(conditioning: Mapping[str, T]) -> list[dict[str, T]]:
    """A job's named tensors for the prompt, and then for the negative prompt if it is guided.

    Both have the same names. What the negative prompt has none of its own of, such as an input image, it shares.
    """
    positive = {name: value for name, value in conditioning.items() if not name.startswith(NEGATIVE)}
    negative = {name.removeprefix(NEGATIVE): value for name, value in conditioning.items() if name not in positive}
    return [positive, positive | negative] if negative else [positive]


def given_frames(conditioning: Container[str]) -> int:
    """How many of a sample's first frames of latents are given, by the names of its prompts' tensors."""
    return int(FIRST_FRAME in conditioning)


def conditioning_names(capabilities: pb.Capabilities) -> list[str]:
    """The prompts' tensors that a result of this pipeline may hold."""
    names = ["prompt_embeds", "prompt_embeds_mask", *sorted(capabilities.conditioning)]
    return names + [NEGATIVE + name for name in names if not name.startswith(IMAGE)]


def frames(capabilities: pb.Capabilities, request: pb.Request) -> int:
    """How many images one output is."""
    return getattr(request, capabilities.frames.count) if capabilities.HasField("frames") else 1


def latent_frames(capabilities: pb.Capabilities, request: pb.Request) -> int:
    rule = capabilities.frames
    return (frames(capabilities, request) - 1) // (rule.stride or 1) + 1 + rule.hidden


def latent_shape(capabilities: pb.Capabilities, request: pb.Request) -> tuple[int, ...]:
    """Of one sample."""
    stride = capabilities.latent_stride or capabilities.size_multiple or 1
    grid = [request.height // stride, request.width // stride]
    if capabilities.HasField("frames"):
        grid.insert(0, latent_frames(capabilities, request))
    if capabilities.channels_first:
        return capabilities.latent_channels, *grid
    return math.prod(grid), capabilities.latent_channels


def audio_shape(capabilities: pb.Capabilities, request: pb.Request) -> tuple[int, ...]:
    """Of one sample's audio latents. Without sound, it has no numbers."""
    audio = capabilities.audio
    length = round(request.num_frames / max(request.fps, 1) * audio.latents_per_second)
    return audio.latent_channels, length, audio.latent_bins


def audio_bytes(capabilities: pb.Capabilities, request: pb.Request) -> int:
    """The most that one output's waveform takes."""
    audio = capabilities.audio
    seconds = audio_shape(capabilities, request)[1] / (audio.latents_per_second or 1)
    return 4 * audio.channels * math.ceil(seconds * audio.sample_rate)


def wants_audio(capabilities: pb.Capabilities, request: pb.Request, method: str) -> bool:
    """Whether the denoiser makes the waveform. It comes with the pixels, unless `outputs` says otherwise."""
    if not capabilities.HasField("audio") or stops_early(request):
        return False
    if method == "decode":
        return request.HasField("audio_latents")
    with_pixels = "pixels" in wanted(request, method) and (request.output_type == "mp4" or not request.outputs)
    return with_pixels or AUDIO in request.outputs


def pixel_shape(capabilities: pb.Capabilities, request: pb.Request) -> tuple[int, ...]:
    """Of one output."""
    image = (request.height, request.width, capabilities.picture_channels or 3)
    return (frames(capabilities, request), *image) if capabilities.HasField("frames") else image


def takes_token_ids(capabilities: pb.Capabilities) -> bool:
    """Only an explicit False refuses `prompt_ids` and `negative_prompt_ids`."""
    declared = capabilities.HasField("supports_pre_tokenized_prompt_ids")
    return not declared or capabilities.supports_pre_tokenized_prompt_ids


def timeout(request: pb.Request) -> float | None:
    """The seconds to set a timer to. None if unset, or too wild for a timer: admission refuses those."""
    return request.timeout if 0 < request.timeout < 1e9 else None


def skipped_steps(request: pb.Request) -> int:
    """The steps that `strength` leaves out, counted as diffusers counts them."""
    steps = request.num_inference_steps
    return int(steps - steps * request.strength) if request.HasField("strength") else 0


def start_step(request: pb.Request) -> int:
    return request.start_step or skipped_steps(request)


def stop_step(request: pb.Request) -> int:
    return request.stop_step if request.HasField("stop_step") else request.num_inference_steps


def stops_early(request: pb.Request) -> bool:
    return stop_step(request) < request.num_inference_steps


def window(request: pb.Request, start: int = 0) -> list[int]:
    """A rollout's SDE steps, given the start that was drawn."""
    if request.HasField("sde_window_size"):
        return list(range(start, start + request.sde_window_size))
    return list(request.sde_steps or range(skipped_steps(request), request.num_inference_steps - 1))


def has_gaps(steps: Sequence[int]) -> bool:
    return bool(steps) and steps[-1] - steps[0] >= len(steps)


def makes_images(request: pb.Request) -> bool:
    """Whether an admitted request goes on after its prepare phase."""
    return not (request.return_kv or "text" in request.modalities)


def has_next_latents(request: pb.Request) -> bool:
    """Whether a window's step may end in another state than the next one starts from."""
    return has_gaps(request.sde_steps) or request.HasField("mask_image")


def wanted(request: pb.Request, method: str) -> set[str]:
    """The tensors that the denoiser returns for an admitted request."""
    names = {"latents" if request.output_type == "latent" else "pixels"}
    if method == "rollout":
        names |= {"all_latents", "all_timesteps"}
        if request.logprobs:
            names.add("all_log_probs")
        if has_next_latents(request):
            names.add("all_next_latents")
        if request.outputs:
            names = names.union(_ON_REQUEST).intersection(request.outputs)
        names.add("nodes")
    if stops_early(request):
        names.add("latents")
    if request.return_trajectory_latents:
        names |= {"trajectory_latents", "trajectory_timesteps"}
    if request.return_trajectory_decoded:
        names.add("trajectory_decoded")
    return names
