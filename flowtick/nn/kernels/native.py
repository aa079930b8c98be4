"""The C kernels, built for this very processor. They compute in fp32, and round once at the end."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flowtick.nn.kernels import compiling
from flowtick.nn.kernels.plain import ACTIVATIONS, Kernels, Spans, wants_only_activations
from flowtick.nn.kernels.pointers import as_rows, dense, function, pointers, require, scratch


class Blocking(NamedTuple):
    """The sizes that matmul.c describes."""

    vector: int
    panel: int
    depth: int
    block_columns: int

    def flags(self, dtype: torch.dtype) -> list[str]:
        sizes = [f"-D{name.upper()}={size}" for name, size in self._asdict().items()]
        return ["-O2", f"-DNUMBER_BYTES={dtype.itemsize}", *sizes]


# By torch's name for the processor's vectors.
BLOCKINGS = {
    "AVX512": Blocking(16, 64, 512, 256),
    "AVX2": Blocking(8, 16, 512, 128),
    "DEFAULT": Blocking(4, 16, 512, 128),
}


class Matmul:
    """A build of matmul.c."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._matmul = function(library, "matmul", pointers=5, sizes=7, reals=1)
        self._scratch = function(library, "scratch", sizes=3)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, scale: float, y: Tensor, add: bool) -> None:
        rows, inputs = x.shape
        outputs = len(weight)
        require(weight, (outputs, inputs))
        require(bias, (outputs,))
        require(y, (rows, outputs))
        if 1 not in weight.stride():
            weight = weight.contiguous()
        packed = scratch(self._scratch(rows, inputs, outputs))
        strides = x.stride(0), *weight.stride()
        self._matmul(*pointers(x, weight, bias, y, packed), rows, inputs, outputs, *strides, add, scale)


class _Build:
    """The functions for tensors of one dtype."""

    def __init__(self, blocking: Blocking, dtype: torch.dtype) -> None:
        matmuls = compiling.load("attention.c", *blocking.flags(dtype))
        rowwise = compiling.load("rowwise_gradients.c", "-O3", f"-DNUMBER_BYTES={dtype.itemsize}")
        self.matmul = Matmul(matmuls)
        self.attend = function(matmuls, "attend", pointers=5, sizes=5)
        self.attention_gradient = function(matmuls, "attention_gradient", pointers=8, sizes=5)
        self.attention_scratch = function(matmuls, "attention_scratch", sizes=2)
        self.norm = function(rowwise, "norm", pointers=5, sizes=4, reals=2)
        self.add_gated = function(rowwise, "add_gated", pointers=5, sizes=3)
        self.activate = function(rowwise, "activate", pointers=3, sizes=5)
        self.rotate = function(rowwise, "rotate", pointers=5, sizes=4, reals=1)
        self.norm_gradient = function(rowwise, "norm_gradient", pointers=5, sizes=4, reals=2)
        self.activate_gradient = function(rowwise, "activate_gradient", pointers=5, sizes=5)
        self.rotate_gradient = function(rowwise, "rotate_gradient", pointers=6, sizes=4, reals=1)


