"""RL on the demo model: a LoRA learns that red goes left and blue goes right, with every rollout from the service.

pip install -e '.[train]' && python examples/train_flow_grpo.py --algorithm tree
"""

import argparse
import contextlib
import itertools
import math
import random
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from diffusers import QwenImageTransformer2DModel
from matplotlib.figure import Figure
from peft import LoraConfig, get_peft_model
from PIL import Image
from torch import Tensor

import flowtick
from flowtick import training
from flowtick.checkpoint import DEMO

SHAPES = ("circle", "square", "triangle")
# No prompt names a place. Training draws its seeds from above these.
HELD_OUT = list(
    enumerate(f"a {colour} {shape}" for _, shape, colour in itertools.product(range(4), SHAPES, ("red", "blue")))
)
ADAPTER = "sides"
RANK = 8
SAMPLING: dict[str, Any] = {"adapter": ADAPTER, "num_inference_steps": 10}


def reward(prompt: str, pixels: np.ndarray, metadata: object = None) -> np.ndarray:
    """From -1 to 1, which a shape gets at the middle of its colour's half, and no more beyond: [B] of [B, H, W, 3]."""
    background = np.median(pixels, (1, 2), keepdims=True)
    columns = (np.abs(pixels - background).max(-1) > 64).sum(1)
    rightwards = columns @ np.linspace(-2, 2, columns.shape[1]) / np.maximum(columns.sum(1), 1)
    return np.clip(-rightwards if "red" in prompt else rightwards, -1, 1)


class Algorithm(NamedTuple):
    rollout: dict[str, Any]
    learning_rate: float = 1e-3
    updates: int = 2
    group_size: int = 8
    kl_weight: float = 0.0
    clip: float = 1e-4
    # The arguments of `client.scout`, if it picks each group's seeds.
    scouting: dict[str, Any] | None = None
    # Whether the next batch is made during this one's update, and so by the policy before it.
    overlap: bool = False


# A shape's place is settled in the first two steps, and takes much noise to move.
EXPLORING: dict[str, Any] = {"noise_level": 1.2, "sde_steps": [0, 1]}
SHORT_TAIL: dict[str, Any] = {"tail_steps": 3, "solver": "dpm2"}
FIRST_STEP: dict[str, Any] = EXPLORING | {"sde_steps": [0]}
NOISELESS = {"noise_level": 0.0, "logprobs": False, "outputs": ["pixels", "latents", "prompt_embeds"]}
ALGORITHMS = {
    "flowgrpo": Algorithm(EXPLORING | {"share_initial_noise": True}, kl_weight=0.01),
    "mixgrpo": Algorithm(EXPLORING | SHORT_TAIL | {"share_initial_noise": True}),
    "tree": Algorithm(EXPLORING | {"sde_branches": [4, 2], "tail_steps": 3}),
    "fast": Algorithm(FIRST_STEP | SHORT_TAIL | {"share_initial_noise": True}),
    "scout": Algorithm(FIRST_STEP | SHORT_TAIL, scouting={"candidates": 16, "draft": {"tail_steps": 1}}),
    "nft": Algorithm(NOISELESS | {"solver": "dpm2"}, updates=1),
}


def draw_requests(rng: random.Random) -> list[dict[str, Any]]:
    prompts = [f"a {colour} {rng.choice(SHAPES)}" for colour in ("red", "blue")]
    return [{"prompt": prompt, "seed": rng.randrange(1000, 2**32)} for prompt in prompts]


def advantages_of(rewards: Tensor) -> Tensor:
    """From [groups, outputs], one for each output."""
    return ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 0.05)).flatten()


def new_policy(seed: int, dtype: torch.dtype) -> Any:
    base = QwenImageTransformer2DModel.from_pretrained(str(DEMO / "transformer"), dtype=dtype)
    lora = LoraConfig(r=RANK, lora_alpha=RANK, init_lora_weights="gaussian", target_modules="all-linear")
    torch.manual_seed(seed)
    return get_peft_model(base, lora)


