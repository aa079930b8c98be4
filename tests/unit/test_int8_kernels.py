"""Each form of the int8 kernels: against int64, against the method written as matrices, and against one another."""

import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from flowtick.nn.kernels import Kernels, int8, native_int8
from flowtick.nn.kernels.int8 import Addend, Int8Kernels
from flowtick.nn.kernels.native import BLOCKINGS, NativeKernels
from flowtick.nn.kernels.native_int8 import NativeInt8Kernels

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
PLAIN = Int8Kernels(Kernels())
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
SHAPES = pytest.mark.parametrize(("inputs", "outputs"), [(1, 16), (30, 5), (96, 333), (192, 64), (2304, 1100)])


@pytest.fixture(scope="module")
def builds():
    widest = BLOCKINGS.get(torch.backends.cpu.get_cpu_capability(), BLOCKINGS["DEFAULT"]).vector
    floats = [NativeKernels(torch.bfloat16, one) for one in BLOCKINGS.values() if one.vector <= widest]
    sums = list(native_int8.integer_matmuls())
    return [NativeInt8Kernels(one, sums[min(index, len(sums) - 1)]) for index, one in enumerate([floats[0], *floats])]


@pytest.fixture(autouse=True)
def two_threads():
    torch.manual_seed(0)
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def apart(ours, theirs):
    return float((ours.double() - theirs.double()).norm() / theirs.double().norm())


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 30, 7), (70, 2051, 133), (19, 12288, 300)], ids=str)
def test_every_integer_matmul_equals_int64_at_the_extremes_and_at_random(builds, shape):
    rows, inputs, outputs = shape
    left, right = (torch.randint(-127, 128, (count, inputs), dtype=torch.int8) for count in (rows, outputs))
    for matrix in (left, right):
        matrix[::3] = 127
        matrix[1::4] = -127
    expected = (left.long() @ right.long().T).float()
    ones = int8.Quantized(left, torch.ones(rows))
    for build in (PLAIN, *builds):
        assert torch.equal(
            build.matmul(ones, int8.Quantized(right, torch.ones(outputs)), None, None, torch.float32), expected
        )
        assert torch.equal(build.matmul_back(ones, right.T.contiguous().T, 1, None, torch.float32), expected)
    assert torch.equal(int8.integer_matmul(left, right).long(), left.long() @ right.long().T)


def test_a_library_matmul_that_saturates_is_passed_over(monkeypatch):
    if "library" not in native_int8.integer_matmuls():
        pytest.skip("this processor has no VNNI")
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    script = "from flowtick.nn.kernels import native_int8; print(*native_int8.integer_matmuls())"
    assert "library" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()


@pytest.mark.parametrize("group", [1, 4, 16, 64, 256])
def test_the_rotation_is_the_regular_hadamard_matrix(group):
    matrix = torch.ones(1, 1)
    while len(matrix) < group:
        matrix = torch.kron(matrix, 1 - 2 * torch.eye(4))
    assert torch.equal(int8.rotate(torch.eye(3 * group), group), torch.block_diag(matrix, matrix, matrix))
    assert int8.group_size(3 * group) == group


