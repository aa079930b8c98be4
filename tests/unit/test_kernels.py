"""The C kernels against torch in double precision, at each width of vector that this processor has."""

import shutil

import pytest
import torch
import torch.nn.functional as F

from flowtick.nn.kernels import Kernels, Spans
from flowtick.nn.kernels.native import BLOCKINGS, NativeKernels
from flowtick.nn.kernels.plain import ACTIVATIONS
from flowtick.nn.kernels.probe import widened

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
CPU = torch.device("cpu")
PLAIN = Kernels()
SHAPES = pytest.mark.parametrize(("inputs", "outputs"), [(1, 16), (30, 5), (64, 333), (515, 64), (2048, 512)])


@pytest.fixture(scope="module")
def builds():
    widest = BLOCKINGS.get(torch.backends.cpu.get_cpu_capability(), BLOCKINGS["DEFAULT"]).vector
    return [NativeKernels(torch.bfloat16, blocking) for blocking in BLOCKINGS.values() if blocking.vector <= widest]


@pytest.fixture
def native(builds):
    torch.manual_seed(0)
    torch.set_num_threads(2)
    yield builds[0]
    torch.set_num_threads(1)


def random_layer(inputs, outputs, rows=131):
    return torch.randn(rows, inputs), torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs)


def doubled(*tensors):
    return [tensor.double() if tensor is not None and tensor.is_floating_point() else tensor for tensor in tensors]


@SHAPES
def test_a_matmul_is_right_and_gives_a_row_the_same_bits_in_any_batch(native, inputs, outputs):
    x, weight, bias = random_layer(inputs, outputs, rows=1600)
    whole = native.matmul(x, weight, bias)
    torch.testing.assert_close(whole, F.linear(*doubled(x, weight, bias)).float(), atol=2e-5, rtol=0)
    for rows in (*range(1, 14), 100):
        assert torch.equal(native.matmul(x[rows : 2 * rows], weight, bias), whole[rows : 2 * rows])


@SHAPES
def test_at_any_vector_width_and_in_either_layout_an_output_is_one_chain_of_multiply_adds(builds, inputs, outputs):
    x, weight, _ = random_layer(inputs, outputs, rows=11)
    chain = start = torch.randn(len(x), outputs)
    for column, weights in zip((x * 0.3).double().T, weight.double().T, strict=True):
        chain = (chain + torch.outer(column, weights)).float()
    amid_nan = F.pad(x, (3, 5), value=torch.nan)[:, 3:-5]
    for native in builds:
        for laid_out in (weight, weight.T.contiguous().T):
            y = F.pad(start, (0, 0, 1, 1), value=7)
            native.matmul(amid_nan, laid_out, scale=0.3, into=y[1:-1])
            assert torch.equal(y, F.pad(chain, (0, 0, 1, 1), value=7))


@SHAPES
def test_bf16_is_one_chain_in_fp32_with_each_pair_swapped_whether_or_not_an_instruction_sums_pairs(
    builds, inputs, outputs
):
    x, weight, bias = (tensor.bfloat16() for tensor in random_layer(inputs, outputs, rows=11))
    swapped = torch.arange(inputs + inputs % 2) ^ 1
    wide = [F.pad(tensor, (0, inputs % 2))[:, swapped].float() for tensor in (x * 0.3, weight)]
    expected = builds[0].matmul(*wide, bias.float())
    amid_nan = F.pad(x, (3, 5), value=torch.nan)[:, 3:-5]
    for native in builds:
        for laid_out in (weight, weight.T.contiguous().T):
            assert torch.equal(native.matmul(amid_nan, laid_out, bias, 0.3), expected.bfloat16())
            assert torch.equal(native.matmul(x, laid_out, scale=0.3, into=bias.float().repeat(11, 1)), expected)


