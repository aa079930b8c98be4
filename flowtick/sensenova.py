"""What both halves of SenseNova-U1 need: its checkpoint, its patch embedding, and the names of its prompts."""

from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from transformers import Qwen2Tokenizer

from flowtick.checkpoint import Checkpoint
from flowtick.device import Placement
from flowtick.errors import invalid

# The guidance branches, as prefixes of the encoder's tensors: the whole prompt, its images alone, and nothing.
FULL, IMAGES_ONLY, EMPTY = "", "images_", "empty_"
TOKEN_EMBEDDING = "language_model.model.embed_tokens"
IMAGE_START, IMAGE_TOKEN, IMAGE_END = "<img>", "<IMG_CONTEXT>", "</img>"
TURN_END, THINK_END = "<|im_end|>", "</think>"


class Source:
    """A checkpoint in the published layout. Tensors go to the device one at a time."""

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        self.path, self.placement = checkpoint.path, placement
        self.config = checkpoint.config("config.json")
        self.language: dict[str, Any] = self.config.get("llm_config", {})
        self.vision: dict[str, Any] = self.config.get("vision_config", {})
        self.context: int = self.language.get("max_position_embeddings", 32768)
        self.shapes = checkpoint.shapes()
        files = [safe_open(file, "pt") for file in checkpoint.weight_files()]
        self._files = {name: file for file in files for name in file.offset_keys()}

    @property
    def token_side(self) -> int:
        """The side of one image token, in pixels."""
        return int(self.vision.get("patch_size", 16) / self.config.get("downsample_ratio", 0.5))

    def tokenizer(self) -> Any:
        tokenizer = Qwen2Tokenizer.from_pretrained(self.path)
        if missing := {IMAGE_START, IMAGE_TOKEN, IMAGE_END, TURN_END, THINK_END} - tokenizer.get_vocab().keys():
            raise invalid("model", f"the tokenizer in {self.path} lacks {min(missing)}; download the model again")
        return tokenizer

    def tensor(self, name: str) -> torch.Tensor:
        if name not in self._files:
            raise invalid("model", f"{self.path} lacks {name}; give a whole, dense SenseNova-U1 or U1.5 checkpoint")
        return self._files[name].get_tensor(name).to(self.placement.device, self.placement.dtype, copy=True)

    def weight(self, module: str) -> torch.nn.Parameter:
        return torch.nn.Parameter(self.tensor(f"{module}.weight"), requires_grad=False)

    def convolution(self, module: str, *, patches: bool) -> torch.nn.Conv2d:
        """One that reads patches side by side, or else one that keeps the size."""
        weight = self.weight(module)
        outputs, inputs, side, _ = weight.shape
        stride, padding = (side, 0) if patches else (1, side // 2)
        layer = torch.nn.Conv2d(inputs, outputs, side, stride, padding, device="meta")
        layer.weight, layer.bias = weight, torch.nn.Parameter(self.tensor(f"{module}.bias"), requires_grad=False)
        return layer


def grid(rows: int, columns: int, device: torch.device | None = None) -> torch.Tensor:
    """The row and column of each cell, in reading order: [rows × columns, 2]."""
    return torch.cartesian_prod(torch.arange(rows, device=device), torch.arange(columns, device=device))


def frequencies(count: int, theta: float, device: torch.device | None = None) -> torch.Tensor:
    return 1.0 / theta ** (torch.arange(count, device=device) / count)


class PatchEmbedding(torch.nn.Module):
    """Pixels to tokens: a convolution, a rotation of each patch by its place, and a convolution that merges them."""

    def __init__(self, source: Source, module: str) -> None:
        super().__init__()
        self.patch = source.convolution(f"{module}.embeddings.patch_embedding", patches=True)
        self.merge = source.convolution(f"{module}.embeddings.dense_embedding", patches=True)
        self.theta = source.vision.get("rope_theta_vision", 10000.0)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        """[3, H, W] to [tokens, width]."""
        dtype = self.patch.weight.dtype
        patches = F.gelu(self.patch(image[None].to(dtype)))[0]
        channels, rows, columns = patches.shape
        # The first half of the channels turns with the column, the second with the row.
        places = grid(rows, columns, image.device).flip(1).T.reshape(2, 1, rows, columns)
        angles = (places * frequencies(channels // 4, self.theta, image.device)[:, None, None]).flatten(0, 1)
        cos, sin, even, odd = angles.cos(), angles.sin(), patches[0::2].float(), patches[1::2].float()
        turned = torch.stack([even * cos - odd * sin, even * sin + odd * cos], 1).flatten(0, 1)
        return self.merge(turned[None].to(dtype))[0].flatten(1).T
