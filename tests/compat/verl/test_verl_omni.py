"""verl-omni's own configs, server manager, agent loop, weight sync and log-probs, on a replica of two workers."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import hydra
import numpy as np
import pytest
import ray
import torch
from demo_recipe import CHAT, SETTINGS, SYSTEM
from verl import DataProto
from verl.utils import tensordict_utils
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.llm_server import LLMServerManager

from tests.support.checks import refused

pytestmark = pytest.mark.timeout(900)


def compose(*changes):
    import verl_omni

    with hydra.initialize_config_dir(str(Path(verl_omni.__file__).parent / "trainer/config"), version_base=None):
        overrides = [f"actor_rollout_ref.{setting}" for setting in (*SETTINGS.split(), *changes)]
        config = hydra.compose(
            "diffusion_trainer", [*overrides, "+actor_rollout_ref.rollout.engine_kwargs.flowtick.threads=1"]
        )
    config.actor_rollout_ref.model.custom_chat_template = CHAT
    return config


@pytest.fixture(scope="module")
def job():
    from plain_worker import Worker

    config = compose("rollout.data_parallel_size=2")
    ray.init("local", num_cpus=4, include_dashboard=False, object_store_memory=2**28, _node_ip_address="127.0.0.1")
    try:
        workers = [ray.remote(Worker).remote(config.actor_rollout_ref, rank) for rank in range(2)]
        manager = LLMServerManager.create(config=config, worker_group=SimpleNamespace(workers=workers, world_size=2))
        yield SimpleNamespace(config=config, workers=workers, manager=manager, replica=manager.get_replicas()[0])
    finally:
        ray.shutdown()


def generate(job, **meta_info):
    from verl_omni.agent_loop import DiffusionAgentLoopWorker

    def chats(*texts):
        return np.array([[{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}] for text in texts])

    prompts = {
        "raw_prompt": chats("a red circle", "a big blue square on the left"),
        "raw_negative_prompt": chats(*"  "),
    }
    batch = DataProto(non_tensor_batch=prompts).repeat(2)
    batch.meta_info = {"global_steps": 0, "rollout_seed": 1} | meta_info
    return asyncio.run(DiffusionAgentLoopWorker(job.config, job.manager.get_client()).generate_sequences(batch))


@torch.no_grad()
def drift(job, model, output):
    """By verl-omni's training adapter and scheduler."""
    from verl_omni.pipelines.qwen_image_flow_grpo.diffusers_training_adapter import QwenImage

    config, batch = omega_conf_to_dataclass(job.config.actor_rollout_ref.model), output.batch.clone()
    tensordict_utils.assign_non_tensor(batch, height=64, width=64, vae_scale_factor=8)
    names = ("all_latents", "all_timesteps", "prompt_embeds", "prompt_embeds_mask")
    tensors = [batch[name] for name in (*names, "negative_prompt_embeds", "negative_prompt_embeds_mask")]
    scheduler, found = QwenImage.build_scheduler(config), []
    for step in range(2):
        inputs = QwenImage.prepare_model_inputs(model, config, *tensors, batch, step)
        found.append(QwenImage.forward_and_sample_previous_step(model, scheduler, config, *inputs, batch, step)[0])
    return float((torch.stack(found, 1) - batch["rollout_log_probs"]).expm1().abs().max())


def test_the_agent_loop_gets_images_of_its_prompts(job):
    from tools import shapes

    for validate in (False, True):
        output = generate(job, validate=validate)
        images = output.batch["responses"]
        assert (images.dtype, images.shape) == (torch.uint8, (4, 3, 64, 64))
        assert shapes.judge(images[3].permute(1, 2, 0).numpy()) == ("blue", "square", "left")
        assert ("rollout_log_probs" in output.batch) != validate
        assert torch.equal(images[0], images[1]) == validate  # which gives every sample one seed


def test_the_trainers_ratio_is_one_after_each_kind_of_weight_sync(job):
    def first_sync_of_base_then_lora():
        asyncio.run(job.replica.sleep())
        ray.get([worker.update_weights.remote(global_steps=1, mode="naive") for worker in job.workers])

    def later_sync_of_lora_alone():
        asyncio.run(job.replica.sleep())
        ray.get([worker.update_weights.remote(global_steps=2, mode="naive") for worker in job.workers])

    def sync_through_a_checkpoint_engine():
        kwargs = {"peft_config": model.peft_config["default"].to_dict()}
        ray.get(job.replica.server_handle.collective_rpc.remote("set_pending_lora_peft_config", kwargs=kwargs))
        asyncio.run(job.replica.abort_all_requests())
        asyncio.run(job.replica.release_kv_cache())
        ray.get([worker.send_as_a_checkpoint_engine_does.remote(3) for worker in job.workers])
        asyncio.run(job.replica.resume_kv_cache())
        asyncio.run(job.replica.resume_generation())

    ray.get(job.workers[0].disturb.remote("proj_out.bias"))
    output = generate(job)
    for sync in (first_sync_of_base_then_lora, later_sync_of_lora_alone, sync_through_a_checkpoint_engine):
        model = ray.get(job.workers[0].disturb.remote("lora_B"))
        assert drift(job, model, output) > 1e-4
        sync()
        output = generate(job)
        assert drift(job, model, output) < 1e-5
    assert set(output.non_tensor_batch["global_steps"]) == {3}


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ("rollout.pipeline_model_parallel_size=2", "pipeline_model_parallel_size"),
        ("model.algorithm=unknown", "algorithm"),
        ("rollout.quantization=fp8", "quantization"),
        ("rollout.prometheus.enable=true", "prometheus"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_at_launch(change, field):
    with refused(field):
        LLMServerManager.create(config=compose(change), worker_group=SimpleNamespace(workers=[None] * 2, world_size=2))
