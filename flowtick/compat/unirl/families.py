"""How each of UniRL's pipelines asks for a rollout, and the form in which its trainer reads the result."""

import itertools
import re
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor
from unirl.sde.runtime import FlowMatchSchedulePolicy
from unirl.types.conditions import ImageEmbedCondition, ImageLatentCondition, TextEmbedCondition
from unirl.types.primitives import Images, Video, Videos

from flowtick.errors import invalid, quote
from flowtick.models.base import pack, unpack
from flowtick.protocol.parameters import NEGATIVE

Tensors = dict[str, Tensor]
# Settings that would have UniRL load a part from elsewhere than the checkpoint that the stack serves.
_OTHER_PATHS = ("vae_ckpt_path", "text_encoder_ckpt_path", "image_encoder_ckpt_path", "transformer_2_pretrained_path")
# The side of a token, in pixels, in every family that packs its latents.
_TOKEN_SIDE = 16
# On this grid, 1 − σ and 1 − 1000σ/1000 are both exact in fp32.
_SIGMA_GRID = 2**17


class Family:
    """By default: images from text, with latents in the same layout on both sides."""

    # The stack's name for UniRL's `guidance_scale`, and the value above which UniRL guides.
    scale: ClassVar[str] = "guidance_scale"
    guided_above: ClassVar[float] = 1.0
    negative_prompt: ClassVar[str] = ""
    # Each prompt's tensors, by their fields in UniRL's TextEmbedCondition.
    text_tensors: ClassVar[dict[str, str]] = {"embeds": "prompt_embeds"}
    # Fields of the model's config for which the stack has only this value.
    fixed: ClassVar[dict[str, Any]] = {}

    def __init__(self, config: Any) -> None:
        self.config = config
        self.path = config.pretrained_model_ckpt_path
        for name in _OTHER_PATHS:
            if getattr(config, name, None) not in (None, self.path):
                remedy = "put that part into the checkpoint's folder, and leave this unset"
                raise invalid(name, f"is not the checkpoint that the stack serves; {remedy}")
        for name, served in self.fixed.items():
            given = getattr(config, name)
            if (tuple(given) if isinstance(served, tuple) else given) != served:
                raise invalid(name, f"is {quote(given)}, which flowtick's engine does not support; set it to {served}")

    def schedule(self) -> Any:
        return FlowMatchSchedulePolicy.from_pretrained(self.path, shift=self.config.shift)

    def sigmas(self, params: Any) -> Tensor:
        """Those that the rollouts take, and the trainer after them. They end in 0."""
        return params.sigmas

    def is_guided(self, params: Any) -> bool:
        return bool(params.guidance_scale > self.guided_above)

    def keywords(self, params: Any) -> dict[str, Any]:
        """The family's own keywords of a rollout."""
        return {
            self.scale: max(params.guidance_scale, self.guided_above),
            "guidance_scale_2": params.guidance_scale_2,
            "negative_prompt": self.negative_prompt if self.is_guided(params) else None,
            "max_sequence_length": params.max_sequence_length or getattr(self.config, "max_sequence_length", None),
        }

    def outputs(self, params: Any) -> list[str]:
        """The prompts' tensors that `conditions` reads. An input image's come too."""
        prefixes = ["", NEGATIVE] if self.is_guided(params) else [""]
        return [prefix + name for prefix in prefixes for name in self.text_tensors.values()]

    def input_image(self, image: Image.Image, params: Any) -> Image.Image:
        return image

    def conditions(self, tensors: Tensors, prompt: str, params: Any) -> dict[str, Any]:
        """What the trainer needs of one prompt's group, under UniRL's names."""
        conditions = {}
        for prefix in ("", NEGATIVE):
            if f"{prefix}prompt_embeds" in tensors:
                fields = {field: tensors[prefix + name] for field, name in self.text_tensors.items()}
                conditions[f"{prefix}text"] = TextEmbedCondition(**fields)
        return conditions

    def initial_latents(self, noise: Tensor, params: Any) -> Tensor:
        """One sample's noise from UniRL, as the stack takes it."""
        return noise

    def other_noise(self, recipe: Any, params: Any) -> Tensors:
        """The keywords for all samples' noise of a state's further parts."""
        return {}

    def state(self, latents: Tensor, params: Any) -> Tensor:
        """One sample's latents from the stack, as UniRL holds them."""
        return latents

    def log_probs(self, log_probs: Tensor, params: Any, sde_type: str) -> Tensor:
        return log_probs

    def primitives(self, pixels: Tensor) -> dict[str, Any]:
        """What the rewards read. `pixels` has its channels before its rows, and runs from 0 to 1."""
        return {"image": Images.from_dense(pixels)}

    def weight_name(self, name: str) -> str:
        """The stack's name for one of the trainer's tensors."""
        return name


class SD3(Family):
    text_tensors: ClassVar = {"embeds": "prompt_embeds", "pooled": "pooled_prompt_embeds"}


