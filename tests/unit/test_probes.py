"""The checks that guard a GPU's kernels, run on the CPU against stand-ins with the faults that libraries have."""

import os
import subprocess
import sys

import pytest
import torch

import flowtick
from flowtick.nn import kernels
from flowtick.nn.kernels import Kernels, Spans, attention, gpu, probe
from flowtick.nn.kernels.plain import attend_alone
from tests.support.checks import refused

CPU = torch.device("cpu")
HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(scope="module")
def native():
    return kernels.choose(CPU, torch.float32)


class Library(gpu.GpuKernels):
    """Sums in fp32 and rounds once, as cuBLAS does. The rows that `splits` picks are summed in two parts."""

    batch_invariant = True

    def __init__(self, native, splits):
        super().__init__(CPU, attention.Attention(), exact=True)
        self.native, self.splits = native, splits

    settings = Kernels.settings

    def library_matmul(self, x, weight, bias, scale, into):
        wide, weight, cut = x.float(), weight.float(), x.shape[1] // 3
        y = self.native.matmul(wide, weight)
        rows = self.splits(len(x))
        y[rows] = self.native.matmul(wide[rows, :cut], weight[:, :cut])
        y[rows] += self.native.matmul(wide[rows, cut:], weight[:, cut:])
        y = (scale * y + sum(one for one in (bias, into) if one is not None)).to(x.dtype)
        return y if into is None else into.copy_(y)


ALL, NONE = slice(None), slice(0)
SPLITS = {
    "never": (lambda rows: NONE, []),
    "with few rows": (lambda rows: ALL if rows < 8 else NONE, ["calls of 512 rows"]),
    "in a band of sizes": (lambda rows: ALL if 600 < rows < 900 else NONE, ["calls of 512 rows"]),
    "in a whole tick": (lambda rows: ALL if rows > 30000 else NONE, ["calls of at most 24000 rows"]),
    "in the last tile of the largest tick": (
        lambda rows: slice(-16, None) if rows > 60000 else NONE,
        ["calls of at most 48000 rows"],
    ),
    "beyond any tick": (lambda rows: ALL if rows > 65536 else NONE, []),
}


@HALVES
@pytest.mark.parametrize("when", SPLITS)
def test_split_k_is_found_out_with_a_warning_and_then_changes_no_row(native, caplog, when, dtype):
    splits, remedies = SPLITS[when]
    library = Library(native, splits)
    torch.manual_seed(0)
    half, weight = torch.randn(66000, 32, dtype=dtype), torch.randn(4, 32, dtype=dtype)
    x, weight = torch.cat([half, half], 1), torch.cat([weight, -weight], 1)
    expected = native.matmul(x.float(), weight.float()).to(dtype)
    assert expected.any()
    for rows in (1, 700, 32768, 65536, 66000):
        assert torch.equal(library.matmul(x[:rows], weight), expected[:rows])
    said = [f"cuBLAS varies with the batch for weights of 4×64: using {remedy}" for remedy in remedies]
    assert list(library.fallbacks) == said and library.batch_invariant
    assert [(record.levelname, record.message) for record in caplog.records] == [("WARNING", text) for text in said]


def test_a_matmul_whose_rows_depend_on_their_place_in_any_call_gets_a_call_for_each_sample(native):
    library = Library(native, lambda rows: slice(-16, None))
    library.prepare_matmul(4, 64, torch.bfloat16)
    assert not library.batch_invariant and library.fallbacks[-1].endswith("a call for each sample")


def flash(native, switches):
    """When `switches` says so, it takes each sequence's keys in another order, as another kernel's tiles would."""

    def varlen(query, key, value, query_offsets, key_offsets, longest_query, longest_key):
        queries, keys = (Spans(offsets.diff().tolist(), offsets) for offsets in (query_offsets, key_offsets))
        if switches(query, longest_query, longest_key):
            key, value = (torch.cat([one.roll(7, 0) for one in tensor.split(keys.lengths)]) for tensor in (key, value))
        return native.attention(query, key, value, queries=queries, keys=keys)

    return attention.FlashAttention("stand-in", varlen)


