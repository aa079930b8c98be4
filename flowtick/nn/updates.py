"""What an adapter adds to a model, whatever file it came from. Tensors have the dtype in which they were sent."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor


class LowRank(NamedTuple):
    """Adds `scaling · up @ down` to a linear layer's weight."""

    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank]
    scaling: float


class Kronecker(NamedTuple):
    """Adds `scaling · torch.kron(first, second)` to a linear layer's weight, as a LoKr does."""

    first: Tensor
    second: Tensor
    scaling: float


Update = LowRank | Kronecker


@dataclass
class Changes:
    # By the name of a linear layer or a convolution.
    updates: dict[str, list[Update]] = field(default_factory=dict)
    # By the name of any parameter: a tensor of its shape, which is added to it.
    differences: dict[str, Tensor] = field(default_factory=dict)
    # By the name of any parameter: its trained value, which takes its place.
    replacements: dict[str, Tensor] = field(default_factory=dict)
