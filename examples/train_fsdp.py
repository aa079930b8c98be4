"""FlowGRPO with a LoRA on several ranks under FSDP2, for any model that flowtick serves. Copy it, and make it yours.

torchrun --standalone --nproc-per-node 2 examples/train_fsdp.py
torchrun --standalone --nproc-per-node 8 examples/train_fsdp.py --model Qwen/Qwen-Image --prompts prompts.jsonl \\
    --reward my_rewards:ocr --rollout '{"height": 512, "width": 512, "negative_prompt": " "}'

Run the same command again to resume.
"""

import argparse
import contextlib
import datetime
import json
import os
import pkgutil
import random
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diffusers
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from matplotlib.figure import Figure
from peft import LoraConfig, get_peft_model
from PIL import Image
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from tqdm import tqdm

import flowtick
from flowtick import training
from flowtick.batch import reader
from flowtick.checkpoint import DEMO

# The linear layers of the blocks' attention and MLPs.
TARGETS = re.compile(r"\.\d+\..*(attn|attention|mlp|ff|feed_forward)")
SAMPLING = {"num_inference_steps": 10, "adapter": "policy"}
EXPLORING = {"noise_level": 1.2, "sde_window_size": 2, "sde_window_range": [0, 2], "share_initial_noise": True}
# In --out: a checkpoint while it is being written.
DRAFT = ".checkpoint.draft"
DEMO_PROMPTS = [f"a {colour} {shape}" for shape in ("circle", "square", "triangle") for colour in ("red", "blue")]


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default="demo", help="a checkpoint's folder, or a Hugging Face name")
    add("--prompts", help="any file that `flowtick rollout --prompts` reads; its columns may give images to edit")
    add("--eval-prompts", help="(default: the training prompts, on seeds that training never draws)")
    add("--reward", default="train_flow_grpo:reward", help="module:function of (prompt, pixels, metadata)")
    add("--rollout", type=json.loads, default={}, help="more parameters for each rollout, as JSON")
    add("--eval-rollout", type=json.loads, default={}, help="those that are different in an evaluation")
    add("--patch", help="module:function that changes the transformer; a --server needs the same flag")
    add("--server", help="HOST:PORT of a stack on GPUs of its own (default: start one on the ranks' GPUs)")
    add("--dtype", default="bfloat16", help="of the stack that is started")
    add("--out", type=Path, default=Path("out/fsdp"))
    add("--init-method", default="env://", help="how the ranks find each other")
    for name, default, text in (
        ("iterations", 60, ""),
        ("groups", 2, "for each rank in an iteration"),
        ("group-size", 8, "outputs of one prompt"),
        ("groups-per-update", 1, "on each rank"),
        ("micro-batches", 1, "parts of each group, to save memory"),
        ("lora-rank", 16, ""),
        ("lr", 1e-3, ""),
        ("clip", 1e-4, ""),
        ("eval-every", 10, "iterations between evaluations, and between checkpoints"),
        ("eval-size", 24, "outputs in an evaluation"),
        ("seed", 0, ""),
    ):
        add(f"--{name}", type=type(default), default=default, help=f"{text} (default: {default})")
    return parser.parse_args()


