"""What verl-omni calls on its `vLLMOmniHttpServer`, answered by a flowtick stack."""

import asyncio
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc
import torch

from flowtick import v1 as pb
from flowtick.client.aio import AsyncClient
from flowtick.compat import lora
from flowtick.compat.verl_omni import dance, fields, ltx2, media, sampling
from flowtick.errors import Error, invalid
from flowtick.protocol.adapter_keys import FIRST, SECOND

ADAPTER = "verl"
Bucket = Sequence[tuple[str, torch.Tensor]]
Receive = Callable[[Callable[..., None]], None]


@dataclass
class Output:
    """The fields of verl-omni's DiffusionOutput."""

    diffusion_output: torch.Tensor  # a uint8 image or clip, or a sample's fp32 latents; empty if aborted
    log_probs: torch.Tensor | None = None  # [W]
    stop_reason: str | None = None  # "completed" or "aborted"
    num_preempted: int | None = None
    extra_fields: dict[str, Any] = field(default_factory=dict)
    artifacts: dict[str, media.Artifact] = field(default_factory=dict)
    primary_artifact: str | None = None
    preview_artifact: str | None = None


class RolloutServer:
    def __init__(
        self,
        client: AsyncClient,
        sleeps: bool = True,
        algorithm: str = "flow_grpo",
        defaults: Mapping[str, Any] | None = None,
        pauses: bool = False,
        names_media: bool = False,
        transformer: str = FIRST,
        layers: Collection[str] = (),
    ) -> None:
        """Without `sleeps` the stack keeps its memory, as a replica with a GPU of its own does. `defaults` are those
        of verl-omni's sampling configs. `pauses` and `names_media` give its v0.3's `abort_all_requests` and outputs.
        `transformer` is the one that is trained, of a model that has two. A LoRA must have each of its `layers`
        that the LoRA's config names.
        """
        sampling.check_algorithm(algorithm)
        self.client = client
        self._sleeps = sleeps
        self._algorithm = algorithm
        self._defaults = defaults
        self._pauses = pauses
        self._names_media = names_media
        self._transformer = transformer
        self._layers = layers
        self._capabilities: pb.Capabilities | None = None
        self.global_steps: int | None = None
        # The version of the last sync, and the trainer's step for each version.
        self._version = 0
        self._steps: dict[int, int] = {}
        self._adapter: str | None = None
        self._admitting = asyncio.Event()
        self._admitting.set()
        self._rejecting = False
        self._syncing = asyncio.Lock()
        self._half_synced = False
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
        session_id: str | None = None,
        **others: Any,
    ) -> Any:
        """One rollout. `others` are its `image_data`, its `extra_prompt_ids` and their negative twin.

        `session_id` is for engines that keep a conversation's cache, which a rollout has not.
        """
        sent = {"prompt_ids": prompt_ids, "prompt_mask": prompt_mask, "negative_prompt_ids": negative_prompt_ids}
        if not await self._admitted():
            return self._aborted(sampling_params, self.global_steps)
        began = self.global_steps
        task = asyncio.create_task(self._rollout(sent | others, sampling_params, priority))
        self._running[task] = request_id
        try:
            # Unlike awaiting the task, this tells an abort, which cancels it, from a cancel of this call.
            await asyncio.wait([task])
        finally:
            task.cancel()
            del self._running[task]
        if task.cancelled() or (isinstance(error := task.exception(), Error) and error.code == grpc.StatusCode.ABORTED):
            return self._aborted(sampling_params, began)
        return self._deliver(task.result())

    async def _admitted(self) -> bool:
        """Waits out a pause or a sync. False if the pause rejects requests."""
        while True:
            if self._rejecting:
                return False
            await self._admitting.wait()
            async with self._syncing:
                if self._half_synced:
                    problem = "a sync failed after some of its buckets; send all the weights again"
                    raise Error(f"weights: {problem}", grpc.StatusCode.FAILED_PRECONDITION, "weights")
                if self._admitting.is_set():
                    return True

    def _aborted(self, theirs: Mapping[str, Any], global_steps: int | None) -> Any:
        nothing = torch.empty(0, dtype=torch.float32 if theirs.get("output_type") == "latent" else torch.uint8)
        return self._deliver(Output(nothing, stop_reason="aborted", extra_fields={"global_steps": global_steps}))

    def _deliver(self, output: Output) -> Any:
        """The Ray actor turns it into verl-omni's own class."""
        return output

    async def _rollout(self, sent: Mapping[str, Any], theirs: Mapping[str, Any], priority: int) -> Output:
        if self._capabilities is None:
            self._capabilities = await self.client.capabilities()
        served = self._capabilities
        has_sound = served.HasField("audio")
        asked = sampling.keywords(theirs, self._algorithm, self._defaults, ltx2.KEYS if has_sound else ())
        asked["priority"] = priority or None
        request = fields.prompts(sent, served) | asked | sampling.scales(asked, served)
        if has_sound:
            if self._algorithm != "flow_grpo" or self._names_media:
                raise invalid("algorithm", "must be verl-omni 0.2's flow_grpo for a model with sound")
            request |= ltx2.changes(request, theirs, served)
        if self._algorithm == "dance_grpo":
            trainers = {"true_cfg_scale": asked.get("true_cfg_scale", 1)}
            request |= dance.changes(request | trainers, theirs.get("global_steps"), served)
        modality = media.kind(served)
        if media.wants_preview(theirs, modality) and self._names_media:
            request["output_type"] = "np"
        wants_clean = theirs.get("output_type") == "both" or self._algorithm in sampling.NOISELESS
        if wants_clean or self._names_media:
            request["outputs"] = fields.outputs(request, self._algorithm, served)
        adapter = self._adapter
        version = self._version
        result = await self.client.rollout(**request, adapter=adapter)
        # A request that waited for room in the queue ran on the weights of that later time; but one that was sent
        # before the first LoRA ran without it.
        if adapter == self._adapter:
            version = result.weights_version
        own = {name: tensor[0] for name, tensor in result.torch().items()}
        versions = {"global_steps": self._steps_at(version), "weights_version": result.weights_version}
        extra = fields.extra(result, own, self._algorithm, served) | versions
        if has_sound:
            extra |= ltx2.extra(result, own)
        if wants_clean:
            extra["latents_clean"] = own["latents"]
        if self._names_media:
            extra["media_kind"] = modality
            shown = media.fields(own, theirs, modality)
        elif asked["output_type"] == "latent":
            shown = {"diffusion_output": own["latents"]}
        else:
            channels = 1 if has_sound else 0  # Wan's clip is [3, frames, H, W], and LTX-2's [frames, 3, H, W]
            shown = {"diffusion_output": own["pixels"].movedim(-1, channels).contiguous()}
        return Output(log_probs=own.get("all_log_probs"), stop_reason="completed", extra_fields=extra, **shown)

    def _steps_at(self, version: int) -> int | None:
        return next((self._steps[synced] for synced in reversed(self._steps) if synced <= version), None)

    async def update_weights(
        self, weights: Mapping[str, torch.Tensor], peft_config: Mapping[str, Any] | None = None
    ) -> int:
        """With `peft_config`, a LoRA that every later request uses; without, base weights. Returns the version."""
        if peft_config is None:
            if self._transformer == SECOND:  # verl-omni calls whichever one it trains "transformer"
                weights = {f"{SECOND}.{name.removeprefix(f'{FIRST}.')}": one for name, one in weights.items()}
            self._version = await self.client.update_weights(weights)
            return self._version
        if self._layers:
            lora.require_whole(weights, peft_config, self._layers)
        scaled = lora.with_alphas(weights, peft_config)
        self._version = await self.client.load_adapter(ADAPTER, scaled, transformer=self._transformer)
        self._adapter = ADAPTER
        return self._version

    async def receive_weights(self, receive: Receive, peft_config: Mapping[str, Any] | None = None) -> None:
        """A whole sync. `receive` blocks, and calls its argument with each bucket, whose memory the next overwrites."""
        if peft_config is None:
            await self._receive_base(receive)
            return
        weights = {}

        def keep(bucket: Bucket, *_: bool) -> None:
            for name, tensor in bucket:
                weights[name] = tensor.to("cpu", copy=True)

        await asyncio.to_thread(receive, keep)
        await self.update_weights(weights, peft_config)

    async def _receive_base(self, receive: Receive) -> None:
        """Each bucket goes to the stack from where it lies. No request runs on the weights of half a sync."""
        loop = asyncio.get_running_loop()
        failures: list[Error] = []

        def send(bucket: Bucket, *_: bool) -> None:
            if failures or not bucket:
                return  # the trainer's ranks wait until every bucket has been taken
            try:
                asyncio.run_coroutine_threadsafe(self.update_weights(dict(bucket)), loop).result()
            except Error as error:
                failures.append(error)

        async with self._syncing:
            await self.wait_for_requests_to_drain()
            before = self._version
            try:
                await asyncio.to_thread(receive, send)
                if failures:
                    raise failures[0]
            except BaseException:
                self._half_synced |= self._version != before
                raise
            self._half_synced = False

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

    async def abort_all_requests(self, reset_prefix_cache: bool = True, reject_request: bool = False) -> dict[str, Any]:
        """verl-omni's v0.3 aborts at once, and holds new requests until `resume_generation`. An aborted sample starts
        over, so its v0.2 first gives requests time to finish. With `reject_request`, new ones are aborted, not held.
        """
        self._rejecting = reject_request
        if self._pauses:
            self._admitting.clear()
        else:
            await self.wait_for_requests_to_drain(float(os.environ.get("VERL_OMNI_ABORT_DRAIN_TIMEOUT_S", 120)))
        aborted = await self._abort(list(self._running))
        return {"aborted_count": len(aborted), "request_ids": aborted}

    async def resume_generation(self, **_: Any) -> None:
        self._rejecting = False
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
