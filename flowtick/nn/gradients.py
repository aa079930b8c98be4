"""Gradients for kernels that have none. The forward pass decides the log-prob, so only it has to be exact."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from flowtick.nn.kernels import Kernels
from flowtick.nn.kernels.int8 import Addend, Quantized
from flowtick.nn.updates import LowRank


def needed(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def call(kernels: Kernels, name: str, *tensors: Tensor | None, **options: Any) -> Tensor:
    """The result of one of the kernels' methods, with the gradient that their `backward` gives."""
    if not needed(*tensors, options.get("out")) or kernels.differentiable(name, options):
        return getattr(kernels, name)(*tensors, **options)
    out = options.pop("out", None)
    return _Kernel.apply(kernels, name, options, out, *tensors)


def linear(kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor | None, loras: Sequence[LowRank] = ()) -> Tensor:
    if torch.is_grad_enabled():
        factors = [factor for lora in loras for factor in (lora.down, lora.up)]
        if needed(x, weight, bias, *factors):
            return _Linear.apply(kernels, [lora.scaling for lora in loras], x, weight, bias, *factors)
    return _linear(kernels, x, weight, bias, loras)[0]


def int8_linear(
    kernels: Kernels, x: Tensor, weight: Tensor | Quantized, bias: Tensor | None, loras: Sequence[LowRank] = ()
) -> Tensor:
    """A weight in floats is rounded at each call, and again for the backward pass, so nothing kept can go stale."""
    if torch.is_grad_enabled():
        factors = [factor for lora in loras for factor in (lora.down, lora.up)]
        matrix, scales = weight if isinstance(weight, Quantized) else (weight, None)
        if needed(x, matrix, bias, *factors):
            return _Int8Linear.apply(kernels, [lora.scaling for lora in loras], x, matrix, bias, scales, *factors)
    return _int8_linear(kernels, x, weight, bias, loras)[0]


def tie(value: Tensor, others: Iterable[Tensor]) -> Tensor:
    """`value`, with a gradient of zero for each of `others`, which it does not depend on.

    DDP and FSDP wait for a gradient from every trainable parameter and every call, on every rank.
    """
    trained = [tensor for tensor in others if needed(tensor)]
    return _Tie.apply(value, *trained) if trained else value


def _linear(
    kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor | None, loras: Iterable[LowRank]
) -> tuple[Tensor, list[Tensor]]:
    """The result, and each LoRA's hidden rows.

    The LoRAs' part is written first, and the large matmul adds to it. That saves a pass over the output.
    """
    y = None
    hidden = []
    for down, up, scaling in loras:
        hidden.append(kernels.matmul(x, down))
        y = kernels.matmul(hidden[-1], up, bias, scaling, y)
        bias = None
    return kernels.matmul(x, weight, bias, 1.0, y), hidden


def _int8_linear(
    kernels: Any, x: Tensor, weight: Tensor | Quantized, bias: Tensor | None, loras: Iterable[LowRank]
) -> tuple[Tensor, list[Tensor]]:
    """The LoRAs read the unrounded input. The first is added at the end of the large matmul."""
    int8 = kernels.int8
    if not isinstance(weight, Quantized):
        weight = int8.quantize(weight)
    addends = [Addend(kernels.matmul(x, down), up, scaling) for down, up, scaling in loras]
    y = int8.matmul(int8.quantize_input(x), weight, bias, addends[0] if addends else None, x.dtype)
    for hidden, up, scaling in addends[1:]:
        kernels.matmul(hidden, up, None, scaling, y)
    return y, [addend.hidden for addend in addends]


