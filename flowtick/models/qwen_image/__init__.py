"""Qwen-Image. Its encoder is the language model of Qwen2.5-VL, without the vision tower or the head."""

import re
from typing import Any

import torch
from torch import Tensor

from flowtick import sde
from flowtick import v1 as pb
from flowtick.checkpoint import DEMO, Checkpoint, accounting
from flowtick.device.placement import Placement
from flowtick.errors import invalid, quote
from flowtick.models.base import FlowModel, denormalised, img2img, pack, prompt_fields, unpack
from flowtick.models.inputs import Inputs, Scales
from flowtick.models.prompt import Prompt
from flowtick.models.qwen_image.transformer import QwenImageTransformer
from flowtick.models.qwen_image.vae import keep_image_decoder
from flowtick.nn.kernels import Kernels

# The model was trained with this template, and on what follows its first 34 tokens.
TEMPLATE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial "
    "relationships of the objects and background:<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
PREFIX_TOKENS = 34
_UNUSED = ("visual.", "lm_head.")


class QwenImage(FlowModel):
    pipeline = "qwen_image"
    architecture = QwenImageTransformer
    takes_padding = True

    def describe(self) -> pb.Capabilities:
        size = self.checkpoint.config("flowtick.json").get("default_size", 1328)
        # The demo model was trained to need no guidance.
        is_demo = self.checkpoint.config("flowtick.json") == Checkpoint("demo", DEMO).config("flowtick.json")
        return pb.Capabilities(
            parameters=[*prompt_fields("prompt_ids"), "max_sequence_length", "true_cfg_scale", "cfg_normalize"],
            remedies={"guidance_scale": "Qwen-Image has no guidance embedding: use true_cfg_scale"},
            idle_up_to={"guidance_scale": 1},
            guidance=pb.Guidance(scale="true_cfg_scale", above=1, negative_prompt=None if is_demo else " "),
            input_images=img2img(strength=0.6),
            size_multiple=2 * self.vae_stride,
            latent_channels=self.config["in_channels"],
            embedding_width=self.config["joint_attention_dim"],
            max_sequence_length=8192,
            defaults=pb.Request(
                height=size,
                width=size,
                num_inference_steps=50,
                true_cfg_scale=4.0,
                cfg_normalize=True,
                max_sequence_length=1024,
            ),
        )

    @property
    def vae_stride(self) -> int:
        return 2 ** len(self.vae_config["temperal_downsample"])

    @property
    def language_model(self) -> Any:
        return self.parts["text_encoder"]

    def count_parameters(self, name: str) -> int:
        if name == "text_encoder":
            return self.checkpoint.parameters(name, without=_UNUSED)
        return super().count_parameters(name)

    def load_part(self, name: str, placement: Placement) -> Any:
        if name != "text_encoder":
            return super().load_part(name, placement)
        from accelerate import init_empty_weights
        from transformers import AutoConfig
        from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLTextModel

        config = AutoConfig.from_pretrained(self.checkpoint.path / name, trust_remote_code=False)
        with init_empty_weights(include_buffers=False):
            model = Qwen2_5_VLTextModel(config.get_text_config()).eval()
        where = self.checkpoint.path / name
        if (where / "adapter_config.json").exists():
            raise invalid("model", f"{where} holds an adapter; merge it into the weights with peft's merge_and_unload")
        shapes = self.checkpoint.plain_shapes(name)
        keys: dict[str, str] = {}
        for key in shapes:
            if not any(part in key for part in _UNUSED) and not key.endswith("rotary_emb.inv_freq"):
                # transformers has moved these tensors between releases.
                first = keys.setdefault(re.sub(r"^(model\.|language_model\.)+", "", key), key)
                if first != key:
                    raise invalid("model", f"{where} holds both {quote(first)} and {quote(key)}; keep one of them")
        expected = {own: tensor.shape for own, tensor in model.state_dict().items()}
        accounting.compare(where, expected, {own: shapes[key] for own, key in keys.items()})
        with self.checkpoint.reading(name) as read:
            weights = {own: read(key).to(placement.device, placement.dtype, copy=True) for own, key in keys.items()}
        model.load_state_dict(weights, assign=True)
        return model.to(placement.device)

    def prepare_vae(self, kernels: Kernels) -> None:
        keep_image_decoder(self.parts["vae"], kernels)

    def tokenize(self, prompt: Prompt) -> tuple[int, ...]:
        if prompt.text is not None:
            ids = self.parts["tokenizer"].encode(TEMPLATE.format(prompt.text), verbose=False)
        else:
            ids = prompt.checked_ids(self.language_model.config.vocab_size)
        length = len(ids) - PREFIX_TOKENS
        if length < 1:
            remedy = "apply Qwen-Image's chat template before tokenising, or send text"
            problem = f"{len(ids)} unmasked tokens leave none after the template's {PREFIX_TOKENS}"
            raise invalid(prompt.field, f"{problem}; {remedy}")
        if length > prompt.max_length:
            prompt.warnings.append(
                f"{prompt.field} was cut from {length} tokens to max_sequence_length={prompt.max_length}"
            )
        # The model is causal: what is cut cannot change what is kept.
        return tuple(ids[: PREFIX_TOKENS + prompt.max_length])

    def encode(self, tokens: tuple[int, ...], device: torch.device) -> dict[str, Tensor]:
        output = self.language_model(input_ids=torch.tensor([tokens], device=device), use_cache=False)
        return {"prompt_embeds": output.last_hidden_state[:, PREFIX_TOKENS:]}

    def noise(self, generator: torch.Generator, shape: tuple[int, ...], height: int, width: int) -> Tensor:
        stride = self.vae_stride
        return pack(torch.randn(shape[1] // 4, height // stride, width // stride, generator=generator))

    def encode_source(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        vae = self.parts["vae"]
        gaussian = vae.encode(pixels[None, :, None].to(vae.dtype)).latent_dist
        mean, std = (pixels.new_tensor(vae.config[name]).view(-1, 1, 1) for name in ("latents_mean", "latents_std"))
        return (gaussian.mean[0, :, 0] - mean) / std, gaussian.std[0, :, 0] / std

    def as_sample(self, latents: Tensor) -> Tensor:
        return pack(latents)

    @classmethod
    def arguments(cls, inputs: Inputs) -> dict[str, Any]:
        return {
            "hidden_states": inputs.latents,
            "timestep": inputs.sigmas,
            "encoder_hidden_states": inputs.prompt["prompt_embeds"],
            "encoder_hidden_states_mask": inputs.mask,
            "img_shapes": [[(1, *inputs.grid())]] * len(inputs.latents),
        }

    @classmethod
    def guide(cls, positive: Tensor, negative: Tensor, scales: Scales) -> Tensor:
        return sde.guide(positive, negative, scales.true_cfg_scale, scales.cfg_normalize)

    def decode(self, latents: Tensor, height: int, width: int) -> Tensor:
        vae = self.parts["vae"]
        side = 2 * self.vae_stride
        frame = unpack(latents, height // side, width // side)[None, :, None].to(vae.dtype)
        return vae.decode(denormalised(vae, frame)).sample[0, :, 0]
