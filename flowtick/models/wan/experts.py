"""Wan 2.2's two transformers: the first takes the noisy steps, and the second those below `boundary_ratio`."""

import numpy as np

from flowtick.models.inputs import SampleStep


def takes_second(step: SampleStep) -> bool:
    """Compared in fp32, as diffusers' tensors are."""
    boundary_ratio = step.parameters.get("boundary_ratio")
    return bool(boundary_ratio and np.float32(step.timestep) < np.float32(1000 * boundary_ratio))
