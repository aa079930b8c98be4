"""A UniRL rollout engine: a stack on the GPUs of a worker, or of a tensor-parallel group of workers."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from unirl.distributed.group.dispatch import Dispatch, distributed
from unirl.rollout.engine.base import BaseRolloutEngine
from unirl.rollout.engine.sigma_verify import verify_engine_used_sigmas
from unirl.sde.runtime import ensure_sample_sigmas
from unirl.utils.dtypes import parse_torch_dtype

from flowtick.client.blocking import Client
from flowtick.compat import layouts, lora
from flowtick.compat.unirl import families, ltx2, samples, sensenova
from flowtick.compat.unirl.backend import QUANTIZATION
from flowtick.errors import Error, invalid
from flowtick.launcher.stack import serve

ADAPTER = "unirl"
# By the class of the bundle's config.
FAMILIES = {
    "SD3PipelineConfig": families.SD3,
    "QwenImagePipelineConfig": families.QwenImage,
    "QwenImageEditPlusPipelineConfig": families.QwenImageEditPlus,
    "Flux2KleinPipelineConfig": families.Flux2Klein,
    "ZImagePipelineConfig": families.ZImage,
    "WAN21PipelineConfig": families.Wan21,
    "WAN22PipelineConfig": families.Wan22,
    "LTX2PipelineConfig": ltx2.Ltx2,
    "SenseNovaU1PipelineConfig": sensenova.SenseNova,
}


class RolloutEngine(BaseRolloutEngine):
    _component_name = "flowtick"
    _accepts_rollout_tp_kwargs = True

    def __init__(
        self,
        *,
        model_config: Any,
        strategy: Any,
        flags: Mapping[str, Any] | None = None,
        tp_size: int = 1,
        tp_rank: int = 0,
        tp_visible_devices: list[str] | None = None,
        pp_size: int = 1,
        pp_rank: int = 0,
        ep_size: int = 1,
        ep_rank: int = 0,
    ) -> None:
        """`model_config` is the bundle's config, and `strategy` the pipeline's. `flags` go to `flowtick.serve`."""
        super().__init__()
        for name, size in (("pp_size", pp_size), ("ep_size", ep_size)):
            if size != 1:
                raise invalid(name, "has no counterpart in flowtick; set it to 1, and split the model with tp_size")
        kind = type(model_config).__name__
        if kind not in FAMILIES:
            raise invalid("model_config", f"is a {kind}; flowtick's engine takes one of {', '.join(FAMILIES)}")
        self._family = FAMILIES[kind](model_config)
        self._sde_type = samples.sde_type(strategy)
        self._schedule = self._family.schedule()
        dtype = parse_torch_dtype(model_config.model_precision, field_name="model_precision")
        chosen = {"model": self._family.path, "dtype": str(dtype).removeprefix("torch.")}
        chosen |= layouts.flags(tp_size, "tp_size", flags or {})
        self._quantization = chosen.get("quantization")
        self._adapter: str | None = None
        self._asleep = False
        self._closing = contextlib.ExitStack()
        # The group's first worker runs the stack, and the others only hold their GPUs for it.
        self.client: Client | None = None
        if tp_rank != 0:
            return
        if tp_visible_devices:
            # For the stages, whenever they start. This worker's own CUDA has read the variable already.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(tp_visible_devices)
        stack = self._closing.enter_context(serve(**chosen))
        self.client = self._closing.enter_context(Client(stack.address, chosen.get("token")))
        self._capabilities = self.client.capabilities()

    def setup(self, *, rank_info: Any, **others: Any) -> None:
        if rank_info.sp_size != 1:
            self.shutdown()
            raise invalid("sp_size", "would have each worker repeat the same rollouts; give the engine tp_size instead")
        super().setup(rank_info=rank_info, **others)

    @distributed(dispatch_mode=Dispatch.DP_SCATTER)
    def generate(self, sample: Any) -> Any:
        if self.client is None:
            return None  # UniRL reads the result of the group's first worker
        ensure_sample_sigmas(sample, self._schedule)
        part = sample.parts[-1]
        groups = samples.groups(self._family, sample)
        keywords = samples.shared_keywords(self._family, part.sampling_params, self._sde_type)
        keywords = samples.as_served(self._family, keywords, "image" in groups[0], self._capabilities)
        finished = {}
        running = self.client.rollout_many(groups, adapter=self._adapter, **keywords)
        with contextlib.closing(running):
            for index, result in running:
                if isinstance(result, Error):
                    raise result
                finished[index] = result
        results = [finished[index] for index in sorted(finished)]
        ran = torch.tensor(results[0].sigmas)
        verify_engine_used_sigmas(ran, expected=part.sampling_params.sigmas, engine_name=self._component_name)
        filled = samples.filled(self._family, part, [group["prompt"] for group in groups], results, self._sde_type)
        return self._stamp_output_version(sample.with_parts([*sample.parts[:-1], filled]))

    def set_lora_from_tensors(
        self, adapter_name: str, lora_tensors: Mapping[str, torch.Tensor], *, peft_config: Any = None
    ) -> None:
        """Load the LoRA that every later rollout uses."""
        self._require_same_arithmetic((peft_config or {}).get(QUANTIZATION))
        if self.client is not None:
            self.client.load_adapter(ADAPTER, self._renamed(lora.with_alphas(lora_tensors, peft_config or {})))
            self._adapter = ADAPTER

    set_lora_from_tensors_copy = set_lora_from_tensors

    def update_weights(self, weights: Mapping[str, torch.Tensor], quantization: str | None = None) -> None:
        """Replace some of the transformer's weights. `WeightSync` calls this for each bucket."""
        self._require_same_arithmetic(quantization)
        if self.client is not None:
            self.client.update_weights(self._renamed(weights))

    def _require_same_arithmetic(self, trainers: str | None) -> None:
        if trainers != self._quantization:
            problem = f"is {self._quantization} in the rollout's flags, and {trainers} in the backend"
            raise invalid("quantization", f"{problem}; give flowtick's Backend and the flags the same")

    def _renamed(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        return {self._family.weight_name(name): tensor for name, tensor in weights.items()}

    def tp_per_stage(self) -> NoReturn:
        """The first thing that a LoRA sync with `verify` asks for."""
        raise invalid("verify", "reads checksums from vLLM's layers, which a stack has not; set sync.verify to false")

    def _refuse_transport(self, **_: Any) -> NoReturn:
        raise invalid("sync", "is a transport of vLLM or SGLang; use flowtick.compat.unirl.WeightSync for full weights")

    update_weights_from_tensor = update_weights_from_ipc = init_weights_update_group = _refuse_transport

    @distributed(dispatch_mode=Dispatch.BROADCAST)
    def sleep(self) -> None:
        if self.client is not None:
            self.client.sleep()
        self._asleep = True

    @distributed(dispatch_mode=Dispatch.BROADCAST)
    def wake_up(self) -> None:
        if self.client is not None:
            self.client.wake()
        self._asleep = False

    @property
    def is_offloaded(self) -> bool:
        return self._asleep

    def health_check(self) -> bool:
        return self.client is None or all(stage.healthy for stage in self.client.status().stages)

    def shutdown(self) -> None:
        self._closing.close()