class NativeKernels(Kernels):
    name = "native"
    attention_name = "native"
    batch_invariant = True

    def __init__(self, dtype: torch.dtype = torch.float32, blocking: Blocking | None = None) -> None:
        """They read and write fp32, and bf16 if that is the served `dtype`. Any other tensor is widened first."""
        self.blocking = blocking or BLOCKINGS.get(torch.backends.cpu.get_cpu_capability(), BLOCKINGS["DEFAULT"])
        self.dtypes = (torch.float32, dtype) if dtype == torch.bfloat16 else (torch.float32,)
        self._builds = {one: _Build(self.blocking, one) for one in self.dtypes}

    def common_dtype(self, x: Tensor, *others: Tensor | None) -> torch.dtype:
        """That of the build for these activations."""
        same = all(other is None or other.dtype == x.dtype for other in others)
        return x.dtype if same and x.dtype in self._builds else torch.float32

    def matmul(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, scale: float = 1.0, into: Tensor | None = None
    ) -> Tensor:
        dtype = self.common_dtype(x, weight)
        y = x.new_empty(len(x), len(weight), dtype=torch.float32) if into is None else dense(into)
        self._builds[dtype].matmul(as_rows(x, dtype), weight.to(dtype), dense(bias), scale, y, add=into is not None)
        if into is None:
            return y.to(x.dtype)
        return y if y is into else into.copy_(y)

    def gradient_matmul(self, left: Tensor, right: Tensor, scale: float = 1.0, into: Tensor | None = None) -> Tensor:
        if into is None and left.stride(1) != 1 and len(left) > right.shape[1]:  # the smaller is cheaper to transpose
            return self.matmul(right.T, left, scale=scale).T.contiguous()
        return self.matmul(left, right.T, scale=scale, into=into)

    def differentiable(self, name: str, options: Mapping[str, Any]) -> bool:
        return False

    def backward(
        self, name: str, gradient: Tensor, inputs: Sequence[Any], wanted: Sequence[bool], options: Mapping[str, Any]
    ) -> list[Tensor | None]:
        if name == "attention":
            found = self._attention_gradient(gradient, *inputs, **options)
        elif wants_only_activations(name, wanted, options):
            found = self._rowwise_gradient(name, dense(gradient, self.common_dtype(gradient)), inputs, options)
        else:
            return super().backward(name, gradient, inputs, wanted, options)
        return [found[index].to(inputs[index].dtype) if is_wanted else None for index, is_wanted in enumerate(wanted)]

    def norm(
        self,
        x: Tensor,
        scale: Tensor | None,
        shift: Tensor | None,
        rows: Tensor | None,
        *,
        centred: bool,
        offset: float,
        epsilon: float,
    ) -> Tensor:
        _require_tables(x, rows, scale, shift)
        dtype = self.common_dtype(x)
        y = x.new_empty(x.shape, dtype=dtype)
        tensors = dense(x, dtype), dense(scale), dense(shift), rows, y
        tokens, width = x.shape
        self._builds[dtype].norm(*pointers(*tensors), width, tokens, width, centred, offset, epsilon)
        return y.to(x.dtype)

    def add_gated(self, x: Tensor, update: Tensor, gate: Tensor, rows: Tensor) -> Tensor:
        require(update, x.shape)
        _require_tables(x, rows, gate)
        dtype = self.common_dtype(x, update)
        y = x.new_empty(x.shape, dtype=dtype)
        gate = as_rows(gate)
        tensors = dense(x, dtype), dense(update, dtype), gate, rows, y
        self._builds[dtype].add_gated(*pointers(*tensors), gate.stride(0), *x.shape)
        return y.to(x.dtype)

    def activate(self, x: Tensor, multiplier: Tensor | None, *, kind: str) -> Tensor:
        require(multiplier, x.shape)
        dtype = self.common_dtype(x, multiplier)
        y = x.new_empty(x.shape, dtype=dtype)
        own, multiplier = as_rows(x, dtype), as_rows(multiplier, dtype)
        sizes = own.stride(0), 0 if multiplier is None else multiplier.stride(0), *x.shape
        self._builds[dtype].activate(*pointers(own, multiplier, y), *sizes, list(ACTIVATIONS).index(kind))
        return y.to(x.dtype)

    def rotate(
        self,
        x: Tensor,
        weight: Tensor | None,
        rope: Tensor | None,
        *,
        epsilon: float,
        out: Tensor | None = None,
        slots: Tensor | None = None,
    ) -> Tensor:
        dtype = self.common_dtype(x, out)
        if out is not None and slots is not None and out.dtype != dtype:
            return out.index_copy_(0, slots, self.rotate(x, weight, rope, epsilon=epsilon))
        tokens, _, head_dim = x.shape
        require(weight, (head_dim,))
        require(rope, (tokens, head_dim // 2, 2))
        require(slots, (tokens,))
        y = x.new_empty(x.shape, dtype=dtype) if out is None else out
        tensors = as_rows(x.flatten(1), dtype), dense(weight), dense(rope), slots, y
        self._builds[dtype].rotate(*pointers(*tensors), tensors[0].stride(0), *x.shape, epsilon)
        return y.to(x.dtype)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, *, queries: Spans, keys: Spans, causal: bool = False
    ) -> Tensor:
        require(key, (sum(keys.lengths), *query.shape[1:]))
        require(value, key.shape)
        dtype = self.common_dtype(query, key, value)
        y = query.new_empty(query.shape, dtype=dtype)
        tensors = [dense(tensor, dtype) for tensor in (query, key, value, y)]
        self._each_sequence(self._builds[dtype].attend, tensors, [queries, keys, keys, queries], causal)
        return y.to(query.dtype)

    def _attention_gradient(
        self, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, queries: Spans, keys: Spans, causal: bool
    ) -> list[Tensor]:
        dtype = self.common_dtype(gradient, query, key, value)
        found = [tensor.new_empty(tensor.shape, dtype=dtype) for tensor in (query, key, value)]
        tensors = [dense(tensor, dtype) for tensor in (query, key, value, gradient, *found)]
        spans = [queries, keys, keys, queries, queries, keys, keys]
        self._each_sequence(self._builds[dtype].attention_gradient, tensors, spans, causal)
        return found

    def _rowwise_gradient(
        self, name: str, gradient: Tensor, inputs: Sequence[Any], options: Mapping[str, Any]
    ) -> list[Any]:
        """The forward call has checked the shapes."""
        dtype = gradient.dtype
        build = self._builds[dtype]
        out = gradient.new_empty(inputs[0].shape)
        if name == "add_gated":
            tensors = None, gradient, dense(inputs[2]), inputs[3], out
            build.add_gated(*pointers(*tensors), out.shape[1], *out.shape)
            return [gradient, out]
        x = as_rows(inputs[0].flatten(1), dtype)
        if name == "activate":
            multiplier = as_rows(inputs[1], dtype)
            outs = [out, None if multiplier is None else torch.empty_like(out)]
            sizes = x.stride(0), 0 if multiplier is None else multiplier.stride(0), *x.shape
            build.activate_gradient(
                *pointers(x, multiplier, gradient, *outs), *sizes, list(ACTIVATIONS).index(options["kind"])
            )
            return outs
        if name == "norm":
            tensors = x.contiguous(), dense(inputs[1]), gradient, inputs[3], out
            build.norm_gradient(
                *pointers(*tensors), x.shape[1], *x.shape, options["centred"], options["offset"], options["epsilon"]
            )
        else:
            turned = x, dense(inputs[1]), dense(inputs[2]), options.get("slots"), gradient, out
            build.rotate_gradient(*pointers(*turned), x.stride(0), *out.shape, options["epsilon"])
        return [out]

    def _each_sequence(self, kernel: Any, tensors: Sequence[Tensor], spans: Sequence[Spans], causal: bool) -> None:
        """The first two tensors are the queries and the keys."""
        _, heads, head_dim = tensors[0].shape
        room = scratch(self._builds[tensors[0].dtype].attention_scratch(max(spans[1].lengths), head_dim))
        split = [tensor.split(own.lengths) for tensor, own in zip(tensors, spans, strict=True)]
        for own in zip(*split, strict=True):
            kernel(*pointers(*own, room), len(own[0]), len(own[1]), heads, head_dim, causal)


def _require_tables(x: Tensor, rows: Tensor | None, *tables: Tensor | None) -> None:
    require(rows, x.shape[:1])
    for table in tables:
        if table is not None:
            require(table if rows is None else table[0], x.shape[1:])