class ZImage(Family):
    guided_above = 0.0
    text_tensors: ClassVar = {"embeds": "prompt_embeds", "attn_mask": "prompt_embeds_mask"}

    def schedule(self) -> Any:
        return FlowMatchSchedulePolicy.static_only(self.config.shift)

    def sigmas(self, params: Any) -> Tensor:
        return on_exact_grid(params.sigmas)


class QwenImage(Family):
    scale = "true_cfg_scale"
    negative_prompt = " "
    text_tensors: ClassVar = {"embeds": "prompt_embeds", "attn_mask": "prompt_embeds_mask"}

    def schedule(self) -> Any:
        shifting = {"require_dynamic": True, "dynamic_overrides": self.config.dynamic_shift_overrides}
        return FlowMatchSchedulePolicy.from_pretrained(self.path, shift=self.config.shift, **shifting)

    def initial_latents(self, noise: Tensor, params: Any) -> Tensor:
        return pack(noise)

    def state(self, latents: Tensor, params: Any) -> Tensor:
        return unpack(latents, *_grid(params))


class QwenImageEditPlus(QwenImage):
    fixed: ClassVar = {"use_condition_image_prompt": True}

    def conditions(self, tensors: Tensors, prompt: str, params: Any) -> dict[str, Any]:
        from unirl.models.qwen_image_edit_plus.conditions import QwenImageEditPlusLatentCondition

        rows, columns = tensors["image_grids"][0, 0].tolist()
        latents = [unpack(one, rows, columns) for one in tensors["image_latents"]]
        image = QwenImageEditPlusLatentCondition(latents=latents)
        return super().conditions(tensors, prompt, params) | {"image_latent": image}


class Flux2Klein(Family):
    fixed: ClassVar = {"qwen3_extraction_layers": (9, 18, 27)}
    # An input image's place on the first axis of positions.
    _IMAGE_POSITION = 10

    def schedule(self) -> Any:
        return self.config.build_schedule_policy()

    def input_image(self, image: Image.Image, params: Any) -> Image.Image:
        """UniRL stretches it to the output's size."""
        return image.resize((params.width, params.height), Image.Resampling.LANCZOS)

    def conditions(self, tensors: Tensors, prompt: str, params: Any) -> dict[str, Any]:
        conditions = super().conditions(tensors, prompt, params)
        if "image_latents" in tensors:
            latents = tensors["image_latents"]
            rows, columns = tensors["image_grids"][0, 0].tolist()
            positions = torch.tensor(list(itertools.product([self._IMAGE_POSITION], range(rows), range(columns), [0])))
            conditions["image_latent"] = ImageLatentCondition(latents=latents)
            conditions["image_latent_ids"] = ImageLatentCondition(latents=positions.repeat(len(latents), 1, 1))
        return conditions

    def initial_latents(self, noise: Tensor, params: Any) -> Tensor:
        return noise.flatten(1).T

    def state(self, latents: Tensor, params: Any) -> Tensor:
        return latents.T.unflatten(1, _grid(params))


class Wan21(Family):
    def keywords(self, params: Any) -> dict[str, Any]:
        return super().keywords(params) | {"num_frames": params.num_frames, "solver": "euler"}

    def conditions(self, tensors: Tensors, prompt: str, params: Any) -> dict[str, Any]:
        conditions = super().conditions(tensors, prompt, params)
        if "image_latents" in tensors:
            conditions["image_latent"] = ImageLatentCondition(latents=tensors["image_latents"])
        if "image_embeds" in tensors:
            conditions["image_embed"] = ImageEmbedCondition(embeds=tensors["image_embeds"])
        return conditions

    def primitives(self, pixels: Tensor) -> dict[str, Any]:
        return {"video": Videos.from_list([Video(frames=clip) for clip in pixels])}


class Wan22(Wan21):
    def is_guided(self, params: Any) -> bool:
        return max(params.guidance_scale, params.guidance_scale_2 or 0) > 1

    def keywords(self, params: Any) -> dict[str, Any]:
        second = params.guidance_scale if params.guidance_scale_2 is None else params.guidance_scale_2
        experts = {"guidance_scale_2": max(second, 1), "boundary_ratio": self._boundary(params.sigmas.tolist())}
        return super().keywords(params) | experts

    def _boundary(self, sigmas: list[float]) -> float:
        """Midway between two steps, since the stack and UniRL would round a step on the boundary to different sides."""
        for before, after in itertools.pairwise(sigmas):
            if before >= self.config.boundary_ratio > after:
                return (before + after) / 2
        return self.config.boundary_ratio

    def weight_name(self, name: str) -> str:
        name = re.sub(r"^(transformer\.)?high_noise\.", "transformer_1.", name)
        return re.sub(r"^(transformer\.)?low_noise\.", "transformer_2.", name)


def on_exact_grid(sigmas: Tensor) -> Tensor:
    """For a model whose time is 1 − σ, which the stack computes from the timestep and UniRL from σ itself."""
    return (sigmas * _SIGMA_GRID).round() / _SIGMA_GRID


def _grid(params: Any) -> tuple[int, int]:
    return params.height // _TOKEN_SIDE, params.width // _TOKEN_SIDE
