"""A model's own forward pass, made to give the same bits in a trainer as in the denoiser.

Its code runs as it is, hooks and all. While it runs, its weights have the served dtype and its plain linear layers are
ours. It takes one sample to a call, since torch's other kernels depend on the batch.
"""

import contextlib
from collections.abc import Callable, Container, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flowtick import wrapping
from flowtick.nn import modules, quantized, takeover
from flowtick.nn.adapters import Applied
from flowtick.nn.kernels.plain import without_cudnn_attention
from flowtick.nn.layers import CONVOLUTIONS, ConvolutionWeight, Int8Layer, Linear, Weight
from flowtick.nn.ops import Ops
from flowtick.nn.takeover import Entry


class Served(NamedTuple):
    """One of a module's tensors: where it is held, how it is read, and the dtype that the model needs it in."""

    holder: dict[str, Any]
    key: str
    weight: Weight
    dtype: torch.dtype


# The tensors that are whole and on the device while one module runs: a block's, or the rest of the model's.
Unit = list[Served]


class OwnForward:
    def __init__(self, ops: Ops, model: nn.Module, in_int8: Container[nn.Module], lora: Callable[[], Applied]) -> None:
        """`lora` gives a denoiser's adapters for the call that is running."""
        self._ops = ops
        self._in_int8 = in_int8
        self._kept_in_fp32 = set(getattr(model, "_keep_in_fp32_modules", None) or ())
        self._blocks = {block for blocks in modules.block_lists(model) for block in blocks}
        self._lora = lora
        self.entries: list[Entry] = []
        self._root: Unit = []
        self._add_children("", model, self._root)
        self._add_tensors("", model, model, self._root)

    def run(self, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """The whole model's forward."""
        return self._run_unit(self._root, forward, *arguments, **keywords)

    def _add(self, name: str, outer: nn.Module, unit: Unit) -> None:
        adapted = wrapping.called(outer)
        module = wrapping.unwrap(adapted.get_submodule("base_layer")) if wrapping.is_peft_layer(adapted) else adapted
        if module is not adapted:  # our layer applies peft's LoRA, as it does a request's
            self.entries.append(takeover.forward_of(adapted, module))
        forward = None
        if isinstance(module, nn.Linear):
            forward = self._add_linear(name, adapted, module)
        if outer in self._blocks or _gets_weights_for_a_call(outer):
            unit = []
            forward = partial(self._run_unit, unit, forward or modules.own_forward(module))
        if forward:
            self.entries.append(takeover.forward_of(module, forward))
        self._add_tensors(name, adapted, module, unit)
        self._add_children(name, module, unit)

    def _add_children(self, name: str, module: nn.Module, unit: Unit) -> None:
        for key, child in module.named_children():
            self._add(f"{name}.{key}", child, unit)
        processor = vars(module).get("processor")
        if getattr(processor, "_attention_backend", None):
            self.entries.append(Entry(vars(processor), "_attention_backend", None))

    def _add_linear(self, name: str, adapted: nn.Module, module: nn.Linear) -> Callable[..., Tensor] | None:
        """Returns the layer's forward, if that is to be ours."""
        layer = (Int8Layer if module in self._in_int8 else Linear)(self._ops, adapted)
        if not quantized.is_plain_linear(module):
            # As under peft, the LoRA is added to what the layer and its hooks return.
            self.entries.append(Entry(vars(module), "_call_impl", partial(self._call_and_add, layer, module)))
            return None
        return partial(self._linear, layer, self._dtype(name))

    def _add_tensors(self, name: str, adapted: nn.Module, module: nn.Module, unit: Unit) -> None:
        for holder in (module._parameters, module._buffers):
            for key, tensor in holder.items():
                if tensor is None or key in module._non_persistent_buffers_set or not modules.is_float(tensor):
                    continue
                folds = key == "weight" and isinstance(module, CONVOLUTIONS)
                weight = ConvolutionWeight(self._ops, adapted) if folds else Weight(self._ops, module, key)
                unit.append(Served(holder, key, weight, self._dtype(f"{name}.{key}")))

    def _dtype(self, name: str) -> torch.dtype:
        return self._ops.dtype if self._kept_in_fp32.isdisjoint(name.split(".")) else torch.float32

    def _run_unit(self, unit: Unit, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        tensors = [Entry(holder, key, weight(self._lora()).to(dtype)) for holder, key, weight, dtype in unit]
        with self._settings(), takeover.replaced(tensors):
            return forward(*arguments, **keywords)

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        from diffusers.models.attention_dispatch import attention_backend

        ops = self._ops
        with torch.autocast(ops.device.type, enabled=False), ops.kernels.settings():  # noqa: SIM117
            with attention_backend("native"), without_cudnn_attention():
                yield

    def _linear(self, layer: Linear, dtype: torch.dtype, x: Tensor) -> Tensor:
        # The unit has already made the adapters' edits to the layer's float tensors.
        left: list[tuple[nn.Module, str]] = (
            [(layer.base, "weight")] if isinstance(layer.base, quantized.Int8Linear) else []
        )
        lora = []
        for adapter, scale in self._lora():
            edits = {key: adapter.edits[key] for key in left if key in adapter.edits}
            lora.append((adapter._replace(edits=edits), scale))
        return layer.apply(x.reshape(-1, x.shape[-1]).to(dtype), tuple(lora)).view(*x.shape[:-1], -1)

    def _call_and_add(self, layer: Linear, module: nn.Module, x: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        y = nn.Module._call_impl(module, x, *arguments, **keywords)
        return layer.add_updates(y.reshape(-1, y.shape[-1]), x.reshape(-1, x.shape[-1]), self._lora()).view(y.shape)


def _gets_weights_for_a_call(module: nn.Module) -> bool:
    """Whether it is sharded, offloaded, or run again by checkpointing."""
    attributes = vars(module)
    offloaded = "_diffusers_hook" in attributes or "_hf_hook" in attributes
    return offloaded or hasattr(type(module), "reshard") or wrapping.wrapped_by(module) is not None
