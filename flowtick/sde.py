"""One step of the sampler, and its log-prob: the code that the denoiser and a trainer share.

The three kinds come from Flow-GRPO (arXiv:2505.05470), coefficient-preserving sampling (arXiv:2509.05952) and
DanceGRPO (arXiv:2505.07818). Each has a mean that is linear in the latents and the velocity, so a step is five numbers,
worked out on the host in double precision.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from flowtick.errors import invalid, quote
from flowtick.protocol.parameters import SDE_TYPES

# On a CPU, torch shares a sum of more numbers than this among its threads.
_SERIAL_ROWS = 32767


@dataclass(frozen=True)
class Transition:
    """x′ = of_latents·x + of_velocity·v + std·noise, with log-prob `offset − precision·mean((x′ − mean)²)`."""

    of_latents: float
    of_velocity: float
    std: float = 0.0
    precision: float = 0.0
    offset: float = 0.0

    @classmethod
    def euler(cls, sigmas: Sequence[float], step: int) -> "Transition":
        return cls(1.0, float(sigmas[step + 1]) - float(sigmas[step]))

    @classmethod
    def noisy(
        cls,
        sigmas: Sequence[float],
        step: int,
        sde_type: str,
        noise_level: float,
        normalizer: bool = True,
        noise_scale: float = 1.0,
    ) -> "Transition":
        """A window's step. `sigmas` is the shifted schedule with its final 0.

        A flow that starts from noise of deviation `noise_scale` has the same means, and that much more noise.
        """
        if sde_type not in SDE_TYPES:
            raise invalid("sde_type", f"must be one of {', '.join(SDE_TYPES)}, not {quote(sde_type)}")
        sigma = float(sigmas[step])
        after = float(sigmas[step + 1])
        dt = after - sigma
        if sde_type == "cps":
            std = after * math.sin(noise_level * math.pi / 2)
            kept = math.sqrt(after**2 - std**2)
            return cls(1 - after + kept, (1 - sigma) * kept - sigma * (1 - after), std * noise_scale, precision=1.0)
        diffusion = noise_level
        if sde_type == "sde":
            diffusion *= math.sqrt(sigma / (1 - (float(sigmas[1]) if sigma == 1 else sigma)))
        drift = dt * diffusion**2 / (2 * sigma)
        std = diffusion * math.sqrt(-dt) * noise_scale
        if std**2 == 0:  # no density
            return cls(1.0, dt, precision=math.nan)
        offset = -math.log(std * math.sqrt(2 * math.pi)) if normalizer else 0.0
        return cls(1 + drift, dt + drift * (1 - sigma), std, 1 / (2 * std**2), offset)

    def mean(self, latents: torch.Tensor, velocity: torch.Tensor) -> torch.Tensor:
        return latents * self.of_latents + velocity * self.of_velocity

    def sample(self, mean: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        return mean + noise * self.std

    def log_prob(self, mean: torch.Tensor, next_latents: torch.Tensor) -> torch.Tensor:
        """One sample's, from a matrix. A reduction over a batch would sum in another order."""
        return self.offset - average((next_latents - mean).square()) * self.precision


@dataclass(frozen=True)
class Parts:
    """The named parts of a sample's state, such as a clip and its sound. They take their steps together.

    A state of one part is that part's tensor. A state of several is one vector of all their numbers, in this order.
    """

    # The first part is "", the latents that become pixels.
    shapes: Mapping[str, tuple[int, ...]]
    # How many of that part's first frames, in [C, F, h, w], are given. They never move, and count in no log-prob.
    given_frames: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[""] if len(self.shapes) == 1 else (sum(map(math.prod, self.shapes.values())),)

    def split(self, states: torch.Tensor) -> dict[str, torch.Tensor]:
        """Of one state, or of any number that are stacked."""
        if len(self.shapes) == 1:
            return {"": states}
        flat = states.split(list(map(math.prod, self.shapes.values())), -1)
        return {name: part.unflatten(-1, shape) for (name, shape), part in zip(self.shapes.items(), flat, strict=True)}

    def join(self, parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
        if len(self.shapes) == 1:
            return parts[""]
        return torch.cat([parts[name].flatten(-len(shape)) for name, shape in self.shapes.items()], -1)

    def with_given(self, state: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
        """The state with its first frames taken from `given`, which has the first part's layout."""
        if not self.given_frames:
            return state
        parts = self.split(state)
        parts[""] = torch.cat([given[:, : self.given_frames], parts[""][:, self.given_frames :]], 1)
        return self.join(parts)

    def counted(self, state: torch.Tensor) -> list[torch.Tensor]:
        """Each part's numbers that count in a log-prob, as a matrix."""
        first, *others = self.split(state).values()
        return [part.flatten(0, -2) for part in (first[:, self.given_frames :], *others)]

    def log_probs(
        self, transition: Transition, mean: torch.Tensor, next_state: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        """Each part's own."""
        return dict(
            zip(self.shapes, map(transition.log_prob, self.counted(mean), self.counted(next_state)), strict=True)
        )

    def log_prob(self, transition: Transition, mean: torch.Tensor, next_state: torch.Tensor) -> torch.Tensor:
        """The mean over the numbers of all the parts."""
        means = self.counted(mean)
        each = list(self.log_probs(transition, mean, next_state).values())
        if len(each) == 1:
            return each[0]
        total = sum(part.numel() for part in means)
        return torch.stack([own * (part.numel() / total) for own, part in zip(each, means, strict=True)]).sum()


def average(matrix: torch.Tensor) -> torch.Tensor:
    """The mean of its numbers, summed in an order that no count of threads changes."""
    rows = matrix.mean(-1)
    if rows.shape[-1] <= _SERIAL_ROWS:
        return rows.mean(-1)
    return torch.stack([some.sum(-1) for some in rows.split(_SERIAL_ROWS, -1)], -1).sum(-1) / rows.shape[-1]


def part_name(tensor: str, part: str) -> str:
    """The name in a result of one part of a tensor of states: all_latents has all_audio_latents beside it."""
    *start, last = tensor.split("_")
    return "_".join(filter(None, [*start, part, last]))


def guide(positive: torch.Tensor, negative: torch.Tensor, scale: float, normalize: bool) -> torch.Tensor:
    """Classifier-free guidance, rescaled if asked to each token's positive norm."""
    mixed = negative + (positive - negative) * scale
    if not normalize:
        return mixed
    return mixed * (positive.norm(dim=-1, keepdim=True) / mixed.norm(dim=-1, keepdim=True))
