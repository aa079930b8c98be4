"""The Triton kernels without a GPU: run by Triton's interpreter, and compiled for GPUs that are not here."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource, make_backend  # noqa: E402
from triton.runtime.jit import create_function_from_signature  # noqa: E402

import flowtick  # noqa: E402
from flowtick.nn.kernels import Kernels, attention  # noqa: E402
from flowtick.nn.kernels.int8 import Addend, Int8Kernels  # noqa: E402
from flowtick.nn.kernels.triton_int8 import TILINGS, FusedKernels, TritonInt8Kernels  # noqa: E402
from flowtick.nn.kernels.triton_launch import TritonKernels  # noqa: E402
from tests.support.interpreted import INT8_SIZES, SIZES, call_each, check_int8, check_tilings  # noqa: E402

CHECKED = {name + way for name in ("norm", "add_gated", "activate", "rotate") for way in ("", "'s gradient")}


@pytest.mark.slow
def test_under_the_interpreter_each_kernel_matches_the_plain_one_at_published_and_odd_widths():
    ran = subprocess.run(
        [sys.executable, "-m", "tests.support.interpreted"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr
    assert set(ran.stdout.splitlines()) == CHECKED


class Recorded(TritonKernels):
    """Keeps each distinct build that its launches would need, as Triton's own launcher tells them apart."""

    def __init__(self, capability):
        super().__init__(torch.device("cpu"), attention.Attention(), True)
        self.target = GPUTarget("cuda", capability, 32)
        self.builds = {}

    def check(self, *_, **__):
        pass

    check_backward = check

    def kernel_call(self, kernel, arguments, keywords):
        backend = make_backend(self.target)
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialization, options = bind(*arguments, **keywords)
        options, signature, constants, attributes = kernel._pack_args(backend, keywords, bound, specialization, options)
        self.builds[kernel.__name__, str(specialization), options.num_stages] = (
            ASTSource(kernel, signature, constants, attributes),
            options,
        )

    def launch(self, kernel, programs, arguments, constants):
        class Launcher:
            def __getitem__(_, grid):
                return lambda *arguments, **keywords: self.kernel_call(kernel, arguments, keywords)

        super().launch(Launcher(), programs, arguments, constants)


def call_at_the_published_width(kernels, tokens, timesteps):
    call_each(kernels, "cpu", torch.bfloat16, 24, 128, tokens, timesteps)
    pixels = torch.ones(tokens, 96, dtype=torch.bfloat16)
    kernels.norm(pixels, pixels[0], None, None, centred=False, offset=0, epsilon=1e-24)


