"""The recipes of examples/train_fsdp.py give the numbers of their authors' code.

AUTHORS holds what that code gave for the rollouts of `prepared`, on stock diffusers and peft: `PerPromptStatTracker`,
`compute_log_prob`, `sde_step_with_logprob` and the loss in the training loop, from yifan123/flow_grpo's
scripts/train_sd3.py and train_sd3_fast.py (March 2026), and NVlabs/DiffusionNFT's train_nft_sd3.py (24af555).
"""

import json
from collections import defaultdict

import pytest
import torch
from diffusers import SD3Transformer2DModel

from examples import train_fsdp as script
from flowtick import training

GUIDED = {"negative_prompt": "", "true_cfg_scale": 4.5, "cfg_normalize": False}
FLAGS = {
    "flow_grpo": [f"--rollout={json.dumps(GUIDED | {'num_inference_steps': 4})}"],
    "flow_grpo_fast": ["--kl=0.01"],  # the authors' is 0, which would leave a cps step's term unchecked
    "nft": ['--rollout={"num_inference_steps": 4}', "--nft-beta=0.1"],  # as in their sd3_ocr; 1 would hide it
}
REWARDS = [torch.tensor([0.2, 0.9, 0.4]), torch.tensor([0.5, 0.1, 0.75])]
AUTHORS = {
    "flow_grpo": {
        "advantages": [-1.06167, 1.41556, -0.353889, 0.176945, -1.23861, 1.06167],
        "loss": 0.0026385,
        "kl": 0.0384045,
        "clip_fraction": 0.944444,
        "grad_norm": 0.144358,
        "gradient": [0.0247014, -0.0577524, 0.236429],
    },
    "flow_grpo_fast": {
        "advantages": [-1.06167, 1.41556, -0.353889, 0.176945, -1.23861, 1.06167],
        "loss": 0.000124599,
        "kl": 0.00169013,
        "clip_fraction": 1.0,
        "grad_norm": 0.0141729,
        "gradient": [0.0117089, -0.00884582, -0.00544607],
    },
    "nft": {
        "advantages": [-1.06167, 1.41556, -0.353889, 0.176945, -1.23861, 1.06167],
        "loss": 24.4684,
        "kl": 0.610159,
        "grad_norm": 0.317976,
        "gradient": [0.261294, 0.099094, 0.171338],
    },
}


def shake(trainer, seed, size):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in trainer.weights:
            weight += size * torch.randn(weight.shape, generator=generator)


def prepared(client, recipe):
    """A trainer whose policy has moved since it made two groups, and their rollouts."""
    sizes = "--group-size=3", "--total-groups=2", "--lora-rank=4", "--reward=examples.train_flow_grpo:reward"
    trainer = script.Trainer(script.parse_flags([f"--recipe={recipe}", *sizes, *FLAGS[recipe]]), client, "recipe")
    shake(trainer, 0, 0.03)
    if recipe == "nft":
        trainer.averages["old"].update(0)
    training.push(client, trainer.model, "recipe")
    groups, _ = trainer.scored(trainer.draw(1), trainer.exploring)
    assert trainer.check(groups) == 0
    client.unload_adapter("recipe")
    shake(trainer, 1, 0.005)
    return trainer, groups


def projections(gradients):
    """Three numbers that depend on every element."""
    flat = torch.cat([gradient.flatten() for gradient in gradients])
    return (torch.randn(3, len(flat), generator=torch.Generator().manual_seed(0)) @ flat).tolist()


def gradients_of(weights):
    return [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]


@pytest.mark.parametrize("recipe", script.RECIPES)
def test_a_recipes_advantages_loss_and_gradient_are_its_authors(client, recipe):
    trainer, groups = prepared(client, recipe)
    advantages = training.advantages(REWARDS, trainer.flags.global_std, trainer.flags.advantage_clip)
    rows = defaultdict(list)
    trainer.update([trainer.rows_of(*pair, 1) for pair in zip(groups, advantages, strict=True)], rows)
    found = script.means(rows)
    found |= {"advantages": torch.cat(advantages).tolist(), "gradient": projections(gradients_of(trainer.weights))}
    for name, expected in AUTHORS[recipe].items():
        slack = 1e-3 * AUTHORS[recipe]["grad_norm"] if name == "gradient" else 0
        assert found[name] == pytest.approx(expected, rel=1e-3, abs=slack), name


def test_the_recipes_lora_on_sd35_medium_has_flow_grpos_layers_and_scale():
    with torch.device("meta"):
        widths = {"num_attention_heads": 24, "caption_projection_dim": 1536, "pos_embed_max_size": 8}
        base = SD3Transformer2DModel(num_layers=24, dual_attention_layers=tuple(range(13)), **widths)
        model = script.with_lora(base, "transformer", script.parse_flags(["--recipe=flow_grpo"]))
    assert model.get_nb_trainable_parameters()[0] == 18_776_064
    assert base.transformer_blocks[0].attn.to_q.scaling == {"default": 2}