class Trainer:
    def __init__(self, flags: argparse.Namespace, client: flowtick.Client) -> None:
        self.flags = flags
        self.client = client
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        sys.path.append(os.getcwd())
        self.reward = pkgutil.resolve_name(flags.reward)
        demo = [reader.Row("", {"prompt": prompt}) for prompt in DEMO_PROMPTS]
        self.rows = reader.read(flags.prompts)[0] if flags.prompts else demo
        self.eval_rows = reader.read(flags.eval_prompts)[0] if flags.eval_prompts else self.rows
        served = client.capabilities()
        names = ["transformer", "transformer_2"] if "boundary_ratio" in served.parameters else ["transformer"]
        torch.manual_seed(flags.seed)  # so that every rank makes the same LoRA
        self.model: Any = torch.nn.ModuleDict({name: self.load(name, getattr(torch, served.dtype)) for name in names})
        self.optimiser = torch.optim.AdamW([one for one in self.model.parameters() if one.requires_grad], flags.lr)
        self.scaler = torch.amp.GradScaler(self.device, enabled=served.dtype == "float16")

    def load(self, name: str, dtype: torch.dtype) -> Any:
        source = str(DEMO) if self.flags.model == "demo" else self.flags.model
        base = diffusers.AutoModel.from_pretrained(source, subfolder=name, dtype=dtype)
        if self.flags.patch:
            pkgutil.resolve_name(self.flags.patch)(base)
        base.enable_gradient_checkpointing()
        linears = [key for key, layer in base.named_modules() if isinstance(layer, torch.nn.Linear)]
        rank = self.flags.lora_rank
        lora = LoraConfig(r=rank, lora_alpha=rank, target_modules=list(filter(TARGETS.search, linears)))
        model = get_peft_model(base, lora)  # whose own weights are in fp32
        precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
        for blocks in base.children():
            for block in blocks if isinstance(blocks, torch.nn.ModuleList) else ():
                fully_shard(block, mp_policy=precision)
        return fully_shard(model, mp_policy=precision)

    def scored(self, rows: list[Any], seeds: Any, **parameters: Any) -> list[tuple[flowtick.Result, torch.Tensor]]:
        """Each row's rollout and rewards. The first groups are scored while the last are still running."""
        requests = [row.parameters | {"seed": seed} for row, seed in zip(rows, seeds, strict=True)]
        done = {}
        for index, result in self.client.rollout_many(requests, **SAMPLING | self.flags.rollout | parameters):
            if isinstance(result, flowtick.Error):
                raise result
            rewards = self.reward(rows[index].parameters.get("prompt"), result.pixels, rows[index].metadata)
            rewards = torch.as_tensor(rewards, dtype=torch.float32, device="cpu")
            if rewards.shape != (len(result.seeds),) or not rewards.isfinite().all():
                raise ValueError(f"--reward must return a finite number for each output, not {rewards}")
            done[index] = result, rewards
        return [done[index] for index in range(len(rows))]

    def iterate(self, iteration: int) -> dict[str, float]:
        flags = self.flags
        rng = random.Random(f"{flags.seed} {iteration} {dist.get_rank()}")  # so a resumed run draws the same
        seeds = [rng.randrange(flags.eval_size, 2**32) for _ in range(flags.groups)]
        exploring = EXPLORING | flags.rollout | {"num_outputs_per_prompt": flags.group_size}
        groups = self.scored(rng.choices(self.rows, k=flags.groups), seeds, **exploring)
        drift = 0.0
        with self.gpus_for_training():
            training.check(self.client, self.model, groups[0][0])
            for number, (result, rewards) in enumerate(groups, 1):
                advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
                batch = training.collate(result)
                # Every rank must call the model equally often, whatever its rows.
                for indices in torch.arange(len(batch)).tensor_split(flags.micro_batches):
                    part = batch[indices].to(self.device)
                    ratio = (training.log_prob(self.model, part) - part.log_probs).exp()
                    advantage = advantages.to(self.device)[part.sample]
                    gain = torch.minimum(advantage * ratio, advantage * ratio.clamp(1 - flags.clip, 1 + flags.clip))
                    self.scaler.scale(-gain.sum() / len(batch) / flags.groups_per_update).backward()
                    if number <= flags.groups_per_update:  # before the first update, the ratio is exactly 1
                        drift = max(drift, float((ratio.detach() - 1).abs().nan_to_num(torch.inf).max()))
                if number % flags.groups_per_update == 0 or number == len(groups):
                    self.scaler.unscale_(self.optimiser)
                    torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
                    self.scaler.step(self.optimiser)
                    self.scaler.update()
                    self.optimiser.zero_grad()
            training.push(self.client, self.model)
        rewards = torch.cat(gathered(torch.cat([rewards for _, rewards in groups])))
        return {"reward": float(rewards.mean()), "drift": max(gathered(drift))}

    @contextlib.contextmanager
    def gpus_for_training(self) -> Iterator[None]:
        """A stack that shares the GPUs sleeps during the update."""
        sleeps = not self.flags.server and dist.get_rank() == 0
        dist.barrier()
        if sleeps:
            self.client.sleep()
        dist.barrier()
        yield
        torch.cuda.empty_cache()
        dist.barrier()
        if sleeps:
            self.client.wake()
        dist.barrier()

    def evaluate(self, iteration: int) -> float:
        seeds = range(dist.get_rank(), self.flags.eval_size, dist.get_world_size())
        rows = [self.eval_rows[seed % len(self.eval_rows)] for seed in seeds]
        noiseless = {
            "noise_level": 0,
            "logprobs": False,
            "outputs": ["pixels"],
            "sde_branches": None,
            "tail_steps": None,
        }
        done = self.scored(rows, seeds, **noiseless | self.flags.eval_rollout)
        for seed, (result, _) in zip(seeds, done, strict=True):
            first_frame = result.pixels.reshape(-1, *result.pixels.shape[-3:])[0]
            Image.fromarray(first_frame).save(self.flags.out / "eval" / f"{iteration:05}-{seed}.png")
        return sum(gathered(sum(float(rewards.mean()) for _, rewards in done))) / self.flags.eval_size

    def checkpoint(self, folder: Path, load: bool = False) -> None:
        options = StateDictOptions(ignore_frozen_params=True, strict=False)
        weights, moments = get_state_dict(self.model, self.optimiser, options=options)
        state: dict[str, Any] = {"weights": weights, "moments": moments, "scaler": self.scaler.state_dict()}
        (dcp.load if load else dcp.save)(state, checkpoint_id=folder)
        if load:
            self.scaler.load_state_dict(state["scaler"])
            set_state_dict(
                self.model, self.optimiser, model_state_dict=weights, optim_state_dict=moments, options=options
            )

    def export(self) -> None:
        for name, model in self.model.items():
            lora = {key: one.full_tensor().cpu() for key, one in model.state_dict().items() if "lora_" in key}
            folder = self.flags.out / name.replace("transformer", "lora")
            model.save_pretrained(folder, state_dict=lora, is_main_process=dist.get_rank() == 0)


