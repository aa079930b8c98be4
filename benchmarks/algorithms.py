"""What a tree saves a trainer, and what the exact mode costs it."""

import copy
from typing import Any

import torch

from benchmarks import adapted, rollouts
from benchmarks.measure import Race
from flowtick import training
from tools import reference, stock_rollout

_GROUP: dict[str, Any] = {
    "true_cfg_scale": 4.0,
    "negative_prompt": "",
    "height": 256,
    "width": 256,
    "num_inference_steps": 10,
}
_TREE: dict[str, Any] = {"sde_branches": [2, 2, 4], "tail_steps": 3}


def tree(bench: rollouts.Bench) -> str:
    """Other work than the baseline's, so the first tree is checked against its own leaves computed whole."""

    def request(number: int) -> dict[str, Any]:
        window = {"sde_steps": [1, 2, 3], "num_outputs_per_prompt": 16}
        return {"prompt": rollouts.PROMPTS[number], "seed": number, **_GROUP, **window}

    leaves = stock_rollout.rollout(bench.stock, **request(0), **_TREE)
    rollouts.check([bench.client.rollout(**request(0), **_TREE)], [leaves])
    race = Race.run(
        lambda number: bench.client.rollout(**request(number), **_TREE),
        lambda number: reference.rollout(bench.stock, **request(number)),
        lambda ours, theirs: torch.testing.assert_close(
            ours.all_latents[0, 0], theirs["before"][0, 0], atol=1e-4, rtol=0
        ),
        bench.rounds,
    )
    return str(race)


def exact_kit(bench: rollouts.Bench) -> str:
    """The forward and backward pass of eight guided rows, with `exact=True` against without."""
    policy = copy.deepcopy(bench.stock.transformer)
    adapted.add_lora(policy, rank=64)
    requests = [{"prompt": prompt, "seed": 0, "sde_steps": [1, 2]} for prompt in rollouts.PROMPTS[:2]]
    batch = training.collate(rollouts.in_order(bench.client.rollout_many(requests, num_outputs_per_prompt=2, **_GROUP)))

    def update(exact: bool) -> torch.Tensor:
        log_probs = training.log_prob(policy, batch, exact=exact)
        log_probs.sum().backward()
        return log_probs

    return str(Race.run(lambda _: update(True), lambda _: update(False), torch.testing.assert_close, bench.rounds))
