"""Published models' shapes, with random weights that each process makes for itself, on its own device."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import peft
import torch
from accelerate import init_empty_weights

from flowtick.device.placement import Placement
from flowtick.models import FlowModel
from flowtick.models.ltx2 import Ltx2
from flowtick.models.qwen_image import QwenImage
from flowtick.models.sd3 import StableDiffusion3
from flowtick.models.wan import Wan
from tools import random_families, random_ltx2, random_model


class RandomWeights(FlowModel):
    """Writing 41 GB of weights and reading them back would take most of a run."""

    def load(self, names: Iterable[str], placement: Placement) -> None:
        names = list(names)
        if "transformer" in names:
            names.remove("transformer")
            # A model that only passes through the host is drawn on the GPU too: one core would take minutes.
            source = torch.device("cuda") if placement.is_staging and torch.cuda.is_available() else placement.device
            self.parts["transformer"] = random_transformer(self.config, placement.device, placement.dtype, source)
        super().load(names, placement)

    def count_parameters(self, name: str) -> int:
        if name != "transformer":
            return super().count_parameters(name)
        return random_transformer(self.config, torch.device("meta"), torch.float32).num_parameters()


class RandomQwenImage(RandomWeights, QwenImage):
    pass


class RandomSd3(RandomWeights, StableDiffusion3):
    pass


class RandomLtx2(RandomWeights, Ltx2):
    pass


@dataclass(frozen=True)
class Model:
    name: str
    family: type[FlowModel]
    config: Mapping[str, Any]
    # The layers that FlowGRPO's trainers adapt: those of attention, and the MLPs.
    lora_targets: tuple[str, ...]
    guidance: Mapping[str, Any]
    # Of a prompt, and of the empty negative one.
    text_tokens: tuple[int, int]

    @property
    def pipeline(self) -> str:
        """For --pipeline."""
        return f"{self.family.__module__}:{self.family.__name__}"

    @property
    def width(self) -> int:
        return self.config["num_attention_heads"] * self.config["attention_head_dim"]

    def resized(self, blocks: int, heads: int | None = None) -> "Model":
        config: dict[str, Any] = dict(self.config, num_layers=blocks)
        if heads:
            config["num_attention_heads"] = heads
        if "audio_attention_head_dim" in config:
            heads = config["audio_num_attention_heads"] = config["num_attention_heads"]
            config["cross_attention_dim"] = heads * config["attention_head_dim"]
            config["audio_cross_attention_dim"] = heads * config["audio_attention_head_dim"]
        if "dual_attention_layers" in config:
            share = len(config["dual_attention_layers"]) / self.config["num_layers"]
            config["dual_attention_layers"] = tuple(range(round(share * blocks)))
            config["caption_projection_dim"] = config["num_attention_heads"] * config["attention_head_dim"]
        return dataclasses.replace(self, config=config)

    def write(self, folder: Path, published_vae: bool = False) -> Path:
        """A checkpoint with tiny text encoders, and without the transformer's weights."""
        config = dict(self.config)
        if issubclass(self.family, QwenImage):
            vae: dict[str, Any] = {"vae_dim": 96, "vae_blocks": 2} if published_vae else {}
            random_model.write(folder, 1, 1, 8, **vae)
            shared = ["joint_attention_dim"]
        elif issubclass(self.family, Ltx2):
            channels = dict.fromkeys(("in_channels", "out_channels", "audio_in_channels", "audio_out_channels"), 128)
            random_families.write(folder, random_ltx2.ltx2, later=False, **channels)
            shared = ["caption_channels", "vae_scale_factors"]
        else:
            sizes = {"in_channels": 16, "out_channels": 16, "joint_attention_dim": config["joint_attention_dim"]}
            random_families.write(folder, random_families.sd3, vae_levels=4, **sizes)
            shared = ["pooled_projection_dim"]
            if published_vae:
                _sd3_vae().save_pretrained(folder / "vae")
        kind = getattr(diffusers, config["_class_name"])
        written = kind.load_config(folder / "transformer")
        config |= {name: written[name] for name in shared}
        for file in (folder / "transformer").iterdir():
            file.unlink()
        with init_empty_weights():
            kind.from_config(config).save_config(folder / "transformer")
        return folder

    def add_lora(self, transformer: Any, rank: int) -> Any:
        """In the model's own dtype, as FSDP's mixed precision has it, and as if it had been trained for a while."""
        transformer.add_adapter(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=list(self.lora_targets)))
        for name, weight in transformer.named_parameters():
            if "lora_" in name and not weight.is_meta:
                weight.data = random_model.tensor(name, weight.shape, weight.device, weight.dtype)
        return transformer


