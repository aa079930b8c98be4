"""A model bound to our layers. It runs our forward pass if that is its function, and otherwise its own."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from flowtick import wrapping
from flowtick.errors import invalid, quote
from flowtick.nn import modules, quantized, takeover
from flowtick.nn.adapters import Applied
from flowtick.nn.architecture import Sample
from flowtick.nn.layers import Layers
from flowtick.nn.ops import Ops
from flowtick.nn.own_forward import OwnForward
from flowtick.nn.structure import Structure
from flowtick.nn.takeover import Entry, Takeover, Task

T = TypeVar("T")
# diffusers' keywords for a LoRA's strength, which ask for nothing when that is 1.
_SCALE_KEYWORDS = ("attention_kwargs", "joint_attention_kwargs")
# Set on a model while it is taken over.
RUNNING = "_flowtick_running"


class BoundModel:
    def __init__(self, model: Any, structure: Structure, ops: Ops) -> None:
        self.model = model
        self.structure = structure
        self.architecture = structure.architecture
        self.ops = ops
        # A denoiser's adapters for a call through diffusers' signature.
        self._lora: Applied = ()
        entries = [Entry(vars(model), RUNNING, True), *keeping_inputs(model.modules())]
        entries.append(takeover.forward_of(model, partial(self.forward, modules.own_forward(model))))
        in_int8 = set(quantized.int8_layers(model) if ops.kernels.int8 else ())
        if self.architecture:
            self.layers = Layers(ops, model, in_int8)
            blocks = [block for blocks in modules.block_lists(model) for block in blocks]
            entries += [takeover.forward_of(wrapping.called(one)) for one in blocks if modules.has_call_of_its_own(one)]
        else:
            self._own = OwnForward(ops, model, in_int8, lambda: self._lora)
            entries += self._own.entries
        self.takeover = Takeover(entries)

    def outputs(self, outer: Callable[..., Any], samples: Sequence[Sample]) -> Sequence[Tensor]:
        """One pass of ours. `outer` is the model, or what peft, DDP or FSDP2 have made of it, whose hooks then run."""
        return self.takeover.run(partial(outer, Task(partial(self._pass, samples))))

    def calling(self, function: Callable[[], T], lora: Applied = ()) -> T:
        """Run code that calls the model as diffusers would."""
        self._lora = lora
        try:
            return self.takeover.run(function)
        finally:
            self._lora = ()

    def forward(self, own: Callable[..., Any], *given: Any, **named: Any) -> Any:
        """With diffusers' signature, during a takeover. `own` is the model's own code."""
        architecture = self.architecture
        if architecture is None:
            return self._own.run(own, *given, **named)
        signature = inspect.signature(type(self.model).forward)
        arguments = dict(signature.bind(self.model, *given, **named).arguments)
        del arguments["self"]
        return_dict = arguments.pop("return_dict", True)
        for name in arguments.keys() - inspect.signature(architecture.samples_of).parameters.keys():
            value = arguments.pop(name)
            if not _asks_for_nothing(name, value, signature.parameters[name].default):
                raise invalid(name, f"is not part of a rollout, so a prepared model does not take it: {quote(value)}")
        architecture.check(self.model.config, arguments)
        samples = [dataclasses.replace(one, lora=self._lora) for one in architecture.samples_of(**arguments)]
        if architecture.takes_fp32_timesteps and samples[0].timestep.dtype in (torch.bfloat16, torch.float16):
            remedy = "pass it in fp32; and if FSDP cast it, call training.prepare again after fully_shard"
            raise invalid("timestep", f"was rounded to {samples[0].timestep.dtype}, which a rollout's is not; {remedy}")
        together = [samples] if self.ops.kernels.batch_invariant else [[sample] for sample in samples]
        output = architecture.batched([one for own_samples in together for one in self._pass(own_samples)])
        return architecture.returned(output, return_dict)

    def _pass(self, samples: Sequence[Sample]) -> list[Tensor]:
        assert self.architecture
        return list(self.architecture(self.ops, self.layers, samples).run())


def keeping_inputs(parts: Iterable[Any]) -> list[Entry]:
    """Entries that stop FSDP2 from casting what passes through these modules, such as timesteps and RoPE tables."""
    entries = []
    for module in parts:
        if isinstance(module, nn.Module) and hasattr(type(module), "_get_fsdp_state"):
            state = module._get_fsdp_state()  # type: ignore[operator]
            policy = dataclasses.replace(state._mp_policy, cast_forward_inputs=False, output_dtype=None)
            entries.append(Entry(vars(state), "_mp_policy", policy))
    return entries


def _asks_for_nothing(name: str, value: Any, default: Any) -> bool:
    if name in _SCALE_KEYWORDS and isinstance(value, Mapping):
        return value in ({}, {"scale": 1})
    return value is None or (not isinstance(value, Tensor) and value == default)
