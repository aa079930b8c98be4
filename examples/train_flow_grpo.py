"""FlowGRPO on the demo model: train a LoRA to draw brighter pictures, with every rollout from the service.

pip install -e '.[train]' && python examples/train_flow_grpo.py
"""

import argparse
import itertools
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import QwenImageTransformer2DModel
from matplotlib.figure import Figure
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from PIL import Image

import flowtick
from flowtick import training
from flowtick.checkpoint import DEMO

PROMPTS = [
    f"a {colour} {shape} {place}"
    for colour, shape, place in itertools.product(
        ("red", "green", "blue", "yellow", "purple", "white"),
        ("circle", "square", "triangle"),
        ("on the left", "on the right", "at the top", "at the bottom", "in the centre"),
    )
]
# Training draws its seeds from above these.
HELD_OUT = list(enumerate(random.Random(0).sample(PROMPTS, 32)))
ADAPTER, RANK, LEARNING_RATE, CLIP, GROUPS, GROUP_SIZE = "brighter", 8, 3e-4, 1e-4, 2, 8
SAMPLING: dict[str, Any] = {"adapter": ADAPTER, "negative_prompt": "", "true_cfg_scale": 4.0, "num_inference_steps": 10}
EXPLORING: dict[str, Any] = {"noise_level": 0.7, "sde_window_size": 2, "sde_window_range": (0, 3)}


def reward(pixels: np.ndarray) -> np.ndarray:
    """Brightness, from 0 to 1: [B] from [B, H, W, 3]."""
    return pixels.mean((1, 2, 3)) / 255


def draw_held_out(client: flowtick.Client) -> np.ndarray:
    return np.concatenate([client.generate(prompt, seed=seed, **SAMPLING).pixels for seed, prompt in HELD_OUT])


def iterate(client: flowtick.Client, model: Any, optimiser: Any, rng: random.Random) -> tuple[float, float]:
    """Sample, update, and push the new LoRA. Returns the mean reward, and the drift before the update."""
    requests = [{"prompt": prompt, "seed": rng.randrange(1000, 2**32)} for prompt in rng.sample(PROMPTS, GROUPS)]
    finished = client.rollout_many(requests, num_outputs_per_prompt=GROUP_SIZE, **SAMPLING, **EXPLORING)
    groups: list[Any] = [group for _, group in sorted(finished)]
    batch = training.collate(groups)
    if (drift := training.drift(model, batch)) > 1e-5:
        raise SystemExit(f"the ratio is {drift:.1e} from 1 before the update: the trainer and the service disagree")

    rewards = torch.tensor(np.stack([reward(group.pixels) for group in groups]), dtype=torch.float32)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)).flatten()
    for part in batch[rng.sample(range(len(batch)), len(batch))].split(len(batch) // 2):
        ratio, advantage = (training.log_prob(model, part) - part.log_probs).exp(), advantages[part.sample]
        loss = -torch.minimum(advantage * ratio, advantage * ratio.clamp(1 - CLIP, 1 + CLIP)).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    client.load_adapter(ADAPTER, get_peft_model_state_dict(model))
    return float(rewards.mean()), drift


def train(client: flowtick.Client, iterations: int, out: Path, seed: int = 0) -> None:
    torch.manual_seed(seed)
    # With alpha equal to the rank, load_adapter needs nothing but the tensors.
    lora = LoraConfig(r=RANK, lora_alpha=RANK, init_lora_weights="gaussian", target_modules="all-linear")
    model = get_peft_model(QwenImageTransformer2DModel.from_pretrained(DEMO / "transformer"), lora)
    optimiser = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], LEARNING_RATE)
    rng, curve = random.Random(seed), []

    client.load_adapter(ADAPTER, get_peft_model_state_dict(model))
    try:
        before = draw_held_out(client)
        for iteration in range(iterations):
            mean, drift = iterate(client, model, optimiser, rng)
            curve.append(mean)
            print(f"iteration {iteration + 1:3}  reward {mean:.3f}  drift {drift:.1e}", flush=True)
        after = draw_held_out(client)
    finally:
        client.unload_adapter(ADAPTER)

    model.save_pretrained(out / "lora")
    save_figures(out, curve, before, after)
    print(f"held-out reward {reward(before).mean():.3f} -> {reward(after).mean():.3f}; pictures and LoRA in {out}")


def save_figures(out: Path, curve: list[float], before: np.ndarray, after: np.ndarray) -> None:
    for name, pixels in (("before", before), ("after", after)):
        rows = [np.hstack(list(pixels[start : start + 8])) for start in range(0, len(pixels), 8)]
        Image.fromarray(np.vstack(rows)).save(out / f"{name}.png")
    figure = Figure((6, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(len(curve)), curve, label="training rollouts")
    axes.plot([0, len(curve)], [reward(before).mean(), reward(after).mean()], "o", label="held-out seeds")
    axes.set(xlabel="iterations done", ylabel="reward (brightness)")
    axes.legend()
    figure.savefig(out / "reward.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a LoRA on the demo model with FlowGRPO.")
    parser.add_argument("--iterations", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out/train"))
    flags = parser.parse_args()
    # The model is too small to gain from more threads.
    torch.set_num_threads(1)
    with flowtick.serve(device="cpu", threads=1) as stack, flowtick.Client(stack.address) as connected:
        train(connected, flags.iterations, flags.out, flags.seed)
