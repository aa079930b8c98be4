"""A tiny random model of a family's class, on which diffusers' forward pass and ours must agree.

So an upgrade of diffusers, or an edit to its source, cannot leave us computing another function than the model's.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from flowtick.nn.architecture import Architecture
from flowtick.nn.kernels import Kernels
from flowtick.nn.layers import Layers
from flowtick.nn.ops import Ops

_CPU = torch.device("cpu")
# In fp32, the two differ by about 1e-6 of the output's norm.
_TOLERANCE = 3e-4


@dataclass(frozen=True)
class Miniature:
    architecture: type[Architecture]
    model: nn.Module
    arguments: dict[str, Any]

    def agrees(self) -> bool:
        ops = Ops(Kernels(), _CPU, torch.float32)
        with _plain_torch():
            architecture = self.architecture
            outputs = architecture(ops, Layers(ops, self.model), architecture.samples_of(**self.arguments)).run()
            ours = tree_leaves(architecture.returned(architecture.batched(outputs), return_dict=False))
            try:
                theirs = tree_leaves(self.model(**self.arguments, return_dict=False))
            except Exception:  # whatever other code makes of a CPU, or of these arguments
                return False
        return len(theirs) >= len(ours) and all(map(_is_close, ours, theirs))


def _is_close(ours: Tensor, theirs: Tensor) -> bool:
    return theirs.shape == ours.shape and bool((ours - theirs).norm() <= _TOLERANCE * theirs.norm())


def build(architecture: type[Architecture], config: Mapping[str, Any]) -> Miniature | None:
    with _plain_torch():
        torch.default_generator.manual_seed(0)
        example = architecture.miniature(config)
        if example is None:
            return None
        smaller, arguments = example
        model = architecture.stock_class()(**{**config, **smaller}).float().eval()
        for weight in model.parameters():
            weight.normal_(0, weight[0].numel() ** -0.5)
    return Miniature(architecture, model, arguments)


@contextlib.contextmanager
def _plain_torch() -> Iterator[None]:
    """Whatever the caller has chosen, and with its random state left as it was."""
    from diffusers.models.attention_dispatch import attention_backend

    with contextlib.ExitStack() as stack:
        for context in (torch.random.fork_rng([]), torch.no_grad(), _CPU, torch.autocast("cpu", enabled=False)):
            stack.enter_context(context)
        stack.enter_context(attention_backend("native"))
        yield
