"""A verl rollout replica: a Ray actor beside each of the trainer's workers, with a stack on that worker's GPU."""

import asyncio
from dataclasses import asdict
from typing import Any

import ray
import torch
import verl_omni
from packaging.version import Version
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.replica import RolloutMode, RolloutReplica
from verl.workers.rollout.vllm_rollout.bucketed_weight_transfer import BucketedWeightReceiver
from verl_omni.workers.config.diffusion.rollout import DiffusionPipelineConfig, DiffusionRolloutAlgoConfig
from verl_omni.workers.rollout.replica import DiffusionOutput
from verl_omni.workers.rollout.vllm_rollout.zmq_utils import make_update_zmq_handle

from flowtick.client.aio import AsyncClient
from flowtick.compat.verl_omni import sampling
from flowtick.compat.verl_omni.server import RolloutServer
from flowtick.errors import invalid, quote
from flowtick.launcher.stack import serve


class Actor(RolloutServer):
    output_class = DiffusionOutput

    def __init__(self, flags: dict[str, Any], sleeps: bool, replica_rank: int, algorithm: str = "flow_grpo") -> None:
        self._stack = serve(**flags)
        defaults = asdict(DiffusionPipelineConfig()) | asdict(DiffusionRolloutAlgoConfig())
        pauses = Version(verl_omni.__version__).release >= (0, 3)
        super().__init__(AsyncClient(self._stack.address, flags.get("token")), sleeps, algorithm, defaults, pauses)
        # Where verl's ServerAdapter, in the worker, offers the weights.
        job = ray.get_runtime_context().get_job_id()
        self._socket = f"ipc:///tmp/rl-colocate-zmq-{job}-replica-{replica_rank}-rank-0.sock"
        self._pending_config: dict[str, Any] | None = None

    async def address(self) -> str:
        return self._stack.address

    async def collective_rpc(
        self, method: str, timeout: float | None = None, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> None:
        """How verl reaches an engine's workers."""
        methods: dict[str, Any] = {"update_weights_from_ipc": self._sync, "set_pending_lora_peft_config": self._expect}
        if method not in methods:
            raise invalid("method", f"{quote(method)} is not supported; call {' or '.join(methods)}")
        await asyncio.wait_for(methods[method](*args, **(kwargs or {})), timeout)

    async def _expect(self, peft_config: dict[str, Any] | None = None) -> None:
        """A checkpoint engine carries only tensors, so a LoRA's config comes ahead of them."""
        self._pending_config = peft_config

    async def _sync(
        self,
        peft_config: dict[str, Any] | None = None,
        base_sync_done: bool = False,
        use_shm: bool = False,
        zmq_update_id: str | None = None,
    ) -> None:
        if peft_config is None:
            peft_config = self._pending_config
            self._pending_config = None
        elif not base_sync_done:  # the base weights that a LoRA run sends first
            peft_config = None
        socket = self._socket if zmq_update_id is None else make_update_zmq_handle(self._socket, zmq_update_id)
        receiver = BucketedWeightReceiver(socket, torch.device("cpu" if use_shm else "cuda:0"), use_shm)
        weights: dict[str, torch.Tensor] = {}

        def keep(bucket: list[tuple[str, torch.Tensor]], *_: bool) -> None:
            # The next bucket overwrites this one's memory.
            weights.update((name, tensor.to("cpu", copy=True)) for name, tensor in bucket)

        await asyncio.to_thread(receiver.receive_weights, keep)
        await self.update_weights(weights, peft_config)


class Replica(RolloutReplica):
    async def launch_servers(self) -> None:
        config = self.config
        model = omega_conf_to_dataclass(self.model_config)
        _check(config, model)
        flags = {"model": model.local_path, "dtype": config.dtype, "eager": config.enforce_eager}
        flags |= config.engine_kwargs.get("flowtick") or {}
        node, gpus = await self.workers[0].__ray_call__.remote(_place)
        # The worker has reserved the GPU, so the actor asks Ray for none and is told which it is.
        devices = {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
        actor = ray.remote(Actor).options(
            name=f"flowtick_server_{self.replica_rank}_0",  # by which ServerAdapter finds it
            scheduling_strategy=ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False),
            runtime_env={"env_vars": devices},
            max_concurrency=self.max_concurrency,
        )
        sleeps = config.free_cache_engine and self.rollout_mode != RolloutMode.STANDALONE
        self._server_handle = server = actor.remote(flags, sleeps, self.replica_rank, model.algorithm)
        self.servers = [server]
        # verl uses this only as a key, which a loopback address alone would not make unique across nodes.
        self._server_address = f"{await server.address.remote()}/{self.replica_rank}"


def _place(_: object) -> tuple[str, list[str]]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_accelerator_ids().get("GPU", [])


def _check(config: Any, model: Any) -> None:
    for name in ("tensor_model_parallel_size", "data_parallel_size", "pipeline_model_parallel_size"):
        if getattr(config, name) != 1:
            raise invalid(name, "is not supported: each GPU gets a replica of its own; set it to 1")
    sampling.check_algorithm(getattr(model, "algorithm", None))
    for name, on in (
        ("quantization", config.quantization),
        ("profiler", config.profiler and config.profiler.enable),
        ("prometheus", config.prometheus.enable),
    ):
        if on:
            raise invalid(name, "is not supported by flowtick's replicas; turn it off in the rollout's config")
