"""FLUX.1 Kontext: FLUX.1 with an input image's latents after the sample's. Without an image, it generates from text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from flowtick import v1 as pb
from flowtick.media import sizing
from flowtick.models.base import as_pixels, opaque_images, pack, reference_latents
from flowtick.models.flux import Flux
from flowtick.models.inputs import Inputs
from flowtick.nn import embeddings

# Between its trained sizes, an image is stretched by less than this.
_USUAL_STRETCH = 1.1


class FluxKontext(Flux):
    pipeline = "FluxKontextPipeline"
    encoder_parts = (*Flux.encoder_parts, "vae")

    def describe(self) -> pb.Capabilities:
        served = super().describe()
        served.parameters.extend(["image", "resolution"])
        area = served.defaults.height * served.defaults.width
        served.input_images.CopyFrom(
            pb.InputImages(most=1, pixels=area, size_multiple=served.size_multiple, sizing="kontext")
        )
        served.conditioning.update(image_latents=served.latent_channels, image_grids=2)
        if "guidance_scale" in served.parameters:
            served.defaults.MergeFrom(pb.Request(num_inference_steps=30, guidance_scale=2.5))
        return served

    def read_images(self, request: pb.Request, warnings: list[str]) -> list[Image.Image]:
        rule = self.describe().input_images
        scaled = []
        for image in opaque_images(request, warnings):
            scaled.append(sizing.scale(image, rule, sizing.area(rule, request)))
            width, height = sizing.nearest_kontext_size(image.size)
            if sizing.stretch(image.size, (width, height)) > _USUAL_STRETCH:
                problem = (
                    f"image was stretched from {image.width}×{image.height} to the proportions of {width}×{height}"
                )
                warnings.append(f"{problem}, the nearest that Kontext was trained on; crop it to those")
        return scaled

    def encode_images(self, images: Sequence[Image.Image], device: torch.device) -> dict[str, Tensor]:
        mean, _ = self.encode_source(as_pixels(images[0]).to(device))
        return {"latents": pack(mean.contiguous())[None], "grids": torch.tensor([[mean.shape[1:]]]) // 2}

    @classmethod
    def arguments(cls, inputs: Inputs) -> dict[str, Any]:
        latents, grids = reference_latents(inputs)
        positions = [embeddings.grid([index], *map(range, grid)) for index, grid in enumerate(grids)]
        return cls._arguments_at(inputs, latents, np.concatenate(positions))

    @classmethod
    def read_output(cls, output: Any, inputs: Inputs) -> Tensor:
        return output[:, : inputs.latents.shape[1]]
