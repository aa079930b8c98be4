"""Counting the launches, FLOPs and bytes of a model's passes on the meta device, where nothing is computed."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from flowtick.nn.kernels import Kernels, Spans
from flowtick.nn.kernels.attention import LONG_SEQUENCE
from flowtick.nn.kernels.int8 import Addend, Int8Kernels, Quantized

# What we take an H100 to sustain in bf16 and in int8, and the least that a launch takes on it.
FLOPS_PER_SECOND = {"matmul": 700e12, "int8": 1200e12, "cudnn": 650e12, "flash2": 350e12, "between": 1.0}
BYTES_PER_SECOND = 3e12
LAUNCH_SECONDS = 2e-6
# Attention's backward pass, in forward passes.
_BACKWARD_COST = 2.5
_MATMULS = ("mm", "addmm", "addmm_")


class Launch(NamedTuple):
    kind: str
    flops: float
    bytes: int

    @property
    def seconds(self) -> float:
        return max(self.flops / FLOPS_PER_SECOND[self.kind], self.bytes / BYTES_PER_SECOND, LAUNCH_SECONDS)


class Counter(TorchDispatchMode):
    """Takes each operation to read its inputs and write its outputs once, with no help from a cache."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Launch] = []

    def add(self, kind: str, flops: float, tensors: Iterable[object]) -> None:
        stored = [_stored_bytes(one) for one in tensors if isinstance(one, Tensor)]
        self.launches.append(Launch(kind, flops, sum(stored)))

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        name = function.overloadpacket.__name__
        is_view = function.is_view or name == "_unsafe_view"
        if name in _MATMULS:
            start = [] if (kwargs or {}).get("beta") == 0 else args[:-2]
            self.add("matmul", 2 * result.numel() * len(args[-1]), [*start, *args[-2:], result])
        elif not is_view and "empty" not in name and any(getattr(one, "is_meta", 0) for one in tree_leaves(result)):
            self.add("between", 0, tree_leaves([args, result]))
        return result

    @contextlib.contextmanager
    def counting(self, attention: str) -> Iterator[None]:
        """`attention` is the kernel that torch's own would run. On a GPU, torch's RMS norm is one kernel too."""

        def attend(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
            return Fused.apply(self, attention, 4 * query.numel() * key.shape[2], query, key, value)

        def rms_norm(x: Tensor, *_: Any, **__: Any) -> Tensor:
            return Fused.apply(self, "between", 0, x)

        with self, mock.patch.multiple(F, scaled_dot_product_attention=attend, rms_norm=rms_norm):
            yield


class Fused(torch.autograd.Function):
    """One launch that makes a tensor like its first input, and one for its gradients."""

    @staticmethod
    def forward(context: Any, counter: Counter, kind: str, flops: float, *inputs: Tensor) -> Tensor:
        context.counted = counter, kind, flops
        context.save_for_backward(*inputs)
        counter.add(kind, flops, [*inputs, inputs[0]])
        return torch.empty_like(inputs[0])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        counter, kind, flops = context.counted
        inputs = context.saved_tensors
        counter.add(kind, _BACKWARD_COST * flops, [gradient, *inputs, *inputs])
        return None, None, None, *map(torch.empty_like, inputs)


class CountedKernels(Kernels):
    """Each is one launch, as in Triton; and so is its gradient, while only a LoRA is trained."""

    batch_invariant = True

    def __init__(self, counter: Counter, int8: bool = False) -> None:
        self._counter = counter
        if int8:
            self.int8 = CountedInt8Kernels(self, counter)

    def differentiable(self, name: str, options: Mapping[str, Any]) -> bool:
        return name == "attention" and _kernel(options["keys"]) == "flash2"

    def backward(
        self, name: str, gradient: Tensor, inputs: Sequence[Any], wanted: Sequence[bool], options: Mapping[str, Any]
    ) -> list[Tensor | None]:
        if name == "add_gated":
            return [gradient if wanted[0] else None, self._one_pass(gradient), None, None]
        if name == "attention":
            return super().backward(name, gradient, inputs, wanted, options)
        return [self._one_pass(inputs[0], inputs[0]), *[None] * (len(inputs) - 1)]

    def norm(self, x: Tensor, *tables: Any, **options: Any) -> Tensor:
        return self._feeding_a_layer(x)

    def add_gated(self, x: Tensor, update: Tensor, gate: Tensor, rows: Tensor) -> Tensor:
        return self._one_pass(x, update)

    def activate(self, x: Tensor, multiplier: Tensor | None, *, kind: str) -> Tensor:
        return self._feeding_a_layer(x, multiplier)

    def rotate(self, x: Tensor, weight: Tensor | None, rope: Tensor | None, **options: Any) -> Tensor:
        rotated = self._one_pass(x, rope)
        return rotated if options.get("out") is None else options["out"]

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, *, queries: Spans, keys: Spans, causal: bool = False
    ) -> Tensor:
        pairs = sum(ours * theirs for ours, theirs in zip(queries.lengths, keys.lengths, strict=True))
        return Fused.apply(self._counter, _kernel(keys), 4 * pairs * query[0].numel(), query, key, value)

    def _feeding_a_layer(self, x: Tensor, *others: Tensor | None) -> Tensor:
        if not self.int8:
            return self._one_pass(x, *others)
        rounded = _empty_quantized(x)
        out = self._one_pass(x, *others, rounded.integers)
        vars(out)["quantized"] = rounded
        return out

    def _one_pass(self, x: Tensor, *others: Tensor | None) -> Tensor:
        self._counter.add("between", 0, [x, x, *others])
        return x.new_empty(x.shape)


class CountedInt8Kernels(Int8Kernels):
    """The launches of triton_int8.py."""

    def __init__(self, floats: Kernels, counter: Counter) -> None:
        super().__init__(floats)
        self._counter = counter

    def round_rows(self, x: Tensor, factors: Tensor | None, group: int) -> Quantized:
        out = _empty_quantized(x)
        self._counter.add("between", 0, [x, *out])
        return out

    def matmul(self, x: Quantized, weight: Quantized, bias: Any, lora: Addend | None, dtype: torch.dtype) -> Tensor:
        """A LoRA's product, in bf16, takes twice as long for each number."""
        out = x.integers.new_empty(len(x.integers), len(weight.integers), dtype=dtype)
        depth = x.integers.shape[1] + (2 * lora.up.shape[1] if lora else 0)
        self._counter.add("int8", 2 * out.numel() * depth, [*x, *weight, out, *(lora or ())])
        return out

    def matmul_back(self, x: Quantized, weight: Tensor, group: int, lora: Addend | None, dtype: torch.dtype) -> Tensor:
        out = self.matmul(x, Quantized(weight.contiguous(), x.scales), None, lora, dtype)
        for rotated in (out, lora.up) if lora else (out,):
            self._counter.add("between", 0, [rotated, rotated])
        return out


def _empty_quantized(like: Tensor) -> Quantized:
    return Quantized(like.new_empty(like.shape, dtype=torch.int8), like.new_empty(len(like), dtype=torch.float32))


def _kernel(keys: Spans) -> str:
    return "cudnn" if min(keys.lengths) >= LONG_SEQUENCE else "flash2"


def _stored_bytes(tensor: Tensor) -> int:
    """A tensor that is broadcast is read once."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())
