"""FLUX.2 klein. The base checkpoints take classifier-free guidance, and the distilled ones none.

To edit, the input images' latents follow the sample's through the transformer.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from flowtick import v1 as pb
from flowtick.device.placement import upload
from flowtick.media import sizing
from flowtick.models.base import FlowModel, as_pixels, opaque_images, pack, prompt_fields, reference_latents, unpack
from flowtick.models.flux2_klein.transformer import Flux2Transformer
from flowtick.models.inputs import Inputs
from flowtick.models.prompt import Prompt, pad
from flowtick.nn import embeddings

# The largest area at which its authors read one image, and each of several.
_PIXELS_OF_ONE = 2024**2
_PIXELS_OF_EACH = 1024**2
# How far apart the sample and each input image are on the first axis of positions.
_IMAGE_SPACING = 10


class Tokens(NamedTuple):
    ids: tuple[int, ...]
    mask: tuple[bool, ...]


class Flux2Klein(FlowModel):
    pipeline = "Flux2KleinPipeline"
    architecture = Flux2Transformer
    encoder_parts = ("tokenizer", "text_encoder", "vae")
    # The text encoder's hidden states that, side by side, are the embeddings.
    text_layers = (9, 18, 27)

    def describe(self) -> pb.Capabilities:
        side = 128 * self.vae_stride
        multiple = 2 * self.vae_stride
        served = pb.Capabilities(
            parameters=[*prompt_fields("prompt_ids"), "max_sequence_length", "image", "resolution"],
            input_images=pb.InputImages(
                most=10,
                pixels=_PIXELS_OF_EACH,
                size_multiple=multiple,
                max_aspect=8,
                min_side=4 * multiple,
                sizing="down",
                keeps_small=True,
                first_sets_size=True,
            ),
            conditioning={"image_latents": self.config["in_channels"], "image_grids": 2},
            size_multiple=multiple,
            latent_channels=self.config["in_channels"],
            embedding_width=self.config["joint_attention_dim"],
            max_sequence_length=512,
            defaults=pb.Request(height=side, width=side, num_inference_steps=50, max_sequence_length=512),
        )
        if self.checkpoint.config("model_index.json").get("is_distilled"):
            served.remedies["guidance_scale"] = "it is distilled, and only the base checkpoints are guided"
            served.idle_up_to["guidance_scale"] = math.inf
            served.defaults.num_inference_steps = 4
        else:
            served.parameters.append("guidance_scale")
            served.guidance.CopyFrom(pb.Guidance(scale="guidance_scale", above=1, implies_negative=True))
            served.defaults.guidance_scale = 4.0
        return served

    def read_images(self, request: pb.Request, warnings: list[str]) -> list[Image.Image]:
        """Each is scaled to its area, and what is left over of its last tokens is cut from its edges."""
        rule = self.describe().input_images
        most_pixels = _PIXELS_OF_ONE if len(request.image) == 1 else _PIXELS_OF_EACH
        read = []
        for image in opaque_images(request, warnings):
            pixels = request.resolution**2 or min(image.width * image.height, most_pixels)
            size = sizing.read_size(image.size, rule, pixels)
            width, height = sizing.down(image.size, pixels, 1)
            scaled = image.resize((max(width, size[0]), max(height, size[1])), Image.Resampling.LANCZOS)
            read.append(sizing.crop_centre(scaled, size))
        return read

    def encode_images(self, images: Sequence[Image.Image], device: torch.device) -> dict[str, Tensor]:
        """`latents` [1, T, C], one image after another, and `grids` [1, images, (rows, columns)]."""
        vae = self.parts["vae"]
        latents = [vae.encode(as_pixels(image)[None].to(device, vae.dtype)).latent_dist.mode()[0] for image in images]
        patches = torch.cat([pack(one.contiguous()) for one in latents])
        return {
            "latents": ((patches - vae.bn.running_mean) / _latents_std(vae))[None],
            "grids": torch.tensor([[one.shape[1:] for one in latents]]) // 2,
        }

    def token_ids(self, prompt: Prompt) -> list[int]:
        tokenizer = self.parts["tokenizer"]
        text = prompt.chat(tokenizer, enable_thinking=False)
        return prompt.tokens(tokenizer, self.parts["text_encoder"], prompt.max_length, "tokenizer", text)

    def tokenize(self, prompt: Prompt) -> Tokens:
        tokenizer = self.parts["tokenizer"]
        length = prompt.max_length
        ids = self.token_ids(prompt)
        mask = [True] * len(ids) + [False] * (length - len(ids))
        # The transformer reads the padding's rows too.
        return Tokens(pad(ids, tokenizer, length), tuple(mask[::-1] if tokenizer.padding_side == "left" else mask))

    def encode(self, tokens: Tokens, device: torch.device) -> dict[str, Tensor]:
        ids, mask = (torch.tensor([row], dtype=torch.long, device=device) for row in tokens)
        model = self.parts["text_encoder"].base_model
        states = model(input_ids=ids, attention_mask=mask, output_hidden_states=True, use_cache=False).hidden_states
        return {"prompt_embeds": torch.cat([states[layer] for layer in self.text_layers], -1)}

    def noise(self, generator: torch.Generator, shape: tuple[int, ...], height: int, width: int) -> Tensor:
        return torch.randn(shape[::-1], generator=generator).T.contiguous()

    def mu(self, tokens: int, steps: int) -> float:
        """Its authors' fit: a line in the tokens for 10 steps, another for 200, and a line between them."""
        at_200 = 0.00016927 * tokens + 0.45666666
        if tokens > 4300:
            return at_200
        at_10 = 8.73809524e-05 * tokens + 1.89833333
        return at_200 + (steps - 200) * (at_200 - at_10) / 190

    @classmethod
    def arguments(cls, inputs: Inputs) -> dict[str, Any]:
        embeds = inputs.prompt["prompt_embeds"]
        latents, grids = reference_latents(inputs)
        of_text = embeddings.grid([0], [0], [0], range(embeds.shape[1]))
        of_images = [
            embeddings.grid([index * _IMAGE_SPACING], *map(range, grid), [0]) for index, grid in enumerate(grids)
        ]
        return {
            "hidden_states": latents,
            "timestep": inputs.sigmas,
            "encoder_hidden_states": embeds,
            "txt_ids": upload(torch.from_numpy(of_text), embeds.device),
            "img_ids": upload(torch.from_numpy(np.concatenate(of_images)), embeds.device),
        }

    @classmethod
    def read_output(cls, output: Any, inputs: Inputs) -> Tensor:
        return output[:, : inputs.latents.shape[1]]

    def decode(self, latents: Tensor, height: int, width: int) -> Tensor:
        vae = self.parts["vae"]
        side = 2 * self.vae_stride
        patches = latents.to(vae.dtype) * _latents_std(vae) + vae.bn.running_mean
        return vae.decode(unpack(patches, height // side, width // side)[None]).sample[0]


def _latents_std(vae: Any) -> Tensor:
    return (vae.bn.running_var + vae.config.batch_norm_eps).sqrt()
