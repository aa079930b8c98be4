"""SenseNova-U1.5 under UniRL. UniRL has its own code for the model, so its trainer is given flowtick's instead."""

import math
import re
from typing import Any

from torch import Tensor, nn
from unirl.sde.runtime import FlowMatchSchedulePolicy

from flowtick.checkpoint import Checkpoint
from flowtick.compat.unirl.families import Family, Tensors, on_exact_grid
from flowtick.models.sensenova import source
from flowtick.models.sensenova.model import SenseNovaModel
from flowtick.options import ModelOptions


class SenseNova(Family):
    scale = "true_cfg_scale"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._settings = Checkpoint.of(ModelOptions(model=self.path)).config("config.json")

    def schedule(self) -> Any:
        return FlowMatchSchedulePolicy.static_only(self.config.timestep_shift)

    def sigmas(self, params: Any) -> Tensor:
        return on_exact_grid(params.sigmas)

    def keywords(self, params: Any) -> dict[str, Any]:
        extra = {"cfg_norm": params.cfg_norm, "cfg_interval": list(params.cfg_interval), "t_eps": params.t_eps}
        return super().keywords(params) | {"negative_prompt": None, "extra_args": extra}

    def outputs(self, params: Any) -> list[str]:
        branches = [source.FULL, source.EMPTY] if self.is_guided(params) else [source.FULL]
        return [branch + name for branch in branches for name in ("prompt_embeds", "prompt_positions")]

    def conditions(self, tensors: Tensors, prompt: str, params: Any) -> dict[str, Any]:
        """Where UniRL keeps a prompt's KV cache and the image's positions, `Trainable` reads the prompt's tensors."""
        from unirl.models.sensenova_u1.conditions import SenseNovaU1Conditions

        count = len(tensors["latents"])

        def each(name: str) -> list[Any]:
            return [tensors[name][:1] if name in tensors else None] * count

        return SenseNovaU1Conditions(
            prompts=[prompt] * count,
            condition_caches=each("prompt_embeds"),
            condition_image_indexes=each("prompt_positions"),
            uncondition_caches=each(f"{source.EMPTY}prompt_embeds"),
            uncondition_image_indexes=each(f"{source.EMPTY}prompt_positions"),
            image_shapes=[(params.height, params.width)] * count,
        ).to_dict()

    def initial_latents(self, noise: Tensor, params: Any) -> Tensor:
        return source.pack(noise * self._noise_scale(params), source.token_side(self._settings))

    def log_probs(self, log_probs: Tensor, params: Any, sde_type: str) -> Tensor:
        """UniRL's are of the pixels divided by the initial noise's scale."""
        scale = self._noise_scale(params)
        return log_probs / scale**2 if sde_type == "cps" else log_probs + math.log(scale)

    def weight_name(self, name: str) -> str:
        return re.sub(r"^(model\.)+", "", name)

    def _noise_scale(self, params: Any) -> float:
        return source.noise_scale(self._settings, params.height, params.width)


class Trainable(nn.Module):
    """Takes the calls of UniRL's `SenseNovaU1TrainableModel`, and has the same names for its weights."""

    def __init__(self, bundle: Any) -> None:
        """Takes the weights from the bundle's model, which keeps only its settings."""
        super().__init__()
        self._config = bundle.model.config
        self.model = SenseNovaModel.empty(Checkpoint.of(ModelOptions(model=bundle.pretrained_path)))
        theirs = dict(bundle.model.named_parameters(remove_duplicate=False))
        for name in self.model.state_dict():
            holder, _, key = name.rpartition(".")
            self.model.get_submodule(holder).register_parameter(key, theirs[name])
        for name in theirs:
            holder, _, key = name.rpartition(".")
            bundle.model.get_submodule(holder).register_parameter(key, None)

    def forward(
        self,
        mode: str,
        *,
        packed_pixels: Tensor,
        data_time: Tensor,
        image_shape: tuple[int, int],
        prefix_cache: Tensor,
        image_indexes: Tensor,
        uncondition_prefix_cache: Tensor | None = None,
        uncondition_image_indexes: Tensor | None = None,
        **_: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """d(pixels)/dt for the prompt; with guidance, also for the empty prompt."""
        time = data_time.expand(len(packed_pixels))
        remaining = max(1 - float(data_time), self._config.t_eps)

        def velocity(embeds: Tensor, positions: Tensor | None) -> Tensor:
            embeds = embeds.to(packed_pixels.device)
            (clean,) = self.model(packed_pixels, time, image_shape, embeds, positions, return_dict=False)
            return (clean - packed_pixels) / remaining

        positive = velocity(prefix_cache, image_indexes)
        if uncondition_prefix_cache is None:
            return positive
        return positive, velocity(uncondition_prefix_cache, uncondition_image_indexes)
