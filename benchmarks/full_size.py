"""One guided step of a full-size Qwen-Image with random weights, in bf16: ours against stock diffusers.

Two copies of the weights do not fit on one card, so the sides are not interleaved: ours takes over stock's tensors.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace

import torch
from diffusers import QwenImageTransformer2DModel

from benchmarks.measure import transformer_flops
from denoise_svc.layers import kernels
from denoise_svc.pipelines.qwen_image.layers import Layers
from denoise_svc.pipelines.qwen_image.modulation import Modulation
from denoise_svc.pipelines.qwen_image.transformer import Input, Transformer
from flowtick.device import Placement
from flowtick.options import ModelOptions
from tools import random_model, reference

FULL_SIZE = {"layers": 60, "heads": 24, "head_dim": 128, "text_width": 3584}
# The side in pixels, and the group's size.
WORKLOADS = ((1024, 1), (512, 16))
_TEXT_TOKENS = (64, 6)
_TIMESTEP = torch.tensor(750.0)


def timed(step: Callable[[], torch.Tensor], placement: Placement, rounds: int) -> tuple[list[float], torch.Tensor]:
    seconds = []
    for _ in range(2 + rounds):
        began = time.perf_counter()
        velocity = step()
        placement.wait()
        seconds.append(time.perf_counter() - began)
    return seconds[2:], velocity


def run(options: ModelOptions, shape: dict[str, int], workloads: tuple[tuple[int, int], ...], rounds: int) -> list[str]:
    placement, config = Placement.choose(options), random_model.transformer_config(**shape)
    with torch.device("meta"):
        stock = QwenImageTransformer2DModel(**config).to(placement.dtype)
    stock.to_empty(device=placement.device)
    stock.pos_embed = type(stock.pos_embed)(10000, list(config["axes_dims_rope"]), scale_rope=True)
    for name, weight in stock.named_parameters():
        weight.normal_(float(weight.ndim == 1 and name.endswith("weight")), 0.5 / weight.shape[-1] ** 0.5)
    texts = [torch.randn(length, shape["text_width"]).to(placement.dtype) for length in _TEXT_TOKENS]
    latents = {side: torch.randn(count, (side // 16) ** 2, 64, device=placement.device) for side, count in workloads}
    holder, theirs = SimpleNamespace(transformer=stock), {}
    for side, x in latents.items():

        def stock_step(x: torch.Tensor = x, side: int = side) -> torch.Tensor:
            branches = [reference.velocity(holder, x, _TIMESTEP, text[None].to(x.device), side, side) for text in texts]
            return torch.cat(branches)

        theirs[side] = timed(stock_step, placement, rounds)

    chosen = kernels.choose(placement, eager=False)
    weights, layers = stock.state_dict(), Layers(config, placement, chosen)
    stock.to("meta")
    layers.fill(weights.pop)
    model, modulation = Transformer(layers), Modulation(layers)
    vector, lines = modulation.get([float((_TIMESTEP / 1000).to(placement.dtype))], 0, None), []
    for side, x in latents.items():
        prompts = [model.prompt(text, (side // 16, side // 16), None) for text in texts]
        inputs = [Input(sample, prompt, vector) for prompt in prompts for sample in x]

        def step(inputs: list[Input] = inputs) -> torch.Tensor:
            return torch.stack(list(model.velocity(inputs, None)))

        (seconds, velocity), (stock_seconds, expected) = timed(step, placement, rounds), theirs[side]
        if not (error := float((velocity - expected).norm() / expected.norm())) < 0.05:
            raise AssertionError(f"the velocities differ by {error:.1%}")
        ours, baseline = statistics.median(seconds), statistics.median(stock_seconds)
        flops = len(x) * sum(transformer_flops(config, x.shape[1], length) for length in _TEXT_TOKENS)
        lines.append(
            f"{len(x)} of {side}², {model.kernels.name} kernels: {ours * 1e3:.0f} ms ({min(seconds) * 1e3:.0f}–"
            f"{max(seconds) * 1e3:.0f}), {baseline / ours:.2f}× stock, {flops / ours / 1e12:.0f} TFLOP/s, "
            f"{error:.1e} from stock, peak {placement.peak_megabytes():.0f} MiB"
        )
    return lines


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a CUDA card of 80 GB; `make bench` runs on a CPU")
    print(torch.cuda.get_device_name(), *run(ModelOptions(), FULL_SIZE, WORKLOADS, flags.rounds), sep="\n")
