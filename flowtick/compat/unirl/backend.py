"""UniRL's FSDP backend, with a model that computes as the denoiser does."""

from collections.abc import Callable
from functools import partial
from typing import Any

from diffusers import ModelMixin
from unirl.train.backend.fsdp import FSDPBackend
from unirl.utils.dtypes import parse_torch_dtype

from flowtick.compat import trainers
from flowtick.compat.unirl import sensenova
from flowtick.errors import invalid
from flowtick.models.sensenova.model import Block

# The key of a LoRA's config by which the engine learns how the trainer computes.
QUANTIZATION = "flowtick_quantization"


class Backend(FSDPBackend):
    """Takes the settings of `FSDPBackend`, and the `quantization` that the engine's flags have."""

    def __init__(self, *, bundle: Any, fsdp_cfg: Any, quantization: str | None = None, **settings: Any) -> None:
        if parse_torch_dtype(fsdp_cfg.param_dtype, field_name="param_dtype") != bundle.dtype:
            problem = f"is {fsdp_cfg.param_dtype}, and the stack serves the bundle's model_precision, {bundle.dtype}"
            raise invalid("param_dtype", f"{problem}; make them equal, and set master_dtype for fp32 master weights")
        if fsdp_cfg.use_torch_compile:
            raise invalid("use_torch_compile", "would compile blocks that flowtick's layers replace; turn it off")
        for name in ("lora_cfg", "ema_lora_cfg"):
            if getattr(settings.get(name), "dropout", 0):
                raise invalid(f"{name}.dropout", "is not part of a rollout, so the ratio would not be 1; set it to 0")
        if type(bundle).__name__ == "SenseNovaU1Bundle":
            bundle.transformer = sensenova.Trainable(bundle)
            settings["block_class_names"] = [Block.__name__]
        super().__init__(bundle=bundle, fsdp_cfg=fsdp_cfg, **settings)
        for module in self.model.modules():  # Wan 2.2 has two transformers
            if isinstance(module, ModelMixin):
                trainers.prepare(module, self.weight_sync_dtype, quantization)
        self.quantization = quantization
        if quantization:
            # Beside the tensors, UniRL's LoRA syncs carry only this dict to the engine.
            for config in getattr(self.model, "peft_config", {}).values():
                config.to_dict = partial(_with_quantization, config.to_dict, quantization)


def _with_quantization(to_dict: Callable[[], dict[str, Any]], quantization: str) -> dict[str, Any]:
    return to_dict() | {QUANTIZATION: quantization}