@DTYPES
@SHAPES
def test_every_form_rounds_to_the_same_integers_and_gives_the_same_bits_in_any_batch(builds, inputs, outputs, dtype):
    x = (torch.randn(131, inputs + 5) * torch.logspace(-3, 2, 131)[:, None]).to(dtype)[:, 2:-3]
    x[3] = 0
    weight, bias = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype), torch.randn(outputs).to(dtype)
    rounded = PLAIN.quantize(x), PLAIN.quantize(weight)
    assert rounded[0].integers.min() >= -127 and rounded[0].integers[4].abs().max() == 127
    expected = PLAIN.matmul(*rounded, bias, None, dtype)
    assert apart(expected, F.linear(x.double(), weight.double(), bias.double())) < 0.015
    gradient = PLAIN.input_gradient(expected, rounded[1], None)
    lora = Addend(torch.randn(131, 5).to(dtype), torch.randn(outputs, 5).to(dtype), 0.3)
    adapted = builds[0].matmul(*rounded, bias, lora, dtype)
    assert (
        apart(adapted, expected.double() + 0.3 * lora.hidden.double() @ lora.up.double().T) < 8 * torch.finfo(dtype).eps
    )
    for build in builds:
        assert all(map(torch.equal, build.quantize(x), rounded[0]))
        assert torch.equal(build.matmul(*rounded, bias, None, dtype), expected)
        assert torch.equal(build.input_gradient(expected, rounded[1], None), gradient)
        for rows in (slice(0, 1), slice(7, 14), slice(30, 131)):
            own = lora._replace(hidden=lora.hidden[rows])
            assert torch.equal(build.matmul(build.quantize(x[rows]), rounded[1], bias, own, dtype), adapted[rows])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_number_that_is_not_finite_shows_in_its_row_alone(builds, bad):
    x, weight = torch.randn(3, 512), torch.randn(8, 512)
    x[1, 300] = bad
    for build in (PLAIN, *builds):
        y = build.matmul(build.quantize(x), build.quantize(weight), None, None, torch.float32)
        assert y.isfinite().all(1).tolist() == [True, False, True]


def test_an_outlier_costs_a_third_as_much_or_less_once_it_is_rotated():
    x, weight = torch.randn(64, 1024), torch.randn(64, 1024)
    x[:, 7] *= 100
    errors = []
    for group in (1, 256):
        rounded = (PLAIN.round_rows(matrix, None, group) for matrix in (x, weight))
        errors.append(apart(PLAIN.matmul(*rounded, None, None, torch.float32), x @ weight.T))
    assert errors[1] < errors[0] / 3


@pytest.mark.parametrize(("tokens", "rank"), [(0, 4), (70, 4), (8300, 600)])
def test_the_gradients_are_near_those_in_floats(builds, tokens, rank):
    x, weight, gradient = torch.randn(tokens, 256), torch.randn(40, 256), torch.randn(tokens, 40) * 1e-9
    hidden, down = torch.randn(tokens, rank) * 1e-9, torch.randn(rank, 256)
    for build in (PLAIN, builds[0]):
        of_x = build.input_gradient(gradient, build.quantize(weight), Addend(hidden, down.T, 1.0))
        found = of_x - hidden @ down, build.weight_gradient(gradient, x)
        for ours, expected in zip(found, (gradient @ weight, gradient.T @ x), strict=True):
            assert (ours - expected).norm() <= 0.015 * expected.norm()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_layer_agrees_with_comfy_kitchens(builds, dtype):
    """It rotates by a matmul, so a few numbers round the other way. Either is far closer to ours than to the floats."""
    theirs = pytest.importorskip("comfy_kitchen.backends.eager.quantization", reason="pip install comfy-kitchen")
    x, weight, bias = (
        tensor.to(dtype) for tensor in (torch.randn(77, 3072), torch.randn(512, 3072) / 55, torch.randn(512))
    )
    x[:, 5] *= 30
    integers, scales = theirs.quantize_int8_convrot_weight(weight.float(), 256)
    rounded = builds[0].quantize(weight)
    reversed_groups = integers.unflatten(1, (-1, 256)).flip(2).flatten(1)
    assert (rounded.integers != reversed_groups).float().mean() < 1e-4
    torch.testing.assert_close(rounded.scales, scales.flatten(), rtol=1e-6, atol=0)
    expected = theirs.int8_linear(x.float(), integers, scales, bias.float(), torch.float32, convrot=True)
    found = builds[0].matmul(builds[0].quantize(x), rounded, bias, None, torch.float32)
    assert apart(found, expected) < 2e-4 < 5e-3 < apart(found, F.linear(x.float(), weight.float(), bias.float()))
