"""A rank that trains the demo model under FSDP2, with a custom attention processor and trainable norms: ADDRESS."""

import copy
import sys

import torch
import torch.distributed as dist
from diffusers import QwenImageTransformer2DModel

import flowtick
from flowtick import training
from flowtick.checkpoint import DEMO
from tests.support import modifications, ranks, trainer


def train(client, rank):
    dtype = getattr(torch, client.capabilities().dtype)
    base = QwenImageTransformer2DModel.from_pretrained(DEMO / "transformer")
    modifications.damp_attention(base)
    model = trainer.adapted(trainer.checkpointed(base))
    for name, weight in model.named_parameters():
        weight.requires_grad_(weight.requires_grad or (".norm_" in name and weight.ndim == 1))
    plain = copy.deepcopy(model)
    model = trainer.sharded(model, dtype)
    optimiser = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-2)
    found = {"drifts": [], "stale": []}
    for update in range(3):
        training.push(client if rank == 0 else None, model)
        small = {"height": 32, "width": 32, "num_inference_steps": 3, "num_outputs_per_prompt": 1 + rank}
        batch = training.collate(client.rollout("a red circle", adapter="policy", sde_steps=[1], seed=update, **small))
        training.check(client if rank == 0 else None, model, batch)
        log_probs = training.log_prob(model, batch)
        found["drifts"].append(float((log_probs.detach() - batch.log_probs).abs().max()))
        log_probs.sum().backward()
        if update == 0:
            found["gradient_error"] = trainer.gradient_error(
                {"transformer": model}, {"transformer": plain}, batch, exact=False
            )
        optimiser.step()
        optimiser.zero_grad()
        found["stale"].append(training.drift(model, batch))
    moved = (
        model.transformer_blocks[0].attn.norm_q.weight.full_tensor() - plain.transformer_blocks[0].attn.norm_q.weight
    )
    return found | {"norm_moved": bool(moved.any())}


if __name__ == "__main__":
    ranks.join()
    with flowtick.Client(sys.argv[1]) as connected:
        try:
            report = train(connected, dist.get_rank())
        except flowtick.Error as error:
            report = str(error)
    ranks.report(report)
