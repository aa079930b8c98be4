"""A finished group's tensors."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from denoise_svc.sampler.group import Group, Output
from flowtick import sde
from flowtick.protocol import parameters
from flowtick.protocol.parameters import AUDIO

# The tensors that hold whole states. A result has one for each of the state's parts.
_OF_STATES = ("all_latents", "all_next_latents", "all_means", "all_velocities", "latents", "trajectory_latents")


def to_decode(group: Group) -> list[tuple[str, Tensor]]:
    """The latents behind each image and each sound of the result, with the name of the tensor that it goes into."""
    latents: dict[str, list[Any]] = {
        "pixels": [output.final for output in group.outputs],
        "trajectory_decoded": [state for output in group.outputs for state in output.states.values()],
    }
    wanted = [(name, state) for name, states in latents.items() if name in group.plan.wanted for state in states]
    samples = [(name, group.parts.split(state)[""]) for name, state in wanted]
    if AUDIO in group.plan.wanted:
        samples += [(AUDIO, group.parts.split(final)[AUDIO]) for final in latents["pixels"]]
    return samples


def count_to_decode(group: Group) -> int:
    """How many latents `to_decode` will give once the group has finished."""
    counts = {"pixels": 1, AUDIO: 1, "trajectory_decoded": len(group.plan.kept_states)}
    return len(group.outputs) * sum(count for name, count in counts.items() if name in group.plan.wanted)


def gather(group: Group, pixel_shape: Sequence[int]) -> dict[str, Tensor]:
    plan = group.plan
    window = group.plan.window
    count = len(group.outputs)
    whole = [*plan.steps, plan.steps.stop]
    images = group.decoding.images if group.decoding else {}

    def each(pick: Callable[[Output], Iterable[Any]]) -> Tensor:
        """[B, n, ...], from n tensors of each output."""
        return torch.stack([tensor for output in group.outputs for tensor in pick(output)]).unflatten(0, (count, -1))

    def states(steps: Sequence[int]) -> Tensor:
        return each(lambda output: (output.states[step] for step in steps))

    def moves(name: str) -> Tensor:
        return each(lambda output: (getattr(move, name) for move in output.moves))

    makers: dict[str, Callable[[], Tensor]] = {
        "all_latents": lambda: states(
            window if parameters.has_next_latents(plan.request) else [*window, window[-1] + 1]
        ),
        "all_next_latents": lambda: moves("latents"),
        "all_log_probs": lambda: moves("log_prob"),
        "all_timesteps": lambda: plan.schedule.timesteps[window].repeat(count, 1),
        "all_means": lambda: moves("mean"),
        "all_stds": lambda: torch.tensor([plan.transition(step).std for step in window]).repeat(count, 1),
        "all_velocities": lambda: moves("velocity"),
        "nodes": lambda: torch.tensor([[move.first_output for move in output.moves] for output in group.outputs]),
        "latents": lambda: each(lambda output: [output.final])[:, 0],
        "trajectory_latents": lambda: states(whole),
        "trajectory_timesteps": lambda: plan.schedule.timesteps[whole].repeat(count, 1),
        "pixels": lambda: images["pixels"].view(count, *pixel_shape),
        AUDIO: lambda: images[AUDIO],
        "trajectory_decoded": lambda: images["trajectory_decoded"].view(count, -1, *pixel_shape),
    }
    made = {name: make() for name, make in makers.items() if name in plan.wanted}
    for name in made.keys() & _OF_STATES:
        made |= {sde.part_name(name, part): tensor for part, tensor in group.parts.split(made[name]).items()}
    return made
