"""A request, resolved once: which steps run, which are noisy, where the group branches, and what is kept."""

import math
from dataclasses import dataclass
from functools import cached_property

from denoise_svc.sampler.schedule import Schedule
from flowtick import sde
from flowtick import v1 as pb
from flowtick.pipeline import Job
from flowtick.protocol import parameters


@dataclass(frozen=True)
class Plan:
    request: pb.Request
    schedule: Schedule
    # The steps that run.
    steps: range
    # The window's steps, and how many children each makes of a node.
    children: dict[int, int]
    # The result's tensors.
    wanted: set[str]
    noise_scale: float

    @classmethod
    def resolve(cls, job: Job, schedule: Schedule, window_start: int, noise_scale: float, has_audio: bool) -> "Plan":
        request = job.request
        window = parameters.window(request, window_start) if job.method == "rollout" else []
        counts = list(request.sde_branches) or [1] * len(window)
        if request.share_initial_noise:
            counts[0] = len(request.seeds)
        stop = parameters.stop_step(request)
        if request.HasField("tail_steps"):
            schedule = schedule.with_tail(window[-1] + 1, request.tail_steps)
            stop = len(schedule.sigmas) - 1
        children = dict(zip(window, counts, strict=True))
        wanted = parameters.wanted(request, job.method)
        if has_audio:
            wanted.add(parameters.AUDIO)
        return cls(request, schedule, range(parameters.start_step(request), stop), children, wanted, noise_scale)

    @property
    def window(self) -> list[int]:
        return list(self.children)

    @cached_property
    def last_noisy_step(self) -> int:
        """-1 if there is none."""
        return max(self.children) if self.children and self.request.noise_level else -1

    @cached_property
    def kept_states(self) -> set[int]:
        """The steps whose starting states the result needs."""
        if not self.wanted.isdisjoint(parameters.TRAJECTORY):
            return {*self.steps, self.steps.stop}
        if self.wanted & {"all_latents", "all_next_latents"}:
            return {*self.children, *(step + 1 for step in self.children)}
        return set()

    @property
    def leaves(self) -> int:
        """The outputs of each root."""
        return math.prod(self.children.values())

    def roots(self) -> list[range]:
        """The runs of outputs that start as one."""
        outputs = range(len(self.request.seeds))
        return _cut(outputs, len(outputs) // self.leaves)

    def split(self, outputs: range, step: int) -> list[range]:
        """What a step cuts a node's outputs into."""
        return _cut(outputs, self.children.get(step, 1))

    def transition(self, step: int) -> sde.Transition:
        request = self.request
        sigmas = self.schedule.sigmas
        if step not in self.children:
            return sde.Transition.euler(sigmas, step)
        normalizer = request.include_logprob_normalizer
        return sde.Transition.noisy(sigmas, step, request.sde_type, request.noise_level, normalizer, self.noise_scale)

    def uses_dpm2(self, step: int) -> bool:
        return self.request.solver == "dpm2" and step > self.last_noisy_step


def _cut(outputs: range, parts: int) -> list[range]:
    size = len(outputs) // parts
    return [outputs[start : start + size] for start in range(0, len(outputs), size)]
