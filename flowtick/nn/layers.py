"""A model's modules, bound once: each is a small object with one call, under the name that diffusers gives it.

A bound layer copies nothing. It reads its module's tensors at each call, so the same code runs on a denoiser's model
and on a trainer's live one.
"""

import functools
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import Parameter

from flowtick import wrapping
from flowtick.errors import invalid
from flowtick.nn import gradients, modules
from flowtick.nn.adapters import Applied, LoraSpans
from flowtick.nn.kernels.int8 import Quantized
from flowtick.nn.ops import Ops
from flowtick.nn.quantized import Int8Linear
from flowtick.nn.updates import Kronecker, LowRank, Update

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MASTER_DTYPES = (torch.float32, torch.float64)


class Weight:
    """One of a module's tensors, as the denoiser holds it: on the device, and rounded to the served dtype."""

    def __init__(self, ops: Ops, module: nn.Module, name: str) -> None:
        self._ops = ops
        self._dtype = ops.dtype
        self._index = -1 if ops.device.index is None else ops.device.index  # as `get_device` gives it
        self._holder = module._buffers if name in module._buffers else module._parameters
        self._name = name
        self._key = module, name

    def __call__(self, lora: Applied = ()) -> Any:
        """With these adapters' edits. None if the module has no such tensor."""
        tensor = self._holder.get(self._name)
        if tensor is None:
            return None
        if type(tensor) is not Parameter or tensor.dtype is not self._dtype or tensor.get_device() != self._index:
            tensor = served(self._ops, tensor)
        for adapter, _ in lora:
            if adapter.edits:
                return self.edited(tensor, lora)
        return tensor

    def is_edited(self, lora: Applied) -> bool:
        return any(self._key in adapter.edits for adapter, _ in lora)

    def edited(self, base: Tensor, lora: Applied) -> Tensor:
        tensor = base
        for adapter, scale in lora:
            edit = adapter.edits.get(self._key)
            if edit is None:
                continue
            if edit.replaces and scale == 1 and tensor is base:
                tensor = edit.tensor
            else:
                tensor = tensor + (edit.tensor - base if edit.replaces else edit.tensor) * scale
        return tensor

    def differs_among(self, loras: LoraSpans) -> bool:
        return len(loras) > 1 and any(self.is_edited(span.lora) for span in loras)

    def for_rows(self, loras: LoraSpans) -> Tensor:
        """[rows, numbers] for a table, or [1, numbers] if that does for all its rows."""
        if not self.differs_among(loras):
            return self(loras[0].lora).reshape(1, -1)
        return torch.cat([self(lora).reshape(1, -1).expand(rows.stop - rows.start, -1) for lora, rows in loras])


def served(ops: Ops, tensor: Tensor, any_dtype: bool = False) -> Tensor:
    _require_whole(tensor)
    if not (any_dtype or tensor.dtype == ops.dtype or tensor.dtype in _MASTER_DTYPES):
        problem = f"has weights in {tensor.dtype}, and the stack serves {ops.dtype}"
        remedy = f"load it in {ops.dtype} or fp32, or serve with its --dtype; exact=False runs it as it is"
        raise invalid("model", f"{problem}; {remedy}")
    return tensor.to(ops.device, ops.dtype, non_blocking=True)  # offloaded weights wait on the host


def _require_whole(tensor: Tensor) -> None:
    if hasattr(tensor, "device_mesh"):
        remedy = "call fully_shard on each block and then on the whole transformer, and on nothing smaller"
        raise invalid("model", f"has weights that are still sharded when they are needed; {remedy}")


class Updates:
    """A layer's LoRAs: those of peft's layer round it, as they are at each call, or else a request's adapters'."""

    def __init__(self, ops: Ops, module: Any) -> None:
        self._ops = ops
        self._peft = module if wrapping.is_peft_layer(module) else None
        self.base: Any = module if self._peft is None else wrapping.unwrap(module.base_layer)
        # By the name of each of peft's adapters: the parameters of its two factors.
        self._factors = {}
        for name in () if self._peft is None else module.lora_A:
            self._factors[name] = module.lora_A[name]._parameters, module.lora_B[name]._parameters

    def __call__(self, lora: Applied) -> list[Update]:
        if self._peft is not None:
            return self._of_peft(self._peft)
        found: list[Update] = []
        for adapter, scale in lora:
            updates = adapter.updates.get(self.base, ())
            found += updates if scale == 1 else [one._replace(scaling=one.scaling * scale) for one in updates]
        return found

    def differ_among(self, loras: LoraSpans) -> bool:
        return any(self.base in adapter.updates for span in loras for adapter, _ in span.lora)

    def _of_peft(self, layer: Any) -> list[Update]:
        if layer.merged_adapters:
            if layer.disable_adapters:
                layer.unmerge()  # as peft's own forward does
            return []
        found: list[Update] = []
        for name in wrapping.active_adapters(layer):
            if name in self._factors:
                down, up = (served(self._ops, own["weight"], any_dtype=True) for own in self._factors[name])
                found.append(LowRank(down.flatten(1), up.flatten(1), layer.scaling[name]))
        return found


