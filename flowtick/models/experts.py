"""Models with two transformers: the first takes the noisy steps, and the second those below `boundary_ratio`."""

import numpy as np

NAMES = ("transformer", "transformer_2")


def is_second(timestep: float, boundary_ratio: float | None) -> bool:
    """Compared in fp32, as diffusers' tensors are."""
    return bool(boundary_ratio and np.float32(timestep) < np.float32(1000 * boundary_ratio))
