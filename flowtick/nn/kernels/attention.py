"""A GPU's attention kernels, over packed sequences. None is given padding or a mask."""

import importlib
import importlib.util
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flowtick.nn.kernels.plain import Kernels, Spans, attend_alone

# From this many keys on, cuDNN's faster kernel repays a call for each sequence.
LONG_SEQUENCE = 2048
# cuDNN builds a plan for each shape, in about 0.4 s, unless this has torch round lengths up to a power of two. Torch
# reads it at the first cuDNN attention of anyone in the process, so a trainer needs it set as soon as it imports us.
ROUNDED_PLANS = "TORCH_CUDNN_SDPA_AVOID_RECOMPILE"
os.environ.setdefault(ROUNDED_PLANS, "1")


class Attention:
    """One call of torch's own attention for each sequence."""

    name = "sdpa"

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, queries: Spans, keys: Spans) -> Tensor:
        return Kernels().attention(query, key, value, queries=queries, keys=keys)

    def planned_lengths(self, most_tokens: int) -> list[int]:
        """The lengths at which a first call stops to build a plan."""
        return []

    def differentiable(self, queries: Spans, keys: Spans) -> bool:
        """Whether it runs the same kernel with gradients as without."""
        return False


class FlashAttention(Attention):
    """One call for the whole pass. It does not split a sequence's keys, so it is batch-invariant."""

    def __init__(self, name: str, varlen: Callable[..., Any]) -> None:
        self.name = name
        self._varlen = varlen

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, queries: Spans, keys: Spans) -> Tensor:
        longest = max(queries.lengths), max(keys.lengths)
        return self._varlen(query, key, value, queries.offsets, keys.offsets, *longest)

    def differentiable(self, queries: Spans, keys: Spans) -> bool:
        return True


class CudnnAttention(Attention):
    """cuDNN for long sequences, one at a time, since it promises nothing about batches; flash2 for the rest."""

    name = "cudnn"
    backend = SDPBackend.CUDNN_ATTENTION

    def __init__(self, short: Attention) -> None:
        self._short = short

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, queries: Spans, keys: Spans) -> Tensor:
        if _all_short(queries, keys):
            return self._short(query, key, value, queries, keys)
        sequences = zip(query.split(queries.lengths), key.split(keys.lengths), value.split(keys.lengths), strict=True)
        attended = [self._alone(*sequence) for sequence in sequences]
        return attended[0] if len(attended) == 1 else torch.cat(attended)

    def planned_lengths(self, most_tokens: int) -> list[int]:
        return [2**power for power in range(LONG_SEQUENCE.bit_length() - 1, (most_tokens - 1).bit_length() + 1)]

    def differentiable(self, queries: Spans, keys: Spans) -> bool:
        return _all_short(queries, keys)

    def _alone(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if _is_long(len(query), len(key)):
            with sdpa_kernel(self.backend):
                return attend_alone(query, key, value)
        return self._short(query, key, value, Spans.of([len(query)], query.device), Spans.of([len(key)], key.device))


def offered(device: torch.device, dtype: torch.dtype, head_dim: int) -> list[str]:
    """The names of the kernels that suit the GPU, fastest first."""
    generation = torch.cuda.get_device_capability(device)[0]
    if dtype == torch.float32 or head_dim % 8 or head_dim > 128 or generation < 8:
        return ["sdpa"]
    if generation == 8:
        return ["flash2", "cudnn", "sdpa"]
    if generation == 9 and importlib.util.find_spec("flash_attn_interface"):
        return ["flash3", "cudnn", "flash2", "sdpa"]
    return ["cudnn", "flash2", "sdpa"]


def make(name: str) -> Attention:
    if name == "flash3":
        varlen = importlib.import_module("flash_attn_interface").flash_attn_varlen_func
        return FlashAttention(name, partial(varlen, num_splits=1))
    if name == "flash2":
        return FlashAttention(name, _flash2)
    if name == "cudnn":
        return CudnnAttention(make("flash2"))
    return Attention()


def _flash2(
    query: Tensor, key: Tensor, value: Tensor, query_offsets: Tensor, key_offsets: Tensor, *longest: int
) -> Tensor:
    """By torch's operator, since its `varlen_attn` chooses between this and cuDNN by the pass's longest query."""
    options = {"dropout_p": 0.0, "is_causal": False, "return_debug_mask": False}
    forward = torch.ops.aten._flash_attention_forward.default
    return forward(query, key, value, query_offsets, key_offsets, *longest, **options)[0]


def _all_short(queries: Spans, keys: Spans) -> bool:
    return not any(map(_is_long, queries.lengths, keys.lengths))


def _is_long(queries: int, keys: int) -> bool:
    """Only lengths that are alike go to cuDNN, which keeps its plans few."""
    return keys >= LONG_SEQUENCE and (queries - 1).bit_length() == (keys - 1).bit_length()
