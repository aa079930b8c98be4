"""A request's outputs as a tree. A node is a run of outputs that are still one sample; a plain group is all roots."""

from collections import deque
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from denoise_svc.sampler import solvers
from denoise_svc.sampler.decoding import Decoding
from denoise_svc.sampler.noise import Noise
from denoise_svc.sampler.plan import Plan
from denoise_svc.sampler.source import Original, Source
from flowtick import sde
from flowtick.device.placement import Placement
from flowtick.models import SampleStep
from flowtick.nn.adapters import Lora
from flowtick.pipeline import State
from flowtick.protocol import parameters


class Move(NamedTuple):
    """A window step, as the result reports it. Tensors that it does not need are None."""

    first_output: int
    # Where the step went, before inpainting put back what is kept.
    latents: Tensor | None
    log_prob: Tensor | None
    mean: Tensor | None
    velocity: Tensor | None


@dataclass(eq=False)
class Node:
    outputs: range
    step: int
    # fp32, on the device. A root's are None until its first step.
    latents: Tensor | None = None
    # The image as the step before foresaw it, if a solver or a preview needs it.
    estimate: Tensor | None = None
    # The step that led here, if that was the window's.
    move: Move | None = None
    # UniPC's scheduler, which holds the steps before.
    unipc: Any = None


@dataclass(eq=False)
class Output:
    """What one output has been through. Those of one node share their tensors."""

    noise: Noise
    # By the step that they come before.
    states: dict[int, Tensor] = field(default_factory=dict)
    moves: list[Move] = field(default_factory=list)
    final: Tensor | None = None
    preview: Tensor | None = None
    # Of a root's first output, for img2img.
    original: Original | None = None


