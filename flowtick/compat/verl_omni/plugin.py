"""Makes `actor_rollout_ref.rollout.name=flowtick` valid. Name this module in VERL_USE_EXTERNAL_MODULES."""

from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry


def _replica() -> type:
    # verl imports this module while verl-omni may itself be half imported.
    from flowtick.compat.verl_omni.replica import Replica

    return Replica


RolloutReplicaRegistry.register("flowtick", _replica)
# verl-omni's LoRA sync reaches into this adapter's private parts, so the trainer's end stays the stock one.
_ROLLOUT_REGISTRY["flowtick", "async"] = "verl.workers.rollout.vllm_rollout.ServerAdapter"
