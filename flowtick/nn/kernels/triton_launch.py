"""Launches the Triton kernels. The first result of each build is compared with plain PyTorch's."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from flowtick.nn.kernels import probe, triton_gradients, triton_source
from flowtick.nn.kernels.gpu import GpuKernels
from flowtick.nn.kernels.plain import SIGMOID_ACTIVATIONS, Kernels, wants_only_activations

# Numbers for each warp: two loads of 16 bytes for each thread, in bf16.
_WARP_NUMBERS = 512
_PROGRAM_NUMBERS = 1024
# The places of a kernel's inputs that have a row for each token.
_TOKEN_INPUTS = {"norm": (0, 3), "add_gated": (0, 1, 3), "activate": (0, 1), "rotate": (0, 2)}
# A check in fp32 takes up to ten times its activation's memory, so it takes no more tokens than this at a time.
_CHECKED_TOKENS = 256
REMEDY = "start the stack with --eager"
_PLAIN = Kernels()


class TritonKernels(GpuKernels):
    name = "triton"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # -1 makes the guard do nothing, for Triton's interpreter on a CPU.
        self._gpu = self._device.index if self._device.type == "cuda" else -1
        self._checked: set[tuple[object, ...]] = set()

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
        if scale is not None and shift is not None and rows is not None and shift.stride() != scale.stride():
            raise ValueError("the scale and the shift must be columns of one table")
        out = self._launch_norm(triton_source.norm, x, scale, shift, rows, centred, offset, epsilon)
        build = "norm", x.shape[1], x.dtype, scale is None or scale.dtype, shift is None, rows is None, centred
        if build not in self._checked:
            self.check(build, out, x, scale, shift, rows, centred=centred, offset=offset, epsilon=epsilon)
        return out

    def add_gated(self, x: Tensor, update: Tensor, gate: Tensor, rows: Tensor) -> Tensor:
        out = self._launch_gated(x.contiguous(), update, gate, rows)
        build = "add_gated", x.shape[1], x.dtype, gate.dtype
        if build not in self._checked:
            self.check(build, out, x, update, gate, rows)
        return out

    def activate(self, x: Tensor, multiplier: Tensor | None, *, kind: str) -> Tensor:
        if kind not in SIGMOID_ACTIVATIONS:
            return super().activate(x, multiplier, kind=kind)
        out = torch.empty_like(x, memory_format=torch.contiguous_format)
        self._launch_activate(triton_source.activate, kind, x, multiplier, out)
        build = "activate", x.shape[1], x.dtype, multiplier is None, kind
        if build not in self._checked:
            self.check(build, out, x, multiplier, kind=kind)
        return out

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
        if out is None:
            out = x.new_empty(x.shape)
        self._launch_rotate(triton_source.rotate, epsilon, x, weight, rope, slots, out)
        _, heads, head_dim = x.shape
        build = "rotate", heads, head_dim, x.dtype, weight is None or weight.dtype, rope is None
        if build not in self._checked:
            self.check(build, out, x, weight, rope, slots=slots, epsilon=epsilon)
        return out

    def backward(
        self, name: str, gradient: Tensor, inputs: Sequence[Any], wanted: Sequence[bool], options: Mapping[str, Any]
    ) -> list[Tensor | None]:
        if not wants_only_activations(name, wanted, options):
            return super().backward(name, gradient, inputs, wanted, options)
        self.check_backward(name, gradient, inputs, options)
        found = self._backward(name, gradient.contiguous(), inputs, options)
        return [found[index] if is_wanted else None for index, is_wanted in enumerate(wanted)]

    def launch(
        self, kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], constants: Mapping[str, int]
    ) -> None:
        if not all(grid):
            return
        with torch.cuda.device(self._gpu):  # Triton launches on the current GPU, wherever its tensors are
            # Left to fuse multiplies with adds, the compiler may do so for some of a tile's tokens and not for others.
            kernel[grid](*arguments, **constants, enable_fp_fusion=False)

    def check(
        self, build: tuple[Any, ...], out: Tensor, *inputs: Any, slots: Tensor | None = None, **options: Any
    ) -> None:
        """`build` is a kernel's name, and all that Triton compiles it anew for. A warm-up reaches every build."""
        name = build[0]
        if not len(inputs[0]):
            return
        for tokens in (slice(_CHECKED_TOKENS), slice(-_CHECKED_TOKENS, None)):
            with probe.isolated(_PLAIN, self._device):
                expected = getattr(_PLAIN, name)(*map(probe.widened, _of_tokens(name, inputs, tokens)), **options)
                probe.require_close(name, out[tokens] if slots is None else out[slots[tokens]], expected, REMEDY)
        self._checked.add(build)

    def check_backward(self, name: str, like: Tensor, inputs: Sequence[Any], options: Mapping[str, Any]) -> None:
        """With a gradient of our own, since a real one may be too small to judge by."""
        build = _build(f"{name}'s gradient", inputs, options)
        if build in self._checked or not len(inputs[0]):
            return
        inputs = _of_tokens(name, inputs, slice(_CHECKED_TOKENS))
        tokens = len(inputs[0])
        if options.get("slots") is not None:
            options = {**options, "slots": torch.arange(tokens - 1, -1, -1, device=like.device)}
        gradient = probe.Inputs(like.device, like.dtype)(tokens, *like.shape[1:])
        found = self._backward(name, gradient, inputs, options)
        wanted = [index < len(found) and found[index] is not None for index in range(len(inputs))]
        expected = _PLAIN.backward(name, gradient.float(), list(map(probe.widened, inputs)), wanted, options)
        for ours, plain in zip(found, expected, strict=False):
            if plain is not None:
                probe.require_close(f"{name}'s gradient", ours.flatten(1), plain.flatten(1), REMEDY)
        self._checked.add(build)

    def _backward(self, name: str, gradient: Tensor, inputs: Sequence[Any], options: Mapping[str, Any]) -> list[Any]:
        """For each of the inputs that are activations."""
        if name == "norm":
            x, scale, _, rows = inputs
            return [self._launch_norm(triton_gradients.norm_gradient, x, scale, gradient, rows, **options)]
        if name == "add_gated":
            return [gradient, self._launch_gated(None, gradient, *inputs[2:])]
        if name == "activate":
            outs = [None if tensor is None else tensor.new_empty(tensor.shape) for tensor in inputs]
            self._launch_activate(triton_gradients.activate_gradient, options["kind"], *inputs, gradient, *outs)
            return outs
        x, weight, rope = inputs
        out = x.new_empty(x.shape)
        kernel = triton_gradients.rotate_gradient
        self._launch_rotate(kernel, options["epsilon"], x, weight, rope, options.get("slots"), gradient, out)
        return [out]

    def _launch_norm(
        self,
        kernel: Any,
        x: Tensor,
        scale: Tensor | None,
        third: Tensor | None,
        rows: Tensor | None,
        centred: bool,
        offset: float,
        epsilon: float,
    ) -> Tensor:
        x = x.contiguous()
        tokens, width = x.shape
        out = torch.empty_like(x)
        table_stride = 0 if scale is None or rows is None else scale.stride(0)
        constants = norm_constants(width, centred)
        grid = (-(-tokens // constants["BLOCK_TOKENS"]),)
        self.launch(
            kernel, grid, (x, scale, third, rows, out, tokens, table_stride, float(offset), float(epsilon)), constants
        )
        return out

    def _launch_gated(self, x: Tensor | None, update: Tensor, gate: Tensor, rows: Tensor) -> Tensor:
        update = update.contiguous()
        tokens, width = update.shape
        out = torch.empty_like(update)
        grid = tokens, -(-width // _PROGRAM_NUMBERS)
        self.launch(triton_source.add_gated, grid, (x, update, gate, rows, out, gate.stride(0)), _row_constants(width))
        return out

    def _launch_activate(self, kernel: Any, kind: str, x: Tensor, multiplier: Tensor | None, *others: Any) -> None:
        tokens, width = x.shape
        arguments = x, multiplier, *others, x.stride(0), 0 if multiplier is None else multiplier.stride(0)
        constants = _row_constants(width) | {"GELU": kind == "gelu_tanh"}
        self.launch(kernel, (tokens, -(-width // _PROGRAM_NUMBERS)), arguments, constants)

    def _launch_rotate(
        self, kernel: Any, epsilon: float, x: Tensor, weight: Any, rope: Any, slots: Tensor | None, *others: Tensor
    ) -> None:
        tokens, heads, head_dim = x.shape
        if slots is None:  # by the same build, so that the bits are the same
            slots = torch.arange(tokens, device=x.device)
        arguments = x, weight, rope, slots, *others, x.stride(0), float(epsilon)
        self.launch(kernel, (tokens,), arguments, _rotate_constants(heads, head_dim))


@cache
def norm_constants(width: int, centred: bool) -> dict[str, int]:
    block = next_power_of_2(width)
    tokens = max(2 * _PROGRAM_NUMBERS // block, 1)
    return {
        "CENTRED": centred,
        "WIDTH": width,
        "BLOCK_TOKENS": tokens,
        "BLOCK": block,
        "num_warps": _warps(tokens * block),
    }


@cache
def _row_constants(width: int) -> dict[str, int]:
    return {"WIDTH": width, "BLOCK": _PROGRAM_NUMBERS, "num_warps": 4}


@cache
def _rotate_constants(heads: int, head_dim: int) -> dict[str, int]:
    blocks = {"BLOCK_HEADS": next_power_of_2(heads), "BLOCK_DIM": next_power_of_2(head_dim)}
    return {"HEADS": heads, "HEAD_DIM": head_dim, **blocks, "num_warps": _warps(math.prod(blocks.values()))}


def _build(name: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> tuple[object, ...]:
    dtypes = [None if tensor is None else tensor.dtype for tensor in inputs]
    return name, inputs[0].shape[1:], *dtypes, *(value for key, value in options.items() if key != "slots")


def _of_tokens(name: str, inputs: Sequence[Any], tokens: slice) -> list[Any]:
    sliced = list(inputs)
    for place in _TOKEN_INPUTS[name]:
        if inputs[place] is not None:
            sliced[place] = inputs[place][tokens]
    return sliced


def _warps(numbers: int) -> int:
    return min(max(numbers // _WARP_NUMBERS, 1), 16)
