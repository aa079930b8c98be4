"""A request's outputs: stepping them with the model's velocities, and gathering the result."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from denoise_svc.layers.lora import Lora
from denoise_svc.pipelines.qwen_image.sample import Noise, Sample
from denoise_svc.pipelines.qwen_image.schedule import Schedule
from denoise_svc.pipelines.qwen_image.transformer import Prompt
from flowtick import parameters, sde, tensors
from flowtick.device import Placement, to_torch
from flowtick.pipeline import State


class Move(NamedTuple):
    """A step that has been computed, and not yet taken."""

    sample: Sample
    before: Tensor
    after: Tensor
    log_prob: Tensor | None
    estimate: Tensor | None


@dataclass(eq=False, kw_only=True)
class Group(State):
    placement: Placement
    grid: tuple[int, int]
    schedule: Schedule
    # The positive prompt, and then the negative one if guidance is on.
    prompts: list[Prompt]
    lora: Lora | None
    modulation_lora: Lora | None
    outputs: list[Sample] = field(default_factory=list)
    # The unfinished samples, in the order of their turns: none is more than one step ahead of another.
    line: deque[Sample] = field(default_factory=deque)
    wanted: set[str] = field(default_factory=set)
    keep: set[int] = field(default_factory=set)
    # The pixel tensors of the result, and for each picture still to be decoded, its latents and its place in them.
    pictures: dict[str, Tensor] | None = None
    undecoded: deque[tuple[Tensor, Tensor]] = field(default_factory=deque)

    def begin(self, channels: int) -> None:
        request, rollout = self.job.request, self.job.method == "rollout"
        start, stop = request.start_step, parameters.stop_step(request)
        given = (
            self.placement.upload(to_torch(tensors.decode(request.latents))) if request.HasField("latents") else None
        )
        for index, seed in enumerate(request.seeds):
            noise = Noise(seed, request, self.grid, channels)
            noise.draw_first(now=index == 0)  # output 0 draws the window
            self.outputs.append(Sample(noise, start, None if given is None else given[index % len(given)]))
        self.sde_steps = parameters.window(request, self.outputs[0].noise.window_start) if rollout else []
        for sample in self.outputs if rollout else ():
            sample.noise.draw_for(self.sde_steps[0])
        self.line.extend(self.outputs[:1] if request.share_initial_noise else self.outputs)
        self.line[0].riders = self.outputs[len(self.line) :]
        self.wanted = parameters.wanted(request, self.job.method)
        self.keep = kept_states(self.wanted, self.sde_steps, start, stop)
        self.sigmas, self.samples, self.steps = self.schedule.sigmas, len(self.line), stop - start
        self.tokens = sum(len(prompt.text) + len(prompt.image_rope) for prompt in self.prompts)

    def latents(self, sample: Sample) -> Tensor:
        if sample.latents is None:
            sample.latents = self.placement.upload(sample.noise.first.result())
        return sample.latents

    def plan(self, sample: Sample, velocities: Sequence[Tensor]) -> list[Move]:
        """Where a sample goes, and its riders with it. Changes nothing."""
        request, step, x, velocity = self.job.request, sample.step, self.latents(sample), velocities[0]
        if len(velocities) > 1:
            velocity = sde.guide(velocity, velocities[1], request.true_cfg_scale, request.cfg_normalize)
        estimate = x - velocity * self.sigmas[step] if request.preview_every else None
        if step not in self.sde_steps:
            after = sde.Transition.euler(self.sigmas, step).mean(x, velocity)
            return [Move(member, x, after, None, estimate) for member in (sample, *sample.riders)]
        transition = sde.Transition.noisy(
            self.sigmas, step, request.sde_type, request.noise_level, request.include_logprob_normalizer
        )
        mean, moves = transition.mean(x, velocity), []
        for member in (sample, *sample.riders):
            after = transition.sample(mean, self.placement.upload(member.noise.next.result()))
            moves.append(
                Move(member, x, after, transition.log_prob(mean, after) if request.logprobs else None, estimate)
            )
        return moves

    def take(self, moves: list[Move]) -> None:
        """Take the planned step of the sample at the head of the line."""
        leader = self.line.popleft()
        step, start = leader.step, self.job.request.start_step
        following = next((later for later in self.sde_steps if later > step), None) if step in self.sde_steps else None
        for sample, before, after, log_prob, estimate in moves:
            sample.kept |= {at: state for at, state in ((step, before), (step + 1, after)) if at in self.keep}
            sample.step, sample.latents, sample.estimate = step + 1, after, estimate
            if log_prob is not None:
                sample.log_probs.append(log_prob)
            if following is not None:
                sample.noise.draw_for(following)
        moved = [leader]
        if step in self.sde_steps:  # from here on, each rider has its own noise
            moved, leader.riders = [leader, *leader.riders], []
        if step + 1 < start + self.steps:
            self.line.extend(moved)
        self.samples, self.step = len(self.line), self.line[0].step - start if self.line else self.steps

    def lay_out_pictures(self) -> None:
        request, self.pictures = self.job.request, {}
        for name, states in (
            ("pixels", [self.latents(sample) for sample in self.outputs]),
            ("trajectory_decoded", [state for sample in self.outputs for state in sample.kept.values()]),
        ):
            if name in self.wanted:
                flat = states[0].new_empty(len(states), request.height, request.width, 3, dtype=torch.uint8)
                self.pictures[name] = flat if name == "pixels" else flat.unflatten(0, (len(self.outputs), -1))
                self.undecoded.extend(zip(states, flat, strict=True))

    def result(self) -> dict[str, Tensor]:
        def states(steps: Sequence[int]) -> Tensor:
            stacked = torch.stack([sample.kept[step] for sample in self.outputs for step in steps])
            return stacked.unflatten(0, (len(self.outputs), -1))

        def timesteps(steps: Sequence[int]) -> Tensor:
            return self.schedule.timesteps[list(steps)].repeat(len(self.outputs), 1)

        window, start = self.sde_steps, self.job.request.start_step
        whole = range(start, start + self.steps + 1)
        makers = {
            "all_latents": lambda: states(window if parameters.has_gaps(window) else [*window, window[-1] + 1]),
            "all_next_latents": lambda: states([step + 1 for step in window]),
            "all_log_probs": lambda: torch.stack([torch.stack(sample.log_probs) for sample in self.outputs]),
            "all_timesteps": lambda: timesteps(window),
            "latents": lambda: torch.stack([self.latents(sample) for sample in self.outputs]),
            "trajectory_latents": lambda: states(whole),
            "trajectory_timesteps": lambda: timesteps(whole),
        }
        return {name: make() for name, make in makers.items() if name in self.wanted} | (self.pictures or {})


def kept_states(wanted: set[str], window: Sequence[int], start: int, stop: int) -> set[int]:
    """The steps whose starting states the result needs."""
    if wanted & {"trajectory_latents", "trajectory_decoded"}:
        return set(range(start, stop + 1))
    return {*window, *(step + 1 for step in window)} if wanted & {"all_latents", "all_next_latents"} else set()
