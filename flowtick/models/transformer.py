"""Branches into calls of a family's transformer. The denoiser and the trainer kit both go through here."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flowtick.models.base import FlowModel
from flowtick.models.inputs import Inputs, SampleStep
from flowtick.nn.adapters import Applied, Lora, applied
from flowtick.nn.binding import BoundModel


@dataclass(frozen=True)
class Transformer:
    """One of a family's transformers, and how it is run. A row is the `Inputs` of one branch of one sample."""

    family: type[FlowModel]
    # What is called: the model, or what peft, DDP or FSDP2 have made of it.
    outer: Callable[..., Any]
    # None runs the model as it is.
    bound: BoundModel | None
    # Whether a row's bits must not depend on the other rows.
    exact: bool = True
    # False if `outer` holds a trainer's own code, which must see the model's real arguments.
    transparent: bool = True

    @property
    def packs(self) -> bool:
        """Whether a call takes rows of any shapes, through our pass. Otherwise it is the family's `velocity`."""
        return bool(self.bound and self.bound.architecture and self.transparent and self.family.calls_by_arguments())

    def velocities(self, rows: Sequence[Inputs]) -> list[Tensor]:
        """Each row's, in fp32."""
        found: dict[int, Tensor] = {}
        for call in self.group_into_calls(rows):
            found.update(zip(call, self.call([rows[index] for index in call]), strict=True))
        return [found[index] for index in range(len(rows))]

    def group_into_calls(self, rows: Sequence[Inputs]) -> list[list[int]]:
        if self.bound and self.packs and (self.bound.ops.kernels.batch_invariant or not self.exact):
            # One call, in which the rows that have the same adapters lie together.
            together = [index for alike in _grouped([row.lora for row in rows]) for index in alike]
            return [together] if rows else []
        if self.bound and self.exact:
            return [[index] for index in range(len(rows))]
        return _grouped([row.form(self.family.takes_padding) for row in rows])

    def call(self, rows: Sequence[Inputs]) -> list[Tensor]:
        bound = self.bound
        if bound and self.packs:
            return self._packed(bound, rows)
        inputs = Inputs.join(rows)
        velocity = partial(self.family.velocity, self.outer, inputs)
        return list(_as_states(bound.calling(velocity, applied(inputs.lora)) if bound else velocity(), inputs))

    def _packed(self, bound: BoundModel, rows: Sequence[Inputs]) -> list[Tensor]:
        architecture = bound.architecture
        assert architecture
        adapters: dict[Lora, Applied] = {}
        samples = []
        for row in rows:
            (sample,) = architecture.samples_of(**self.family.arguments(row))
            if row.lora not in adapters:
                adapters[row.lora] = applied(row.lora)
            sample.lora = adapters[row.lora]
            sample.cache = row.cache
            samples.append(sample)
        velocities = []
        for row, output in zip(rows, bound.outputs(self.outer, samples), strict=True):
            velocities.append(_as_states(self.family.read_output(architecture.batched([output]), row), row)[0])
        return velocities


def guided_velocities(
    family: type[FlowModel], steps: Sequence[SampleStep], run: Callable[[Sequence[Inputs]], Sequence[Tensor]]
) -> list[Tensor]:
    """Each sample's velocity after guidance. `run` gives the velocity of each row."""
    branches = [family.branches(step) for step in steps]
    found = iter(run([row for rows in branches for row in rows]))
    return [family.combine(step, [next(found) for _ in rows]) for step, rows in zip(steps, branches, strict=True)]


def by_transformer(
    names: Sequence[str], rows: Sequence[Inputs], run: Callable[[str, Sequence[Inputs]], Sequence[Tensor]]
) -> list[Tensor]:
    """Each row's velocity, from a call of `run` for each transformer, in the order of their names."""
    found: dict[int, Tensor] = {}
    for name in names:
        own = [index for index, row in enumerate(rows) if row.transformer == name]
        found.update(zip(own, run(name, [rows[index] for index in own]), strict=True))
    return [found[index] for index in range(len(rows))]


def _grouped(keys: Sequence[Hashable]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return list(groups.values())


def _as_states(velocity: Tensor | Mapping[str, Tensor], inputs: Inputs) -> Tensor:
    """[N, ...] in fp32. A state of several parts has a velocity for each."""
    joined = velocity if isinstance(velocity, Tensor) else inputs.state.join(velocity)
    return joined.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