class Trainer:
    def __init__(self, client: flowtick.Client, algorithm: Algorithm, seed: int) -> None:
        self.client = client
        self.algorithm = algorithm
        self.model = new_policy(seed, getattr(torch, client.capabilities().dtype))
        if client.capabilities().numerics.quantization:
            training.quantize(self.model)
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimiser = torch.optim.AdamW(weights, algorithm.learning_rate, fused=True)
        self.rng = random.Random(seed)
        self.version = training.push(client, self.model, ADAPTER)
        self.checked = False
        self.threads = ThreadPoolExecutor()
        self.next_groups: list[tuple[str, Future[flowtick.Result]]] = []

    def start_groups(self) -> list[tuple[str, Future[flowtick.Result]]]:
        """On the newest policy, whatever is pushed while they run."""
        return [
            (one["prompt"], self.threads.submit(self.roll_out, self.version, **one)) for one in draw_requests(self.rng)
        ]

    def roll_out(self, version: int, prompt: str, seed: int) -> flowtick.Result:
        algorithm = self.algorithm
        settings: dict[str, Any] = SAMPLING | algorithm.rollout | {"seed": seed, "adapter_version": version}
        if algorithm.scouting is None:
            return self.client.rollout(prompt, num_outputs_per_prompt=algorithm.group_size, **settings)
        settings |= algorithm.scouting | {"keep": algorithm.group_size}
        return self.client.scout(prompt, score=lambda drafts: reward(prompt, drafts.pixels), **settings)

    def iterate(self) -> tuple[float, float | None]:
        """Sample, update, and push. Returns the mean reward, and the drift if the batch is the policy's own."""
        groups = [(prompt, group.result()) for prompt, group in self.next_groups or self.start_groups()]
        if self.algorithm.overlap:
            self.next_groups = self.start_groups()
        rewards = torch.tensor(
            np.stack([reward(prompt, group.pixels) for prompt, group in groups]), dtype=torch.float32
        )
        advantages = advantages_of(rewards)
        is_nft = not self.algorithm.rollout.get("logprobs", True)
        batch = (training.collate_clean if is_nft else training.collate)(group for _, group in groups)
        on_policy = bool((batch.adapter_version == self.version).all())
        if not self.checked:  # later, a drift shows any mismatch at no cost
            training.check(self.client, self.model, batch)
            self.checked = True
        shuffled = batch[self.rng.sample(range(len(batch)), len(batch))]
        drifts = []
        for rows in shuffled.split(math.ceil(len(batch) / self.algorithm.updates)):
            self.optimiser.zero_grad()
            drifts.append((self.nft_backward if is_nft else self.grpo_backward)(rows, advantages))
            self.optimiser.step()
        self.version = training.push(self.client, self.model, ADAPTER)
        return float(rewards.mean()), drifts[0] if on_policy else None

    def grpo_backward(self, rows: training.Batch, advantages: Tensor) -> float:
        """Returns the largest |ratio − 1|."""
        step = training.step(self.model, rows)
        ratio = (step.log_prob - rows.log_probs).exp()
        # A move's advantage is the mean over the images that descend from it: one, unless the group is a tree.
        advantage = rows.leaves.float() @ advantages / rows.leaves.sum(1)
        loss = training.clipped_loss(ratio, advantage, self.algorithm.clip).mean()
        if self.algorithm.kl_weight:
            with torch.no_grad(), self.model.disable_adapter():
                reference = training.step(self.model, rows)
            loss = loss + self.algorithm.kl_weight * training.kl(step, reference).mean()
        loss.backward()
        return float((ratio.detach() - 1).abs().max())

    def nft_backward(self, rows: training.Batch, advantages: Tensor) -> None:
        """DiffusionNFT at its simplest: the old policy is this one. train_fsdp.py has the authors' recipe."""
        sigma = 0.5 + 0.5 * torch.rand(len(rows), 1, 1)
        noise = torch.randn_like(rows.latents)
        velocity = training.velocity(self.model, rows, latents=torch.lerp(rows.latents, noise, sigma), sigma=sigma)
        opposite = 2 * velocity.detach() - velocity
        errors = [(one - (noise - rows.latents)).square().mean((1, 2)) for one in (velocity, opposite)]
        good = advantages[rows.sample].clamp(-1, 1) / 2 + 0.5
        (good * errors[0] + (1 - good) * errors[1]).mean().backward()

    def close(self) -> None:
        self.threads.shutdown()
        self.client.unload_adapter(ADAPTER)


