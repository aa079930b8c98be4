"""The kernels in plain PyTorch. They say what the other forms must compute, and they give those their gradients."""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flowtick.device.placement import upload
from flowtick.nn.kernels.int8 import Int8Kernels
from flowtick.service.logs import log

_ALIGNMENT = 64
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "gelu": F.gelu,
    "tanh": torch.tanh,
}


# Those that the C and Triton kernels have gradients for.
SIGMOID_ACTIVATIONS = ("gelu_tanh", "silu")
# How many of a row-wise kernel's first inputs are activations. The others are weights and tables.
_ACTIVATION_INPUTS = {"norm": 1, "add_gated": 2, "activate": 2, "rotate": 1}


def wants_only_activations(name: str, wanted: Sequence[bool], options: Mapping[str, Any]) -> bool:
    """Whether a row-wise kernel's backward pass has a fused form, as it does while only a LoRA is trained."""
    return not any(wanted[_ACTIVATION_INPUTS.get(name, 0) :]) and options.get("kind", "silu") in SIGMOID_ACTIVATIONS


class Spans(NamedTuple):
    """Sequences that lie one after another in a tensor."""

    lengths: list[int]
    # Where each begins, and where the last ends: int32, on the device.
    offsets: Tensor

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Spans":
        offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
        return cls(list(lengths), upload(offsets, device))


def without_cudnn_attention() -> contextlib.AbstractContextManager[object]:
    """cuDNN stops for about 0.4 s to build a plan for each new shape, and its backward pass has given NaN."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


class Kernels:
    """Activations are [tokens, width]. A table is [rows, width], and `rows` holds each token's row of it."""

    name = "eager"
    attention_name = "sdpa"
    # Whether a token's result is independent of the other tokens in the call. If not, each sample runs alone.
    batch_invariant = False
    # Makes these kernels again. A model that holds them may be copied or pickled, and a C library cannot be.
    remake: Callable[[], "Kernels"] | None = None
    # Each slower way that these kernels had to take, and why.
    fallbacks: tuple[str, ...] = ()
    # For the blocks' linear layers, under --quantization int8.
    int8: Int8Kernels | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return self.remake or type(self), ()

    def note_fallback(self, fallback: str, **details: Any) -> None:
        log("warning", fallback, **details)
        self.fallbacks += (fallback,)

    def settings(self) -> contextlib.AbstractContextManager[object]:
        """The process-wide settings that a forward pass needs."""
        return contextlib.nullcontext()

    def prepare_matmul(self, outputs: int, inputs: int, dtype: torch.dtype) -> None:
        """Do now whatever the first matmul with a weight of this shape would wait for."""

    def prepare_attention(self, heads: int, head_dim: int, most_tokens: int, dtype: torch.dtype) -> None:
        """The same for attention, at any length up to `most_tokens`."""

    def matmul(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, scale: float = 1.0, into: Tensor | None = None
    ) -> Tensor:
        """`bias + scale * x @ weight.T`; or that matmul added to `into`, in place."""
        # MKL rounds by the weight's address, and a trainer's weights may be mapped to their file at any offset.
        if weight.is_cpu and weight.data_ptr() % _ALIGNMENT:
            weight = weight.clone()
        if into is not None:
            return into.addmm_(x, weight.T, alpha=scale)
        if bias is not None:
            return torch.addmm(bias, x, weight.T, alpha=scale)
        if scale == 1 or np.float32(scale) == 1:  # two sides may come to a LoRA's scaling by different divisions
            return torch.mm(x, weight.T)
        return x.new_empty(len(x), len(weight)).addmm_(x, weight.T, beta=0, alpha=scale)

    def gradient_matmul(self, left: Tensor, right: Tensor, scale: float = 1.0, into: Tensor | None = None) -> Tensor:
        """`scale * left @ right`, for a backward pass, which need not be batch-invariant."""
        return Kernels.matmul(self, left, right.T, scale=scale, into=into)

    def differentiable(self, name: str, options: Mapping[str, Any]) -> bool:
        """Whether that method has gradients of its own, and the same bits with them. If not, `backward` is called."""
        return True

    def backward(
        self, name: str, gradient: Tensor, inputs: Sequence[Any], wanted: Sequence[bool], options: Mapping[str, Any]
    ) -> list[Tensor | None]:
        """The gradient of each of that method's inputs that is wanted, from running its plain form again."""
        if options.get("slots") is not None:
            gradient = gradient.index_select(0, options["slots"])
        detached = []
        leaves = []
        for tensor, is_wanted in zip(inputs, wanted, strict=True):
            detached.append(None if tensor is None else tensor.detach().requires_grad_(is_wanted))
            if is_wanted:
                leaves.append(detached[-1])
        with torch.enable_grad():
            result = getattr(Kernels(), name)(*detached, **options)
        found = iter(torch.autograd.grad(result, leaves, gradient))  # type: ignore[arg-type]
        return [next(found) if is_wanted else None for is_wanted in wanted]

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
        """A layer norm if `centred`, or else an RMS norm; times `offset + scale`, plus `shift`.

        Without `rows`, the scale and the shift are vectors.
        """
        normalise = F.layer_norm if centred else F.rms_norm
        y = normalise(x, x.shape[1:], eps=epsilon)
        if scale is not None:
            y = y * _for_tokens(offset + scale, rows)
        if shift is not None:
            y = y + _for_tokens(shift, rows)
        return y.to(x.dtype)

    def add_gated(self, x: Tensor, update: Tensor, gate: Tensor, rows: Tensor) -> Tensor:
        return torch.addcmul(x, update, _for_tokens(gate, rows)).to(x.dtype)

    def activate(self, x: Tensor, multiplier: Tensor | None, *, kind: str) -> Tensor:
        y = ACTIVATIONS[kind](x)
        return y if multiplier is None else y * multiplier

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
        """Each head's RMS norm, given its `weight`, and then RoPE. With `out`, tokens are written to its rows `slots`.

        x: [tokens, heads, head_dim]. rope: [tokens, head_dim / 2, (cos, sin)] in fp32.
        """
        if weight is not None:
            x = F.rms_norm(x, weight.shape, weight, epsilon)
        if rope is not None:
            pairs = torch.view_as_complex(x.float().contiguous().unflatten(-1, (-1, 2)))
            turned = pairs * torch.view_as_complex(rope)[:, None]
            x = torch.view_as_real(turned).flatten(2).to(x.dtype)
        if out is None or slots is None:
            return x.contiguous()
        return out.index_copy_(0, slots, x)

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, *, queries: Spans, keys: Spans, causal: bool = False
    ) -> Tensor:
        """Attention within each sequence. Tensors are [tokens, heads, head_dim].

        With `causal`, a sequence's queries are those of its last keys.
        """
        sequences = zip(query.split(queries.lengths), key.split(keys.lengths), value.split(keys.lengths), strict=True)
        with without_cudnn_attention():
            return torch.cat([attend_alone(*sequence, causal) for sequence in sequences])


def attend_alone(query: Tensor, key: Tensor, value: Tensor, causal: bool = False) -> Tensor:
    mask = None
    if causal:
        mask = query.new_ones(len(query), len(key), dtype=torch.bool).tril(len(key) - len(query))
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, mask)[0].transpose(0, 1)


def _for_tokens(table: Tensor, rows: Tensor | None) -> Tensor:
    # Unlike indexing, an embedding sums its gradient in fp32, and in a fixed order.
    if rows is None:
        return table
    return F.embedding(rows, table) if table.is_cuda else F.embedding(rows, table.float()).to(table.dtype)
