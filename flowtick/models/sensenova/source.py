"""What both stages of SenseNova-U1 read from its config, and the names of its prompts."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from flowtick.errors import invalid

# The guidance branches, as prefixes of the encoder's tensors: the whole prompt, its images alone, and nothing.
FULL = ""
IMAGES_ONLY = "images_"
EMPTY = "empty_"
BRANCHES = (FULL, IMAGES_ONLY, EMPTY)
TOKEN_EMBEDDING = "language_model.model.embed_tokens"
# What the names of the encoder's tensors start with.
ENCODER_TENSORS = (TOKEN_EMBEDDING, "vision_model.")
# A rollout's tensors for a trainer, beside its prompts': how many images it had, and the text between prompt and image.
INPUT_IMAGES = "input_images"
THOUGHT = "thought_token_ids"
# Where a prompt places an input image.
PLACEHOLDER = "<image>"
IMAGE_START = "<img>"
IMAGE_TOKEN = "<IMG_CONTEXT>"
IMAGE_END = "</img>"
TURN_END = "<|im_end|>"
THINK_END = "</think>"


def branches(scale: float, image_scale: float, images: int) -> list[str]:
    """Those that a request's `true_cfg_scale` and `img_cfg_scale` need, given how many input images it has."""
    needed = [FULL]
    if images and scale != image_scale:
        needed.append(IMAGES_ONLY)
    if image_scale != 1 if images else scale > 1:
        needed.append(EMPTY)
    return needed


def tokenizer(path: Path) -> Any:
    from transformers import Qwen2Tokenizer  # which a trainer does not need

    loaded = Qwen2Tokenizer.from_pretrained(path)
    if missing := {IMAGE_START, IMAGE_TOKEN, IMAGE_END, TURN_END, THINK_END} - loaded.get_vocab().keys():
        raise invalid("model", f"the tokenizer in {path} lacks {min(missing)}; download the model again")
    return loaded


def heads(language: Mapping[str, Any]) -> tuple[int, int, int]:
    """How many heads of queries and of keys the decoder has, and their size."""
    count = language["num_attention_heads"]
    size = language.get("head_dim") or language["hidden_size"] // count
    return count, language.get("num_key_value_heads") or count, size


def time_theta(language: Mapping[str, Any]) -> float:
    """transformers 5 saves RoPE's base under `rope_parameters` alone."""
    return language.get("rope_theta") or (language.get("rope_parameters") or {}).get("rope_theta", 1e4)


def vision_theta(config: Mapping[str, Any]) -> float:
    return config.get("vision_config", {}).get("rope_theta_vision", 10000.0)


def noise_scale(config: Mapping[str, Any], height: int, width: int) -> float:
    scale = config.get("noise_scale", 1.0)
    mode = config.get("noise_scale_mode")
    if mode in ("resolution", "dynamic", "dynamic_sqrt"):
        tokens = height * width // token_side(config) ** 2
        scale *= math.sqrt(tokens / config.get("noise_scale_base_image_seq_len", 256))
    return min(math.sqrt(scale) if mode == "dynamic_sqrt" else scale, largest_noise_scale(config))


def largest_noise_scale(config: Mapping[str, Any]) -> float:
    return config.get("noise_scale_max_value", 10.0)


def token_side(config: Mapping[str, Any]) -> int:
    """The side of one image token, in pixels."""
    return int(config.get("vision_config", {}).get("patch_size", 16) / config.get("downsample_ratio", 0.5))


def pack(image: torch.Tensor, side: int) -> torch.Tensor:
    """[3, H, W] to latents of [tokens, side × side × 3]."""
    cells = image.unflatten(2, (-1, side)).unflatten(1, (-1, side))
    return cells.permute(1, 3, 2, 4, 0).reshape(-1, side * side * 3)


def unpack(latents: torch.Tensor, rows: int, side: int) -> torch.Tensor:
    """Latents to [H, W, 3]."""
    return latents.reshape(rows, -1, side, side, 3).transpose(1, 2).reshape(rows * side, -1, 3)
