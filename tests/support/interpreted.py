"""Each Triton kernel, whose first result is compared with the plain one's. On a CPU it needs TRITON_INTERPRET=1."""

import tempfile
from pathlib import Path

import torch

from flowtick import training
from flowtick.nn.binding import BoundModel
from flowtick.nn.kernels import attention
from flowtick.nn.kernels.triton_launch import TritonKernels
from flowtick.nn.ops import Ops
from flowtick.nn.structure import Structure
from tests.support.families import FAMILIES, Served

# Heads, and their size.
SIZES = [(24, 128), (3, 10), (1, 6), (1, 96), (7, 142)]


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
    for name in ("flux2 klein base", "qwen_image"):
        check_gradients(TritonKernels(torch.device("cpu"), attention.Attention(), False), name)
    print(*{name for name, *_ in interpreted._checked}, sep="\n")
