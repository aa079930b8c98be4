"""Launches the int8 Triton kernels. The first result of each build is compared with plain PyTorch's on the host."""

from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from flowtick.errors import Error
from flowtick.nn.kernels import int8, probe
from flowtick.nn.kernels import triton_int8_source as source
from flowtick.nn.kernels.int8 import Addend, Int8Kernels, Quantized
from flowtick.nn.kernels.plain import SIGMOID_ACTIVATIONS, Kernels
from flowtick.nn.kernels.triton_launch import REMEDY, TritonKernels, norm_constants

_PLAIN = Int8Kernels(Kernels())
_BLOCK = 2048
# A fused kernel holds a whole row in registers.
_WIDEST_FUSED = 16384
_CHECKED = 48
_TUNED_TOKENS = 4096
_TUNED_RANK = 64
_TUNED_FROM = 2**21
_TIMED_CALLS = 5


class Tiling(NamedTuple):
    BLOCK_TOKENS: int
    BLOCK_OUTPUTS: int
    BLOCK_INPUTS: int
    num_warps: int
    num_stages: int


# The first fits any GPU's shared memory. It is the one for small weights, and the others must give its bits.
TILINGS = (
    Tiling(128, 128, 64, 8, 4),
    Tiling(128, 128, 128, 8, 3),
    Tiling(128, 256, 64, 8, 4),
    Tiling(128, 256, 128, 8, 3),
    Tiling(256, 128, 128, 8, 3),
)