SWITCHES = {
    "by the longest query": lambda query, longest_query, longest_key: longest_query > 128,
    "by the longest key": lambda query, longest_query, longest_key: longest_key > 2048,
    "when there are few queries": lambda query, longest_query, longest_key: len(query) < 16,
    "in a whole tick": lambda query, longest_query, longest_key: len(query) > 32000,
}


@pytest.mark.parametrize("when", SWITCHES)
def test_attention_that_switches_kernels_is_right_and_yet_found_out(native, when):
    switching = flash(native, SWITCHES[when])
    probe.check_attention(switching, CPU, torch.bfloat16, 2)
    assert not probe.attention_is_invariant(switching, CPU, torch.bfloat16, 2)


def test_attention_that_never_switches_passes(native):
    assert probe.attention_is_invariant(flash(native, lambda *_: False), CPU, torch.bfloat16, 2)


@pytest.mark.parametrize("splits", [False, True])
def test_attention_that_splits_long_keys_when_it_has_few_heads_is_found_out(native, splits):
    chosen = flash(native, lambda query, _, longest_key: splits and query.shape[1] < 2 and longest_key > 1024)
    library = gpu.GpuKernels(CPU, chosen, exact=False)
    assert probe.heads_are_independent(library, CPU, torch.bfloat16, heads=2, head_dim=2, own_heads=1) != splits


def test_a_trainers_autocast_changes_no_check_and_no_digest():
    expected = probe.digest(Kernels(), CPU, torch.float32, 16, [(8, 8)])
    with torch.autocast("cpu", torch.bfloat16):
        assert probe.digest(Kernels(), CPU, torch.float32, 16, [(8, 8)]) == expected
        probe.check_attention(attention.Attention(), CPU, torch.float32, 2)


def test_flash2_calls_torchs_flash_operator_at_any_length_and_has_gradients():
    """On the meta device, where torch checks the arguments and runs the operator's own backward formula."""
    for length in (5, 500):
        query, key, value = (torch.empty(length, 2, 8, device="meta", requires_grad=True) for _ in range(3))
        spans = Spans.of([length], query.device)
        attended = attention.make("flash2")(query, key, value, spans, spans)
        assert attended.grad_fn.name() == "FlashAttentionBackward0" and attended.shape == query.shape


@pytest.mark.slow
def test_importing_the_trainer_kit_is_enough_for_cudnn_to_plan_as_the_denoisers_does():
    environment = {name: value for name, value in os.environ.items() if name != attention.ROUNDED_PLANS}
    program = "import os, flowtick.training; print(os.environ['TORCH_CUDNN_SDPA_AVOID_RECOMPILE'])"
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "1\n"


def test_attention_that_lets_sequences_see_each_other_fails_its_check():
    leaky = attention.FlashAttention("leaky", lambda query, key, value, *_: attend_alone(query, key, value))
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        probe.check_attention(attention.Attention(), CPU, dtype, 2)
        with pytest.raises(flowtick.Error, match=r"leaky is .* away .*--attention"):
            probe.check_attention(leaky, CPU, dtype, 2)


def test_kernels_whose_last_bit_depends_on_the_batch_are_found_out_and_have_another_digest(native):
    class Crowded(type(native)):
        def norm(self, x, *tables, **options):
            return super().norm(x, *tables, **options) * (1 + 2**-23 * (len(x) > 300))

    assert probe.rows_are_independent(native, CPU, torch.float32, 16)
    assert not probe.rows_are_independent(Crowded(), CPU, torch.float32, 16)
    digests = [probe.digest(one, CPU, torch.float32, 16, [(8, 8)]) for one in (native, native, Crowded(), Kernels())]
    assert len(set(digests)) == 3


def test_an_attention_kernel_that_the_device_lacks_is_refused():
    with refused("attention", "cudnn needs a GPU"):
        kernels.choose(CPU, torch.float32, attention_name="cudnn")
