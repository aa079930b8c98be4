"""Running a trainer's model on a batch. Several ranks may share it, and then each call is a collective."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from diffusers import ModelMixin
from torch import Tensor, nn

from flowtick.errors import invalid
from flowtick.models import Inputs
from flowtick.models.transformer import Transformer, by_transformer, guided_velocities
from flowtick.nn import binding, gradients, takeover
from flowtick.training import matching, wrappers
from flowtick.training.batch import Batch
from flowtick.training.wrappers import Wrapped

T = TypeVar("T")


def velocities(model: Any, batch: Batch, exact: bool) -> Tensor:
    """The guided velocity of each row."""
    numerics = matching.numerics_of(batch) if exact else None
    models = {wrapped.name: wrapped for wrapped in wrappers.transformers(model)}
    first = next(iter(models.values()))
    with matching.served_threads(numerics):
        transformers = {}
        for name, wrapped in models.items():
            bound = matching.bound_as_served(wrapped, batch.family, numerics) if numerics else None
            transformers[name] = Transformer(batch.family, wrapped.callable(), bound, transparent=wrapped.transparent)
        steps = batch.to(first.device).sample_steps(matching.DTYPES[numerics["dtype"]] if numerics else first.dtype)
        return torch.stack(guided_velocities(batch.family, steps, partial(_run, models, transformers)))


def as_served(model: Any, batch: Batch, function: Callable[[], T]) -> T:
    """Run a trainer's own `velocity`, in which a call of the model gives the denoiser's bits."""
    numerics = matching.numerics_of(batch)
    if not (numerics and _holds_diffusers_model(model)):
        return function()
    with matching.served_threads(numerics):
        kept = []
        for wrapped in wrappers.transformers(model):
            function = partial(matching.bound_as_served(wrapped, batch.family, numerics).calling, function)
            kept += binding.keeping_inputs(wrapped.chain[:-1])
        with takeover.replaced(kept):
            return function()


def _run(
    models: Mapping[str, Wrapped], transformers: Mapping[str, Transformer], rows: Sequence[Inputs]
) -> list[Tensor]:
    """A rank that needs fewer calls than another fills up with calls whose gradient is zero."""
    for name in {row.transformer for row in rows} - models.keys():
        raise invalid("model", f'some rows are steps of {name}; give a dict that holds it as "{name}"')
    fillers: list[Tensor] = []

    def run(name: str, own: Sequence[Inputs]) -> list[Tensor]:
        wrapped, transformer = models[name], transformers[name]
        calls = len(transformer.group_into_calls(own))
        most = _most(wrapped, calls)
        kept = binding.keeping_inputs(wrapped.chain[:-1]) if transformer.bound else []
        with wrapped.left_as_found(), takeover.replaced(kept):
            found = transformer.velocities(own)
            for _ in range(most - calls):
                fillers.extend(transformer.call(rows[:1]))
        return found

    found = by_transformer(list(models), rows, run)
    found[0] = gradients.tie(found[0], fillers)
    return found


def _most(wrapped: Wrapped, count: int) -> int:
    groups = wrapped.groups()
    if not groups:
        return count
    counts = torch.tensor([count], device=wrapped.device)
    for group in groups:
        dist.all_reduce(counts, dist.ReduceOp.MAX, group)
    return int(counts)


def _holds_diffusers_model(model: Any) -> bool:
    members = model.values() if isinstance(model, Mapping) else [model]
    modules = (module for member in members if isinstance(member, nn.Module) for module in member.modules())
    return any(isinstance(module, ModelMixin) for module in modules)
