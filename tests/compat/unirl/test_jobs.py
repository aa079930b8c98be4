"""Whole jobs of UniRL's own `train_diffusion`, with flowtick's engine. All are in bf16."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.compat.unirl.checkpoints import FAMILIES

pytestmark = pytest.mark.timeout(900)
HERE = Path(__file__).parent
PROMPTS = ("a red circle", "a blue square", "a green triangle on the left", "a circle")
FULL = "~backend.lora_cfg sync._target_=flowtick.compat.unirl.WeightSync +sync.bucket_size_mb=1"
EVALUATION = "+eval_interval=3 +eval_num_prompts=2 +eval_samples_per_prompt=1"
INT8 = "+rollout.flags.quantization=int8 +backend.quantization=int8"
NFT = """
    algorithm._target_=parts.RecordedNFT ~backend.lora_cfg
    +backend.ema_lora_cfg._target_=unirl.train.configs.EmaLoraConfig
    +backend.ema_lora_cfg.target_modules=[to_q,to_v] +backend.ema_lora_cfg.ema_decay=0.5
"""
# Each job's family, and its changes to the recipe.
IN_CI = {
    "a LoRA, with a KL term and evaluation": ("sd3.5", f"+algorithm.beta=0.01 +train_resident=false {EVALUATION}"),
    "full weights": ("sd3.5", f"{FULL} +backend.fsdp_cfg.activation_checkpointing=true"),
}
SLOW = {
    "full weights, on separate workers": ("sd3.5", f"{FULL} +layout=separate num_devices=2"),
    "a LoRA, on two ranks that share a stack": ("sd3.5", "+rollout.tp_size=2 num_devices=2"),
    "a LoRA in int8": ("qwen_image", INT8),
    "full weights in int8": ("sd3.5", f"{FULL} {INT8}"),
    **{f"a LoRA for {name}": (name, "") for name in FAMILIES if name != "sd3.5"},
    **{f"all of {name}": (name, FULL) for name in ("wan22", "sensenova_u1")},
}


def family_settings(family):
    """What a recipe for that family has in the place of SD3's."""
    settings = [
        f"bundle._target_={family.path('bundle', 'Bundle')}.from_config",
        f"bundle.config._target_={family.path('config', 'PipelineConfig')}",
        f"pipeline._target_={family.path('pipeline', 'Pipeline')}",
        f"algorithm.conditions_cls.path={family.conditions}",
        f"backend.block_class_names=[{family.blocks}]",
        f"backend.lora_cfg.target_modules=[{family.targets}]",
        f"sampling._target_={family.sampling_class}",
    ]
    settings += [f"++bundle.config.{name}={value}" for name, value in family.config.items()]
    settings += [f"++sampling.{name}={value}" for name, value in family.sampling.items()]
    if family.package == "ltx2":
        settings += [
            f"pipeline._target_={family.path('pipeline', 'Pipeline')}.from_bundle",
            "+pipeline.config=${bundle.config}",
            "++bundle.config.trajectory_precision=fp32",
        ]
    if "num_frames" in family.sampling:
        settings.append("+reward.backend.kind=video")
    return settings


@pytest.fixture
def run_job(checkpoint, environment, tmp_path):
    """Gives each rank's record."""

    def run(name, changes):
        Image.radial_gradient("L").resize((96, 64)).save(tmp_path / "input.png")
        image = {"modality": "image", "role": "condition", "uri": str(tmp_path / "input.png")}
        media = {"media": [image]} if FAMILIES[name].takes_image else {}
        (tmp_path / "prompts.jsonl").write_text("\n".join(json.dumps({"prompt": one} | media) for one in PROMPTS))
        recipe = [f"--config-path={HERE}", "--config-name=recipe", f"model={checkpoint(name)}", f"folder={tmp_path}"]
        command = [sys.executable, HERE / "on_cpu.py", *recipe, *family_settings(FAMILIES[name]), *changes.split()]
        subprocess.run(command, env=environment, cwd=tmp_path, check=True)
        records = [list(map(json.loads, path.read_text().splitlines())) for path in sorted(tmp_path.glob("drift.*"))]
        print(name, records)
        return records

    return run


@pytest.mark.parametrize("job", [*IN_CI, *(pytest.param(job, marks=pytest.mark.slow) for job in SLOW)])
def test_the_ratio_is_one_on_each_batchs_first_update(job, run_job):
    records = run_job(*(IN_CI | SLOW)[job])
    assert len(records) == (2 if "two ranks" in job else 1)
    for drifts in records:
        assert len(drifts) == 6
        assert all(drift <= 1e-6 for drift in drifts[::2])
        # One update moves the ratio, so a sync that was lost would show in the next batch.
        assert all(drift > 1e-5 for drift in drifts[1::2])


def test_nfts_rollouts_are_of_its_old_policy(run_job):
    (record,) = run_job("sd3.5", f"{NFT} stack.num_updates_per_batch=1 stack.micro_batch_size=8")
    old, trained = zip(*record, strict=True)
    assert len(old) == 3 and max(old) <= 1e-6
    assert min(trained[1:]) > 1e-5


@pytest.mark.slow
def test_nft_trains_on_rollouts_without_noise(run_job):
    changes = "stack.num_updates_per_batch=1 stack.micro_batch_size=8 sampling.eta=0 sampling.guidance_scale=1"
    (deviations,) = run_job("qwen_image", f"{NFT} {changes}")
    assert len(deviations) == 3 and deviations[0] == 0 and min(deviations[1:]) > 0
