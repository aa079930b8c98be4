"""Whole LoRA jobs of verl-omni's v1 trainer, with its own FSDP engine, TransferQueue and JPEG reward."""

import io
import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas
import pytest
import transformers
from demo_recipe import CHAT, SETTINGS, SYSTEM
from PIL import Image

from flowtick.models.qwen_image import edit
from tools import random_families, random_ltx2

pytestmark = pytest.mark.timeout(1800)
# Under FSDP2, verl-omni collects a LoRA only from the blocks, so this one adapts no layer outside them.
ACTOR = """
    model.target_modules=[to_q,to_v,to_out.0]
    actor.strategy=fsdp2 rollout.dtype=bfloat16 actor.optim.lr=1e-2 actor.ppo_mini_batch_size=2
    rollout.load_format=safetensors actor.ppo_micro_batch_size_per_gpu=2
    rollout.log_prob_micro_batch_size_per_gpu=2 rollout.n=2
    rollout.agent.num_workers=1 rollout.rollout_attn_backend=TORCH_SDPA +rollout.engine_kwargs.flowtick.threads=1
"""
TRAINER = """
    trainer.use_v1=true trainer.device=cpu trainer.logger=[console,file] trainer.nnodes=1 trainer.total_training_steps=3
    trainer.val_before_train=false trainer.test_freq=3 trainer.save_freq=-1 trainer.resume_mode=disable
    data.train_batch_size=2 data.max_prompt_length=128 data.dataloader_num_workers=0 reward.num_workers=1
    trainer.n_gpus_per_node=1 transfer_queue.backend.SimpleStorage.num_data_storage_units=1
"""
USERS_WORDS = '{% for m in messages %}{% if m.role == "user" %}{{ m.content }}{% endif %}{% endfor %}'
WITH_IMAGES = CHAT.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    '{% if part.type == "image" %}<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}'
    "{% endfor %}{% endif %}",
)


@dataclass(frozen=True)
class Recipe:
    # Changes to `actor_rollout_ref`, and to the rest of the config.
    settings: str = ""
    others: str = ""
    # What makes its checkpoint, if that is not the demo model.
    make: Callable | None = None
    template: str = CHAT
    system: str = SYSTEM
    edits: bool = False


RECIPES = {
    "qwen_image": Recipe(),
    "qwen_image in int8": Recipe("rollout.quantization=int8"),
    "sd3.5": Recipe(
        """
        model.extra_tokenizers={clip:{path:tokenizer,max_length:77},t5:{path:tokenizer_3,max_length:32}}
        rollout.pipeline.true_cfg_scale=1.0 rollout.pipeline.guidance_scale=3.0 rollout.max_prompt_embed_length=109
        rollout.algo.sde_type=cps
        """,
        make=random_families.sd3,
        template=USERS_WORDS,
    ),
    "wan": Recipe(
        """
        model.algorithm=dance_grpo actor.diffusion_loss.loss_mode=dance_grpo model.fsdp_layer_prefixes=[blocks.]
        rollout.pipeline.guidance_scale=4.0 rollout.pipeline.num_frames=5 rollout.algo.sde_type=dance_sde
        """,
        """
        algorithm.adv_estimator=dance_grpo
        reward.custom_reward_function.path=pkg://demo_recipe reward.custom_reward_function.name=brightness
        """,
        random_families.wan,
        USERS_WORDS,
    ),
    "ltx2": Recipe(
        """
        rollout.pipeline.output_type=pt
        rollout.pipeline.true_cfg_scale=1.0 rollout.pipeline.guidance_scale=4.0 rollout.pipeline.num_frames=9
        rollout.algo.sde_type=cps rollout.algo.sde_contiguous=false rollout.algo.sde_window_seed=42
        actor.fsdp_config.wrap_policy.transformer_layer_cls_to_wrap=[LTX2VideoTransformerBlock]
        """,
        "reward.custom_reward_function.path=pkg://demo_recipe reward.custom_reward_function.name=brightness",
        partial(random_ltx2.ltx2, published_latents=True),
        USERS_WORDS,
    ),
}
EDIT = Recipe(
    "rollout.pipeline.max_sequence_length=128 rollout.prompt_length=256",
    "data.max_prompt_length=256",
    random_families.qwen_image_edit,
    WITH_IMAGES,
    edit.TEMPLATE.split("\n")[1].removesuffix("<|im_end|>"),
    edits=True,
)


