"""The trainer's side: rollouts as one batch, their log-probs with gradients, and a check of the ratio.

The maths is `flowtick.sde` and the model is called through `flowtick.models`, as in the denoiser. Every setting is read
from the rollouts themselves.
"""

from flowtick.training.batch import Batch, Setting
from flowtick.training.checking import check
from flowtick.training.collating import collate, collate_clean
from flowtick.training.policy import Step, Velocity, drift, kl, log_prob, step, velocity
from flowtick.training.preparing import prepare
from flowtick.training.pushing import push
from flowtick.training.quantizing import quantize

__all__ = [
    "Batch",
    "Setting",
    "Step",
    "Velocity",
    "check",
    "collate",
    "collate_clean",
    "drift",
    "kl",
    "log_prob",
    "prepare",
    "push",
    "quantize",
    "step",
    "velocity",
]
