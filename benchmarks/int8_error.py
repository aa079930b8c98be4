"""How far int8 is from fp32 on trained weights, beside bf16: `python -m benchmarks.int8_error`.

SigLIP's vision tower has outliers that random models lack. The demo model has trained modulation layers.
"""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import peft
import torch
import transformers
from PIL import Image
from torch import Tensor

from flowtick.checkpoint import DEMO
from flowtick.models.base import as_pixels
from flowtick.nn import quantized

_PICTURES = Path(__file__).parents[1] / "docs/images"
Run = Callable[[Any, torch.dtype], Tensor]


def siglip(output: str) -> tuple[Any, Run]:
    model = transformers.SiglipVisionModel.from_pretrained("google/siglip-base-patch16-224")
    files = ("demo.png", "playground.png", "train_after.png", "train_reward.png")
    pixels = torch.stack([as_pixels(Image.open(_PICTURES / name).convert("RGB").resize((224, 224))) for name in files])
    return model, lambda own, dtype: own(pixel_values=pixels.to(dtype))[output]


def demo() -> tuple[Any, Run]:
    """At each step of a real generation."""
    pipeline = diffusers.DiffusionPipeline.from_pretrained(DEMO)
    pipeline.set_progress_bar_config(disable=True)
    calls: list[dict[str, Any]] = []
    with pipeline.transformer.register_forward_pre_hook(lambda _, __, named: calls.append(named), with_kwargs=True):
        pipeline(
            "a red circle on the left",
            height=64,
            width=64,
            num_inference_steps=10,
            true_cfg_scale=1.0,
            generator=torch.Generator().manual_seed(0),
        )

    def run(model: Any, dtype: torch.dtype) -> Tensor:
        names = ("hidden_states", "encoder_hidden_states")
        return torch.cat([model(**call | {name: call[name].to(dtype) for name in names})[0] for call in calls])

    return pipeline.transformer, run


def measure(model: Any, run: Run, dtype: torch.dtype, in_int8: Callable[[str], bool]) -> tuple[Tensor, Tensor]:
    """The output, and a new LoRA's gradient for a random direction of it."""
    model = copy.deepcopy(model).to(dtype).requires_grad_(False)
    layers = quantized.int8_layers(model)
    names = [name for name, layer in model.named_modules() if layer in layers]
    for name in filter(in_int8, names):
        quantized.drop_floats(model.get_submodule(name), dtype)
    torch.manual_seed(0)
    policy = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=names))
    output = run(policy, dtype).float()
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    weights = [weight for name, weight in policy.named_parameters() if "lora_B" in name]
    gradients = torch.autograd.grad(output, weights, direction, materialize_grads=True)
    return output.detach(), torch.cat([gradient.flatten().double() for gradient in gradients])


if __name__ == "__main__":
    ways: dict[str, tuple[torch.dtype, Callable[[str], bool]]] = {
        "bf16": (torch.bfloat16, lambda name: False),
        "int8 in fp32": (torch.float32, lambda name: True),
        "int8 in bf16": (torch.bfloat16, lambda name: True),
        "int8 in fp32, but for modulation": (torch.float32, lambda name: "_mod." not in name),
    }
    print("| Model | Arithmetic | The output's error | The cosine of a LoRA's gradient |\n|---|---|---|---|")
    models = {"demo": demo(), "SigLIP, pooled": siglip("pooler_output"), "SigLIP, tokens": siglip("last_hidden_state")}
    for name, made in models.items():
        truth, true_gradient = measure(*made, torch.float32, lambda name: False)
        for way, how in list(ways.items())[: None if name == "demo" else -1]:
            found, gradient = measure(*made, *how)
            error = (found - truth).norm() / truth.norm()
            print(f"| {name} | {way} | {error:.2%} | {torch.cosine_similarity(gradient, true_gradient, 0):.4f} |")