def random_transformer(
    config: Mapping[str, Any], device: torch.device, dtype: torch.dtype, drawn_on: torch.device | None = None
) -> Any:
    with init_empty_weights():
        model = getattr(diffusers, config["_class_name"]).from_config(config)
    if device.type != "meta":
        weights = {}
        for name, weight in model.named_parameters():
            weights[name] = random_model.tensor(name, weight.shape, drawn_on or device, dtype).to(device)
        model.load_state_dict(weights, strict=False, assign=True)
    return torch.nn.Module.to(model, device, dtype).eval().requires_grad_(False)


def _sd3_vae() -> Any:
    return diffusers.AutoencoderKL(
        block_out_channels=(128, 256, 512, 512),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
        latent_channels=16,
        scaling_factor=1.5,
        shift_factor=0.06,
    )


_ATTENTION = random_model.LORA_TARGETS[:8]
QWEN_IMAGE = Model(
    "Qwen-Image",
    RandomQwenImage,
    {"_class_name": "QwenImageTransformer2DModel", **random_model.transformer_config(60, 24, 128, text_width=3584)},
    random_model.LORA_TARGETS,
    {"true_cfg_scale": 4.0, "negative_prompt": ""},
    (64, 6),
)
SD3 = Model(
    "SD3.5-Medium",
    RandomSd3,
    {
        "_class_name": "SD3Transformer2DModel",
        "num_layers": 24,
        "num_attention_heads": 24,
        "attention_head_dim": 64,
        "caption_projection_dim": 1536,
        "joint_attention_dim": 4096,
        "pooled_projection_dim": 2048,
        "dual_attention_layers": tuple(range(13)),
        "qk_norm": "rms_norm",
        "sample_size": 128,
        # A table that is cropped to the image. The published one, of 384, takes long to compute.
        "pos_embed_max_size": 96,
    },
    (*_ATTENTION, *(f"{mlp}.net.{name}" for mlp in ("ff", "ff_context") for name in ("0.proj", "2"))),
    {"guidance_scale": 4.5, "negative_prompt": ""},
    (333, 333),
)
LTX2 = Model(
    "LTX-2",
    RandomLtx2,
    {
        "_class_name": "LTX2VideoTransformer3DModel",
        "num_layers": 48,
        "num_attention_heads": 32,
        "attention_head_dim": 128,
        "audio_attention_head_dim": 64,
        "rope_type": "split",
        "perturbed_attn": True,
    },
    ("to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2"),
    {"guidance_scale": 3.0, "negative_prompt": "", "spatio_temporal_guidance_blocks": [1]}
    | {"num_frames": 9, "max_sequence_length": 128},
    (1024, 1024),
)
# Only counted, and never served.
WAN = Model(
    "Wan 2.1 1.3B",
    Wan,
    {
        "_class_name": "WanTransformer3DModel",
        "num_layers": 30,
        "num_attention_heads": 12,
        "attention_head_dim": 128,
        "ffn_dim": 8960,
    },
    ("to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2"),
    {"guidance_scale": 5.0, "negative_prompt": ""},
    (512, 512),
)
