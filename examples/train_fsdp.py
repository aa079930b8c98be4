"""RL with a LoRA on several ranks under FSDP2, for any model that flowtick serves. Copy it, and make it yours.

torchrun --standalone --nproc-per-node 2 examples/train_fsdp.py
torchrun --standalone --nproc-per-node 8 examples/train_fsdp.py --recipe flow_grpo --prompts train.txt \\
    --model stabilityai/stable-diffusion-3.5-medium --reward flowtick.training.rewards:pickscore

SIGTERM saves and exits. Run the same command again to resume. docs/flow_grpo.md explains the rest.
"""

import argparse
import contextlib
import copy
import datetime
import hashlib
import json
import math
import os
import pkgutil
import random
import re
import signal
import statistics
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diffusers
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from matplotlib.figure import Figure
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from torch import Tensor
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from tqdm import tqdm

import flowtick
from flowtick import training
from flowtick.batch import reader
from flowtick.checkpoint import DEMO
from flowtick.errors import invalid
from flowtick.protocol.parameters import conditioning_names
from flowtick.training import ranks

Metrics = dict[str, float]

# Each flag's type, its default without --recipe, and its meaning.
FLAGS: dict[str, tuple[Any, Any, str]] = {
    "model": (str, "demo", "a checkpoint's folder, or a Hugging Face name"),
    "prompts": (str, None, "any file that `flowtick rollout --prompts` reads; its columns may give images to edit"),
    "eval_prompts": (str, None, "by default the training prompts, on seeds that training never draws"),
    "reward": (str, "train_flow_grpo:reward", "module:function of (prompt, pixels, metadata)"),
    "rollout": (json.loads, {}, "more parameters for each rollout, as JSON"),
    "eval_rollout": (json.loads, {}, "those that are different in an evaluation"),
    "server": (str, None, "HOST:PORT of a stack on GPUs of its own; by default each node starts one"),
    "dtype": (str, "bfloat16", "of the stacks that are started"),
    "quantization": (str, None, "int8, on both sides; a --server needs the same flag"),
    "patch": (str, None, "module:function that changes the transformer; a --server needs the same flag"),
    "out": (Path, Path("out/fsdp"), "on a file system that all nodes share"),
    "iterations": (int, 60, "rounds of rollouts and updates"),
    "group_size": (int, 8, "outputs of one prompt"),
    "groups": (int, 2, "prompts in an iteration, for each rank"),
    "total_groups": (int, None, "the same for all ranks together"),
    "groups_per_update": (int, 1, "on each rank"),
    "updates": (int, None, "in an iteration, in place of --groups-per-update"),
    "shuffle": (bool, False, "give each update a share of every group, and not whole groups"),
    "micro_batches": (int, 1, "parts of each group, to save memory"),
    "batch_size": (int, None, "the most rows in a micro-batch; a row is one step of one output"),
    "lora_rank": (int, 16, ""),
    "lora_alpha": (float, None, "by default the rank, and twice that in a recipe"),
    "lora_layers": (str, r"\.\d+\..*(attn|attention|mlp|ff|feed_forward)", "a regex for the linear layers' names"),
    "init_lora": (str, None, "a LoRA in peft's format to start from; it has its own rank, alpha and layers"),
    "lr": (float, 1e-3, ""),
    "weight_decay": (float, 1e-2, ""),
    "clip": (float, 1e-4, "of the ratio"),
    "advantage_clip": (float, 5.0, ""),
    "global_std": (bool, False, "divide advantages by the std of all rewards, and not of their group's"),
    "kl": (float, 0.0, "the weight of the KL term, as the authors' train.beta"),
    "ema": (float, 0.0, "the decay of the average that is evaluated and saved; 0 is none"),
    "ema_every": (int, 1, "updates between the average's steps"),
    "nft_beta": (float, 1.0, "DiffusionNFT's beta"),
    "eval_every": (int, 10, "iterations between evaluations"),
    "eval_size": (int, 24, "outputs in an evaluation; in a recipe, one for each of --eval-prompts"),
    "save_every": (int, None, "iterations between checkpoints; by default --eval-every"),
    "keep_checkpoints": (int, 3, ""),
    "attempts": (int, 3, "at a rollout and its reward, before their group is left out"),
    "reward_threads": (int, 1, "calls of the reward at once, on each rank"),
    "report_to": (lambda names: names.split(","), [], "tensorboard, wandb, or both with a comma"),
    "seed": (int, 0, ""),
    "init_method": (str, "env://", "how the ranks find each other"),
}
DEFAULTS: dict[str, Any] = {name: default for name, (_, default, _) in FLAGS.items()} | {"recipe": None}
ATTENTION = r"\.\d+\.\w*(attn|attention)\d?\."
AUTHORS = {
    "iterations": 100_000,
    "group_size": 24,
    "groups": None,
    "total_groups": 48,
    "groups_per_update": None,
    "updates": 2,
    "batch_size": 9,
    "lora_rank": 32,
    "lora_layers": ATTENTION,
    "lr": 3e-4,
    "weight_decay": 1e-4,
    "global_std": True,
    "ema": 0.9,
    "ema_every": 8,
    "eval_every": 60,
    "seed": 42,
}
# flow_grpo's pickscore_sd3 and pickscore_sd3_fast_nocfg, and DiffusionNFT's sd3_pickscore.
RECIPES: dict[str, dict[str, Any]] = {
    "flow_grpo": AUTHORS | {"shuffle": True, "kl": 0.01},
    "flow_grpo_fast": AUTHORS | {"group_size": 18, "total_groups": 64, "clip": 1e-5},
    "nft": AUTHORS | {"shuffle": True, "updates": 1, "kl": 1e-4, "ema_every": 1, "eval_every": 10, "save_every": 30},
}
EXPLORING: dict[str | None, dict[str, Any]] = {
    None: {"noise_level": 1.2, "sde_window_size": 2, "sde_window_range": [0, 2], "share_initial_noise": True},
    "flow_grpo": {"noise_level": 0.7},
    "flow_grpo_fast": {"noise_level": 0.8, "sde_type": "cps", "sde_window_size": 3, "sde_window_range": [0, 5]},
    # NFT trains on finished images. The first step comes too, to measure the drift.
    "nft": {"noise_level": 0, "logprobs": False, "solver": "dpm2", "sde_steps": [0]},
}
# The authors' settings for their own model. Other families keep their defaults.
SD3 = {"height": 512, "width": 512, "max_sequence_length": 128}
SD3_GUIDANCE = {"flow_grpo": 4.5, "flow_grpo_fast": 1.0, "nft": 1.0}
# A parameter in --rollout takes the place of these.
REPLACES = {
    "sde_steps": ["sde_window_size", "sde_window_range"],
    "sde_branches": ["share_initial_noise"],
    "sigmas": ["num_inference_steps"],
}
NOT_IN_EVALUATION = ["sde_steps", *REPLACES["sde_steps"], "sde_branches", "share_initial_noise", "tail_steps"]
# A resumed run may have other values of these.
FREE = {"iterations", "out", "server", "init_method", "eval_every", "save_every", "keep_checkpoints", "report_to", "lr"}
FREE |= {"groups", "total_groups", "groups_per_update", "updates", "micro_batches", "batch_size"}
FREE |= {"attempts", "reward_threads"}
DEMO_PROMPTS = [f"a {colour} {shape}" for shape in ("circle", "square", "triangle") for colour in ("red", "blue")]
MOST_FLAT_ITERATIONS = 10
TRAINED_ONLY = StateDictOptions(ignore_frozen_params=True, strict=False)


