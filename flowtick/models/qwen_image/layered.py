"""Qwen-Image-Layered: an image in, and RGBA layers out.

A sample is the whole image and then each layer, one's tokens after another's. The input's latents follow it through
the transformer. The text encoder sees the image only to generate a prompt for a request that has none.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from flowtick import v1 as pb
from flowtick.media import images, sizing
from flowtick.models.base import Caption, pack
from flowtick.models.inputs import Inputs
from flowtick.models.qwen_image import vision
from flowtick.models.qwen_image.edit import QwenImageWithVision, encode_frame

_RESOLUTION = 640
_CAPTION_TOKENS = 512
# The transformer has 4096 positions, in which the layers come before the prompt's tokens.
_MOST_LAYERS = 1024
_MOST_TOKENS = 1024
# The tokens of an image for which the schedule's `mu` is 1.
_BASE_TOKENS = 256


class QwenImageLayered(QwenImageWithVision):
    pipeline = "QwenImageLayeredPipeline"
    encoder_parts = ("tokenizer", "processor", "text_encoder", "vae")

    def describe(self) -> pb.Capabilities:
        served = super().describe()
        served.parameters.extend(["image", "layers", "resolution", "use_en_prompt"])
        served.input_images.CopyFrom(
            pb.InputImages(
                fewest=1, most=1, pixels=_RESOLUTION**2, size_multiple=32, max_aspect=100, sets_size=True, captions=True
            )
        )
        served.frames.CopyFrom(pb.Frames(count="layers", stride=1, hidden=1, most=_MOST_LAYERS))
        served.picture_channels = self.vae_config.get("input_channels", 3)
        served.conditioning.update(image_latents=served.latent_channels, image_grids=2)
        served.max_sequence_length = _MOST_TOKENS
        served.defaults.CopyFrom(
            pb.Request(
                layers=4,
                resolution=_RESOLUTION,
                use_en_prompt=True,
                num_inference_steps=50,
                true_cfg_scale=4.0,
                cfg_normalize=True,
                max_sequence_length=512,
            )
        )
        return served

    @property
    def language_model(self) -> Any:
        return self.parts["text_encoder"].model.language_model

    def read_images(self, request: pb.Request, warnings: list[str]) -> list[Image.Image]:
        rule = self.describe().input_images
        pixels = sizing.area(rule, request)
        return [sizing.scale(images.decode(file, "image 0"), rule, pixels) for file in request.image]

    def caption(self, scaled: Sequence[Image.Image], request: pb.Request, device: torch.device) -> Iterator[Caption]:
        from diffusers import QwenImageLayeredPipeline

        # The instructions are attributes of the stock pipeline, which needs no weights to have them.
        stock = QwenImageLayeredPipeline(*[None] * 6)
        instruction = stock.image_caption_prompt_en if request.use_en_prompt else stock.image_caption_prompt_cn
        processor = self.parts["processor"]
        tokens = processor.about(instruction, np.asarray(scaled[0]))
        return vision.caption(self.parts["text_encoder"], processor, tokens, _CAPTION_TOKENS, device)

    def encode_images(self, scaled: Sequence[Image.Image], device: torch.device) -> dict[str, Tensor]:
        latents = encode_frame(self.parts["vae"], scaled[0], device)
        return {"latents": pack(latents)[None], "grids": torch.tensor([[latents.shape[1:]]]) // 2}

    def noise(self, generator: torch.Generator, shape: tuple[int, ...], height: int, width: int) -> Tensor:
        stride = self.vae_stride
        noise = torch.randn(shape, generator=generator).view(-1, shape[1] // 4, height // stride, width // stride)
        return torch.cat([pack(frame) for frame in noise])

    def mu(self, tokens: int, steps: int) -> float:
        return math.sqrt(tokens / _BASE_TOKENS)

    @classmethod
    def arguments(cls, inputs: Inputs) -> dict[str, Any]:
        latents = torch.cat([inputs.latents, inputs.prompt["image_latents"]], 1)
        rows, columns = inputs.prompt["image_grids"][0, 0].tolist()
        return {
            "hidden_states": latents,
            "timestep": inputs.sigmas,
            "encoder_hidden_states": inputs.prompt["prompt_embeds"],
            "encoder_hidden_states_mask": inputs.mask,
            "img_shapes": [[(1, rows, columns)] * (latents.shape[1] // (rows * columns))] * len(latents),
            "additional_t_cond": latents.new_zeros(len(latents), dtype=torch.long),  # RGBA, rather than RGB
        }

    @classmethod
    def read_output(cls, output: Any, inputs: Inputs) -> Tensor:
        return output[:, : inputs.latents.shape[1]]

    def decode_frames(self, latents: Tensor, height: int, width: int) -> Iterator[Sequence[Tensor]]:
        _, *layers = latents.split(height * width // (2 * self.vae_stride) ** 2)
        for layer in layers:
            yield [self.decode(layer, height, width)]
