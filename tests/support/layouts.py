"""One of two ranks that run every family in each layout, and compare with one device: FOLDER [QUANTIZATION]."""

import dataclasses
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from denoise_svc.ranks.rank import Rank
from flowtick import training
from flowtick.client import peft_model
from flowtick.device.mesh import Mesh
from flowtick.nn import quantized
from flowtick.nn.adapters import lora_of
from flowtick.options import DenoiserOptions
from flowtick.v1 import LoraConfig
from tests.support import ranks
from tests.support.families import FAMILIES, Served
from tests.support.trainer import requests

LAYOUTS = {
    "sequence": DenoiserOptions(sequence_parallel=2),
    "sequence, sharded": DenoiserOptions(sequence_parallel=2, shard_weights=True),
    "cfg": DenoiserOptions(cfg_parallel=True),
    "cfg, sharded": DenoiserOptions(cfg_parallel=True, shard_weights=True),
}
NAMES = [name for name, family in FAMILIES.items() if not family.variant]


def rows_of(served, local):
    """Of several shapes and lengths, guided and not, and for both of Wan's experts. They are odd in number."""
    rows = []
    for request in (*requests(served.family, 0), *requests(served.family, 1)):
        batch = training.collate(local.rollout(**request, seed=0))
        rows += [row for step in batch.sample_steps(torch.bfloat16) for row in batch.family.branches(step)]
    return rows[1 - len(rows) % 2 :]


@torch.no_grad()
def outcomes(rank, rows, lora):
    """With a LoRA on some rows; of a lone row; after a sleep in which weights were replaced; and after their return."""
    adapted = lora_of([rank.store.read_adapter(lora, LoraConfig())], [0.7])
    rows = [dataclasses.replace(row, lora=adapted if index % 3 else ()) for index, row in enumerate(rows)]
    found = [rank.velocities(rows), rank.velocities(rows[:1])]
    model = rank.models["transformer"]
    shapes = {name: weight.shape for name, weight in quantized.as_floats(model, dict(model.named_parameters())).items()}
    shapes = dict(sorted(shapes.items()))
    generator = torch.Generator().manual_seed(0)
    new = rank.store.read_weights({name: torch.randn(shape, generator=generator) / 9 for name, shape in shapes.items()})
    rank.move(torch.device("cpu"))
    for weights in (new, dict.fromkeys(new)):
        rank.update(weights)
        found.append(rank.velocities(rows))
    return found


def differences(served, meshes, quantization=None):
    local = served.serve(torch.bfloat16)
    family, placement = local.denoiser.model, local.denoiser.placement
    rows, lora = rows_of(served, local), peft_model.adapter_tensors(served.policy(torch.bfloat16))
    lora = {key: torch.as_tensor(tensor).detach() for key, tensor in lora.items()}
    alone = Rank(type(family)(family.checkpoint), placement, DenoiserOptions(quantization=quantization))
    expected = outcomes(alone, rows, lora)
    assert not all(map(torch.equal, expected[0], expected[2])) and all(map(torch.equal, expected[0], expected[3]))
    found = {}
    for layout, options in LAYOUTS.items():
        if options.sequence_parallel > 1 and family.architecture is None:
            continue
        options = dataclasses.replace(options, quantization=quantization)
        rank = Rank(type(family)(family.checkpoint), placement, options, meshes[options.sequence_parallel])
        ours = outcomes(rank, rows, lora)
        held = [getattr(weight, "_local_tensor", weight).numel() for weight in rank.models["transformer"].parameters()]
        found[layout] = {"share": sum(held) / sum(map(torch.Tensor.numel, alone.models["transformer"].parameters()))}
        if dist.get_rank() == 0:
            pairs = [pair for both in zip(ours, expected, strict=True) for pair in zip(*both, strict=True)]
            found[layout]["differing"] = sum(not torch.equal(*pair) for pair in pairs)
    return found


if __name__ == "__main__":
    # Before the ranks meet, after which transformers saves on the first alone.
    folder = Path(sys.argv[1]) / os.environ["RANK"]
    families = {name: Served(FAMILIES[name], folder / name) for name in NAMES}
    ranks.join()
    every_rank = init_device_mesh("cpu", (2,))
    meshes = {size: Mesh(every_rank, dist.new_subgroups(size)[0], 2 // size) for size in (1, 2)}
    ranks.report({name: differences(served, meshes, *sys.argv[2:]) for name, served in families.items()})