def _lora_gradients(
    context: Any, gradient: Tensor, x: Tensor, saved: Sequence[Tensor]
) -> tuple[list[Tensor | None], list[Addend]]:
    """Each factor's, and each LoRA's part of the input's. `saved` is each one's hidden rows, and then the factors."""
    count = len(context.scalings)
    wanted = context.needs_input_grad[len(context.needs_input_grad) - 2 * count :]
    multiply = context.kernels.gradient_matmul
    of_factors = []
    of_input = []
    for index, scaling in enumerate(context.scalings):
        down, up = saved[count + 2 * index : count + 2 * index + 2]
        of_hidden = multiply(gradient, up, scaling)
        of_factors.append(multiply(of_hidden.T, x) if wanted[2 * index] else None)
        of_factors.append(multiply(gradient.T, saved[index], scaling) if wanted[2 * index + 1] else None)
        of_input.append(Addend(of_hidden, down.T, 1.0))
    return of_factors, of_input


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, kernels: Kernels, name: str, options: Any, out: Tensor | None, *tensors: Tensor
    ) -> Tensor:
        context.call = kernels, name, options
        context.save_for_backward(*tensors)
        if out is None:
            return getattr(kernels, name)(*tensors, **options)
        context.mark_dirty(out)
        return getattr(kernels, name)(*tensors, **options, out=out)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        kernels, name, options = context.call
        _, _, _, for_out, *wanted = context.needs_input_grad
        found = [None] * len(wanted)
        if any(wanted):
            with torch.autocast(gradient.device.type, enabled=False):
                found = kernels.backward(name, gradient, context.saved_tensors, wanted, options)
        # Those who wrote `out` before wrote other rows, and read only those of its gradient.
        return None, None, None, gradient if for_out else None, *found


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        kernels: Kernels,
        scalings: list[float],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *factors: Tensor,
    ) -> Tensor:
        y, hidden = _linear(kernels, x, weight, bias, map(LowRank, factors[::2], factors[1::2], scalings))
        _, _, for_x, for_weight, _, *for_factors = context.needs_input_grad
        needs_x = for_weight or any(for_factors)
        context.save_for_backward(x if needs_x else None, weight if for_x else None, *hidden, *factors)
        context.kernels = kernels
        context.scalings = scalings
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, *saved = context.saved_tensors
        _, _, for_x, for_weight, for_bias, *_ = context.needs_input_grad
        multiply = context.kernels.gradient_matmul
        of_x = None
        with torch.autocast(gradient.device.type, enabled=False):
            of_factors, addends = _lora_gradients(context, gradient, x, saved)
            if for_x:
                for addend in addends:
                    of_x = multiply(addend.hidden, addend.up.T, into=of_x)
                of_x = multiply(gradient, weight, into=of_x)
            of_weight = multiply(gradient.T, x) if for_weight else None
        return None, None, of_x, of_weight, gradient.sum(0) if for_bias else None, *of_factors


class _Int8Linear(torch.autograd.Function):
    """The gradients pass straight through the rounding."""

    @staticmethod
    def forward(
        context: Any,
        kernels: Kernels,
        scalings: list[float],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scales: Tensor | None,
        *factors: Tensor,
    ) -> Tensor:
        loras = map(LowRank, factors[::2], factors[1::2], scalings)
        y, hidden = _int8_linear(kernels, x, weight if scales is None else Quantized(weight, scales), bias, loras)
        _, _, for_x, for_weight, _, _, *for_factors = context.needs_input_grad
        kept_x = x.detach() if for_weight or any(for_factors) else None  # without the integers that x carries
        context.save_for_backward(kept_x, weight if for_x else None, *hidden, *factors)
        context.kernels = kernels
        context.scalings = scalings
        context.scales = scales
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, *saved = context.saved_tensors
        _, _, for_x, for_weight, for_bias, *_ = context.needs_input_grad
        int8 = context.kernels.int8
        of_x = None
        with torch.autocast(gradient.device.type, enabled=False):
            of_factors, addends = _lora_gradients(context, gradient, x, saved)
            if for_x:
                rounded = int8.quantize(weight) if context.scales is None else Quantized(weight, context.scales)
                of_x = int8.input_gradient(gradient, rounded, addends[0] if addends else None)
                for addend in addends[1:]:
                    context.kernels.gradient_matmul(addend.hidden, addend.up.T, into=of_x)
            of_weight = int8.weight_gradient(gradient, x) if for_weight else None
        return None, None, of_x, of_weight, gradient.sum(0) if for_bias else None, None, *of_factors


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, value: Tensor, *others: Tensor) -> Tensor:
        context.layouts = [(other.shape, other.dtype, other.device) for other in others]
        return value.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient, *(torch.zeros(shape, dtype=dtype, device=device) for shape, dtype, device in context.layouts)
