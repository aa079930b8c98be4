"""Qwen-Image-2.1: one stream of text, input images and latents, in RGBA. Its encoder is Qwen3-VL."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from flowtick import sde
from flowtick import v1 as pb
from flowtick.device.placement import Placement
from flowtick.errors import invalid
from flowtick.media import images, sizing
from flowtick.models.base import FlowModel, denormalised, prompt_fields
from flowtick.models.inputs import Inputs, Scales
from flowtick.models.prompt import Prompt
from flowtick.models.qwen_image.edit import encode_frame
from flowtick.models.qwen_image.vision import IMAGE_SLOT, Processor, Tokens
from flowtick.models.qwen_image_21.transformer import LATENTS_PER_SLOT, QwenImage21Transformer

# The model reads what follows the system's turn.
SYSTEM = "<|im_start|>system\nComprehend and analyze the provided prompt.<|im_end|>\n"
TEMPLATE = SYSTEM + "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
_STRIDE = 16
# The transformer's positions. A word takes one, and an input image as many as its longer side has latents.
_POSITIONS = 8192
# Of embeddings: enough for ten input images and a long prompt.
_MOST_ROWS = 16384


class QwenImage21(FlowModel):
    pipeline = "QwenImage21Pipeline"
    architecture = QwenImage21Transformer
    encoder_parts = ("processor", "text_encoder", "vae")

    def describe(self) -> pb.Capabilities:
        own_side = self.checkpoint.config("flowtick.json").get("default_size")
        side = own_side or 2048
        return pb.Capabilities(
            parameters=[*prompt_fields("prompt_ids"), "max_sequence_length", "true_cfg_scale", "image", "resolution"],
            remedies={"guidance_scale": "it has no guidance embedding: use true_cfg_scale"},
            idle_up_to={"guidance_scale": 1},
            guidance=pb.Guidance(scale="true_cfg_scale", above=1, negative_prompt=" "),
            input_images=pb.InputImages(
                most=10, pixels=(own_side or 1024) ** 2, size_multiple=2 * _STRIDE, max_aspect=100, needs_tokens=True
            ),
            size_multiple=2 * _STRIDE,
            latent_stride=_STRIDE,
            picture_channels=4,
            latent_channels=self.config["in_channels"],
            embedding_width=self.config["context_in_dim"],
            conditioning={"image_latents": self.config["in_channels"], "image_grids": 2, "prompt_image_slots": 1},
            max_sequence_length=_MOST_ROWS,
            # The transformer has 1024 positions on either side of an image's centre.
            max_side=2048 * _STRIDE,
            defaults=pb.Request(
                height=side,
                width=side,
                num_inference_steps=len(self._own_sigmas) or 40,
                true_cfg_scale=1.0,
                max_sequence_length=_MOST_ROWS,
            ),
        )

    @property
    def _own_sigmas(self) -> list[float]:
        """A distilled checkpoint's schedule."""
        return self.checkpoint.config("model_index.json").get("sample_sigmas") or []

    def plain_sigmas(self, steps: int) -> Sequence[float] | None:
        return self._own_sigmas if steps == len(self._own_sigmas) else super().plain_sigmas(steps)

    def example_prompt(self, described: pb.Capabilities) -> dict[str, Tensor]:
        return {"prompt_embeds": torch.ones(1, 5, described.embedding_width)}

    def count_parameters(self, name: str) -> int:
        return 0 if name == "processor" else super().count_parameters(name)

    def load_part(self, name: str, placement: Placement) -> Any:
        if name == "processor":
            return Processor(self.checkpoint.path / name)
        part = super().load_part(name, placement)
        if name != "text_encoder":
            return part
        part.model.language_model.norm = torch.nn.Identity()  # the model was trained on the states before it
        return part.model

    def read_images(self, request: pb.Request, warnings: list[str]) -> list[Image.Image]:
        rule = self.describe().input_images
        decoded = (images.decode(file, f"image {index}") for index, file in enumerate(request.image))
        return [sizing.scale(image, rule, sizing.area(rule, request)) for image in decoded]

    def tokenize(self, prompt: Prompt) -> Tokens:
        processor = self.parts["processor"]
        views = [[_on_white(image)] for image in prompt.images]
        slots = " ".join(f"<image{index + 1}>{IMAGE_SLOT}" for index in range(len(views)))
        template = TEMPLATE.format(slots + (" " if prompt.text == "" else "{}"))
        vocabulary = self.parts["text_encoder"].config.text_config.vocab_size
        prefix = len(processor.tokenizer.encode(SYSTEM))
        tokens = processor.tokenize(prompt, template, prefix, vocabulary, views)
        words = len(tokens.ids) - prefix - tokens.ids.count(processor.placeholder)
        positions = words + sum(max(image.size) // _STRIDE for image in prompt.images)
        if positions >= _POSITIONS:
            problem = f"takes {positions} of the transformer's {_POSITIONS} positions"
            raise invalid(prompt.field, f"{problem}; shorten it, or give a lower max_sequence_length")
        return tokens

    def encode(self, tokens: Tokens, device: torch.device) -> dict[str, Tensor]:
        """With images, `prompt_image_slots` [1, L, 1] is true for the rows that stand for them."""
        processor = self.parts["processor"]
        prefix = len(processor.tokenizer.encode(SYSTEM))
        inputs = processor.inputs(tokens, device)
        slots = inputs["input_ids"] == processor.placeholder
        output = self.parts["text_encoder"](**inputs, mm_token_type_ids=slots.long(), use_cache=False)
        named = {"prompt_embeds": output.last_hidden_state[:, prefix:]}
        if tokens.images:
            named["prompt_image_slots"] = slots[:, prefix:, None]
        return named

    def encode_images(self, scaled: Sequence[Image.Image], device: torch.device) -> dict[str, Tensor]:
        latents = [encode_frame(self.parts["vae"], image, device) for image in scaled]
        return {
            "latents": torch.cat([one.flatten(1).T for one in latents])[None],
            "grids": torch.tensor([[one.shape[1:] for one in latents]]),
        }

    def noise(self, generator: torch.Generator, shape: tuple[int, ...], height: int, width: int) -> Tensor:
        return torch.randn(shape[::-1], generator=generator).T.contiguous()

    @classmethod
    def arguments(cls, inputs: Inputs) -> dict[str, Any]:
        prompt = inputs.prompt
        latents = inputs.latents
        grids = [inputs.grid()]
        tokens = latents.shape[1]
        slots = torch.zeros(prompt["prompt_embeds"].shape[:2], dtype=torch.bool)
        if "image_latents" in prompt:
            slots = prompt["prompt_image_slots"][..., 0]
            latents = torch.cat([prompt["image_latents"], latents], 1)
            grids = [*prompt["image_grids"][0].tolist(), *grids]
        return {
            "hidden_states": latents,
            "timestep": inputs.sigmas,
            "encoder_hidden_states": prompt["prompt_embeds"],
            "img_shapes": [[(1, *grid) for grid in grids]] * len(latents),
            "img_mask": F.pad(slots, (0, tokens // LATENTS_PER_SLOT), value=True),  # on the host, where we read it
        }

    @classmethod
    def read_output(cls, output: Any, inputs: Inputs) -> Tensor:
        return output[:, -inputs.latents.shape[1] :]

    @classmethod
    def velocity(cls, transformer: Any, inputs: Inputs) -> Tensor:
        arguments = cls.arguments(inputs)
        arguments["img_mask"] = arguments["img_mask"].to(inputs.latents.device)
        return cls.read_output(transformer(**arguments, return_dict=False)[0], inputs)

    @classmethod
    def guide(cls, positive: Tensor, negative: Tensor, scales: Scales) -> Tensor:
        return sde.guide(positive, negative, scales.true_cfg_scale, normalize=False)

    def decode(self, latents: Tensor, height: int, width: int) -> Tensor:
        """[4, H, W]."""
        vae = self.parts["vae"]
        frame = latents.T.reshape(1, -1, 1, height // _STRIDE, width // _STRIDE).to(vae.dtype)
        return vae.decode(denormalised(vae, frame)).sample[0, :, 0]


def _on_white(image: Image.Image) -> Image.Image:
    """For the vision tower: the VAE reads the alpha channel."""
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image.getchannel("A"))
    return white
