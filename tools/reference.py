"""docs/sampling.md as a plain loop over stock diffusers modules. It shares no code with the service.

Tests take it as the truth, and benchmarks as the baseline: a group is one batch, and its prompt is encoded once.
"""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import QwenImagePipeline
from diffusers.pipelines.qwenimage.pipeline_qwenimage import calculate_shift
from torch import Tensor


def load(folder: Path, dtype: torch.dtype = torch.float32) -> Any:
    pipeline = QwenImagePipeline.from_pretrained(folder, dtype=dtype)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def group_seeds(seed: int, outputs: int) -> list[int]:
    return [seed] + [int(np.random.SeedSequence([seed, i]).generate_state(1)[0]) for i in range(1, outputs)]


def velocity(pipeline: Any, x: Tensor, timestep: Tensor, embeds: Tensor, height: int, width: int) -> Tensor:
    model = pipeline.transformer
    return model(
        hidden_states=x.to(model.dtype),
        timestep=(timestep / 1000).expand(len(x)).to(model.device, model.dtype),
        encoder_hidden_states=embeds.expand(len(x), -1, -1),
        img_shapes=[[(1, height // 16, width // 16)]] * len(x),
        return_dict=False,
    )[0].float()


def decode(pipeline: Any, x: Tensor, height: int, width: int) -> np.ndarray:
    vae = pipeline.vae
    z = pipeline._unpack_latents(x, height, width, 8).to(vae.dtype)
    mean, std = (torch.tensor(vae.config[name]).view(1, -1, 1, 1, 1).to(z) for name in ("latents_mean", "latents_std"))
    images = pipeline.image_processor.postprocess(vae.decode(z * std + mean).sample[:, :, 0], output_type="np")
    return (images * 255).round().astype(np.uint8)


def sde_step(x: Tensor, v: Tensor, sigmas: Tensor, step: int, kind: str, level: float) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation."""
    sigma, after = sigmas[step], sigmas[step + 1]
    dt, clean = after - sigma, x - sigma * v
    if kind == "sde":
        s = level * (sigma / (1 - (sigmas[1] if sigma == 1 else sigma))).sqrt()
        return x + dt * (v + s**2 / (2 * sigma) * (x + (1 - sigma) * v)), s * (-dt).sqrt()
    if kind == "cps":
        std = after * math.sin(level * math.pi / 2)
        return clean * (1 - after) + (clean + v) * (after**2 - std**2).sqrt(), std
    return x + dt * (v + level**2 / 2 * (x - clean * (1 - sigma)) / sigma**2), level * (-dt).sqrt()


@torch.no_grad()
def rollout(
    pipeline: Any,
    prompt: str,
    *,
    seed: int,
    height: int,
    width: int,
    num_inference_steps: int,
    negative_prompt: str | None = None,
    num_outputs_per_prompt: int = 1,
    true_cfg_scale: float = 4.0,
    cfg_normalize: bool = True,
    noise_level: float = 0.7,
    sde_type: str = "sde",
    sde_window_size: int | None = None,
    sde_window_range: tuple[int, int] = (0, 5),
    sde_steps: Sequence[int] | None = None,
    share_initial_noise: bool = False,
    include_logprob_normalizer: bool = True,
) -> dict[str, Any]:
    """`before` and `after` are the states on each side of the window's steps: [B, W, T, 64]."""
    began = time.perf_counter()
    device, steps = pipeline.transformer.device, num_inference_steps
    texts = [prompt] + ([negative_prompt] if negative_prompt is not None and true_cfg_scale > 1 else [])
    embeds = [pipeline.encode_prompt(text, device=device, max_sequence_length=1024)[0] for text in texts]
    encoded = time.perf_counter()
    generators = [torch.Generator().manual_seed(one) for one in group_seeds(seed, num_outputs_per_prompt)]
    x = torch.cat([torch.randn(1, 1, 16, height // 8, width // 8, generator=one) for one in generators])
    x = pipeline._pack_latents(x, len(x), 16, height // 8, width // 8).to(device)
    x = x[:1].expand_as(x) if share_initial_noise else x
    window = list(sde_steps or range(steps - 1))
    if sde_window_size:
        low, high = sde_window_range
        starts = [int(torch.randint(low, high - sde_window_size + 1, (1,), generator=one)) for one in generators]
        window = list(range(starts[0], starts[0] + sde_window_size))
    config = pipeline.scheduler.config
    mu = calculate_shift(
        x.shape[1], config.base_image_seq_len, config.max_image_seq_len, config.base_shift, config.max_shift
    )
    pipeline.scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=mu)
    sigmas, timesteps = pipeline.scheduler.sigmas, pipeline.scheduler.timesteps
    kept: dict[str, list[Tensor]] = {"before": [], "after": [], "log_probs": []}
    for step in range(steps):
        v, *negative = (velocity(pipeline, x, timesteps[step], branch, height, width) for branch in embeds)
        if negative:
            mixed = negative[0] + true_cfg_scale * (v - negative[0])
            v = mixed * v.norm(dim=-1, keepdim=True) / mixed.norm(dim=-1, keepdim=True) if cfg_normalize else mixed
        noise = torch.cat([torch.randn(1, *x.shape[1:], generator=one) for one in generators])
        if step not in window:
            x = x + (sigmas[step + 1] - sigmas[step]) * v
            continue
        mean, std = sde_step(x, v, sigmas, step, sde_type, noise_level)
        after = mean + std * noise.to(device)
        log_prob = -((after - mean) ** 2)
        if sde_type != "cps":
            log_prob = log_prob / (2 * std**2) - include_logprob_normalizer * (std * math.sqrt(2 * math.pi)).log()
        for name, value in (("before", x), ("after", after), ("log_probs", log_prob.mean((1, 2)))):
            kept[name].append(value)
        x = after
    denoised = time.perf_counter()
    return {name: torch.stack(values, 1).cpu().numpy() for name, values in kept.items()} | {
        "window": window,
        "sigmas": sigmas.numpy(),
        "timesteps": timesteps[window].numpy(),
        "embeds": [branch.float().cpu().numpy() for branch in embeds],
        "pixels": decode(pipeline, x, height, width),
        "seconds": {"encode": encoded - began, "denoise": denoised - encoded, "decode": time.perf_counter() - denoised},
    }
