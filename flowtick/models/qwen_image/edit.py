"""Qwen-Image-Edit, and its 2509 and 2511 releases, which take several images.

An input image is read twice: by the text encoder's vision tower, among the prompt's tokens, and by the VAE, whose
latents follow the sample's through the transformer.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from flowtick import v1 as pb
from flowtick.device.placement import Placement
from flowtick.media import sizing
from flowtick.models.base import FlowModel, as_pixels, opaque_images, pack, reference_latents
from flowtick.models.inputs import Inputs
from flowtick.models.prompt import Prompt
from flowtick.models.qwen_image import QwenImage
from flowtick.models.qwen_image.vision import IMAGE_SLOT, Processor, Tokens

# The models were trained with this template, and on what follows its first 64 tokens.
TEMPLATE = (
    "<|im_start|>system\nDescribe the key features of the input image (color, shape, size, texture, objects, "
    "background), then explain how the user's text instruction should alter or modify the image. Generate a new image "
    "that meets the user's requirements while maintaining consistency with the original input where appropriate."
    "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
PREFIX_TOKENS = 64


class InputImage(NamedTuple):
    original: Image.Image
    # The area at which the VAE reads it.
    pixels: int


class QwenImageWithVision(QwenImage):
    """What the models that read an input image share: a processor, and the whole text encoder with its vision tower."""

    def example_prompt(self, described: pb.Capabilities) -> dict[str, Tensor]:
        image = {"image_latents": torch.ones(1, 6, described.latent_channels), "image_grids": torch.tensor([[[2, 3]]])}
        return super().example_prompt(described) | image

    def count_parameters(self, name: str) -> int:
        return 0 if name == "processor" else FlowModel.count_parameters(self, name)

    def load_part(self, name: str, placement: Placement) -> Any:
        if name == "processor":
            return Processor(self.checkpoint.path / name)
        return FlowModel.load_part(self, name, placement)


class QwenImageEdit(QwenImageWithVision):
    pipeline = "QwenImageEditPipeline"
    encoder_parts = ("processor", "text_encoder", "vae")
    most_images = 1
    steps = 50
    # What stands before each image in the prompt.
    label = ""

    def describe(self) -> pb.Capabilities:
        served = super().describe()
        served.parameters.extend(["image", "resolution"])
        area = self.checkpoint.config("flowtick.json").get("default_size", 1024) ** 2
        served.input_images.CopyFrom(
            pb.InputImages(fewest=1, most=self.most_images, pixels=area, size_multiple=32, max_aspect=100)
        )
        served.conditioning.update(image_latents=served.latent_channels, image_grids=2)
        served.defaults.num_inference_steps = self.steps
        served.defaults.ClearField("height")
        served.defaults.ClearField("width")
        served.defaults.max_sequence_length = served.max_sequence_length  # the stock pipelines cut nothing
        return served

    def load_part(self, name: str, placement: Placement) -> Any:
        part = super().load_part(name, placement)
        return part.model if name == "text_encoder" else part  # without the head

    def read_images(self, request: pb.Request, warnings: list[str]) -> list[InputImage]:
        pixels = sizing.area(self.describe().input_images, request)
        return [InputImage(image, pixels) for image in opaque_images(request, warnings)]

    def vision_area(self, pixels: int) -> int:
        """The area at which the vision tower sees an image that the VAE reads at `pixels`."""
        return pixels

    def tokenize(self, prompt: Prompt) -> Tokens:  # type: ignore[override]
        rule = self.describe().input_images
        # verl-omni's token IDs make room for an image at its own size.
        views = [(image, sizing.scale(image, rule, self.vision_area(pixels))) for image, pixels in prompt.images]
        slots = "".join(self.label.format(index + 1) + IMAGE_SLOT for index in range(len(views)))
        vocabulary = self.parts["text_encoder"].config.text_config.vocab_size
        template = TEMPLATE.format(slots + "{}")
        return self.parts["processor"].tokenize(prompt, template, PREFIX_TOKENS, vocabulary, views)

    def encode(self, tokens: Tokens, device: torch.device) -> dict[str, Tensor]:  # type: ignore[override]
        processor = self.parts["processor"]
        inputs = processor.inputs(tokens, device)
        # These give an image's tokens their rows and columns. Without them, they would be numbered as words are.
        is_image = inputs["input_ids"] == processor.placeholder
        output = self.parts["text_encoder"](**inputs, mm_token_type_ids=is_image.long(), use_cache=False)
        return {"prompt_embeds": output.last_hidden_state[:, PREFIX_TOKENS:]}

    def encode_images(self, images: Sequence[InputImage], device: torch.device) -> dict[str, Tensor]:
        """`latents` [1, T, C], one image after another, and `grids` [1, images, (rows, columns)]."""
        rule = self.describe().input_images
        scaled = [sizing.scale(image, rule, pixels) for image, pixels in images]
        latents = [encode_frame(self.parts["vae"], image, device) for image in scaled]
        return {
            "latents": torch.cat([pack(one) for one in latents])[None],
            "grids": torch.tensor([[one.shape[1:] for one in latents]]) // 2,
        }

    @classmethod
    def arguments(cls, inputs: Inputs) -> dict[str, Any]:
        latents, grids = reference_latents(inputs)
        return {
            "hidden_states": latents,
            "timestep": inputs.sigmas,
            "encoder_hidden_states": inputs.prompt["prompt_embeds"],
            "encoder_hidden_states_mask": inputs.mask,
            "img_shapes": [[(1, *grid) for grid in grids]] * len(inputs.latents),
        }

    @classmethod
    def read_output(cls, output: Any, inputs: Inputs) -> Tensor:
        return output[:, : inputs.latents.shape[1]]


class QwenImageEditPlus(QwenImageEdit):
    """2511 differs from 2509 in its transformer's `zero_cond_t`."""

    pipeline = "QwenImageEditPlusPipeline"
    most_images = 8
    steps = 40
    label = "Picture {}: "

    def vision_area(self, pixels: int) -> int:
        """384² at every resolution."""
        return round(self.describe().input_images.pixels * (384 / 1024) ** 2)


def encode_frame(vae: Any, image: Image.Image, device: torch.device) -> Tensor:
    """An image's normalised latents, [C, H, W], from one of Qwen-Image's VAEs."""
    pixels = as_pixels(image)
    latents = vae.encode(pixels[None, :, None].to(device, vae.dtype)).latent_dist.mode()[0, :, 0]
    mean, std = (latents.new_tensor(vae.config[name]).view(-1, 1, 1) for name in ("latents_mean", "latents_std"))
    return ((latents - mean) / std).contiguous()
