"""`python -m flowtick.checkpoint.unscale FILE OUT` writes a file of scaled fp8 weights as plain bf16.

ComfyUI's "fp8_scaled" files hold a scale beside each weight, and diffusers' `from_single_file` drops those scales.
"""

import argparse
import sys
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from flowtick.checkpoint import accounting
from flowtick.errors import Error, invalid, quote

_SCALES = (".scale_weight", ".weight_scale")
# They mark the format, or scale a layer's inputs for an fp8 matmul. Plain weights need neither.
_UNNEEDED = ("scaled_fp8", ".comfy_quant", ".scale_input", ".input_scale")
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def unscale(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    plain = {name: tensor for name, tensor in tensors.items() if not name.endswith((*_SCALES, *_UNNEEDED))}
    other = accounting.quantised(plain)
    if other:
        raise invalid("file", f"holds {quote(other)}, which is not of scaled fp8; {accounting.PLAIN_WEIGHTS}")
    for name, scale in tensors.items():
        if name.endswith(_SCALES):
            weight = name.rpartition(".")[0] + ".weight"
            plain[weight] = _scaled(weight, plain.get(weight), scale)
    return {name: tensor.bfloat16() if tensor.dtype in _FLOAT8 else tensor for name, tensor in plain.items()}


def _scaled(name: str, weight: torch.Tensor | None, scale: torch.Tensor) -> torch.Tensor:
    if weight is None or weight.dtype not in _FLOAT8 or not scale.is_floating_point():
        raise invalid("file", f"has a scale for {quote(name)}, which is not in fp8; {accounting.PLAIN_WEIGHTS}")
    if scale.numel() not in (1, len(weight)) or (scale.numel() > 1 and len(scale) != len(weight)):
        raise invalid("file", f"scales {quote(name)} in blocks; {accounting.PLAIN_WEIGHTS}")
    for_each_row = scale.float().reshape(-1, *[1] * (weight.ndim - 1))
    return (weight.float() * for_each_row).bfloat16()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m flowtick.checkpoint.unscale", description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("out", type=Path, metavar="OUT")
    flags = parser.parse_args()
    if flags.out.exists():
        sys.exit(f"out: {quote(str(flags.out))} exists; give a new name")
    try:
        save_file(unscale(load_file(flags.file)), flags.out)
    except (Error, OSError, SafetensorError) as error:
        sys.exit(str(error))