def gathered(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def write_log(out: Path, log: dict[str, Any]) -> None:
    (out / "log.json.new").write_text(json.dumps(log, indent=1))
    (out / "log.json.new").replace(out / "log.json")


def open_log(flags: argparse.Namespace) -> dict[str, Any]:
    """That of the run in --out, or a new one. It refuses a folder in which it would replace what it did not write."""
    free = ("iterations", "out", "server", "init_method", "eval_every")
    settings = {name: value for name, value in vars(flags).items() if name not in free and (value or name != "patch")}
    log: dict[str, Any] = {"settings": settings | {"ranks": dist.get_world_size()}, "train": [], "eval": []}
    to_write = ["eval", "lora", "lora_2", "reward.png"]
    if (flags.out / "log.json").exists():
        saved = json.loads((flags.out / "log.json").read_text())
        if saved.get("train") != [] and saved.get("settings") != log["settings"]:
            problem = f"{flags.out} holds a run with other settings, {saved.get('settings')}"
            raise SystemExit(f"{problem}; give another --out")
        log = saved | {"settings": log["settings"]}
        to_write = []
    for iteration in range(len(log["train"]) + 1, flags.iterations + 1):
        if is_saved(iteration, flags):
            to_write.append(f"checkpoint-{iteration}")
    for name in to_write:
        if (flags.out / name).exists():
            raise SystemExit(f"this run would replace {flags.out / name}; move it away, or give another --out")
    return log


def is_saved(iteration: int, flags: argparse.Namespace) -> bool:
    return iteration % flags.eval_every == 0 or iteration == flags.iterations


def record(out: Path, log: dict[str, Any], previous: int) -> None:
    """The log names the checkpoint to resume from, so only once it is written is the previous one deleted."""
    write_log(out, log)
    (out / DRAFT).rename(out / f"checkpoint-{len(log['train'])}")
    if previous:
        shutil.rmtree(out / f"checkpoint-{previous}", ignore_errors=True)
    figure = Figure((6, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(log["train"]) + 1), [one["reward"] for one in log["train"]], alpha=0.5, label="training")
    axes.plot(*zip(*log["eval"], strict=True), "o-", label="evaluation")
    axes.set(xlabel="iteration", ylabel="reward")
    axes.legend(frameon=False)
    figure.savefig(out / "reward.png")


def train(trainer: Trainer, flags: argparse.Namespace) -> None:
    log = open_log(flags)
    saved = len(log["train"])
    newest = flags.out / f"checkpoint-{saved}"
    dist.barrier()
    if dist.get_rank() == 0:
        flags.out.mkdir(parents=True, exist_ok=True)
        write_log(flags.out, log)  # which makes the folder this run's
        (flags.out / "eval").mkdir(exist_ok=True)
        if saved and not newest.exists():  # the run was stopped in the middle of `record`
            (flags.out / DRAFT).rename(newest)
    dist.barrier()
    if saved:
        trainer.checkpoint(newest, load=True)
    training.push(trainer.client, trainer.model)
    log["eval"] = log["eval"] or [[0, trainer.evaluate(0)]]
    bar = tqdm(
        range(saved + 1, flags.iterations + 1), initial=saved, total=flags.iterations, disable=dist.get_rank() > 0
    )
    for iteration in bar:
        log["train"].append(trainer.iterate(iteration))
        if log["train"][-1]["drift"]:
            raise SystemExit(f"the stack and the trainer hold different weights: {log['train'][-1]}")
        if is_saved(iteration, flags):
            log["eval"].append([iteration, trainer.evaluate(iteration)])
            trainer.checkpoint(flags.out / DRAFT)
            trainer.export()
            if dist.get_rank() == 0:
                record(flags.out, log, saved)
            saved = iteration
        bar.set_postfix(log["train"][-1], evaluation=log["eval"][-1][1])


if __name__ == "__main__":
    flags = parse_flags()
    gpus = int(os.environ["LOCAL_WORLD_SIZE"]) if torch.cuda.is_available() else 0
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    place: dict[str, Any] = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    dist.init_process_group("nccl" if gpus else "gloo", flags.init_method, datetime.timedelta(hours=2), **place)
    with contextlib.ExitStack() as opened:
        address = flags.server
        if not address and dist.get_rank() == 0:
            stack = flowtick.serve(flags.model, dtype=flags.dtype, patch=flags.patch, denoisers=gpus or 1)
            address = opened.enter_context(stack).address
        train(Trainer(flags, opened.enter_context(flowtick.Client(gathered(address)[0]))), flags)
    dist.destroy_process_group()
