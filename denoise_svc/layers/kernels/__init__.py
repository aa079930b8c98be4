"""A model's kernels, in three forms: plain PyTorch, C for a CPU, and Triton for a GPU.

In every form, a row's result does not depend on the rows beside it.
"""

import subprocess

import torch

from denoise_svc.layers.kernels.native import NativeKernels
from denoise_svc.layers.kernels.plain import Kernels
from flowtick.device import Placement
from flowtick.service.logs import log

__all__ = ["Kernels", "choose"]


def choose(placement: Placement, eager: bool) -> Kernels:
    """The fastest form that works here."""
    if not eager and placement.device.type == "cpu" and placement.dtype == torch.float32:
        try:
            return NativeKernels()
        except (OSError, subprocess.CalledProcessError) as error:
            reason = getattr(error, "stderr", None) or str(error)
            log("warning", "no working C compiler: using slower, plain PyTorch", reason=reason[:500])
    return Kernels()
