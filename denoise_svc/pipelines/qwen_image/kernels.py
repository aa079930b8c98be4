"""The model's kernels, in three forms: plain PyTorch, C for a CPU, and compiled for a GPU.

In every form, a row's result does not depend on the rows beside it.
"""

import ctypes
import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from denoise_svc.layers.linear import Linear
from flowtick.device import Placement
from flowtick.service.logs import log

_EPSILON = 1e-6
_PANEL = 16
_C_FLAGS = (
    "-O3",
    "-march=native",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fopenmp",
    "-shared",
    "-fPIC",
)


class Kernels:
    """Plain PyTorch, rounding where diffusers does."""

    name = "eager"

    def linear(self, weight: Tensor, bias: Tensor, on_cpu: bool) -> Linear:
        """A layer. Its weights may be on the host, and still not be used there."""
        return Linear(weight, bias, prepack=on_cpu)

    def modulate(
        self, stream: Tensor, update: Tensor | None, gate: Tensor | None, shift: Tensor, scale: Tensor, rows: Tensor
    ) -> Tensor:
        """Add the gated update to the stream, in place; return its layer norm, scaled and shifted.

        stream, update: [tokens, width]. gate, shift, scale: [timesteps, width], of which `rows` picks each token's.
        """
        if update is not None and gate is not None:
            stream += gate[rows] * update
        return F.layer_norm(stream, stream.shape[1:], eps=_EPSILON) * (1 + scale)[rows] + shift[rows]

    def place(self, qkv: Tensor, norms: Tensor, rope: Tensor, slots: Tensor, joint: Tensor) -> None:
        """Normalise and rotate the queries and keys, and write them with the values to rows `slots` of `joint`.

        qkv, joint: [tokens, 3, heads, head_dim]. norms: [2, head_dim]. rope: [tokens, head_dim / 2, (cos, sin)].
        """
        x = qkv[:, :2].float()
        x = (x * (x.square().mean(-1, keepdim=True) + _EPSILON).rsqrt()).to(qkv.dtype) * norms[:, None]
        (a, b), (cos, sin) = x.float().unflatten(-1, (-1, 2)).unbind(-1), rope[:, None, None].unbind(-1)
        turned = torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2)
        joint.index_copy_(0, slots, torch.cat((turned.to(qkv.dtype), qkv[:, 2:]), 1))

    def gelu(self, x: Tensor, lengths: list[int]) -> None:
        """The tanh form, in place, on sequences of these lengths."""
        # On a CPU, torch rounds a tensor's last few numbers another way: each sequence gets its own call.
        for rows in x.split(lengths) if x.is_cpu else (x,):
            torch.ops.aten.gelu_(rows, approximate="tanh")

    def normalize(self, pixels: Tensor, gain: Tensor) -> Tensor:
        """The VAE's norm: [height, width, channels] to unit length, times `gain`."""
        return (F.normalize(pixels.float(), dim=-1) * gain).to(pixels.dtype)


