"""Each Triton kernel, whose first result is compared with the plain one's. On a CPU it needs TRITON_INTERPRET=1."""

import tempfile
from pathlib import Path

import torch

from flowtick import training
from flowtick.nn.binding import BoundModel
from flowtick.nn.kernels import attention, choose
from flowtick.nn.kernels.int8 import Addend, Quantized
from flowtick.nn.kernels.triton_int8 import TILINGS, FusedKernels
from flowtick.nn.kernels.triton_launch import TritonKernels
from flowtick.nn.ops import Ops
from flowtick.nn.structure import Structure
from tests.support.families import FAMILIES, Served

# Heads, and their size.
SIZES = [(24, 128), (3, 10), (1, 6), (1, 96), (7, 142)]
# Inputs and outputs, with groups of 256, 16 and 1.
INT8_SIZES = [(2304, 10), (96, 7), (30, 5)]


def call_each(kernels, device, dtype, heads, head_dim, tokens=5, timesteps=3):
    def random(*shape, dtype=dtype):
        return torch.randn(shape, device=device, dtype=dtype)

    def both_ways(name, *inputs, **options):
        gradient = torch.randn_like(getattr(kernels, name)(*inputs, **options))
        options.pop("out", None)
        kernels.backward(name, gradient, inputs, [True] + [False] * (len(inputs) - 1), options)

    width = heads * head_dim
    x, rows = random(tokens, width) + 1, torch.randint(timesteps, (tokens,), device=device)
    for table_dtype in {dtype, torch.float32}:
        gate, scale, shift = random(timesteps, 3 * width, dtype=table_dtype).chunk(3, 1)
        both_ways("norm", x, scale, shift, rows, centred=True, offset=1.0, epsilon=1e-6)
        both_ways("add_gated", x, random(tokens, width), gate, rows)
    both_ways("norm", x, random(width), None, None, centred=False, offset=0.0, epsilon=1e-6)
    both_ways("activate", random(tokens, 4 * width), None, kind="gelu_tanh")
    both_ways("activate", *random(tokens, 2 * width).chunk(2, 1), kind="silu")
    columns = random(tokens, 3 * width)[:, :width].unflatten(1, (heads, -1))
    rope = random(tokens, head_dim // 2, 2, dtype=torch.float32)
    both_ways("rotate", columns, random(head_dim), rope, epsilon=1e-6)
    slots = torch.randperm(tokens + 2, device=device)[2:]
    both_ways("rotate", columns, None, None, epsilon=0.0, out=random(tokens + 2, heads, head_dim), slots=slots)


def check_int8(kernels, device, dtype, inputs, outputs, tokens=5):
    """To the bit against the CPU's kernels. Only a LoRA's floats are summed in another order."""
    host = choose(torch.device("cpu"), dtype, quantization="int8").int8
    int8 = kernels.int8

    def random(*shape):
        return torch.randn(shape, device=device, dtype=dtype)

    def moved(tensors):
        return type(tensors)(*(one.cpu() if isinstance(one, torch.Tensor) else one for one in tensors))

    rows = torch.randint(3, (tokens,), device=device)
    table = random(3, 2 * inputs).chunk(2, 1)
    made = [
        kernels.norm(random(tokens, inputs), *table, rows, centred=True, offset=1.0, epsilon=1e-6),
        kernels.activate(*random(tokens, 2 * inputs).chunk(2, 1), kind="silu"),
        kernels.activate(random(tokens, inputs), None, kind="gelu_tanh"),
    ]
    assert all("quantized" in vars(x) for x in made)
    for x in (*made, random(tokens, 2 * inputs)[:, inputs:]):
        rounded = int8.quantize_input(x)
        assert all(map(torch.equal, moved(rounded), host.quantize(x.cpu())))
    weight, bias = int8.quantize(random(outputs, inputs)), random(outputs)
    expected = host.matmul(moved(rounded), moved(weight), bias.cpu(), None, dtype)
    assert torch.equal(int8.matmul(rounded, weight, bias, None, dtype).cpu(), expected)
    gradient = random(tokens, outputs)
    lora = Addend(random(tokens, 40), random(outputs, 40), 0.3)
    back = Addend(random(tokens, 40), random(40, inputs).T, 1.0)
    for ours, theirs in (
        (
            int8.matmul(rounded, weight, None, lora, dtype),
            host.matmul(moved(rounded), moved(weight), None, moved(lora), dtype),
        ),
        (int8.input_gradient(gradient, weight, back), host.input_gradient(gradient.cpu(), moved(weight), moved(back))),
    ):
        assert (ours.cpu() - theirs).float().norm() < 4 * torch.finfo(dtype).eps * theirs.float().norm()
    assert torch.equal(
        int8.weight_gradient(gradient, x[:, :9]).cpu(), host.weight_gradient(gradient.cpu(), x[:, :9].cpu())
    )


def check_tilings(kernels, device, dtype):
    """On several bands of tiles, whose last ones are cut short."""
    host = choose(torch.device("cpu"), dtype, quantization="int8").int8
    x, weight = (host.quantize(torch.randn(rows, 144)) for rows in (1100, 300))
    expected = host.matmul(x, weight, None, None, dtype)
    x, weight = (Quantized(*(tensor.to(device) for tensor in one)) for one in (x, weight))
    for tiling in TILINGS[:3]:  # those that any GPU has room for
        assert torch.equal(kernels.int8.launch_matmul(tiling, x, *weight, None, None, dtype).cpu(), expected)


def check_gradients(kernels, name):
    """Through a whole model, where the kernels' inputs are views and their results are scattered."""
    with tempfile.TemporaryDirectory() as folder:
        served = Served(FAMILIES[name], Path(folder) / "model")
        policy = served.policy()
        batch = training.collate(served.local.rollout(**served.guided, num_inference_steps=2, seed=0))
    for key, weight in policy.named_parameters():
        weight.requires_grad_(weight.requires_grad and ".attn." in key)
    weights = [weight for weight in policy.parameters() if weight.requires_grad]

    def gradient():
        log_probs = training.log_prob(policy, batch, exact=False)  # which calls the model's forward, whatever it is
        return torch.cat([one.flatten() for one in torch.autograd.grad(log_probs, weights, materialize_grads=True)])

    stock = gradient()
    model = policy.get_base_model()
    ops = Ops(kernels, torch.device("cpu"), torch.float32)
    assert (
        BoundModel(model, Structure.of(model, batch.family.architecture), ops).calling(gradient) - stock
    ).norm() < 1e-4 * stock.norm()
    assert {"norm's gradient", "rotate's gradient"} <= {build[0] for build in kernels._checked}


if __name__ == "__main__":
    # In fp32, since the interpreter rounds to bf16 in another way than a GPU does.
    interpreted = TritonKernels(torch.device("cpu"), attention.Attention(), True)
    for size in SIZES:
        call_each(interpreted, "cpu", torch.float32, *size)
    fused = FusedKernels(torch.device("cpu"), attention.Attention(), True)
    for size in INT8_SIZES:
        check_int8(fused, "cpu", torch.float32, *size)
    check_tilings(fused, "cpu", torch.float32)
    for name in ("flux2 klein base", "qwen_image"):
        check_gradients(TritonKernels(torch.device("cpu"), attention.Attention(), False), name)
    print(*{name for name, *_ in interpreted._checked}, sep="\n")