def test_a_matmul_refuses_what_it_would_misread(native):
    assert native.matmul(torch.ones(0, 8), torch.ones(4, 8)).shape == (0, 4)
    with pytest.raises(ValueError, match=r"takes \[4, 5\]"):
        native.matmul(torch.ones(2, 5), torch.ones(4, 8))


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_an_activation_is_right_over_the_whole_range_and_keeps_nan(native, kind):
    x = torch.cat([torch.linspace(-12, 12, 100001), torch.tensor([-1e4, 1e4, 1e30, torch.nan])])[None]
    whole = native.activate(x, None, kind=kind)
    torch.testing.assert_close(whole, ACTIVATIONS[kind](x.double()).float(), atol=2e-7, rtol=5e-7, equal_nan=True)
    for start in range(50000, 50020):
        part = x[:, start : start + 21]
        assert torch.equal(native.activate(part, part, kind=kind), whole[:, start : start + 21] * part)


@pytest.mark.parametrize("width", [6, 50, 3072])
def test_the_row_wise_kernels_and_their_gradients_equal_the_plain_ones(native, width):
    x, update = torch.randn(2, 9, width) + 1
    gate, scale, shift = torch.randn(3, 3 * width).chunk(3, 1)
    rows, heads = torch.randint(3, (9,)), x.view(9, -1, 2 if width < 64 else 128)
    rope = torch.randn(9, heads.shape[2] // 2, 2)
    for name, tensors, options in (
        ("norm", (x, scale, shift, rows), {"centred": True, "offset": 1.0, "epsilon": 1e-6}),
        ("norm", (x, scale[0], None, None), {"centred": False, "offset": 0.0, "epsilon": 1e-2}),
        ("add_gated", (x, update, gate, rows), {}),
        ("activate", (x, update), {"kind": "silu"}),
        ("activate", (x, None), {"kind": "gelu_tanh"}),
        ("rotate", (heads, torch.randn(heads.shape[2]), rope), {"epsilon": 1e-3}),
        ("rotate", (heads, None, rope), {"epsilon": 0.0}),
    ):
        torch.testing.assert_close(
            getattr(native, name)(*tensors, **options), getattr(PLAIN, name)(*tensors, **options)
        )
        gradient = torch.randn_like(tensors[0])
        wanted = [index == 0 or tensor is update for index, tensor in enumerate(tensors)]
        found, expected = (side.backward(name, gradient, tensors, wanted, options) for side in (native, PLAIN))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
        halves = [one.bfloat16() if one is not None and one.is_floating_point() else one for one in tensors]
        in_fp32 = getattr(native, name)(*map(widened, halves), **options)
        assert torch.equal(getattr(native, name)(*halves, **options), in_fp32.bfloat16())


@pytest.mark.parametrize("causal", [False, True])
def test_attention_is_right_and_a_head_of_a_sequence_has_the_same_bits_alone_on_one_thread(native, builds, causal):
    queries, keys = Spans.of([1, 200, 37], CPU), Spans.of([5, 600, 37], CPU)
    query, (key, value) = 3 * torch.randn(238, 3, 10), torch.randn(2, 642, 3, 10)
    found = native.attention(query, key, value, queries=queries, keys=keys, causal=causal)
    expected = PLAIN.attention(*doubled(query, key, value), queries=queries, keys=keys, causal=causal)
    torch.testing.assert_close(found, expected.float())
    torch.set_num_threads(1)
    alone = {"queries": Spans.of([200], CPU), "keys": Spans.of([600], CPU), "causal": causal}
    for build in builds:
        own = build.attention(query[1:201, 1:2], key[5:605, 1:2], value[5:605, 1:2], **alone)
        assert torch.equal(own, found[1:201, 1:2])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_and_its_gradients_are_torchs_in_double_precision(builds, causal, dtype, tolerance):
    options = {"queries": Spans.of([1, 400, 37], CPU), "keys": Spans.of([5, 601, 37], CPU), "causal": causal}
    (query, gradient), (key, value) = torch.randn(2, 438, 3, 10).to(dtype), torch.randn(2, 643, 3, 10).to(dtype)

    def results(kernels, gradient, *inputs):
        return kernels.attention(*inputs, **options), *kernels.backward(
            "attention", gradient, inputs, [True] * 3, options
        )

    expected = results(PLAIN, *doubled(gradient, query, key, value))
    for build in builds:
        for ours, theirs in zip(results(build, gradient, query, key, value), expected, strict=True):
            assert ours.dtype == dtype and (ours - theirs).norm() < tolerance * theirs.norm()
