"""A model's kernels, in three forms: plain PyTorch, C for a CPU, and Triton with the vendor's libraries for a GPU."""

import functools
import subprocess
from typing import NamedTuple

import torch

from flowtick.errors import Error, invalid, quote
from flowtick.nn.kernels import attention, probe
from flowtick.nn.kernels.gpu import GpuKernels
from flowtick.nn.kernels.int8 import Int8Kernels
from flowtick.nn.kernels.native import NativeKernels
from flowtick.nn.kernels.native_int8 import NativeInt8Kernels
from flowtick.nn.kernels.plain import Kernels, Spans

__all__ = ["Kernels", "Spans", "choose"]


class _ChosenAttention(NamedTuple):
    kernel: attention.Attention
    batch_invariant: bool
    # Why each faster kernel was passed over.
    rejections: list[str]


@functools.cache
def choose(
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int = 128,
    exact: bool = True,
    eager: bool = False,
    attention_name: str | None = None,
    quantization: str | None = None,
) -> Kernels:
    """The fastest kernels that work here. The last four arguments are the denoiser's flags."""
    if device.type == "cuda":
        chosen = _choose_attention(device, dtype, head_dim, exact, attention_name)
        kernels = _for_gpu(device, dtype, head_dim, chosen, exact, eager, bool(quantization))
    else:
        kernels = _for_cpu(device, dtype, eager, attention_name, bool(quantization))
    if quantization and kernels.int8 is None:
        kernels.int8 = Int8Kernels(kernels)
    kernels.remake = functools.partial(choose, device, dtype, head_dim, exact, eager, attention_name, quantization)
    return kernels


def _for_cpu(device: torch.device, dtype: torch.dtype, eager: bool, attention_name: str | None, int8: bool) -> Kernels:
    if attention_name not in (None, "sdpa"):
        raise invalid("attention", f"{attention_name} needs a GPU; leave it out")
    if eager or device.type != "cpu":
        return Kernels()
    try:
        native = NativeKernels(dtype)
        if int8:
            native.int8 = NativeInt8Kernels(native)
        return native
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", None) or str(error)
        kernels = Kernels()
        kernels.note_fallback("no working C compiler: using slower, plain PyTorch", reason=reason[:500])
        return kernels


def _for_gpu(
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    chosen: _ChosenAttention,
    exact: bool,
    eager: bool,
    int8: bool,
) -> Kernels:
    kernels = GpuKernels(device, chosen.kernel, exact)
    if not eager:
        try:
            from flowtick.nn.kernels.triton_int8 import FusedKernels
            from flowtick.nn.kernels.triton_launch import TritonKernels

            fused = (FusedKernels if int8 else TritonKernels)(device, chosen.kernel, exact)
            independent = probe.rows_are_independent(fused, device, dtype, head_dim)
            kernels = fused
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's compiler, its driver and the C compiler have no error class in common
            kernels.note_fallback("Triton does not work here: using slower, plain PyTorch", error=error)
    if kernels.name == "eager":
        independent = probe.rows_are_independent(kernels, device, dtype, head_dim)
    for rejection in chosen.rejections:
        kernels.note_fallback(f"{rejection}: using {chosen.kernel.name}")
    kernels.batch_invariant = independent and chosen.batch_invariant
    if exact and not kernels.batch_invariant:
        at_fault = f"{chosen.kernel.name} attention varies" if independent else f"the {kernels.name} kernels vary"
        kernels.note_fallback(f"{at_fault} with the batch: using a call for each sample")
    return kernels


def _choose_attention(
    device: torch.device, dtype: torch.dtype, head_dim: int, exact: bool, name: str | None
) -> _ChosenAttention:
    """The named kernel, or else the fastest that gives the right numbers here and, if `exact`, is batch-invariant."""
    names = attention.offered(device, dtype, head_dim)
    if name and name not in names:
        missing = " (it needs a Hopper GPU and the flash_attn_interface module)" if name == "flash3" else ""
        raise invalid("attention", f"{name} does not run on {device} in {dtype}{missing}; use {' or '.join(names)}")
    candidates = [name] if name else names
    rejections: list[str] = []
    for candidate in candidates:
        try:
            kernel = attention.make(candidate)
            probe.check_attention(kernel, device, dtype, head_dim)
            invariant = probe.attention_is_invariant(kernel, device, dtype, head_dim)
        except torch.OutOfMemoryError:
            raise
        except (ImportError, RuntimeError, TypeError, Error) as error:
            rejections.append(f"{candidate} attention failed with {quote(error)}")
            continue
        if invariant or not exact or candidate == candidates[-1]:
            return _ChosenAttention(kernel, invariant, rejections)
        rejections.append(f"{candidate} attention varies with the batch")
    raise invalid("attention", f"{rejections[-1]}; choose another")
