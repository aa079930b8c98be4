"""The C kernels against torch in double precision, whichever of them this processor would choose."""

import shutil

import pytest
import torch
import torch.nn.functional as F

from denoise_svc.layers.linear import Linear
from denoise_svc.pipelines.qwen_image.kernels import NativeKernels, PanelLinear

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture(scope="module")
def native():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield NativeKernels()
    torch.set_num_threads(threads)


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 16), (30, 48), (515, 64), (2048, 512)])
def test_a_product_is_right_and_gives_a_row_the_same_bits_in_any_batch(native, inputs, outputs):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(131, inputs), torch.randn(outputs, inputs) / inputs**0.5, torch.randn(outputs)
    for layer in (PanelLinear(weight, bias, native._library.linear), Linear(weight, bias)):
        whole = layer(x)
        torch.testing.assert_close(
            whole, F.linear(x.double(), weight.double(), bias.double()).float(), atol=2e-5, rtol=0
        )
        assert torch.equal(layer.dense(), weight)
        for rows in (*range(1, 14), 100):
            assert torch.equal(layer(x[rows : 2 * rows]), whole[rows : 2 * rows])


def test_gelu_is_right_over_the_whole_range_and_keeps_nan(native):
    x = torch.cat([torch.linspace(-12, 12, 100001), torch.tensor([-1e30, -1e4, 1e4, 1e30, torch.nan])])
    native.gelu(whole := x.clone(), [len(x)])
    expected = F.gelu(x.double(), approximate="tanh").float()
    torch.testing.assert_close(whole, expected, atol=2e-7, rtol=5e-7, equal_nan=True)
    for start in range(50000, 50020):
        native.gelu(part := x[start : start + 21].clone(), [21])
        assert torch.equal(part, whole[start : start + 21])
