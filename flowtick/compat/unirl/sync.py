"""Full-weight sync, a bucket at a time. A LoRA goes by UniRL's own `LocalLoraWeightSync` or `RemoteLoraWeightSync`."""

from typing import Any

import ray
from unirl.distributed.group.dispatch import Dispatch, Execute, distributed
from unirl.distributed.weight_sync.full.base import FullWeightSync

from flowtick.errors import invalid


class WeightSync(FullWeightSync):
    """Takes the settings of UniRL's other full-weight syncs, such as `bucket_size_mb`, and serves both its layouts."""

    def __init__(self, *, backend: Any, rollout: Any = None, **settings: Any) -> None:
        if hasattr(backend.model, "peft_config") and not settings.get("lora_merged"):
            remedy = "use UniRL's LocalLoraWeightSync or RemoteLoraWeightSync"
            raise invalid("sync", f"sends full weights, and the model trains a LoRA; {remedy}")
        settings.setdefault("wire_dtype", backend.weight_sync_dtype)
        super().__init__(backend=backend, **settings)
        self._rollout = rollout
        self._quantization = getattr(backend, "quantization", None)
        self._targets: list[tuple[str, list[Any]]] = []

    @distributed(dispatch_mode=Dispatch.BROADCAST, execute_mode=Execute.RANK_ZERO)
    def set_rollout_targets(self, targets: list[tuple[str, list[Any]]]) -> None:
        """With `layout: separate`: the engines' role, and the workers that hold them."""
        self._targets = targets

    @distributed(dispatch_mode=Dispatch.BROADCAST)
    def sync(self) -> None:
        for bucket, _ in self._iter_buckets():  # on every rank, since each tensor is gathered
            if self._rollout is not None:
                self._rollout.update_weights(dict(bucket), self._quantization)
            elif self._targets:
                self._send({name: tensor.cpu() for name, tensor in bucket})

    def _send(self, weights: dict[str, Any]) -> None:
        arguments = ray.put((weights, self._quantization))  # one copy on each node, whatever its number of engines
        calls = []
        for role, workers in self._targets:
            for worker in workers:
                calls.append(worker.call.remote(role, "update_weights", arguments, {}))
        ray.get(calls)
