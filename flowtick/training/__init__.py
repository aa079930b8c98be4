"""The trainer's side: rollouts as one batch, their log-probs with gradients, and what a long run needs around them.

The maths is `flowtick.sde` and the model is called through `flowtick.models`, as in the denoiser. Every setting is read
from the rollouts themselves.
"""

from flowtick.training.averaging import Average
from flowtick.training.batch import Batch, Setting
from flowtick.training.checking import check
from flowtick.training.collating import collate, collate_clean
from flowtick.training.dashboards import Report, reporting
from flowtick.training.nodes import asleep, serve_on_each_node
from flowtick.training.objectives import add_noise, advantages, clipped_loss, flow_grpo_kl, nft_loss
from flowtick.training.pacing import in_step
from flowtick.training.policy import Step, Velocity, drift, kl, log_prob, step, velocity
from flowtick.training.preparing import prepare
from flowtick.training.pushing import push
from flowtick.training.quantizing import quantize
from flowtick.training.run_folder import RunFolder
from flowtick.training.scoring import Group, score
from flowtick.training.stopping import Stopped, StopSignal

__all__ = [
    "Average",
    "Batch",
    "Group",
    "Report",
    "RunFolder",
    "Setting",
    "Step",
    "StopSignal",
    "Stopped",
    "Velocity",
    "add_noise",
    "advantages",
    "asleep",
    "check",
    "clipped_loss",
    "collate",
    "collate_clean",
    "drift",
    "flow_grpo_kl",
    "in_step",
    "kl",
    "log_prob",
    "nft_loss",
    "prepare",
    "push",
    "quantize",
    "reporting",
    "score",
    "serve_on_each_node",
    "step",
    "velocity",
]