@dataclass(eq=False, kw_only=True)
class Group(State):
    placement: Placement
    plan: Plan
    parts: sde.Parts
    # What its steps read: see `SampleStep`.
    prompts: Mapping[str, Tensor] = field(default_factory=dict)
    lora: Lora = ()
    caches: dict[Hashable, dict[Any, Any]] = field(default_factory=dict)
    # For a pipeline that has a prepare phase of its own.
    context: Any = None
    outputs: list[Output]
    # The unfinished nodes, in the order of their turns: none is more than one step ahead of another.
    pending: deque[Node]
    # What one model call costs of the tick's budget.
    call_tokens: int
    preview_tokens: int = 0
    source: Source | None = None
    # [C, 1, h, w], for a clip whose first frame is given. Every state holds it, and no log-prob counts it.
    first_frame: Tensor | None = None
    # Set once every output has finished.
    decoding: Decoding | None = None

    def __post_init__(self) -> None:
        self.sigmas = self.plan.schedule.sigmas
        self.sde_steps = self.plan.window
        self.noise_scale = self.plan.noise_scale
        self.steps = len(self.plan.steps)
        self._parameters = parameters.settings(self.job.request)
        self._timesteps = self.plan.schedule.timesteps.tolist()
        self._count()

    def with_first_frame(self, latents: Tensor) -> Tensor:
        if self.first_frame is None:
            return latents
        return self.parts.with_given(latents, self.first_frame)

    def latents(self, node: Node) -> Tensor:
        if node.latents is None and self.source:
            node.latents = self._original(node, self.source).at(self.sigmas[node.step])
        elif node.latents is None:
            noise = self.outputs[node.outputs[0]].noise.initial()
            node.latents = self.with_first_frame(self.placement.upload(noise))
        return node.latents

    def sample_step(self, node: Node) -> SampleStep:
        return SampleStep(
            state=self.latents(node),
            parts=self.parts,
            index=node.step,
            sigma=self.sigmas[node.step],
            timestep=self._timesteps[node.step],
            prompts=self.prompts,
            parameters=self._parameters,
            dtype=self.placement.dtype,
            lora=self.lora,
            caches=self.caches,
        )

    def previews_after(self, step: int) -> bool:
        every = self.plan.request.preview_every
        return bool(every) and (step + 1 - self.plan.steps.start) % every == 0

    def children(self, node: Node, velocity: Tensor) -> list[Node]:
        """Where a node goes, given its guided velocity. This may run twice: only `take` changes the group."""
        children = self._step(node, velocity)
        if self.source and self.source.mask is not None:
            original = self._original(node, self.source)
            mask = self.source.mask
            kept = original.at(self.sigmas[node.step + 1])
            for child in children:
                child.latents = self.latents(child).where(mask, kept)
                if child.estimate is not None:
                    child.estimate = child.estimate.where(mask, original.clean)
        return children

    def take(self, children: list[Node]) -> None:
        """Replace the first pending node by its children."""
        parent = self.pending.popleft()
        for child in children:
            for index in child.outputs:
                output = self.outputs[index]
                for node in (parent, child):
                    if node.step in self.plan.kept_states:
                        output.states[node.step] = self.latents(node)
                if child.move:
                    output.moves.append(child.move)
                if child.step == self.plan.steps.stop:
                    output.final = child.latents
            if child.step < self.plan.steps.stop:
                self.pending.append(child)
        self._count()

    def _original(self, node: Node, source: Source) -> Original:
        root = self.outputs[node.outputs[0] - node.outputs[0] % self.plan.leaves]
        if root.original is None:
            of_vae, noise = map(self.placement.upload, root.noise.for_img2img())
            root.original = Original(source.mean + source.std * of_vae, noise)
        return root.original

    def _step(self, node: Node, velocity: Tensor) -> list[Node]:
        plan = self.plan
        step = node.step
        latents = self.latents(node)
        estimate = None
        if plan.uses_dpm2(step + 1) or self.previews_after(step):
            estimate = latents - velocity * self.sigmas[step]
        if plan.schedule.unipc:
            after, scheduler = solvers.unipc(node.unipc or plan.schedule.unipc, step, latents, velocity)
            return [Node(node.outputs, step + 1, self.with_first_frame(after), estimate, unipc=scheduler)]
        transition = plan.transition(step)
        mean = None
        if plan.uses_dpm2(step) and estimate is not None:
            mean = solvers.dpm2(self.sigmas, step, latents, estimate, node.estimate)
        if mean is None:
            mean = transition.mean(latents, velocity)
        mean = self.with_first_frame(mean)
        if step <= plan.last_noisy_step:
            # A step's draws are made with that step, used or not, so that no tick makes many steps' at once.
            for index in node.outputs:
                self.outputs[index].noise.at(step)
        if step not in plan.children:
            return [Node(node.outputs, step + 1, mean, estimate)]
        return [
            self._child(outputs, step, transition, mean, velocity, estimate)
            for outputs in plan.split(node.outputs, step)
        ]

    def _child(
        self,
        outputs: range,
        step: int,
        transition: sde.Transition,
        mean: Tensor,
        velocity: Tensor,
        estimate: Tensor | None,
    ) -> Node:
        latents = mean
        wanted = self.plan.wanted
        if step <= self.plan.last_noisy_step:
            noise = self.placement.upload(self.outputs[outputs[0]].noise.at(step))
            latents = self.with_first_frame(transition.sample(mean, noise))
        log_prob = None
        if self.plan.request.logprobs:
            log_prob = self.parts.log_prob(transition, mean, latents)
        move = Move(
            first_output=outputs[0],
            latents=latents if "all_next_latents" in wanted else None,
            log_prob=log_prob,
            mean=mean if "all_means" in wanted else None,
            velocity=velocity if "all_velocities" in wanted else None,
        )
        return Node(outputs, step + 1, latents, estimate, move)

    def _count(self) -> None:
        step = self.pending[0].step if self.pending else self.plan.steps.stop
        self.samples = len(self.pending)
        self.step = step - self.plan.steps.start
        self.tokens = self.call_tokens
        if self.pending and self.previews_after(step):  # a preview is decoded with its step
            self.tokens += self.preview_tokens
