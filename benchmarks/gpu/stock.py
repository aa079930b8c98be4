"""The parts that run stock diffusers with peft, on the same random weights."""

import pickle
from typing import Any

import numpy as np
import peft
import torch
from diffusers import QwenImagePipeline, QwenImageTransformer2DModel

from benchmarks.adapted import add_lora
from benchmarks.gpu.results import Result
from benchmarks.gpu.setting import TEXT_TOKENS, Setting
from flowtick import training
from tools import random_model, reference


class Stock:
    def __init__(self, setting: Setting, compiled: bool) -> None:
        self.setting = setting
        device, dtype = setting.placement.device, setting.placement.dtype
        with torch.device("meta"):
            self.model = QwenImageTransformer2DModel.from_config(setting.config).eval()
        shapes = {name: tuple(weight.shape) for name, weight in self.model.state_dict().items()}
        weights = {name: random_model.tensor(name, shape, device, dtype) for name, shape in shapes.items()}
        self.model.load_state_dict(weights, assign=True)
        # Its tables are neither parameters nor buffers.
        self.model.pos_embed = type(self.model.pos_embed)(10000, setting.config["axes_dims_rope"], scale_rope=True)
        add_lora(self.model, setting.size.rank)
        peft.set_peft_model_state_dict(self.model, setting.lora())
        self.pipeline = QwenImagePipeline.from_pretrained(setting.checkpoint.path, transformer=self.model)
        self.pipeline.to(device, dtype)
        if compiled:
            self.model.compile_repeated_blocks(fullgraph=True, dynamic=True)

    def step(self) -> Result:
        side, device = self.setting.size.step_side, self.model.device
        x = torch.randn(1, (side // 16) ** 2, 64, device=device)
        branches = [embeds.to(device) for embeds in self.setting.embeds(*TEXT_TOKENS)]
        timestep = torch.tensor(750.0, device=device)

        def step() -> None:
            for embeds in branches:
                reference.velocity(self.pipeline, x, timestep, embeds, side, side)

        adapted = self.setting.milliseconds(step, "lora_")
        self.model.disable_adapters()
        plain = self.setting.milliseconds(step)
        self.model.enable_adapters()
        return plain | adapted

    def rollouts(self) -> Result:
        """A group as one batch, which is stock's best case."""
        group = self.setting.size.group
        request = self.setting.request(1)
        request.update(seed=0, num_outputs_per_prompt=group)
        warm_up: dict[str, Any] = dict(request, num_inference_steps=3)
        reference.rollout(self.pipeline, **warm_up)
        seconds = self.setting.seconds(lambda: reference.rollout(self.pipeline, **request))
        return {"seconds_each": round(seconds / group, 4), "per_second": round(group / seconds, 2)}

    def drift(self) -> Result:
        """One of the gateway's rollouts against stock's, in bf16. Stock without the LoRA shows what wrong would be."""
        request, ours = pickle.loads((self.setting.scratch / "rollout.pickle").read_bytes())
        batch = training.collate(ours).to(self.model.device)

        def distances() -> dict[str, float]:
            theirs = reference.rollout(self.pipeline, **request)["after"][:, 0]
            first_step = float(np.sqrt(np.mean((ours.all_latents[:, 1] - theirs) ** 2)))
            return {"first_step_rms": first_step, "ratio_drift": training.drift(self.model, batch)}

        found = distances()
        self.model.disable_adapters()
        without_lora = distances()
        self.model.enable_adapters()
        if not found["first_step_rms"] < without_lora["first_step_rms"] / 2:
            raise AssertionError(f"our rollout is {found} from stock's, and {without_lora} from one with no LoRA")
        return {**found, "without_lora": without_lora}
