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

from flowtick.client.aio import AsyncClient
from flowtick.client.result import Result
from flowtick.compat.verl_omni import sampling
from flowtick.errors import Error, invalid
from flowtick.parameters import EMBEDDINGS

ADAPTER = "verl"


@dataclass
class Output:
    """The fields of verl-omni's DiffusionOutput."""

    diffusion_output: torch.Tensor  # uint8 [3, H, W], or fp32 latents [T, C]; empty if aborted
    log_probs: torch.Tensor | None = None  # [W]
    stop_reason: str | None = None  # "completed" or "aborted"
    num_preempted: int | None = None
    extra_fields: dict[str, Any] = field(default_factory=dict)


class RolloutServer:
    output_class: Any = Output

    def __init__(self, client: AsyncClient, sleeps: bool = True) -> None:
        """Without `sleeps` the stack keeps its memory, as a replica with a GPU of its own does."""
        self.client, self._sleeps = client, sleeps
        self.global_steps: int | None = None
        self._adapter: str | None = None
        self._running: dict[asyncio.Task[Result], str] = {}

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
        """One rollout. `others` are its images, videos, audio and further encoders' IDs, which must all be empty."""
        if priority:
            raise invalid("priority", "is not supported: requests share each tick equally; leave it at 0")
        for name, value in others.items():
            if value is not None and not (isinstance(value, list | tuple | Mapping) and not value):
                raise invalid(name, "is not supported: rollouts are made from one text encoder's IDs; leave it out")
        asked = sampling.keywords(sampling_params)
        prompts = {"prompt_ids": prompt_ids, "prompt_mask": prompt_mask, "negative_prompt_ids": negative_prompt_ids}
        # Read now: a request ends on the weights that it began with.
        fields: dict[str, Any] = {"global_steps": self.global_steps}
        task = asyncio.create_task(self.client.rollout(**prompts, **asked, adapter=self._adapter))
        self._running[task] = request_id
        try:
            # Unlike awaiting the task, this tells an abort, which cancels it, from a cancel of this call.
            await asyncio.wait([task])
        finally:
            task.cancel()
            del self._running[task]
        as_latents = asked["output_type"] == "latent"
        if task.cancelled() or (isinstance(error := task.exception(), Error) and error.code == grpc.StatusCode.ABORTED):
            nothing = torch.empty(0, dtype=torch.float32 if as_latents else torch.uint8)
            return self.output_class(diffusion_output=nothing, stop_reason="aborted", extra_fields=fields)
        result = task.result()
        for warning in result.warnings:
            warnings.warn(warning, stacklevel=1)
        own = {name: tensor[0] for name, tensor in result.torch().items()}
        fields |= {name: own.get(name) for name in ("all_latents", "all_timesteps", *EMBEDDINGS)}
        return self.output_class(
            diffusion_output=own["latents"] if as_latents else own["pixels"].permute(2, 0, 1).contiguous(),
            log_probs=own.get("all_log_probs"),
            stop_reason="completed",
            extra_fields=fields | {"weights_version": result.weights_version},
        )

    async def update_weights(
        self, weights: Mapping[str, torch.Tensor], peft_config: Mapping[str, Any] | None = None
    ) -> int:
        """With `peft_config`, a LoRA that every later request uses; without, base weights. Returns the version."""
        if peft_config is None:
            return await self.client.update_weights(weights)
        # As peft's own folder, from which the client reads each layer's scaling.
        with tempfile.TemporaryDirectory(prefix="flowtick-") as folder:
            scaling = {name: peft_config.get(name) for name in ("lora_alpha", "alpha_pattern", "use_rslora")}
            Path(folder, "adapter_config.json").write_text(json.dumps(scaling))
            dense = {name: tensor.contiguous() for name, tensor in weights.items()}
            await asyncio.to_thread(save_file, dense, Path(folder, "adapter_model.safetensors"))
            version = await self.client.load_adapter(ADAPTER, folder)
        self._adapter = ADAPTER
        return version

    async def set_global_steps(self, global_steps: int) -> None:
        self.global_steps = global_steps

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
        """An aborted sample starts over, so requests first get the time to finish that verl-omni gives them."""
        await self.wait_for_requests_to_drain(float(os.environ.get("VERL_OMNI_ABORT_DRAIN_TIMEOUT_S", 120)))
        aborted = await self._abort(list(self._running))
        return {"aborted_count": len(aborted), "request_ids": aborted}

    async def abort_request(self, request_id: str, reset_prefix_cache: bool = True) -> dict[str, Any]:
        aborted = await self._abort([task for task, name in self._running.items() if name == request_id])
        return {"aborted": bool(aborted), "request_id": request_id}

    async def _abort(self, tasks: list[asyncio.Task[Result]]) -> list[str]:
        aborted = [self._running[task] for task in tasks if task.cancel()]
        await asyncio.gather(*tasks, return_exceptions=True)
        return aborted

    async def _nothing_to_do(self, **_: Any) -> None:
        """No cache outlives its weights, generation is never paused, and a replica refuses a profiler at launch."""

    clear_kv_cache = release_kv_cache = resume_kv_cache = resume_generation = _nothing_to_do
    start_profile = stop_profile = _nothing_to_do
