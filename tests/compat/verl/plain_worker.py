"""verl-omni's worker with its own `update_weights`, and a plain diffusers model in place of its FSDP engine."""

import os
from types import SimpleNamespace

import torch
from diffusers import QwenImageTransformer2DModel
from peft import LoraConfig, get_peft_model_state_dict
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.base import get_rollout_class
from verl_omni.workers.engine_workers import ActorRolloutRefWorker


class Worker(ActorRolloutRefWorker):
    def __init__(self, config, rank):
        os.environ.update(RANK=str(rank), RAY_LOCAL_WORLD_SIZE="2")
        self.config, self.peft_merge, self.layered_summon = config, False, False
        self.base_sync_done, self._zmq_update_seq = False, 0
        self.model = QwenImageTransformer2DModel.from_pretrained(config.model.path, subfolder="transformer")
        self.model.add_adapter(LoraConfig(r=4, lora_alpha=8, target_modules=["to_q", "to_v", "to_out.0"]))
        engine = SimpleNamespace(module=self.model, get_per_tensor_param=self.tensors)
        engine.engine_config = SimpleNamespace(strategy="none")  # so the replica leaves the model as it is
        self.actor = SimpleNamespace(engine=engine)
        rollout = omega_conf_to_dataclass(config.rollout)
        self.rollout = get_rollout_class(rollout.name, rollout.mode)(rollout, config.model, None)

    def tensors(self, base_sync_done, **_):
        if base_sync_done:
            tensors = get_peft_model_state_dict(self.model)
        else:
            tensors = {name: tensor for name, tensor in self.model.state_dict().items() if "lora_" not in name}
        named = ((f"transformer.{name}", tensor) for name, tensor in tensors.items())
        return named, self.model.peft_config["default"].to_dict()

    def _offload_actor_and_empty_cache(self, timings):
        pass

    @torch.no_grad()
    def disturb(self, part):
        """Stands in for training: moves the weights whose names hold `part`, and returns the model."""
        for name, weight in self.model.named_parameters():
            if part in name:
                weight += 0.1 * torch.randn_like(weight)
        return self.model

    async def send_as_a_checkpoint_engine_does(self, global_steps):
        await self.rollout.update_weights(self.tensors(True)[0], global_steps=global_steps)