class FusedKernels(TritonKernels):
    """A block's norms and activations also write their results in int8, for the layers that read them."""

    int8: "TritonInt8Kernels"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.int8 = TritonInt8Kernels(self)

    def norm(self, x: Tensor, scale: Any, shift: Any, rows: Tensor | None, **options: Any) -> Tensor:
        tokens, width = x.shape
        if (
            rows is None
            or scale is None
            or width > _WIDEST_FUSED
            or (shift is not None and shift.stride() != scale.stride())
        ):
            return super().norm(x, scale, shift, rows, **options)
        out = _with_integers(x)
        constants = _fused_constants(width) | {"CENTRED": options["centred"]}
        numbers = scale.stride(0), float(options["offset"]), float(options["epsilon"]), int8.step(constants["GROUP"])
        arguments = x.contiguous(), scale, shift, rows, out, *vars(out)["quantized"], tokens, *numbers
        self.launch(source.norm_quantize, (-(-tokens // constants["BLOCK_TOKENS"]),), arguments, constants)
        build = "norm", "fused", width, x.dtype, scale.dtype, shift is None, options["centred"]
        if build not in self._checked:
            self.int8.check_rounding(vars(out)["quantized"], out, None, constants["GROUP"])
            self.check(build, out, x, scale, shift, rows, **options)
        return out

    def activate(self, x: Tensor, multiplier: Tensor | None, *, kind: str) -> Tensor:
        tokens, width = x.shape
        if kind not in SIGMOID_ACTIVATIONS or width > _WIDEST_FUSED:
            return super().activate(x, multiplier, kind=kind)
        out = _with_integers(x)
        constants = _fused_constants(width) | {"GELU": kind == "gelu_tanh"}
        numbers = x.stride(0), 0 if multiplier is None else multiplier.stride(0), int8.step(constants["GROUP"])
        arguments = x, multiplier, out, *vars(out)["quantized"], tokens, *numbers
        self.launch(source.activate_quantize, (-(-tokens // constants["BLOCK_TOKENS"]),), arguments, constants)
        build = "activate", "fused", width, x.dtype, multiplier is None, kind
        if build not in self._checked:
            self.int8.check_rounding(vars(out)["quantized"], out, None, constants["GROUP"])
            self.check(build, out, x, multiplier, kind=kind)
        return out


class TritonInt8Kernels(Int8Kernels):
    floats: TritonKernels

    def __init__(self, floats: TritonKernels) -> None:
        super().__init__(floats)
        self.checked: set[tuple[object, ...]] = set()
        # By a weight's sizes, each rounded up to a power of two. No count of tokens changes the choice.
        self.tilings: dict[tuple[int, int], Tiling] = {}

    def round_rows(self, x: Tensor, factors: Tensor | None, group: int) -> Quantized:
        x = x if x.stride(1) == 1 else x.contiguous()
        out = _empty_quantized(x)
        arguments = x, factors, *out, x.stride(0), x.shape[1], int8.step(group)
        self.floats.launch(source.quantize, (len(x),), arguments, {"BLOCK": _BLOCK, "GROUP": group, "num_warps": 4})
        build = "quantize", x.dtype, factors is None, group
        if build not in self.checked and len(x):
            self.check_rounding(out, x, factors, group)
            self.checked.add(build)
        return out

    def matmul(
        self, x: Quantized, weight: Quantized, bias: Tensor | None, lora: Addend | None, dtype: torch.dtype
    ) -> Tensor:
        return self._multiply(x, weight.integers, weight.scales, bias, lora, dtype)

    def matmul_back(self, x: Quantized, weight: Tensor, group: int, lora: Addend | None, dtype: torch.dtype) -> Tensor:
        """The LoRA's small factor is rotated too, so that it can be added in the matmul, before the rotation back."""
        if lora:
            down = lora.up.T.contiguous()
            lora = Addend(lora.hidden, self._rotate(down, torch.empty_like(down), group).T, lora.scaling / group)
        # Tensor cores read int8 along the summed axis only.
        y = self._multiply(x, weight.contiguous(), None, None, lora, dtype)
        return self._rotate(y, y, group)

    def check_rounding(self, found: Quantized, x: Tensor, factors: Tensor | None, group: int) -> None:
        """To the bit, since the denoiser's weights were rounded on the host."""
        expected = _PLAIN.round_rows(x[-_CHECKED:].cpu(), _on_host(factors), group)
        judged = expected.scales.isfinite()
        for ours, theirs in zip(found, expected, strict=True):
            if not torch.equal(ours[-_CHECKED:].cpu()[judged], theirs[judged]):
                raise Error(f"the kernels round to other integers on {x.device} than on the host; {REMEDY}")

    def _rotate(self, x: Tensor, out: Tensor, group: int) -> Tensor:
        rows, width = x.shape
        build = "rotate_groups", x.dtype, group
        expected = None if build in self.checked or not rows else int8.rotate(x[-_CHECKED:].cpu().float(), group)
        constants = {"BLOCK": _BLOCK, "GROUP": group, "num_warps": 4}
        self.floats.launch(source.rotate_groups, (rows, -(-width // _BLOCK)), (x, out, width), constants)
        if expected is not None:
            self._require_close(build, out[-_CHECKED:], expected)
        return out

    def _multiply(
        self,
        x: Quantized,
        weight: Tensor,
        scales: Tensor | None,
        bias: Tensor | None,
        lora: Addend | None,
        dtype: torch.dtype,
    ) -> Tensor:
        outputs, inputs = weight.shape
        sizes = 1 << (outputs - 1).bit_length(), 1 << (inputs - 1).bit_length()
        if sizes not in self.tilings:
            self.tilings[sizes] = self._tune(outputs, inputs, dtype, weight.device)
        out = self.launch_matmul(self.tilings[sizes], x, weight, scales, bias, lora, dtype)
        build = "matmul", sizes, dtype, scales is None, bias is None, lora is None
        if build not in self.checked and len(out):
            last = slice(-_CHECKED, None)
            rows = Quantized(x.integers[last].cpu(), x.scales[last].cpu())
            columns = Quantized(
                weight[last].cpu(), torch.ones(1, device="cpu") if scales is None else scales[last].cpu()
            )
            own = lora and Addend(lora.hidden[last].cpu(), lora.up[last].cpu(), lora.scaling)
            with probe.isolated(_PLAIN.floats, torch.device("cpu")):
                expected = _PLAIN.matmul(rows, columns, None if bias is None else bias[last].cpu(), own, torch.float32)
            self._require_close(build, out[last, last], expected)
        return out

    def launch_matmul(
        self,
        tiling: Tiling,
        x: Quantized,
        weight: Tensor,
        scales: Tensor | None,
        bias: Tensor | None,
        lora: Addend | None,
        dtype: torch.dtype,
    ) -> Tensor:
        tokens, inputs = x.integers.shape
        outputs = weight.shape[0]
        out = torch.empty(tokens, outputs, dtype=dtype, device=weight.device)
        factors = (lora.hidden.contiguous(), lora.up.contiguous()) if lora else (None, None)
        of_lora = (lora.hidden.shape[1], float(lora.scaling)) if lora else (0, 1.0)
        arguments = x.integers, weight, x.scales, scales, bias, *factors, out, tokens, inputs, outputs, *of_lora
        programs = -(-tokens // tiling.BLOCK_TOKENS) * -(-outputs // tiling.BLOCK_OUTPUTS)
        self.floats.launch(source.matmul, (programs,), arguments, tiling._asdict())
        return out

    def _tune(self, outputs: int, inputs: int, dtype: torch.dtype, device: torch.device) -> Tiling:
        """The fastest. No tiling can change the integers' sums, and one that changes the LoRA's is passed over."""
        if outputs * inputs < _TUNED_FROM:
            return TILINGS[0]
        random = probe.Inputs(device, dtype)
        x = self.quantize(random(_TUNED_TOKENS, inputs))
        weight = self.quantize(random(outputs, inputs) / 2**16)  # so small that the LoRA's last bits show
        hidden = random(_TUNED_TOKENS, _TUNED_RANK // 2).repeat(1, 2)
        up = random(outputs, _TUNED_RANK // 2)
        lora = Addend(hidden, torch.cat([up, -up], 1), 1.0)
        arguments = x, *weight, random(outputs) / 2**16, lora, dtype
        expected = self.launch_matmul(TILINGS[0], *arguments)
        times = {}
        for tiling in TILINGS:
            try:
                if torch.equal(self.launch_matmul(tiling, *arguments), expected):
                    times[tiling] = self.time(partial(self.launch_matmul, tiling, *arguments), device)
            except OutOfResources:
                continue
        return min(times, key=times.__getitem__, default=TILINGS[0])

    def time(self, call: Any, device: torch.device) -> float:
        stream = torch.cuda.current_stream(device)
        marks = [stream.record_event(torch.cuda.Event(enable_timing=True))]
        for _ in range(_TIMED_CALLS):
            call()
            marks.append(stream.record_event(torch.cuda.Event(enable_timing=True)))
        marks[-1].synchronize()
        return min(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))

    def _require_close(self, build: tuple[Any, ...], found: Tensor, expected: Tensor) -> None:
        probe.require_close(f"{build[0]} in int8", found.cpu(), expected, REMEDY)
        self.checked.add(build)


def _empty_quantized(like: Tensor) -> Quantized:
    return Quantized(like.new_empty(like.shape, dtype=torch.int8), like.new_empty(like.shape[0], dtype=torch.float32))


def _with_integers(like: Tensor) -> Tensor:
    """Empty, with room for them where `quantize_input` looks."""
    out = like.new_empty(like.shape)
    vars(out)["quantized"] = _empty_quantized(like)
    return out


@cache
def _fused_constants(width: int) -> dict[str, int]:
    sizes = {name: value for name, value in norm_constants(width, False).items() if name != "CENTRED"}
    return sizes | {"GROUP": int8.group_size(width)}


def _on_host(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.cpu()