class NativeKernels(Kernels):
    """kernels.c, built for this very processor at start-up."""

    name = "native"

    def __init__(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            compiler, built = shlex.split(os.environ.get("CC", "cc")), f"{folder}/kernels.so"
            source = Path(__file__).with_suffix(".c")
            subprocess.run([*compiler, *_C_FLAGS, source, "-o", built, "-lm"], check=True, capture_output=True)
            self._library = library = ctypes.CDLL(built)
        for name, pointers, sizes in (
            ("modulate", 7, 3),
            ("place", 5, 3),
            ("gelu", 1, 1),
            ("normalize", 3, 2),
            ("linear", 4, 3),
        ):
            function = getattr(library, name)
            function.argtypes, function.restype = [ctypes.c_void_p] * pointers + [ctypes.c_int64] * sizes, None

    def linear(self, weight: Tensor, bias: Tensor, on_cpu: bool) -> Linear:
        # With AVX2, ours is a third faster than oneDNN's. It is not tuned for other vector widths.
        if torch.backends.cpu.get_cpu_capability() == "AVX2" and len(weight) % _PANEL == 0:
            return PanelLinear(weight, bias, self._library.linear)
        return super().linear(weight, bias, on_cpu)

    def modulate(
        self, stream: Tensor, update: Tensor | None, gate: Tensor | None, shift: Tensor, scale: Tensor, rows: Tensor
    ) -> Tensor:
        out = torch.empty_like(stream)
        columns = (gate if gate is None else gate.data_ptr(), shift.data_ptr(), scale.data_ptr())
        self._library.modulate(*_dense(stream, update), *columns, *_dense(rows, out), shift.stride(0), *stream.shape)
        return out

    def place(self, qkv: Tensor, norms: Tensor, rope: Tensor, slots: Tensor, joint: Tensor) -> None:
        self._library.place(*_dense(qkv, norms, rope, slots, joint), qkv.shape[0], *qkv.shape[2:])

    def gelu(self, x: Tensor, lengths: list[int]) -> None:
        self._library.gelu(*_dense(x), x.numel())

    def normalize(self, pixels: Tensor, gain: Tensor) -> Tensor:
        pixels = pixels.contiguous()
        out = torch.empty_like(pixels)
        self._library.normalize(*_dense(pixels, gain, out), pixels.numel() // len(gain), len(gain))
        return out


class PanelLinear(Linear):
    def __init__(self, weight: Tensor, bias: Tensor, product: Any) -> None:
        super().__init__(weight.unflatten(0, (-1, _PANEL)).transpose(1, 2).contiguous(), bias, prepack=False)
        self._product = product

    def dense(self) -> Tensor:
        return self.weight.transpose(1, 2).flatten(0, 1)

    def forward(self, x: Tensor) -> Tensor:
        panels, inputs, _ = self.weight.shape
        x = x.contiguous().view(len(x), inputs)
        y = x.new_empty(len(x), panels * _PANEL)
        self._product(*_dense(x, self.weight, self.bias, y), *x.shape, y.shape[1])
        return y


def _dense(*tensors: Tensor | None) -> list[int | None]:
    if not all(tensor is None or tensor.is_contiguous() for tensor in tensors):
        raise ValueError("the C kernels take contiguous tensors")
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


class CompiledKernels(Kernels):
    """The plain forms through `torch.compile`, once for every mix of lengths: only the leading sizes are dynamic."""

    name = "compiled"

    def __init__(self, backend: Any = "inductor") -> None:
        import torch.fx.experimental._config as shapes

        shapes.use_duck_shape = False  # or sizes that happen to be equal at first would have to stay so

        def compiled(function: Any, dynamic_dims: int) -> Any:
            inner = torch.compile(function, backend=backend, dynamic=True, fullgraph=True)

            def call(*arguments: Tensor | None) -> Any:
                for tensor in arguments:
                    if tensor is not None:
                        torch._dynamo.mark_static(
                            tensor, list(range(min(dynamic_dims, tensor.ndim - 1) or 1, tensor.ndim))
                        )
                return inner(*arguments)

            return call

        for name, dynamic_dims in (("modulate", 1), ("place", 1), ("normalize", 2)):
            setattr(self, name, compiled(getattr(self, name), dynamic_dims))


def choose(placement: Placement, eager: bool) -> Kernels:
    """The fastest form that works here."""
    try:
        if placement.cuda and not (eager or placement.deterministic):
            kernels = CompiledKernels()
            kernels.normalize(torch.ones(2, 3, 4, device=placement.device), torch.ones(4, device=placement.device))
            return kernels
        if placement.device.type == "cpu" and placement.dtype == torch.float32 and not eager:
            return NativeKernels()
    except Exception as error:
        log("warning", "no working C compiler: using slower, plain PyTorch", reason=str(error)[:500])
    return Kernels()
