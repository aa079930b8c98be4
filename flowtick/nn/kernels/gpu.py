"""A GPU's matmuls and attention. Both are its libraries', held to kernels whose results do not vary with the batch."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flowtick.device.placement import Placement
from flowtick.nn.kernels import probe
from flowtick.nn.kernels.attention import Attention
from flowtick.nn.kernels.plain import Kernels, Spans

# A shape for which cuBLAS still varies with the number of rows is always given this many.
FIXED_ROWS = 512
# The settings belong to the whole process, in which a trainer may run passes on several threads.
_SETTINGS_LOCK = threading.RLock()


class RowLimit(NamedTuple):
    """How the rows of a matmul are cut into calls, so that each call has a size that passed the probe."""

    most: int
    padded: bool = False


class GpuKernels(Kernels):
    def __init__(self, device: torch.device, attention: Attention, exact: bool) -> None:
        self._device = device
        self._attention = attention
        self._exact = exact
        self.attention_name = attention.name
        # By a weight's shape and dtype.
        self._limits: dict[tuple[int, int, torch.dtype], RowLimit] = {}

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        with _SETTINGS_LOCK, self._without_split_k() if self._exact else contextlib.nullcontext():
            yield

    @contextlib.contextmanager
    def _without_split_k(self) -> Iterator[None]:
        """cuBLAS splits a sum among thread blocks when there are few rows, which only cuBLASLt can be told not to."""
        library = torch.backends.cuda.preferred_blas_library()
        matmul = torch.backends.cuda.matmul
        wanted: dict[str, object] = {"fp32_precision": "ieee", "allow_fp16_accumulation": False}
        before = {name: getattr(matmul, name) for name in wanted}
        for name in ("allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction"):
            wanted[name] = False, False
            before[name] = getattr(matmul, name), getattr(matmul, f"{name}_split_k")
        torch.backends.cuda.preferred_blas_library("cublaslt")
        try:
            for name, value in wanted.items():
                setattr(matmul, name, value)
            yield
        finally:
            for name, value in before.items():
                setattr(matmul, name, value)
            torch.backends.cuda.preferred_blas_library(library)

    def differentiable(self, name: str, options: Mapping[str, Any]) -> bool:
        if name != "attention" or options["causal"]:
            return False
        return self._attention.differentiable(options["queries"], options["keys"])

    def prepare_matmul(self, outputs: int, inputs: int, dtype: torch.dtype) -> None:
        key = outputs, inputs, dtype
        if self._exact and key not in self._limits:
            self._limits[key] = self._probe_matmul(outputs, inputs, dtype)

    def _probe_matmul(self, outputs: int, inputs: int, dtype: torch.dtype) -> RowLimit:
        """Free memory decides only how many rows a call may have, and never their bits."""
        row_bytes = 2 * (inputs + outputs) * dtype.itemsize
        counts = probe.row_counts(Placement(self._device, dtype).free_bytes() // 2 // row_bytes)
        with probe.isolated(self, self._device):
            passed = probe.invariant_rows(self.library_matmul, outputs, inputs, counts, self._device, dtype)
        if passed == counts[-1]:
            return RowLimit(passed)
        problem = f"cuBLAS varies with the batch for weights of {outputs}×{inputs}"
        if passed >= probe.ALWAYS_PROBED_ROWS:
            self.note_fallback(f"{problem}: using calls of at most {passed} rows")
            return RowLimit(passed)
        self.note_fallback(f"{problem}: using calls of {FIXED_ROWS} rows")
        limit = RowLimit(FIXED_ROWS, padded=True)
        with probe.isolated(self, self._device):
            passed = probe.invariant_rows(partial(self._cut, limit), outputs, inputs, [FIXED_ROWS], self._device, dtype)
        if not passed:  # a row's bits depend on its place in the call
            self.note_fallback(f"{problem}, even then: using a call for each sample")
            self.batch_invariant = False
        return limit

    def prepare_attention(self, heads: int, head_dim: int, most_tokens: int, dtype: torch.dtype) -> None:
        for length in self._attention.planned_lengths(most_tokens):
            x = torch.zeros(length, heads, head_dim, device=self._device, dtype=dtype)
            spans = Spans.of([length], self._device)
            self._attention(x, x, x, spans, spans)

    def matmul(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, scale: float = 1.0, into: Tensor | None = None
    ) -> Tensor:
        outputs, inputs = weight.shape
        limit = self._limits.get((outputs, inputs, x.dtype))
        if limit is None and self._exact:
            self.prepare_matmul(outputs, inputs, x.dtype)
            limit = self._limits[outputs, inputs, x.dtype]
        if limit is None or (x.numel() <= limit.most * inputs and not limit.padded):
            return self.library_matmul(x.contiguous(), weight, bias, scale, into)
        return self._cut(limit, x, weight, bias, scale, into)

    def _cut(
        self, limit: RowLimit, x: Tensor, weight: Tensor, bias: Tensor | None, scale: float, into: Tensor | None
    ) -> Tensor:
        y = x.new_empty(len(x), len(weight)) if into is None else into
        for rows, out in zip(x.split(limit.most), y.split(limit.most), strict=True):
            count = limit.most if limit.padded else len(rows)
            start = None if into is None else _padded(out, count)
            out.copy_(self.library_matmul(_padded(rows, count), weight, bias, scale, start)[: len(out)])
        return y

    def library_matmul(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, scale: float, into: Tensor | None
    ) -> Tensor:
        if x.shape[0] > 1:
            return super().matmul(x, weight, bias, scale, into)
        # Torch treats a lone row as a vector, for which it takes other kernels.
        y = super().matmul(x.repeat(2, 1), weight, bias, scale, None if into is None else into.repeat(2, 1))[: len(x)]
        return y.clone() if into is None else into.copy_(y)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, *, queries: Spans, keys: Spans, causal: bool = False
    ) -> Tensor:
        if causal:
            return super().attention(query, key, value, queries=queries, keys=keys, causal=True)
        return self._attention(query, key, value, queries, keys)


def _padded(rows: Tensor, count: int) -> Tensor:
    if len(rows) == count:
        return rows.contiguous()
    return torch.cat([rows, rows.new_zeros(count - len(rows), rows.shape[1])])
