"""Qwen-Image checkpoints of any shape with random weights, written by stock diffusers, for tests and benchmarks."""

import shutil
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLQwenImage, QwenImageTransformer2DModel

from flowtick.checkpoint import DEMO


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
    folder: Path, layers: int, heads: int, head_dim: int, vae_dim: int = 8, vae_blocks: int = 1, shard: str = "10GB"
) -> Path:
    """The tokenizer, text encoder and scheduler are the demo model's."""
    shutil.copytree(DEMO, folder, ignore=shutil.ignore_patterns("transformer", "vae", "flowtick.json"))
    text_width = QwenImageTransformer2DModel.load_config(DEMO / "transformer")["joint_attention_dim"]
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        transformer = QwenImageTransformer2DModel(**transformer_config(layers, heads, head_dim, text_width))
        vae = AutoencoderKLQwenImage(base_dim=vae_dim, num_res_blocks=vae_blocks)
        # Norms start as ones, which would hide one that is skipped or swapped.
        for name, weight in (*transformer.named_parameters(), *vae.named_parameters()):
            if name.endswith("gamma") or (weight.ndim == 1 and name.endswith("weight")):
                weight.uniform_(0.5, 1.5)
    transformer.save_pretrained(folder / "transformer", max_shard_size=shard)
    vae.save_pretrained(folder / "vae")
    return folder