class Progress(NamedTuple):
    iteration: int
    held_out_reward: float
    pixels: np.ndarray


def evaluate(client: flowtick.Client, iteration: int, adapter: str = ADAPTER) -> Progress:
    requests = [{"prompt": prompt, "seed": seed, "adapter": adapter} for seed, prompt in HELD_OUT]
    results: list[Any] = [result for _, result in sorted(client.generate_many(requests, **SAMPLING))]
    rewards = [reward(prompt, result.pixels) for (_, prompt), result in zip(HELD_OUT, results, strict=True)]
    return Progress(iteration, float(np.mean(rewards)), np.concatenate([result.pixels for result in results]))


def train(
    client: flowtick.Client,
    iterations: int,
    out: Path,
    seed: int = 0,
    algorithm: str = "flowgrpo",
    overlap: bool = False,
) -> list[Progress]:
    """In the stack's dtype. Returns the held-out results from before, after, and every tenth iteration."""
    with contextlib.closing(Trainer(client, ALGORITHMS[algorithm]._replace(overlap=overlap), seed)) as trainer:
        curve = [evaluate(client, 0)]
        for iteration in range(1, iterations + 1):
            mean, drift = trainer.iterate()
            shown = "" if drift is None else f"  drift {drift:.2g}"
            print(f"iteration {iteration:3}  reward {mean:6.3f}{shown}", flush=True)
            if drift:
                raise SystemExit("the ratio is not 1 before the update: the trainer and the service disagree")
            if iteration % 10 == 0 or iteration == iterations:
                curve.append(evaluate(client, iteration))
    trainer.model.save_pretrained(out / "lora")
    save_figures(out, curve)
    rewards = f"{curve[0].held_out_reward:.3f} -> {curve[-1].held_out_reward:.3f}"
    print(f"held-out reward {rewards}; images and LoRA in {out}")
    return curve


def save_figures(out: Path, curve: list[Progress]) -> None:
    for name, pixels in (("before", curve[0].pixels), ("after", curve[-1].pixels)):
        rows = [np.hstack(list(pixels[start : start + 8])) for start in range(0, len(pixels), 8)]
        Image.fromarray(np.vstack(rows)).save(out / f"{name}.png")
    figure = Figure((6, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot([point.iteration for point in curve], [point.held_out_reward for point in curve], "o-")
    axes.set(xlabel="iteration", ylabel="held-out reward")
    figure.savefig(out / "reward.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a LoRA on the demo model.")
    parser.add_argument("--algorithm", choices=ALGORITHMS, default="flowgrpo")
    parser.add_argument("--overlap", action="store_true", help="make the next batch during each update")
    parser.add_argument("--iterations", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--quantization", help="of the stack, such as int8; the trainer follows its rollouts")
    parser.add_argument("--out", type=Path, default=Path("out/train"))
    flags = parser.parse_args()
    # The model is too small to gain from more threads.
    torch.set_num_threads(1)
    serving = flowtick.serve(device="cpu", threads=1, dtype=flags.dtype, quantization=flags.quantization)
    with serving as stack, flowtick.Client(stack.address) as connected:
        train(connected, flags.iterations, flags.out, flags.seed, flags.algorithm, flags.overlap)