def parse_flags(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--recipe", choices=RECIPES, help="the authors' settings and loss; any flag overrides them")
    for name, (kind, default, meaning) in FLAGS.items():
        form: dict[str, Any] = {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": kind}
        described = f"{meaning} (default: {default})" if default else meaning
        parser.add_argument(as_flag(name), default=argparse.SUPPRESS, help=described, **form)
    given = vars(parser.parse_args(words))
    if problem := next(problems_with(given), None):
        parser.error(problem)
    flags = argparse.Namespace(**DEFAULTS | RECIPES.get(given["recipe"], {}) | given)
    for name, other in (("total_groups", "groups"), ("updates", "groups_per_update")):
        if name in given:
            setattr(flags, other, None)
    if flags.recipe and flags.eval_prompts and "eval_size" not in given:
        flags.eval_size = None
    if flags.recipe and "dtype" not in given and is_sd3(flags):
        flags.dtype = "float16"
    return flags


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def problems_with(given: dict[str, Any]) -> Iterator[str]:
    for name, value in given.items():
        least = {"seed": 0, "iterations": 0, "group_size": 2}.get(name, 1 if type(value) is int else 0)
        if type(value) in (int, float) and not value >= least:
            yield f"{as_flag(name)} must be at least {least}"
        if name in ("advantage_clip", "nft_beta", "lora_alpha") and not value:
            yield f"{as_flag(name)} must be above 0"
        if name.endswith("rollout") and not isinstance(value, dict):
            yield f"{as_flag(name)} must be a JSON object, such as '{{\"height\": 512}}'"
        elif name.endswith("rollout"):
            for key in value.keys() & {"adapter", "adapter_version", "seed", "seeds", "num_outputs_per_prompt"}:
                yield f"{as_flag(name)} has {key}, which the script sets; use --init-lora, --seed or --group-size"
    if given.get("ema", 0) >= 1:
        yield "--ema must be under 1"
    clashes = [("groups", "total_groups"), ("groups_per_update", "updates")]
    clashes += [("init_lora", name) for name in ("lora_rank", "lora_alpha", "lora_layers")]
    for one, other in clashes:
        if one in given and other in given:
            yield f"give {as_flag(one)} or {as_flag(other)}, and not both"
    unused = "clip" if given["recipe"] == "nft" else "nft_beta"
    if unused in given:
        yield f"{as_flag(unused)} has no part in this recipe's loss; leave it out"


def source(flags: argparse.Namespace) -> str:
    return str(DEMO) if flags.model == "demo" else flags.model


def is_sd3(flags: argparse.Namespace) -> bool:
    config = diffusers.SD3Transformer2DModel.load_config(source(flags), subfolder="transformer")
    return config["_class_name"] == "SD3Transformer2DModel"


def overridden(parameters: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    replaced = {name for key, value in given.items() if value is not None for name in REPLACES.get(key, ())}
    return {name: value for name, value in parameters.items() if name not in replaced} | given


def rollout_parameters(flags: argparse.Namespace, served: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """For training, and for evaluation."""
    for_reward = ["pixels", "audio"] if served.HasField("audio") else ["pixels"]
    own = {"num_inference_steps": 10} | EXPLORING[flags.recipe]
    if flags.recipe and is_sd3(flags):
        own |= SD3 | {"guidance_scale": SD3_GUIDANCE[flags.recipe]}
    if flags.recipe == "nft":
        own["outputs"] = [*for_reward, "latents", "all_latents", *conditioning_names(served)]
        # Only a guided rollout has a negative prompt's tensors.
        warnings.filterwarnings("ignore", "outputs names", flowtick.RequestWarning)
    exploring = overridden(own, flags.rollout)
    evaluating = {name: value for name, value in exploring.items() if name not in NOT_IN_EVALUATION}
    evaluating |= {"noise_level": 0, "logprobs": False, "outputs": for_reward}
    if flags.recipe:
        evaluating |= {"num_inference_steps": 40, "sigmas": None, "solver": flags.rollout.get("solver")}
    return exploring | {"num_outputs_per_prompt": flags.group_size}, overridden(evaluating, flags.eval_rollout)


def with_lora(base: Any, name: str, flags: argparse.Namespace) -> Any:
    """The LoRA's own weights are in fp32."""
    if flags.init_lora:
        # A second transformer's is beside it, as lora_2 is beside lora.
        folder = f"{Path(flags.init_lora).resolve()}{name.removeprefix('transformer')}"
        return PeftModel.from_pretrained(base, folder, is_trainable=True)
    linears = [key for key, layer in base.named_modules() if isinstance(layer, torch.nn.Linear)]
    targets = [key for key in linears if re.search(flags.lora_layers, key)]
    if flags.lora_layers == ATTENTION and isinstance(base, diffusers.SD3Transformer2DModel):
        # The authors leave out SD3.5's second attention.
        targets = [key for key in targets if ".attn2." not in key]
    if not targets:
        raise invalid("--lora-layers", f"matches no linear layer; they have names such as {linears[len(linears) // 2]}")
    alpha = flags.lora_alpha or flags.lora_rank * (2 if flags.recipe else 1)
    start = "gaussian" if flags.recipe else True
    lora = LoraConfig(r=flags.lora_rank, lora_alpha=alpha, init_lora_weights=start, target_modules=targets)
    return get_peft_model(base, lora)


def load_model(name: str, dtype: torch.dtype, flags: argparse.Namespace) -> Any:
    base = diffusers.AutoModel.from_pretrained(source(flags), subfolder=name, dtype=dtype)
    if flags.patch:
        pkgutil.resolve_name(flags.patch)(base)
    base.enable_gradient_checkpointing()
    model = with_lora(base, name, flags)
    if flags.quantization:
        training.quantize(model)
    if not dist.is_initialized():
        return model.to("cuda" if torch.cuda.is_available() else "cpu")
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    for blocks in base.children():
        for block in blocks if isinstance(blocks, torch.nn.ModuleList) else ():
            fully_shard(block, mp_policy=precision)
    return fully_shard(model, mp_policy=precision)


class Trainer:
    def __init__(self, flags: argparse.Namespace, client: flowtick.Client, adapter: str) -> None:
        self.flags = flags
        self.client = client
        self.adapter = adapter
        self.stop = training.StopSignal()
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.reward = pkgutil.resolve_name(flags.reward)
        demo = [reader.Row("", {"prompt": prompt}) for prompt in DEMO_PROMPTS]
        self.rows = reader.read(flags.prompts)[0] if flags.prompts else demo
        self.eval_rows = reader.read(flags.eval_prompts)[0] if flags.eval_prompts else self.rows
        self.eval_size = flags.eval_size or len(self.eval_rows)
        self.total_groups = flags.groups * ranks.count() if flags.groups else flags.total_groups
        served = client.capabilities()
        if flags.quantization and flags.quantization != served.numerics.quantization:
            raise invalid("--quantization", f"is not the stack's; serve with --quantization {flags.quantization}")
        self.exploring, self.evaluating = rollout_parameters(flags, served)
        client.check("rollout", **self.exploring | self.rows[0].parameters)
        client.check("rollout", **self.evaluating | self.eval_rows[0].parameters)
        dtype = getattr(torch, served.dtype)
        names = ["transformer", "transformer_2"] if "boundary_ratio" in served.parameters else ["transformer"]
        torch.manual_seed(flags.seed)  # so that every rank makes the same LoRA
        self.model: Any = torch.nn.ModuleDict({name: load_model(name, dtype, flags) for name in names})
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimiser = torch.optim.AdamW(self.weights, flags.lr, weight_decay=flags.weight_decay)
        self.scaler = torch.amp.GradScaler(self.device, enabled=dtype == torch.float16)
        self.steps = 0
        self.averages = {"ema": training.Average(self.model)} if flags.ema else {}
        if flags.recipe == "nft":
            self.averages["old"] = training.Average(self.model)
        # torch makes the optimiser's state with an empty step, which Adam would count.
        self.state()
        for moments in self.optimiser.state.values():
            moments["step"].zero_()

    def iterate(self, iteration: int) -> Metrics:
        began = time.perf_counter()
        with self.using("old"):
            training.push(self.client, self.model, self.adapter)
        pushed = time.perf_counter()
        groups, metrics = self.scored(self.draw(iteration), self.exploring)
        sampled = time.perf_counter()
        with contextlib.nullcontext() if self.flags.server else training.asleep(self.client):
            metrics |= self.learn(groups, iteration)
        seconds = {"push": pushed - began, "rollout": sampled - pushed, "update": time.perf_counter() - sampled}
        return metrics | {f"seconds/{phase}": spent for phase, spent in seconds.items()} | {"lr": self.flags.lr}

    def draw(self, iteration: int) -> list[tuple[reader.Row, int]]:
        """All ranks' prompts and seeds. No prompt comes twice unless there are too few."""
        rng = random.Random(f"{self.flags.seed} {iteration}")  # so a resumed run draws the same
        rows: list[reader.Row] = []
        while missing := self.total_groups - len(rows):
            rows += rng.sample(self.rows, min(missing, len(self.rows)))
        return [(row, rng.randrange(self.eval_size, 2**32)) for row in rows]

    def scored(
        self, drawn: list[tuple[reader.Row, int]], parameters: dict[str, Any]
    ) -> tuple[list[training.Group], Metrics]:
        """This rank's share of the groups, each with its index in `drawn`; and the metrics of all ranks' groups."""
        flags = self.flags
        indices = range(ranks.rank(), len(drawn), ranks.count())
        own = [drawn[index] for index in indices]
        rows = [reader.Row(row.place, row.parameters | {"seed": seed}, row.metadata) for row, seed in own]
        with self.stop.interruptible():
            groups, failures = training.score(
                self.client, rows, self.reward, flags.attempts, flags.reward_threads, adapter=self.adapter, **parameters
            )
        found: dict[str, list[float]] = defaultdict(list)
        for group in groups:
            for name, scores in group.scores.items():
                found[name if name == "reward" else f"reward/{name}"] += scores.tolist()
            if len(group.rewards) > 1:
                found["flat_groups"].append(float(group.rewards.min() == group.rewards.max()))
        metrics = means(found) | {"failed_groups": sum(ranks.of_each(len(failures)))}
        return [group._replace(index=indices[group.index]) for group in groups], metrics

    def learn(self, groups: list[training.Group], iteration: int) -> Metrics:
        flags = self.flags
        advantages = training.advantages([group.rewards for group in groups], flags.global_std, flags.advantage_clip)
        drift = self.check(groups)
        found: dict[str, list[float]] = defaultdict(list)
        if flags.groups_per_update:
            per_update = flags.groups_per_update * ranks.count()
        else:
            per_update = math.ceil(self.total_groups / flags.updates)
        updates = math.ceil(self.total_groups / per_update)
        for update in range(updates):
            parts = []
            for group, advantage in zip(groups, advantages, strict=True):
                if not flags.shuffle and group.index // per_update != update:
                    continue
                batch, advantage = self.rows_of(group, advantage, iteration)
                rows = torch.arange(len(batch))
                if flags.shuffle:
                    rows = rows[(batch.sample + group.index) % updates == update]
                if flags.recipe != "nft":  # as in flow_grpo, an output without an advantage is not trained on
                    rows = rows[advantage[rows] != 0]
                size = min(math.ceil(len(rows) / flags.micro_batches), flags.batch_size or len(rows))
                parts += [(batch[part], advantage[part]) for part in rows.split(size) if len(part)]
            self.update(parts, found)
            off_one = found.pop("off_one", [])
            if update == 0:  # before it, every ratio is exactly 1
                drift = max([drift, *off_one])
        if "old" in self.averages:
            self.averages["old"].update(min(0.001 * self.steps, 0.5))
        return means(found) | {"drift": max(ranks.of_each(drift))}

    def check(self, groups: list[training.Group]) -> float:
        """Raises with the cause if the rollouts are not this policy's. Returns one row's drift."""
        first = [(training.collate(group.result)[:1], torch.zeros(1)) for group in groups[:1]]
        for row, _, _ in training.in_step(first):
            with self.using("old"):
                training.check(self.client, self.model, row)
                return training.drift(self.model, row)
        return 0.0

    def rows_of(self, group: training.Group, advantage: Tensor, iteration: int) -> tuple[training.Batch, Tensor]:
        """A group's rows, and each one's advantage."""
        if self.flags.recipe != "nft":
            batch = training.collate(group.result)
            # In a tree, a move has the mean advantage of the images that descend from it.
            return batch, batch.leaves.float() @ advantage / batch.leaves.sum(1)
        # Each image is noised to all but one of its schedule's sigmas.
        generator = torch.Generator().manual_seed(hash((self.flags.seed, iteration, group.index)))
        sigmas = torch.tensor(group.result.sigmas[:-1], dtype=torch.float32)
        orders = torch.rand(len(advantage), len(sigmas), generator=generator).argsort()
        chosen = sigmas[orders[:, : max(len(sigmas) - 1, 1)]]
        images = torch.arange(len(advantage)).repeat_interleave(chosen.shape[1])
        batch = training.collate_clean(group.result)[images]
        return training.add_noise(batch, chosen.flatten(), generator), advantage[images]

    def update(self, parts: list[tuple[training.Batch, Tensor]], found: dict[str, list[float]]) -> None:
        """One step of the optimiser. It adds each row's metrics to `found`."""
        loss_of = self.nft_loss if self.flags.recipe == "nft" else self.grpo_loss
        self.optimiser.zero_grad()
        trained = False
        for batch, advantage, weight in training.in_step(parts):
            self.stop.check()
            terms = loss_of(batch.to(self.device), advantage.to(self.device))
            self.scaler.scale(terms["loss"].sum() * weight).backward()
            trained = True
            for name, values in terms.items() if weight else ():
                found[name] += values.tolist()
        if not trained:
            return
        self.scaler.unscale_(self.optimiser)
        found["grad_norm"].append(float(whole(torch.nn.utils.clip_grad_norm_(self.weights, 1.0))))
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.steps += 1
        if self.flags.ema and (self.steps + 1) % self.flags.ema_every == 0:
            self.averages["ema"].update(min((1 + self.steps) / (10 + self.steps), self.flags.ema))

    def grpo_loss(self, batch: training.Batch, advantage: Tensor) -> dict[str, Tensor]:
        flags = self.flags
        if flags.kl:
            with self.reference_policy():
                reference = training.step(self.model, batch)
        step = training.step(self.model, batch)
        ratio = (step.log_prob - batch.log_probs).exp()
        off_one = (ratio.detach() - 1).abs().nan_to_num(torch.inf)
        loss = training.clipped_loss(ratio, advantage, flags.clip)
        terms = {"loss": loss, "clip_fraction": (off_one > flags.clip).float(), "off_one": off_one}
        if flags.kl:
            terms["kl"] = training.flow_grpo_kl(step, reference, batch)
            terms["loss"] = loss + flags.kl * terms["kl"]
        return terms

    def nft_loss(self, batch: training.Batch, advantage: Tensor) -> dict[str, Tensor]:
        flags = self.flags
        with torch.no_grad(), self.using("old"):
            old = training.velocity(self.model, batch, batch.latents, batch.sigmas)
        with self.reference_policy():
            reference = training.velocity(self.model, batch, batch.latents, batch.sigmas)
        velocity = training.velocity(self.model, batch, batch.latents, batch.sigmas)
        kl = (velocity - reference).square().flatten(1).mean(1)
        loss = training.nft_loss(batch, velocity, old, advantage, flags.advantage_clip, flags.nft_beta)
        return {"loss": loss + flags.kl * kl, "kl": kl}

    def using(self, average: str) -> contextlib.AbstractContextManager[None]:
        """That average in place of the trained weights, if the recipe has it."""
        return self.averages[average].applied() if average in self.averages else contextlib.nullcontext()

    @contextlib.contextmanager
    def reference_policy(self) -> Iterator[None]:
        with torch.no_grad(), contextlib.ExitStack() as disabled:
            for model in self.model.values():
                disabled.enter_context(model.disable_adapter())
            yield

    def evaluate(self, iteration: int) -> Metrics:
        began = time.perf_counter()
        with self.using("ema"):
            training.push(self.client, self.model, self.adapter)
        drawn = [(self.eval_rows[seed % len(self.eval_rows)], seed) for seed in range(self.eval_size)]
        groups, metrics = self.scored(drawn, self.evaluating)
        shown = self.flags.eval_size or DEFAULTS["eval_size"]
        for seed, result, _ in groups:
            if seed < shown:
                first_frame = result.pixels.reshape(-1, *result.pixels.shape[-3:])[0]
                Image.fromarray(first_frame).save(self.flags.out / "eval" / f"{iteration:05}-{seed}.png")
        return metrics | {"seconds": time.perf_counter() - began}

    def state(self) -> dict[str, Any]:
        """All that a checkpoint holds. Its tensors are the live ones."""
        weights, moments = get_state_dict(self.model, self.optimiser, options=TRAINED_ONLY)
        state: dict[str, Any] = {"weights": weights, "moments": moments, "scaler": self.scaler.state_dict()}
        for name, average in self.averages.items():
            state |= {name: average.tensors, "steps": self.steps}
        return state

    def load(self, folder: Path) -> None:
        state = self.state()
        dcp.load(state, checkpoint_id=folder)
        loaded = {"model_state_dict": state["weights"], "optim_state_dict": state["moments"]}
        set_state_dict(self.model, self.optimiser, **loaded, options=TRAINED_ONLY)
        self.scaler.load_state_dict(state["scaler"])
        self.steps = state.get("steps", 0)
        self.optimiser.param_groups[0]["lr"] = self.flags.lr

    def save(self, run: training.RunFolder, state: dict[str, Any]) -> None:
        """A checkpoint with its LoRA in peft's format. The newest LoRA is also in --out itself."""
        if run.saved == run.iteration:
            return
        tensors = {key: whole(tensor).cpu() for key, tensor in state.get("ema", state["weights"]).items()}
        with run.saving(self.flags.keep_checkpoints) as draft:
            dcp.save(state, checkpoint_id=draft)
            for name, model in self.model.items() if ranks.rank() == 0 else ():
                lora = {key.partition(".")[2]: one for key, one in tensors.items() if key.startswith(f"{name}.")}
                for folder in (draft, run.path):
                    model.save_pretrained(folder / name.replace("transformer", "lora"), state_dict=lora)


def whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def means(found: dict[str, list[float]]) -> Metrics:
    """Over all ranks. What is not finite is left out, such as the gradient's norm in an update that fp16 skips."""
    joined: dict[str, list[float]] = defaultdict(list)
    for own in ranks.of_each(dict(found)):
        for name, values in own.items():
            joined[name] += filter(math.isfinite, values)
    return {name: statistics.fmean(values) for name, values in joined.items() if values}


def plot(run: training.RunFolder) -> None:
    figure = Figure((6, 3), layout="constrained")
    axes = figure.subplots()
    rewards = [one.get("reward", math.nan) for one in run.log["train"]]
    axes.plot(range(1, len(rewards) + 1), rewards, alpha=0.5, label="training")
    axes.plot(*zip(*run.log["eval"], strict=True), "o-", label="evaluation")
    axes.set(xlabel="iteration", ylabel="reward")
    axes.legend(frameon=False)
    figure.savefig(run.path / "reward.png")


def check_inputs(flags: argparse.Namespace) -> None:
    """Before the model loads, which may take minutes."""
    for flag, name in (("--reward", flags.reward), ("--patch", flags.patch)):
        try:
            if name and not callable(pkgutil.resolve_name(name)):
                raise invalid(flag, f"{name} is not a function; give module:function")
        except (ImportError, AttributeError, ValueError) as error:
            raise invalid(flag, f"cannot import {name} ({error}); give module:function") from error
    for file in filter(None, (flags.prompts, flags.eval_prompts)):
        reader.read(file)
    if flags.init_lora and not (Path(flags.init_lora) / "adapter_config.json").exists():
        raise invalid("--init-lora", f"{flags.init_lora} has no adapter_config.json; give a folder in peft's format")


def open_run(flags: argparse.Namespace) -> training.RunFolder:
    settings = {name: value for name, value in vars(flags).items() if name not in FREE}
    for name in ("prompts", "eval_prompts"):
        if settings[name]:
            settings[f"{name} file's SHA-256"] = hashlib.sha256(Path(settings[name]).read_bytes()).hexdigest()
    return training.RunFolder(flags.out, settings, flags.iterations, DEFAULTS)


def train(trainer: Trainer, run: training.RunFolder, report: training.Report) -> None:
    flags = trainer.flags

    def is_due(every: int) -> bool:
        return run.iteration % every == 0 or run.iteration == flags.iterations

    def evaluate_if_due() -> None:
        if not is_due(flags.eval_every) or run.iteration in dict(run.log["eval"]):
            return
        metrics = trainer.evaluate(run.iteration)
        run.add_evaluation(metrics)
        report(run.iteration, {f"eval/{name}": value for name, value in metrics.items()})
        if not run.log["eval"]:
            raise SystemExit("every rollout or reward of the first evaluation failed; the causes are above")
        if ranks.rank() == 0:
            plot(run)

    if run.saved:
        trainer.load(run.checkpoint(run.saved))
    # SIGTERM may come in the middle of an iteration, and then the one before it is saved.
    finished: dict[str, Any] = {}
    flat = 0
    bar = tqdm(initial=run.iteration, total=flags.iterations, disable=ranks.rank() > 0)
    try:
        evaluate_if_due()
        while run.iteration < flags.iterations:
            metrics = trainer.iterate(run.iteration + 1)
            if metrics["drift"]:
                raise SystemExit(f"the stack and the trainer hold different weights: {metrics}")
            finished = copy.deepcopy(trainer.state())
            run.add_iteration(metrics)
            report(run.iteration, metrics)
            flat = flat + 1 if metrics.get("flat_groups", 1) == 1 else 0
            if flat == MOST_FLAT_ITERATIONS:
                trainer.save(run, finished)
                problem = f"for {flat} iterations, the reward has been flat or has failed in every group"
                raise SystemExit(f"{problem}, so there is nothing to learn from; check --reward and the noise_level")
            if is_due(flags.save_every or flags.eval_every):
                trainer.save(run, finished)
            evaluate_if_due()
            bar.set_postfix(reward=metrics.get("reward"), drift=metrics["drift"], evaluation=run.log["eval"][-1][1])
            bar.update()
    except training.Stopped:
        trainer.save(run, finished)
        bar.write(f"stopped by SIGTERM after iteration {run.saved}; the same command resumes", sys.stderr)
        raise SystemExit(128 + signal.SIGTERM) from None
    finally:
        bar.close()


def main(flags: argparse.Namespace) -> None:
    sys.path.append(os.getcwd())
    check_inputs(flags)
    run = open_run(flags)
    adapter = f"policy-{run.name}"  # so that runs can share a --server
    with contextlib.ExitStack() as opened:
        report = opened.enter_context(training.reporting(run, flags.report_to))
        if flags.server:
            client = opened.enter_context(flowtick.Client(flags.server))
            opened.callback(unload, client, adapter)
        else:
            numerics = {"dtype": flags.dtype, "quantization": flags.quantization, "patch": flags.patch}
            client = opened.enter_context(training.serve_on_each_node(flags.model, **numerics))
        trainer = Trainer(flags, client, adapter)
        with trainer.stop:
            train(trainer, run, report)


def unload(client: flowtick.Client, adapter: str) -> None:
    if ranks.rank() == 0:
        with contextlib.suppress(flowtick.Error):  # it was never pushed, or the stack is gone
            client.unload_adapter(adapter)


if __name__ == "__main__":
    flags = parse_flags()
    if "RANK" in os.environ:  # under torchrun
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        place: dict[str, Any] = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
        dist.init_process_group(backend, flags.init_method, datetime.timedelta(hours=2), **place)
    try:
        main(flags)
    except flowtick.Error as error:
        raise SystemExit(f"error: {error}") from None
    if dist.is_initialized():
        dist.destroy_process_group()
