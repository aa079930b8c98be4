"""A verl rollout replica: a Ray actor beside some of the trainer's workers, with a stack on those workers' GPUs."""

import asyncio
import warnings
from concurrent.futures import ThreadPoolExecutor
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

from flowtick.checkpoint import Checkpoint
from flowtick.client.aio import AsyncClient
from flowtick.compat import layouts
from flowtick.compat.verl_omni import media, sampling, workers
from flowtick.compat.verl_omni.server import Output, RolloutServer
from flowtick.errors import Error, invalid, quote
from flowtick.launcher.stack import serve
from flowtick.options import ModelOptions
from flowtick.protocol.adapter_keys import FIRST, SECOND


class Actor(RolloutServer):
    def __init__(self, flags: dict[str, Any], replica_rank: int, ranks: int, **options: Any) -> None:
        self._stack = serve(**flags)
        client = AsyncClient(self._stack.address, flags.get("token"))
        defaults = asdict(DiffusionPipelineConfig()) | asdict(DiffusionRolloutAlgoConfig())
        is_v0_3 = Version(verl_omni.__version__).release >= (0, 3)
        names_media = is_v0_3 or "artifacts" in DiffusionOutput.model_fields
        shapes = Checkpoint.of(ModelOptions.pick(flags)).shapes(options["transformer"])
        layers = [name.removesuffix(".weight") for name, shape in shapes.items() if len(shape) == 2]
        super().__init__(client, defaults=defaults, pauses=is_v0_3, names_media=names_media, layers=layers, **options)
        # Where verl's ServerAdapter, in each worker, offers the weights.
        prefix = f"ipc:///tmp/rl-colocate-zmq-{ray.get_runtime_context().get_job_id()}-replica-{replica_rank}"
        self._sockets = [f"{prefix}-rank-{rank}.sock" for rank in range(ranks)]
        self._threads = ThreadPoolExecutor(ranks, "flowtick-sync")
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
        receivers = []
        for rank, socket in enumerate(self._sockets):
            if zmq_update_id is not None:
                socket = make_update_zmq_handle(socket, zmq_update_id)
            device = torch.device("cpu") if use_shm else torch.device("cuda", rank)
            receivers.append(BucketedWeightReceiver(socket, device, use_shm))
        # Every worker offers the same weights, and gathers a bucket only when the others do.
        loop = asyncio.get_running_loop()
        dropping = [loop.run_in_executor(self._threads, one.receive_weights, _drop) for one in receivers[1:]]
        await asyncio.gather(self.receive_weights(receivers[0].receive_weights, peft_config), *dropping)

    def _deliver(self, output: Output) -> Any:
        own = {name: value for name, value in vars(output).items() if name in DiffusionOutput.model_fields}
        if "artifacts" in own:
            own["artifacts"] = {name: _as_theirs(artifact) for name, artifact in output.artifacts.items()}
        return DiffusionOutput(**own)


class Replica(RolloutReplica):
    async def launch_servers(self) -> None:
        config = self.config
        model = omega_conf_to_dataclass(self.model_config)
        _check(config, model)
        flags = {"model": model.local_path, "dtype": config.dtype, "eager": config.enforce_eager}
        flags |= {"quantization": config.quantization} | _layout(config)
        places = await asyncio.gather(*(worker.__ray_call__.remote(_place) for worker in self.workers))
        nodes = {node for node, _ in places}
        if len(nodes) > 1:
            problem = f"times data_parallel_size spreads a replica over {len(nodes)} nodes"
            raise invalid("tensor_model_parallel_size", f"{problem}; keep their product within one node's GPUs")
        await self._prepare_workers(flags, model.algorithm)
        # The workers have reserved the GPUs, so the actor asks Ray for none and is told which they are.
        gpus = ",".join(gpu for _, own in places for gpu in own)
        devices = {"CUDA_VISIBLE_DEVICES": gpus, "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
        actor = ray.remote(Actor).options(
            name=f"flowtick_server_{self.replica_rank}_0",  # by which ServerAdapter finds it
            scheduling_strategy=ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(nodes.pop(), soft=False),
            runtime_env={"env_vars": devices},
            max_concurrency=self.max_concurrency,
        )
        self._server_handle = server = actor.remote(
            flags,
            self.replica_rank,
            len(self.workers),
            sleeps=config.free_cache_engine and self.rollout_mode != RolloutMode.STANDALONE,
            algorithm=model.algorithm,
            transformer=SECOND if model.transformer_subfolder == SECOND else FIRST,
        )
        self.servers = [server]
        # verl uses this only as a key, which a loopback address alone would not make unique across nodes.
        self._server_address = f"{await server.address.remote()}/{self.replica_rank}"

    async def _prepare_workers(self, flags: dict[str, Any], algorithm: str) -> None:
        """In floats, a trainer that cannot give the stack's bits still trains, as on its own backend's rollouts."""
        found = await asyncio.gather(*(one.__ray_call__.remote(_prepare, flags, algorithm) for one in self.workers))
        obstacle = next(filter(None, found), None)
        if obstacle and flags["quantization"]:
            raise invalid("quantization", f"needs a trainer that computes as the stack does, and {obstacle}")
        if obstacle:
            warnings.warn(f"the ratio will be near 1, and not exactly 1: {obstacle}", stacklevel=1)


def _prepare(worker: Any, flags: dict[str, Any], algorithm: str) -> Error | None:
    try:
        workers.prepare(worker, flags, algorithm)
    except Error as error:
        return error
    return None


def _drop(*_: Any) -> None:
    pass


def _as_theirs(artifact: media.Artifact) -> Any:
    # Only a verl-omni whose outputs have artifacts has these modules.
    from verl_omni.pipelines.rollout_artifacts import MediaArtifact
    from verl_omni.pipelines.rollout_media import MediaSpec

    spec = MediaSpec(artifact.modality, artifact.representation, artifact.layout, fps=artifact.fps)
    return MediaArtifact(spec, artifact.data)


def _place(_: object) -> tuple[str, list[str]]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_accelerator_ids().get("GPU", [])


def _layout(config: Any) -> dict[str, Any]:
    given = dict(config.engine_kwargs.get("flowtick") or {})
    denoisers = config.data_parallel_size
    if given.setdefault("denoisers", denoisers) != denoisers:
        raise invalid("denoisers", f"is {denoisers} by data_parallel_size, which reserves the GPUs; leave it out")
    gpus = config.tensor_model_parallel_size * denoisers
    return layouts.flags(gpus, "tensor_model_parallel_size", given)


def _check(config: Any, model: Any) -> None:
    for name in ("pipeline_model_parallel_size", "expert_parallel_size", "ulysses_degree", "ring_degree"):
        if getattr(config, name, 1) != 1:
            raise invalid(name, "is not supported; set it to 1, and split the model with tensor_model_parallel_size")
    sampling.check_algorithm(getattr(model, "algorithm", None))
    if "delta" in config.checkpoint_engine.backend:
        raise invalid("checkpoint_engine", "sends only the changed numbers; use a backend that sends whole tensors")
    if config.quantization not in (None, "int8"):
        raise invalid("quantization", f"is {quote(config.quantization)}, which no trainer could follow; use int8")
    for name, on in (
        ("profiler", config.profiler and config.profiler.enable),
        ("prometheus", config.prometheus.enable),
    ):
        if on:
            raise invalid(name, "is not supported by flowtick's replicas; turn it off in the rollout's config")
