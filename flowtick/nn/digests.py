"""Digests of weights as a denoiser holds them, by which a trainer tells whether the stack has its model."""

import torch
import xxhash
from torch import Tensor

from flowtick.checkpoint import bytes_of


def of(dtype: torch.dtype, *tensors: Tensor) -> str:
    """Of their numbers in the served dtype, whatever their shapes."""
    hashed = xxhash.xxh3_64()
    for tensor in tensors:
        served = tensor.detach().to("cpu", dtype if tensor.is_floating_point() else tensor.dtype)
        hashed.update(bytes_of(served.contiguous()))
    return hashed.hexdigest()


def of_model(dtype: torch.dtype, model: torch.nn.Module) -> dict[str, str]:
    return {name: of(dtype, tensor) for name, tensor in model.state_dict().items()}
