"""The C kernels, built for this very processor. They compute in fp32, and round once at the end."""

import ctypes
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flowtick.nn.kernels import compiling
from flowtick.nn.kernels.plain import ACTIVATIONS, Kernels, Spans

# A weight in half precision is widened this many numbers at a time, which stay in cache.
_WIDENED_NUMBERS = 2**21


class Blocking(NamedTuple):
    """The sizes that matmul.c describes."""

    vector: int
    panel: int
    depth: int
    block_columns: int


# By torch's name for the processor's vectors.
BLOCKINGS = {
    "AVX512": Blocking(16, 64, 512, 256),
    "AVX2": Blocking(8, 16, 512, 128),
    "DEFAULT": Blocking(4, 16, 512, 128),
}


class NativeKernels(Kernels):
    name = "native"
    attention_name = "native"
    batch_invariant = True

    def __init__(self, blocking: Blocking | None = None) -> None:
        blocking = blocking or BLOCKINGS.get(torch.backends.cpu.get_cpu_capability(), BLOCKINGS["DEFAULT"])
        sizes = [f"-D{name.upper()}={size}" for name, size in blocking._asdict().items()]
        matmuls = compiling.load("attention.c", "-O2", *sizes)
        rowwise = compiling.load("rowwise.c", "-O3")
        self._matmul = _function(matmuls, "matmul", pointers=5, sizes=7, reals=1)
        self._matmul_scratch = _function(matmuls, "scratch", sizes=3)
        self._attend = _function(matmuls, "attend", pointers=5, sizes=5)
        self._attention_scratch = _function(matmuls, "attention_scratch", sizes=2)
        self._norm = _function(rowwise, "norm", pointers=5, sizes=4, reals=2)
        self._add_gated = _function(rowwise, "add_gated", pointers=5, sizes=3)
        self._activate = _function(rowwise, "activate", pointers=3, sizes=5)
        self._rotate = _function(rowwise, "rotate", pointers=5, sizes=4, reals=1)
        self._of_thread = threading.local()

    def matmul(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, scale: float = 1.0, into: Tensor | None = None
    ) -> Tensor:
        rows, inputs = x.shape
        outputs = len(weight)
        _require(weight, (outputs, inputs))
        _require(bias, (outputs,))
        _require(into, (rows, outputs))
        if weight.dtype != torch.float32:
            y = self._matmul_widening(x, weight, bias, scale, into)
            return y.to(x.dtype) if into is None else into.copy_(y)
        x = _rows(x)
        if 1 not in weight.stride():
            weight = weight.contiguous()
        bias = _dense(bias)
        y = x.new_empty(rows, outputs) if into is None else _dense(into)
        scratch = self._scratch(self._matmul_scratch(rows, inputs, outputs))
        strides = x.stride(0), *weight.stride()
        self._matmul(*_pointers(x, weight, bias, y, scratch), rows, inputs, outputs, *strides, into is not None, scale)
        return y if into is None or y is into else into.copy_(y)

    def gradient_matmul(self, left: Tensor, right: Tensor, scale: float = 1.0, into: Tensor | None = None) -> Tensor:
        if into is None and left.stride(1) != 1 and len(left) > right.shape[1]:  # the smaller is cheaper to transpose
            return self.matmul(right.T, left, scale=scale).T.contiguous()
        return self.matmul(left, right.T, scale=scale, into=into)

    def differentiable(self, name: str, options: Mapping[str, Any]) -> bool:
        return False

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
        wide, scale, shift = _dense(x), _dense(scale), _dense(shift)
        y = torch.empty_like(wide)
        tokens, width = x.shape
        _require_tables(x, rows, scale, shift)
        self._norm(*_pointers(wide, scale, shift, rows, y), width, tokens, width, centred, offset, epsilon)
        return y.to(x.dtype)

    def add_gated(self, x: Tensor, update: Tensor, gate: Tensor, rows: Tensor) -> Tensor:
        _require(update, x.shape)
        _require_tables(x, rows, gate)
        wide, update, gate = _dense(x), _dense(update), _rows(gate)
        y = torch.empty_like(wide)
        self._add_gated(*_pointers(wide, update, gate, rows, y), gate.stride(0), *x.shape)
        return y.to(x.dtype)

    def activate(self, x: Tensor, multiplier: Tensor | None, *, kind: str) -> Tensor:
        _require(multiplier, x.shape)
        wide = _rows(x)
        y = wide.new_empty(x.shape)
        multiplier_stride = 0
        if multiplier is not None:
            multiplier = _rows(multiplier)
            multiplier_stride = multiplier.stride(0)
        sizes = wide.stride(0), multiplier_stride, *x.shape
        self._activate(*_pointers(wide, multiplier, y), *sizes, list(ACTIVATIONS).index(kind))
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
        if out is not None and slots is not None and out.dtype != torch.float32:
            return out.index_copy_(0, slots, self.rotate(x, weight, rope, epsilon=epsilon))
        tokens, _, head_dim = x.shape
        _require(weight, (head_dim,))
        _require(rope, (tokens, head_dim // 2, 2))
        _require(slots, (tokens,))
        wide, weight, rope = _rows(x.flatten(1)), _dense(weight), _dense(rope)
        y = wide.new_empty(x.shape) if out is None else out
        self._rotate(*_pointers(wide, weight, rope, slots, y), wide.stride(0), *x.shape, epsilon)
        return y.to(x.dtype)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, *, queries: Spans, keys: Spans, causal: bool = False
    ) -> Tensor:
        _require(key, (sum(keys.lengths), *query.shape[1:]))
        _require(value, key.shape)
        y = torch.empty(query.shape, dtype=torch.float32)
        scores = self._scratch(self._attention_scratch(max(queries.lengths), max(keys.lengths)))
        sequences = zip(
            _dense(query).split(queries.lengths),
            _dense(key).split(keys.lengths),
            _dense(value).split(keys.lengths),
            y.split(queries.lengths),
            strict=True,
        )
        for own_query, own_key, own_value, out in sequences:
            sizes = len(own_query), len(own_key), *query.shape[1:]
            self._attend(*_pointers(own_query, own_key, own_value, out, scores), *sizes, causal)
        return y.to(query.dtype)

    def _matmul_widening(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, scale: float, into: Tensor | None
    ) -> Tensor:
        x = _rows(x)
        step = max(_WIDENED_NUMBERS // weight.shape[1], 512)
        parts = []
        for start in range(0, len(weight), step):
            columns = slice(start, start + step)
            own_bias = None if bias is None else bias[columns]
            own_into = None if into is None else _dense(into[:, columns])
            parts.append(self.matmul(x, weight[columns].float(), own_bias, scale, own_into))
        return _joined(parts)

    def _scratch(self, floats: int) -> Tensor | None:
        """Kept between calls, because fresh pages cost more than the packing that they are for."""
        if not floats:
            return None
        if len(getattr(self._of_thread, "scratch", ())) < floats:
            self._of_thread.scratch = torch.empty(floats, dtype=torch.float32)
        return self._of_thread.scratch


def _function(library: ctypes.CDLL, name: str, pointers: int = 0, sizes: int = 0, reals: int = 0) -> Any:
    """One that takes pointers returns nothing, and one that takes none returns a size."""
    arguments = [*[ctypes.c_void_p] * pointers, *[ctypes.c_int64] * sizes, *[ctypes.c_float] * reals]
    return ctypes.CFUNCTYPE(None if pointers else ctypes.c_int64, *arguments)((name, library))


def _pointers(*tensors: Tensor | None) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


def _dense(tensor: Any) -> Any:
    return None if tensor is None else tensor.float().contiguous()


def _rows(tensor: Tensor) -> Tensor:
    """In fp32, with contiguous rows that may be any distance apart."""
    return tensor.float() if tensor.stride(1) == 1 else _dense(tensor)


def _joined(columns: list[Tensor]) -> Tensor:
    return columns[0] if len(columns) == 1 else torch.cat(columns, 1)


def _require(tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    """C would read past the end of anything else."""
    if tensor is not None and (tensor.shape != shape or not tensor.is_cpu):
        raise ValueError(f"the kernel takes {list(shape)} on the CPU, not {list(tensor.shape)} on {tensor.device}")


def _require_tables(x: Tensor, rows: Tensor | None, *tables: Tensor | None) -> None:
    _require(rows, x.shape[:1])
    for table in tables:
        if table is not None:
            _require(table if rows is None else table[0], x.shape[1:])
