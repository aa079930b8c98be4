"""A rank of a trainer that updates a family's model in each layout, on a real stack: ADDRESS FOLDER FAMILY [LAYOUT]."""

import contextlib
import copy
import json
import sys
from pathlib import Path

import diffusers
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import examples.custom_model  # noqa: F401 (so that the kit knows its family)
import flowtick
from flowtick import training
from flowtick.models.sensenova import SenseNovaModel
from tests.support import ranks
from tests.support.families import FAMILIES, PROMPT, SENSENOVA, random_image

UPDATES = 3


def load(folder, dtype):
    if not (folder / "model_index.json").exists():
        return {"transformer": SenseNovaModel.from_pretrained(folder, dtype)}
    index = json.loads((folder / "model_index.json").read_text())
    kind = getattr(diffusers, index["transformer"][1])
    return {path.name: kind.from_pretrained(path, dtype=dtype) for path in sorted(folder.glob("transformer*"))}


def adapted(model):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=3, lora_alpha=5, target_modules="all-linear"))


def block_lists(model):
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if isinstance(base, SenseNovaModel):
        return [base.language_model.model.layers]
    return [child for child in base.children() if isinstance(child, torch.nn.ModuleList)]


def sharded(model, dtype=torch.bfloat16):
    options = {"mesh": init_device_mesh("cpu", (2,)), "mp_policy": MixedPrecisionPolicy(dtype, torch.float32)}
    for blocks in block_lists(model):
        for block in blocks:
            fully_shard(block, **options)
    return fully_shard(model, **options)


def checkpointed(model):
    model.enable_gradient_checkpointing()
    return model


def wrapped_in_checkpoints(model):
    for blocks in block_lists(model):
        for index, block in enumerate(blocks):
            blocks[index] = checkpoint_wrapper(block)
    return model


def replicated(model):
    # Without our forward pass, diffusers' own leaves some parameters out.
    return DistributedDataParallel(model, find_unused_parameters="AuraFlow" in repr(model))


# The dtype that the weights are loaded in, what is put round them, and whether the trainer uses autocast.
LAYOUTS = {
    "FSDP2, LoRA": (torch.bfloat16, lambda model: sharded(adapted(checkpointed(model))), False),
    "DDP, LoRA": (torch.bfloat16, lambda model: replicated(adapted(model)), True),
    "FSDP2, fp32 masters": (torch.float32, lambda model: sharded(wrapped_in_checkpoints(model)), False),
    "DDP, fp32 masters": (torch.float32, lambda model: replicated(checkpointed(model)), True),
}
# For a stack in int8 alone.
WITHOUT_FLOATS = {
    "FSDP2, LoRA on integers": (
        torch.bfloat16,
        lambda model: sharded(training.quantize(adapted(checkpointed(model)))),
        False,
    ),
    "DDP, LoRA on integers": (torch.bfloat16, lambda model: replicated(training.quantize(adapted(model))), True),
}


def requests(family, rank):
    """The ranks differ in guidance, prompts, shapes, numbers of rows, and (by their steps) Wan's experts."""
    common = {"prompt": PROMPT, "num_inference_steps": 4, **family.small}
    longer = {"prompt": "a large yellow triangle near the top edge"}
    if rank == 0:
        guided = common | (family.guided or {}) | {"sde_steps": [2], "num_outputs_per_prompt": 2}
        return [guided, guided | longer]
    plain = common | family.unguided | {"sde_steps": [0]}
    if "width" not in plain:
        return [plain | {"image": random_image(70, 26, mode="RGBA")}]
    plain["height"] *= 2
    return [plain, plain | longer | ({"image": random_image(30, 70)} if "image" in plain else {})]


def gradient_error(model, plain, batch, exact=True):
    """How far the ranks' gradient is from the mean of those that each finds with an unsharded copy."""
    training.log_prob(plain, batch, exact=exact).sum().backward()
    ours, expected = [], []
    for name in model:
        trained = ([weight for weight in side[name].parameters() if weight.requires_grad] for side in (model, plain))
        for own, other in zip(*trained, strict=True):
            found = torch.zeros_like(own) if own.grad is None else own.grad
            ours.append((found.full_tensor() if hasattr(found, "full_tensor") else found).flatten())
            expected.append((torch.zeros_like(other) if other.grad is None else other.grad).flatten())
    mean = torch.cat(expected) / 2
    dist.all_reduce(mean)
    return float((torch.cat(ours) - mean).norm() / mean.norm())


@torch.no_grad()
def reference_pass(given, model, batch):
    """As for a KL term, which trainers compute before the policy's pass or after it."""
    with contextlib.ExitStack() as without_adapters:
        for one in model.values():
            if hasattr(one := getattr(one, "module", one), "disable_adapter"):
                without_adapters.enter_context(one.disable_adapter())
        training.step(given, batch)


def train(client, folder, family, layout, rank):
    dtype, wrap, autocast = (LAYOUTS | WITHOUT_FLOATS)[layout]
    loaded = load(folder, dtype)
    lora = "LoRA" in layout
    plain = {name: adapted(one) if lora else one for name, one in copy.deepcopy(loaded).items()}
    model = {name: wrap(one) for name, one in loaded.items()}
    given = model if len(model) > 1 else model["transformer"]
    weights = [weight for one in model.values() for weight in one.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(weights, 1e-2)
    found = {"gaps": [], "stale": [], "versions": []}
    for update in range(UPDATES):
        found["versions"].append(training.push(client if rank == 0 else None, given))
        adapter = {"adapter": "policy"} if lora else {}
        batch = training.collate(client.rollout(**one, **adapter, seed=update) for one in requests(family, rank))
        batch = batch[torch.randperm(len(batch))]
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            reference_pass(given, model, batch)
            log_probs = training.log_prob(given, batch)
            reference_pass(given, model, batch)
        found["gaps"].append(float((log_probs.detach() - batch.log_probs).abs().max()))
        log_probs.sum().backward()
        if update == 0:
            found["gradient_error"] = gradient_error(model, plain, batch)
        found["gaps"].append(training.drift(given, batch))
        optimiser.step()
        optimiser.zero_grad()
        found["stale"].append(training.drift(given, batch))
    return found


def own_calls(client, folder, family):
    """A trainer that calls its model itself, having prepared it before peft and FSDP2, or after them."""
    gaps = []
    for early in (True, False):
        loaded = load(folder, torch.float32)
        if early:
            training.prepare(loaded, torch.bfloat16)
        model = {name: sharded(adapted(one)) for name, one in loaded.items()}
        if not early:
            training.prepare(training.prepare(model))
        for one in model.values():
            for name, weight in one.named_parameters():
                if "lora_B" in name:
                    weight.data.add_(0.02)
        training.push(client, model)
        asked = requests(family, 0)
        batch = training.collate(client.rollout(**one, adapter="policy", seed=0) for one in asked)
        if family.pipeline:  # whose model takes one sample at a time
            batch = training.collate(client.rollout(**asked[0] | family.unguided, adapter="policy", seed=0))[:1]
        gaps.append(training.drift(model, batch, exact=False))  # which calls it in padded batches
    return gaps


if __name__ == "__main__":
    address, folder, family = sys.argv[1], Path(sys.argv[2]), (FAMILIES | {"sensenova": SENSENOVA})[sys.argv[3]]
    rank = ranks.join()
    with flowtick.Client(address) as client:
        report = {} if sys.argv[4:] else {"own calls": own_calls(client, folder, family)}
        report |= {layout: train(client, folder, family, layout, rank) for layout in sys.argv[4:] or LAYOUTS}
    ranks.report(report)
