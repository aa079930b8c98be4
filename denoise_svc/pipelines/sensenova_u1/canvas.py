"""A request's images on their way from noise."""

from collections.abc import Sequence

import torch

from denoise_svc.pipelines.sensenova_u1.pixels import pack, to_bytes, unpack
from denoise_svc.pipelines.sensenova_u1.sampling import Sampler
from flowtick import parameters, tensors
from flowtick import v1 as pb
from flowtick.device import Placement, to_torch
from flowtick.sensenova import grid


def step_range(request: pb.Request) -> range:
    return range(request.start_step, parameters.stop_step(request))


def canvas_bytes(request: pb.Request) -> int:
    """Latents before and after a step, estimates, pixels, and any trajectory with its stacked copy."""
    kept = request.return_trajectory_latents or request.return_trajectory_decoded
    states = len(step_range(request)) + 1 if kept else 0
    return (13 + 10 * states) * 3 * request.height * request.width * request.num_outputs_per_prompt


class Canvas:
    def __init__(
        self, request: pb.Request, side: int, deviation: float, noise: Sequence[torch.Generator], placement: Placement
    ) -> None:
        self.request, self.side, self.rows = request, side, request.height // side
        self.sampler, self.steps = Sampler(request), step_range(request)
        self.places = grid(self.rows, request.width // side, placement.device)
        # Drawn even when latents are given, so that a resumed request samples the same thought.
        shape = (3, request.height, request.width)
        latents = [pack(deviation * torch.randn(shape, generator=generator), side) for generator in noise]
        if request.HasField("latents"):
            given = to_torch(tensors.decode(request.latents, "latents")).float()
            latents = list(given.expand(len(noise), -1, -1))
        # Each output's states, the newest last: all of them if a trajectory is wanted.
        self.states = [[placement.upload(sample)] for sample in latents]
        self.estimates = [states[0] for states in self.states] if request.preview_every else []

    def image(self, output: int) -> torch.Tensor:
        """[3, H, W]."""
        return unpack(self.states[output][-1], self.rows, self.side).permute(2, 0, 1)

    def move(self, output: int, step: int, predictions: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """An output's latents after a step and, for previews, at the end of the same line. Changes nothing."""
        latents, times = self.states[output][-1], self.sampler.times
        velocity = self.sampler.velocity(step, latents, predictions)
        ends = (times[step + 1], 1.0) if self.estimates else (times[step + 1],)
        return [latents + (end - times[step]) * velocity for end in ends]

    def keep(self, output: int, moved: Sequence[torch.Tensor]) -> None:
        if not (self.request.return_trajectory_latents or self.request.return_trajectory_decoded):
            self.states[output].clear()
        self.states[output].append(moved[0])
        if self.estimates:
            self.estimates[output] = moved[1]

    def pixels(self, latents: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.stack([to_bytes(unpack(sample, self.rows, self.side)) for sample in latents])

    def results(self) -> dict[str, torch.Tensor]:
        wanted, last = parameters.wanted(self.request, "generate"), [states[-1] for states in self.states]
        results = {}
        if "pixels" in wanted:
            results["pixels"] = self.pixels(last)
        if "latents" in wanted:
            results["latents"] = torch.stack(last)
        if "trajectory_latents" in wanted:
            every = [state for states in self.states for state in states]
            results["trajectory_latents"] = torch.stack(every).unflatten(0, (len(last), -1))
            sigmas = 1 - torch.tensor(self.sampler.times[self.steps.start : self.steps.stop + 1])
            results["trajectory_timesteps"] = (1000 * sigmas).repeat(len(last), 1)
        if "trajectory_decoded" in wanted:
            results["trajectory_decoded"] = torch.stack([self.pixels(states) for states in self.states])
        return results