def test_no_count_of_tokens_or_timesteps_needs_another_build():
    kernels = Recorded(90)
    for tokens, timesteps in ((16, 2), (1, 1), (37, 3)):
        call_at_the_published_width(kernels, tokens, timesteps)
    assert len(kernels.builds) == 19


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_each_kernel_compiles_with_vector_loads_and_no_spills(capability, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernels = Recorded(capability)
    call_at_the_published_width(kernels, 37, 2)
    for (name, *_), (source, options) in kernels.builds.items():
        compiled = triton.compile(source, target=kernels.target, options=options.__dict__)
        # Only a token's one index, of 64 bits, may be read alone.
        accesses = set(re.findall(r"\b(?:ld|st)\.global\S*", compiled.asm["ptx"])) - {"ld.global.b64"}
        assert accesses and all(re.search(r"\.v4\.b32|\.v2\.b64", access) for access in accesses), (name, accesses)
        (cubin := tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
        print(name, usage.split()[-9:])
        assert "STACK:0 " in usage and "LOCAL:0 " in usage, (name, usage)


class RecordedInt8(Recorded, FusedKernels):
    def __init__(self, capability):
        super().__init__(capability)
        self.int8.check_rounding = self.int8._require_close = self.check
        self.int8._tune = lambda *_: TILINGS[0]


def call_a_block_in_int8(kernels, tokens, tilings=()):
    def empty(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16)

    int8, rows = kernels.int8, torch.zeros(tokens, dtype=torch.int64)
    x = kernels.norm(empty(tokens, 3072), *empty(2, 6144).chunk(2, 1), rows, centred=True, offset=1.0, epsilon=1e-6)
    kernels.activate(empty(tokens, 12288), None, kind="gelu_tanh")
    weight, lora = int8.quantize(empty(512, 3072)), Addend(empty(tokens, 64), empty(512, 64), 2.0)
    y = int8.matmul(int8.quantize_input(x), weight, empty(512), lora, x.dtype)
    int8.input_gradient(y, weight, Addend(lora.hidden, empty(64, 3072).T, 1.0))
    for tiling in tilings:
        int8.launch_matmul(tiling, int8.quantize_input(x), *weight, empty(512), lora, x.dtype)


def test_no_count_of_tokens_needs_another_int8_build():
    kernels = RecordedInt8(90)
    for tokens in (16, 1, 37):
        call_a_block_in_int8(kernels, tokens)
    assert len(kernels.builds) == 7


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "shared_kib"), [(80, 163), (89, 99), (90, 227)])
def test_the_int8_kernels_compile_for_tensor_cores_with_nothing_contracted(
    capability, shared_kib, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernels = RecordedInt8(capability)
    call_a_block_in_int8(kernels, 37, TILINGS[:3] if capability == 89 else TILINGS)
    for (name, *_), (source, options) in kernels.builds.items():
        compiled = triton.compile(source, target=kernels.target, options=options.__dict__)
        ptx = compiled.asm["ptx"]
        (cubin := tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
        print(name, options.num_stages, compiled.metadata.shared, usage.split()[-9:])
        assert compiled.metadata.shared <= 1024 * shared_kib and "fma.rn" not in ptx
        assert int(re.search(r"STACK:(\d+)", usage)[1]) == 0, (name, usage)
        if name == "matmul":
            assert (
                re.search(r"wgmma\S*s32.s8.s8" if capability == 90 else r"mma\S*s32.s8.s8", ptx) and "cp.async" in ptx
            )
        elif name != "rotate_groups":
            assert "div.rn.f32" in ptx


def test_tuning_takes_the_fastest_tiling_that_fits_and_gives_the_first_ones_bits():
    class Staged(TritonInt8Kernels):
        def quantize(self, x):
            return x, x

        def launch_matmul(self, tiling, *_):
            if tiling == TILINGS[4]:
                raise triton.runtime.errors.OutOfResources(2, 1, "shared memory")
            return torch.tensor(tiling == TILINGS[3])

        def time(self, call, device):
            return -TILINGS.index(call.args[0])

    assert Staged(None)._tune(2048, 1024, torch.bfloat16, torch.device("cpu")) == TILINGS[2]


def test_an_int8_kernel_that_computes_nothing_is_refused():
    class Idle(FusedKernels):
        def launch(self, *_, **__):
            pass

    int8 = Idle(torch.device("cpu"), attention.Attention(), True).int8
    x = torch.randn(5, 64)
    with pytest.raises(flowtick.Error, match=r"other integers.*--eager"):
        int8.quantize(x)
    rounded = Int8Kernels(Kernels()).quantize(x)
    with pytest.raises(flowtick.Error, match=r"matmul in int8 is .* away"):
        int8.matmul(rounded, rounded, None, None, x.dtype)


def test_a_kernel_that_computes_nothing_is_refused_at_every_call():
    class Idle(TritonKernels):
        def launch(self, *_, **__):
            pass

    kernels = Idle(torch.device("cpu"), attention.Attention(), True)
    for _ in range(100):
        with pytest.raises(flowtick.Error, match=r"norm is .* away from plain PyTorch.*--eager"):
            call_each(kernels, "cpu", torch.bfloat16, 3, 10)


def test_a_launch_is_on_the_kernels_own_gpu_whichever_is_current(monkeypatch):
    current, launched_on = [0], []

    def exchange(index):
        current.append(index)
        return current.pop(0)

    monkeypatch.setattr(torch.cuda, "_exchange_device", exchange)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", exchange)
    kernel = {(1,): lambda **_: launched_on.extend(current)}
    TritonKernels(torch.device("cuda:1"), attention.Attention(), True).launch(kernel, (1,), (), {})
    assert (launched_on, current) == ([1], [0])


class Largest(TorchDispatchMode):
    """The bytes of the largest tensor that is made."""

    bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.bytes = max(self.bytes, result.nbytes)
        return result


def test_a_first_call_is_checked_at_both_ends_in_a_fraction_of_its_memory():
    class Plain(TritonKernels):
        def _backward(self, name, gradient, inputs, options):
            return Kernels().backward(name, gradient, inputs, [True, False], options)

    kernels = Plain(torch.device("cpu"), attention.Attention(), True)
    x = torch.randn(20000, 32, dtype=torch.bfloat16)
    right = torch.nn.functional.silu(x)
    for token in (0, -1):
        wrong = right.clone()
        wrong[token] = 0
        with pytest.raises(flowtick.Error, match="activate is"):
            kernels.check(("activate",), wrong, x, None, kind="silu")
    with Largest() as largest:
        kernels.check(("activate",), right, x, None, kind="silu")
        kernels.check_backward("activate", right, [x, None], {"kind": "silu"})
    assert len(kernels._checked) == 2 and 0 < largest.bytes < x.nbytes / 10


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_on_a_gpu_each_kernel_matches_the_plain_one(dtype):
    kernels = TritonKernels(torch.device("cuda:0"), attention.Attention(), True)
    for size in SIZES[:2]:
        call_each(kernels, "cuda:0", dtype, *size, tokens=70)
    assert {name for name, *_ in kernels._checked} == CHECKED


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_on_a_gpu_the_int8_kernels_give_the_cpus_bits(dtype):
    kernels = FusedKernels(torch.device("cuda:0"), attention.Attention(), True)
    for size in (*INT8_SIZES, (3072, 3072)):
        check_int8(kernels, "cuda:0", dtype, *size, tokens=70)
    check_tilings(kernels, "cuda:0", dtype)
