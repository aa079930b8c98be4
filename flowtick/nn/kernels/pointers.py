"""Handing tensors to C."""

import ctypes
import threading
from typing import Any

import torch
from torch import Tensor

_OF_THREAD = threading.local()


def function(library: ctypes.CDLL, name: str, pointers: int = 0, sizes: int = 0, reals: int = 0) -> Any:
    """One that takes pointers returns nothing, and one that takes none returns a size."""
    arguments = [*[ctypes.c_void_p] * pointers, *[ctypes.c_int64] * sizes, *[ctypes.c_float] * reals]
    return ctypes.CFUNCTYPE(None if pointers else ctypes.c_int64, *arguments)((name, library))


def pointers(*tensors: Tensor | None) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


def dense(tensor: Any, dtype: torch.dtype = torch.float32) -> Any:
    return None if tensor is None else tensor.to(dtype).contiguous()


def as_rows(tensor: Any, dtype: torch.dtype = torch.float32) -> Any:
    """With contiguous rows, which may be any distance apart."""
    if tensor is None:
        return None
    return tensor.to(dtype) if tensor.stride(1) == 1 else dense(tensor, dtype)


def scratch(words: int) -> Tensor | None:
    """Kept between calls, because fresh pages cost more than the packing that they are for."""
    if not words:
        return None
    if len(getattr(_OF_THREAD, "scratch", ())) < words:
        _OF_THREAD.scratch = torch.empty(words, dtype=torch.float32, device="cpu")
    return _OF_THREAD.scratch


def require(tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    """C would read past the end of anything else."""
    if tensor is not None and (tensor.shape != shape or not tensor.is_cpu):
        raise ValueError(f"the kernel takes {list(shape)} on the CPU, not {list(tensor.shape)} on {tensor.device}")