def write_prompts(path, recipe):
    def chat(text):
        shown = "Picture 1: <image>" if recipe.edits else ""
        return [{"role": "system", "content": recipe.system}, {"role": "user", "content": shown + text}]

    same = {"data_source": "jpeg_compressibility", "negative_prompt": chat(" "), "reward_model": {"ground_truth": ""}}
    if recipe.edits:
        file = io.BytesIO()
        Image.radial_gradient("L").convert("RGB").resize((56, 56)).save(file, "PNG")
        same["images"] = [{"bytes": file.getvalue()}]
    prompts = ("a red circle", "a blue square on the left")
    pandas.DataFrame([{"prompt": chat(prompt), **same} for prompt in prompts]).to_parquet(path)


def run_job(tmp_path, recipe, *more):
    prompts = tmp_path / "prompts.parquet"
    write_prompts(prompts, recipe)
    if recipe.make:
        more = (f"model.path={random_families.write(tmp_path / 'model', recipe.make)}", *more)
    if recipe.edits:  # verl loads the processor's half for video too, and a config beside it
        transformers.Qwen2VLVideoProcessor().save_pretrained(tmp_path / "model/processor")
        (tmp_path / "model/processor/config.json").write_text('{"model_type": "qwen2_vl"}')
    settings = [f"data.train_files={prompts}", f"data.val_files={prompts}", *TRAINER.split(), *recipe.others.split()]
    own = (*SETTINGS.split(), *ACTOR.split(), *recipe.settings.split(), *more)
    for setting in (*own, f"model.custom_chat_template='{recipe.template}'"):
        settings.append(f"++actor_rollout_ref.{setting.removeprefix('+')}")
    command = [sys.executable, Path(__file__).with_name("on_cpu.py"), *settings]
    environment = os.environ | {"VERL_FILE_LOGGER_PATH": str(tmp_path / "metrics.jsonl")}
    return subprocess.run(command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True)


def trained_steps(tmp_path, recipe, *more):
    ran = run_job(tmp_path, recipe, *more)
    assert ran.returncode == 0, ran.stderr[-8000:]
    steps = [json.loads(line)["data"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    steps = [step for step in steps if "actor/grad_norm" in step]
    assert len(steps) == 3 and all(step["actor/grad_norm"] > 0 for step in steps)
    return steps, ran.stderr


def drift(steps):
    worst = max(step["rollout_corr/logprob_abs_diff_max"] for step in steps)
    print("drift", worst)
    return worst


@pytest.mark.parametrize("family", RECIPES)
def test_in_bf16_the_trainer_recomputes_the_rollouts_log_probs_after_each_sync(tmp_path, family):
    steps, _ = trained_steps(tmp_path, RECIPES[family])
    assert drift(steps) <= 1e-6


def test_a_trainer_that_cannot_give_the_stacks_bits_is_warned_and_still_trains(tmp_path):
    steps, log = trained_steps(tmp_path, Recipe("rollout.dtype=float32"))
    assert "not exactly 1: dtype" in log and drift(steps) > 1e-6


def test_such_a_trainer_is_refused_in_int8(tmp_path):
    ran = run_job(tmp_path, Recipe("rollout.dtype=float32 rollout.quantization=int8"))
    assert ran.returncode and "quantization: needs a trainer that computes as the stack does" in ran.stderr, ran.stderr


def test_a_lora_that_the_trainer_sends_only_in_part_is_refused(tmp_path):
    ran = run_job(tmp_path, Recipe("model.target_modules=all-linear"))
    assert ran.returncode and "layers that its sync leaves out" in ran.stderr, ran.stderr


def test_an_edit_whose_shapes_the_v1_trainer_has_dropped_is_refused_by_name(tmp_path):
    """Its TransferQueue carries only a rollout's tensors, and `img_shapes` is a list."""
    ran = run_job(tmp_path, EDIT)
    assert ran.returncode and "img_shapes: is" in ran.stderr, ran.stderr
