"""Qwen-Image checkpoints of any shape with random weights, written by stock diffusers, for tests and benchmarks."""

import shutil
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLQwenImage, QwenImageTransformer2DModel

from flowtick.checkpoint import DEMO

# The layers of a block that FlowGRPO's trainers adapt.
LORA_TARGETS = (
    *(f"attn.{name}" for name in ("to_q", "to_k", "to_v", "to_out.0")),
    *(f"attn.{name}" for name in ("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")),
    *(f"{stream}_mlp.net.{name}" for stream in ("img", "txt") for name in ("0.proj", "2")),
)


def transformer_config(layers: int, heads: int, head_dim: int, text_width: int) -> dict[str, Any]:
    side = head_dim * 7 // 32 * 2
    return {
        "num_layers": layers,
        "num_attention_heads": heads,
        "attention_head_dim": head_dim,
        "axes_dims_rope": (head_dim - 2 * side, side, side),
        "joint_attention_dim": text_width,
        "in_channels": 64,
    }


def write(
    folder: Path,
    layers: int,
    heads: int,
    head_dim: int,
    vae_dim: int = 8,
    vae_blocks: int = 1,
    shard: str = "10GB",
    transformer_weights: bool = True,
) -> Path:
    """The tokenizer, text encoder and scheduler are the demo model's."""
    shutil.copytree(DEMO, folder, ignore=shutil.ignore_patterns("transformer", "vae", "flowtick.json"))
    text_width = QwenImageTransformer2DModel.load_config(DEMO / "transformer")["joint_attention_dim"]
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        with torch.device("cpu" if transformer_weights else "meta"):
            transformer = QwenImageTransformer2DModel(**transformer_config(layers, heads, head_dim, text_width))
        vae = AutoencoderKLQwenImage(base_dim=vae_dim, num_res_blocks=vae_blocks)
        # Norms start as ones, which would hide one that is skipped or swapped.
        for name, weight in (*transformer.named_parameters(), *vae.named_parameters()):
            if name.endswith("gamma") or (weight.ndim == 1 and name.endswith("weight")):
                weight.uniform_(0.5, 1.5)
    if transformer_weights:
        transformer.save_pretrained(folder / "transformer", max_shard_size=shard)
    else:
        transformer.save_config(folder / "transformer")
    vae.save_pretrained(folder / "vae")
    return folder


def tensor(name: str, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """One of a transformer's tensors, made on the device: the same for a name in every process."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    is_norm = len(shape) == 1 and name.endswith("weight")
    return torch.empty(shape, device=device, dtype=dtype).normal_(is_norm, 0.5 / shape[-1] ** 0.5, generator=generator)


def lora(config: Mapping[str, Any], rank: int, seed: int) -> dict[str, torch.Tensor]:
    """A LoRA on `LORA_TARGETS` under peft's names, whose alpha is its rank."""
    width = config["num_attention_heads"] * config["attention_head_dim"]
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for block in range(config["num_layers"]):
        for target in LORA_TARGETS:
            inputs = 4 * width if target.endswith("net.2") else width
            outputs = 4 * width if target.endswith("net.0.proj") else width
            module = f"transformer_blocks.{block}.{target}"
            weights[f"{module}.lora_A.weight"] = torch.randn(rank, inputs, generator=generator) / inputs**0.5
            weights[f"{module}.lora_B.weight"] = torch.randn(outputs, rank, generator=generator) * 0.2 / rank**0.5
    return weights
