"""For a trainer that calls its model itself: the model's own `forward` gives the denoiser's bits."""

import dataclasses
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils._pytree import tree_leaves

from flowtick.errors import invalid, quote
from flowtick.models import registry
from flowtick.nn import binding, modules, numerics
from flowtick.nn.ops import Ops
from flowtick.nn.quantized import INT8
from flowtick.protocol.adapter_keys import FIRST
from flowtick.training import matching, wrappers
from flowtick.training.wrappers import Wrapped

M = TypeVar("M")


def prepare(model: M, dtype: torch.dtype | str | None = None, quantization: str | None = None) -> M:
    """Make the model's own forward give the bits of a stack with default flags, and return the model.

    `dtype` is the one that the stack serves: by default, that of the weights in a forward pass. `quantization` is the
    stack's too: by default, that of the stack which the model was last pushed to. This may come before or after peft,
    DDP or FSDP2, and twice is once. The functions of this package need no such call.
    """
    served = matching.served_dtype(dtype)
    if quantization not in (None, INT8):
        raise invalid("quantization", f'must be "{INT8}" or None, as the stack serves, not {quote(quantization)}')
    for wrapped in wrappers.transformers(model):
        slot, key = modules.forward_slot(wrapped.model)
        slot[key] = Prepared(
            wrapped.model, served, quantization, modules.replaced_forward(wrapped.model, slot.get(key))
        )
        _KeepInputs(wrapped.model)
    return model


@dataclasses.dataclass(eq=False)
class Prepared:
    """A prepared model's `forward`. It binds the model as that is at each call."""

    model: nn.Module
    dtype: torch.dtype | None
    quantization: str | None
    # What a user had put in the place of the class's forward.
    replaced: Callable[..., Any] | None

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The model's own code, which `inspect.signature` reads too."""
        return self.replaced or type(self.model).forward.__get__(self.model)

    def __call__(self, *given: Any, **named: Any) -> Any:
        return _forward(self, *given, **named)


@torch.compiler.disable
def _forward(prepared: Prepared, *given: Any, **named: Any) -> Any:
    model = prepared.model
    if binding.RUNNING in vars(model):  # the kit has reached this through a user's wrapper of it
        return prepared.__wrapped__(*given, **named)
    wrapped = Wrapped.of(FIRST, model)
    architecture = registry.architecture_of(model)
    placed = wrapped.device, prepared.dtype or wrapped.dtype
    quantization = INT8 if wrapped.tracked.rounded_from else prepared.quantization or wrapped.tracked.notes.quantization
    matching.follow_quantization(wrapped, quantization, placed[1])
    ops = Ops(numerics.kernels_for(model, architecture, *placed, quantization=quantization), *placed)
    bound = wrapped.tracked.bound(architecture, ops, within_call=True)
    first = next(
        value for value in (*given, *named.values()) if any(isinstance(one, Tensor) for one in tree_leaves(value))
    )
    if bound.architecture is None and len(first) > 1:
        changes = [f"{name or 'it'} {change}" for name, change in bound.structure.changes.items()]
        problem = f"{changes[0] if changes else f'is a {type(model).__name__}'}, so its own code runs"
        remedy = "call it with one sample at a time, as training.log_prob does"
        raise invalid("model", f"{problem}, which gives other bits in a batch; {remedy}")
    return bound.calling(partial(bound.forward, prepared.__wrapped__, *given, **named))


class _KeepInputs:
    """Stops FSDP from rounding timesteps and RoPE tables to its `param_dtype`, just before the model's first pass.

    The hook is global: FSDP casts before any hook of the module's own, and may go on a wrapper that does not exist yet.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self._handle = nn.modules.module.register_module_forward_pre_hook(self._before_forward)
        weakref.finalize(model, self._handle.remove)

    def _before_forward(self, module: nn.Module, _: Any) -> None:
        model = self._model()
        if model is None or binding.RUNNING in vars(model):
            return
        if module is model or (isinstance(module, FSDPModule) and model in set(module.modules())):
            self._handle.remove()
            for part in Wrapped.of(FIRST, module).chain:
                if isinstance(part, FSDPModule):
                    state = part._get_fsdp_state()
                    state._mp_policy = dataclasses.replace(state._mp_policy, cast_forward_inputs=False)
