"""What verl-omni calls on its `vLLMOmniHttpServer`, answered by a flowtick stack."""

import asyncio
import json
import os
import tempfile
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc
import torch
from safetensors.torch import save_file

from flowtick import v1 as pb
from flowtick.client.aio import AsyncClient
from flowtick.compat.verl_omni import dance, fields, sampling
from flowtick.errors import Error

ADAPTER = "verl"


@dataclass
class Output:
    """The fields of verl-omni's DiffusionOutput."""

    diffusion_output: torch.Tensor  # uint8 [3, H, W] or [3, frames, H, W], or a sample's fp32 latents; empty if aborted
    log_probs: torch.Tensor | None = None  # [W]
    stop_reason: str | None = None  # "completed" or "aborted"
    num_preempted: int | None = None
    extra_fields: dict[str, Any] = field(default_factory=dict)


class RolloutServer:
    output_class: Any = Output

    def __init__(
        self,
        client: AsyncClient,
        sleeps: bool = True,
        algorithm: str = "flow_grpo",
        defaults: Mapping[str, Any] | None = None,
        pauses: bool = False,
    ) -> None:
        """Without `sleeps` the stack keeps its memory, as a replica with a GPU of its own does. `defaults` are those
        of verl-omni's sampling configs. With `pauses`, `abort_all_requests` is that of its v0.3.
        """
        sampling.check_algorithm(algorithm)
        self.client = client
        self._sleeps = sleeps
        self._algorithm = algorithm
        self._defaults = defaults
        self._pauses = pauses
        self._capabilities: pb.Capabilities | None = None
        self.global_steps: int | None = None
        # The version of the last sync, and the trainer's step for each version.
        self._version = 0
        self._steps: dict[int, int] = {}
        self._adapter: str | None = None
        self._admitting = asyncio.Event()
        self._admitting.set()
        self._running: dict[asyncio.Task[Any], str] = {}

    async def generate(
        self,
        prompt_ids: Any,
        sampling_params: Mapping[str, Any],
        request_id: str,
        *,
        negative_prompt_ids: Any = None,
        prompt_mask: Any = None,
        priority: int = 0,
        **others: Any,
    ) -> Any:
        """One rollout. `others` are its `image_data`, its `extra_prompt_ids` and their negative twin."""
        asked = sampling.keywords(sampling_params, self._algorithm, self._defaults)
        sent = {"prompt_ids": prompt_ids, "prompt_mask": prompt_mask, "negative_prompt_ids": negative_prompt_ids}
        while not self._admitting.is_set():
            await self._admitting.wait()
        began = self.global_steps
        task = asyncio.create_task(
            self._rollout(sent | others, asked | {"priority": priority or None}, sampling_params)
        )
        self._running[task] = request_id
        try:
            # Unlike awaiting the task, this tells an abort, which cancels it, from a cancel of this call.
            await asyncio.wait([task])
        finally:
            task.cancel()
            del self._running[task]
        if task.cancelled() or (isinstance(error := task.exception(), Error) and error.code == grpc.StatusCode.ABORTED):
            nothing = torch.empty(0, dtype=torch.float32 if asked["output_type"] == "latent" else torch.uint8)
            return self.output_class(
                diffusion_output=nothing, stop_reason="aborted", extra_fields={"global_steps": began}
            )
        return task.result()

    async def _rollout(self, sent: Mapping[str, Any], asked: dict[str, Any], theirs: Mapping[str, Any]) -> Any:
        if self._capabilities is None:
            self._capabilities = await self.client.capabilities()
        served = self._capabilities
        request = fields.prompts(sent, served) | asked | sampling.scales(asked, served)
        if self._algorithm == "dance_grpo":
            trainers = {"true_cfg_scale": asked.get("true_cfg_scale", 1)}
            request |= dance.changes(request | trainers, theirs.get("global_steps"), served)
        if theirs.get("output_type") == "both" or self._algorithm in sampling.NOISELESS:
            request["outputs"] = fields.outputs(request, self._algorithm, served)
        adapter = self._adapter
        version = self._version
        result = await self.client.rollout(**request, adapter=adapter)
        for warning in result.warnings:
            warnings.warn(warning, stacklevel=1)
        # A request that waited, or ran again after a death, ran on the weights of that time; but one that was sent
        # before the first LoRA ran without it.
        if adapter == self._adapter:
            version = result.weights_version
        own = {name: tensor[0] for name, tensor in result.torch().items()}
        versions = {"global_steps": self._steps_at(version), "weights_version": result.weights_version}
        return self.output_class(
            diffusion_output=own["pixels"].movedim(-1, 0).contiguous() if "pixels" in own else own["latents"],
            log_probs=own.get("all_log_probs"),
            stop_reason="completed",
            extra_fields=fields.extra(result, own, self._algorithm, served) | versions,
        )

    def _steps_at(self, version: int) -> int | None:
        return next((self._steps[synced] for synced in reversed(self._steps) if synced <= version), None)

    async def update_weights(
        self, weights: Mapping[str, torch.Tensor], peft_config: Mapping[str, Any] | None = None
    ) -> int:
        """With `peft_config`, a LoRA that every later request uses; without, base weights. Returns the version."""
        if peft_config is None:
            self._version = await self.client.update_weights(weights)
            return self._version
        # As peft's own folder, from which the client reads each layer's scaling.
        with tempfile.TemporaryDirectory(prefix="flowtick-") as folder:
            scaling = {name: peft_config.get(name) for name in ("lora_alpha", "alpha_pattern", "use_rslora")}
            Path(folder, "adapter_config.json").write_text(json.dumps(scaling))
            dense = {name: tensor.contiguous() for name, tensor in weights.items()}
            await asyncio.to_thread(save_file, dense, Path(folder, "adapter_model.safetensors"))
            self._version = await self.client.load_adapter(ADAPTER, folder)
        self._adapter = ADAPTER
        return self._version

    async def set_global_steps(self, global_steps: int) -> None:
        """The step that the weights of the last sync are from."""
        self.global_steps = global_steps
        self._steps[self._version] = global_steps

    async def sleep(self) -> None:
        if self._sleeps:
            await self.wait_for_requests_to_drain()
            await self.client.sleep()

    async def wake_up(self, tags: list[str] | None = None) -> None:
        """Any of verl's tags wakes the whole stack: it has weights, and no KV cache."""
        await self.client.wake()

    async def wait_for_requests_to_drain(self, timeout: float | None = None) -> None:
        if self._running:
            await asyncio.wait(list(self._running), timeout=timeout)

    async def abort_all_requests(self, reset_prefix_cache: bool = True) -> dict[str, Any]:
        """verl-omni's v0.3 aborts at once, and holds new requests until `resume_generation`. An aborted sample starts
        over, so its v0.2 first gives requests time to finish.
        """
        if self._pauses:
            self._admitting.clear()
        else:
            await self.wait_for_requests_to_drain(float(os.environ.get("VERL_OMNI_ABORT_DRAIN_TIMEOUT_S", 120)))
        aborted = await self._abort(list(self._running))
        return {"aborted_count": len(aborted), "request_ids": aborted}

    async def resume_generation(self, **_: Any) -> None:
        self._admitting.set()

    async def abort_request(self, request_id: str, reset_prefix_cache: bool = True) -> dict[str, Any]:
        aborted = await self._abort([task for task, name in self._running.items() if name == request_id])
        return {"aborted": bool(aborted), "request_id": request_id}

    async def _abort(self, tasks: list[asyncio.Task[Any]]) -> list[str]:
        aborted = [self._running[task] for task in tasks if task.cancel()]
        await asyncio.gather(*tasks, return_exceptions=True)
        return aborted

    async def _nothing_to_do(self, **_: Any) -> None:
        """No cache outlives its weights, and a replica refuses a profiler at launch."""

    clear_kv_cache = release_kv_cache = resume_kv_cache = _nothing_to_do
    start_profile = stop_profile = _nothing_to_do