class ConvolutionWeight(Weight):
    """With its LoRAs added, since a convolution has no second input to apply them to."""

    def __init__(self, ops: Ops, module: nn.Module) -> None:
        self._updates = Updates(ops, module)
        super().__init__(ops, self._updates.base, "weight")

    def __call__(self, lora: Applied = ()) -> Any:
        weight = super().__call__(lora)
        for down, up, scaling in self._updates(lora):
            update = gradients.linear(self._ops.kernels, up, down.T.contiguous(), None)
            weight = weight + update.view(weight.shape) * scaling
        return weight


class Linear:
    """A linear layer with its LoRAs. A convolution is one too, given its flattened patches."""

    def __init__(self, ops: Ops, module: nn.Module) -> None:
        self.module = module
        self._ops = ops
        self._updates = Updates(ops, module)
        self.base = base = self._updates.base
        self._is_convolution = isinstance(base, CONVOLUTIONS)
        self._weight = ConvolutionWeight(ops, module) if self._is_convolution else Weight(ops, base, "weight")
        self._bias = Weight(ops, base, "bias")

    def __call__(self, x: Tensor, loras: LoraSpans) -> Tensor:
        if len(loras) > 1 and self._differs_among(loras):
            return torch.cat([self.apply(x[rows], lora) for lora, rows in loras])
        return self.apply(x, loras[0].lora)

    def apply(self, x: Tensor, lora: Applied) -> Tensor:
        """To rows that all have these adapters."""
        weight = self._weight(lora)
        bias = self._bias(lora)
        if self._is_convolution:
            return gradients.linear(self._ops.kernels, x, weight.flatten(1), bias)
        updates: list[Any] = self._updates(lora)
        if x.dtype is weight.dtype and Kronecker not in map(type, updates):
            return gradients.linear(self._ops.kernels, x, weight, bias, updates)
        return self._in_general(x, weight, bias, updates)

    def add_updates(self, y: Tensor, x: Tensor, lora: Applied) -> Tensor:
        """Add the LoRAs' part to what other code has made of `x`."""
        for update in self._updates(lora):
            y = y + self._product(x, update)
        return y

    def _differs_among(self, loras: LoraSpans) -> bool:
        return self._updates.differ_among(loras) or self._weight.differs_among(loras) or self._bias.differs_among(loras)

    def _in_general(self, x: Tensor, weight: Tensor, bias: Tensor | None, updates: Sequence[Update]) -> Tensor:
        """For a layer that computes in fp32, or that has a LoKr."""
        loras = [one for one in updates if isinstance(one, LowRank)]
        loras = [LowRank(down.to(x.dtype), up.to(x.dtype), scaling) for down, up, scaling in loras]
        y = gradients.linear(
            self._ops.kernels, x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype), loras
        )
        return sum((self._product(x, one) for one in updates if isinstance(one, Kronecker)), y)

    def _product(self, x: Tensor, update: Update) -> Tensor:
        """As two small matmuls, without the matrix that they stand for."""
        first, second = update[0].to(x.dtype), update[1].to(x.dtype)
        matmul = functools.partial(gradients.linear, self._ops.kernels, bias=None)
        if isinstance(update, LowRank):
            return matmul(matmul(x, first), second) * update.scaling
        inner = matmul(x.reshape(-1, second.shape[1]), second)  # [tokens · first's inputs, second's outputs]
        inner = inner.unflatten(0, (len(x), first.shape[1])).mT.flatten(0, 1)
        outer = matmul(inner, first)  # [tokens · second's outputs, first's outputs]
        return outer.unflatten(0, (len(x), len(second))).mT.flatten(1) * update.scaling


