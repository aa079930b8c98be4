"""What the sampler asks of a model's weights. `pipelines/stock.py` does it on diffusers' modules, for any family."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from denoise_svc.sampler.decoding import Pieces
from denoise_svc.sampler.schedule import Schedule
from flowtick import v1 as pb
from flowtick.errors import Error
from flowtick.pipeline import Job

C = TypeVar("C")


class Call(NamedTuple, Generic[C]):
    """One sample that needs its velocities."""

    latents: Tensor  # fp32, on the device
    schedule: Schedule
    step: int
    context: C


class Network(ABC, Generic[C]):
    """C is what a request keeps from step to step: its prompts on the device, and its adapter."""

    # The flags that change results.
    numerics: str
    # The bytes of one token's hidden state.
    row_bytes: int

    def held_bytes(self, steps: int) -> int:
        """What the context of a request of so many steps holds beside its prompts."""
        return 0

    @abstractmethod
    def context(self, job: Job, schedule: Schedule) -> C: ...

    @abstractmethod
    def velocities(self, calls: Sequence[Call[C]]) -> list[Sequence[Tensor]]:
        """For each call, the fp32 velocity of each guidance branch. It waits for no device."""

    @abstractmethod
    def decode(self, latents: Tensor, height: int, width: int) -> Pieces:
        """One sample's pictures. A batch would change the bits."""

    # These are as in DenoiserHalf.

    @abstractmethod
    def move(self, device: torch.device) -> None: ...

    @abstractmethod
    def read_adapter(self, weights: Mapping[str, Tensor], config: pb.LoraConfig) -> Any: ...

    @abstractmethod
    def read_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]: ...

    @abstractmethod
    def update_weights(self, weights: Mapping[str, Tensor | None]) -> None: ...


def to_pixels(image: Tensor) -> Tensor:
    """[channels, H, W] from -1 to 1, as [H, W, channels] uint8."""
    image = image.permute(1, 2, 0).float()
    if not image.sum().isfinite():
        raise Error("the VAE made NaN of this request's latents; check its inputs and the weights")
    return image.mul(0.5).add_(0.5).clamp_(0, 1).mul_(255).round_().to(torch.uint8)
