"""Another trainer's model, made to give the velocities of the stack that makes its rollouts."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from flowtick import training


def prepare(model: nn.Module, dtype: torch.dtype, quantization: str | None) -> None:
    training.prepare(model, dtype, quantization)
    model.register_forward_hook(_in_fp32)


def _in_fp32(model: nn.Module, inputs: Any, output: Any) -> Any:
    """These trainers apply guidance in the dtype of the model's output, and the denoiser applies it in fp32."""
    return tree_map_only(Tensor, Tensor.float, output)