class Int8Layer(Linear):
    """A linear layer whose large matmul is in int8, whether its module holds floats or integers."""

    def apply(self, x: Tensor, lora: Applied) -> Tensor:
        kernels = self._ops.kernels
        weight = self._held(lora) if isinstance(self.base, Int8Linear) else self._weight(lora)
        updates: list[Any] = self._updates(lora)
        if x.dtype is self._ops.dtype and Kronecker not in map(type, updates):
            return gradients.int8_linear(kernels, x, weight, self._bias(lora), updates)
        return self.add_updates(gradients.int8_linear(kernels, x, weight, self._bias(lora)), x, lora)

    def _held(self, lora: Applied) -> Tensor | Quantized:
        """An edited weight is summed in floats and then rounded, as a trainer's is."""
        if self._weight.is_edited(lora):
            return self._weight.edited(served(self._ops, self.base.floats(), any_dtype=True), lora)
        integers = self.base._parameters["integers"]
        _require_whole(integers)
        if integers.dtype is not torch.int8:
            remedy = "upgrade torch, whose FSDP2 then leaves them as they are, or leave out training.quantize"
            raise invalid("model", f"has had its int8 weights cast to {integers.dtype}; {remedy}")
        scales = self.base._parameters["scales"].view(torch.float32)
        if integers.is_cpu and self._ops.device.type != "cpu":  # offloaded weights wait on the host
            return Quantized(*(tensor.to(self._ops.device, non_blocking=True) for tensor in (integers, scales)))
        return Quantized(integers, scales)


class Norm:
    """A layer norm or an RMS norm."""

    def __init__(self, ops: Ops, module: Any) -> None:
        self.module = module
        self.weight = Weight(ops, module, "weight")
        self._bias = Weight(ops, module, "bias")
        self._ops = ops
        self._centred = isinstance(module, nn.LayerNorm)
        self._epsilon = module.eps

    def __call__(self, x: Tensor, loras: LoraSpans, offset: float = 0.0) -> Tensor:
        """With the module's own weights. `offset` is added to its weight."""
        if self.weight.differs_among(loras) or self._bias.differs_among(loras):
            return torch.cat([self(x[span.rows], [span], offset) for span in loras])
        lora = loras[0].lora
        return self._ops.norm(x, self.weight(lora), self._bias(lora), None, self._centred, offset, self._epsilon)

    def modulate(self, x: Tensor, rows: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
        """`norm(x) * (1 + scale) + shift`, from two tables. The module's own weights are not applied."""
        return self._ops.norm(x, scale, shift, rows, self._centred, 1.0, self._epsilon)

    def rotate(self, x: Tensor, loras: LoraSpans, rope: Tensor | None, out: Any = None, slots: Any = None) -> Tensor:
        """This norm on each head of [tokens, heads, head_dim], and then RoPE."""
        if len(loras) == 1 or not self.weight.differs_among(loras):
            return self._ops.rotate(x, self.weight(loras[0].lora), self._epsilon, rope, out, slots)
        parts = [self.rotate(x[span.rows], [span], None if rope is None else rope[span.rows]) for span in loras]
        return torch.cat(parts) if out is None else out.index_copy_(0, slots, torch.cat(parts))


class Layers:
    """Any other module. Its attributes are its bound children, a `Weight` for each tensor, and then its own."""

    def __init__(self, ops: Ops, module: nn.Module, in_int8: Container[nn.Module] = ()) -> None:
        self.module = module
        self.inner = wrapping.called(module)
        self.has_call_of_its_own = modules.has_call_of_its_own(module)
        for name, child in self.inner._modules.items():
            setattr(self, name, None if child is None else bind(ops, child, in_int8))
        for name in self.inner._parameters:
            setattr(self, name, Weight(ops, self.inner, name))

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["inner"], name)


def bind(ops: Ops, module: nn.Module, in_int8: Container[nn.Module] = ()) -> Any:
    """A `Linear`, a `Norm` or `Layers`; or a list or a dict of them, for torch's containers."""
    inner: Any = wrapping.called(module)
    if wrapping.is_peft_layer(inner) or isinstance(inner, (nn.Linear, *CONVOLUTIONS)):
        layer = Linear(ops, inner)
        return Int8Layer(ops, inner) if layer.base in in_int8 else layer
    if isinstance(inner, nn.ModuleList | nn.Sequential):
        return [bind(ops, child, in_int8) for child in inner]
    if isinstance(inner, nn.ModuleDict):
        return {name: bind(ops, child, in_int8) for name, child in inner.items()}
    if "eps" in vars(inner) and not inner._modules:
        return Norm(ops, inner)
    return Layers(ops, module, in_int8)
