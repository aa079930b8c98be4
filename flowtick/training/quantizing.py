"""Keeping a trainer's frozen weights in int8 alone, as a stack with --quantization int8 does."""

from typing import TypeVar

import torch

from flowtick import wrapping
from flowtick.errors import invalid
from flowtick.nn import quantized
from flowtick.training import matching, wrappers
from flowtick.training.wrappers import Wrapped

M = TypeVar("M")


def quantize(model: M, dtype: torch.dtype | str | None = None) -> M:
    """Drop the frozen float weights of the model's blocks, in place, and return the model.

    The kit follows int8 rollouts without this. It saves memory, and the time of rounding each weight at every pass.
    Call it once the model is frozen or has its LoRA, and before `fully_shard` or DDP.
    `dtype` is the one that the stack serves: by default, that of the weights.
    """
    served = matching.served_dtype(dtype)
    for wrapped in wrappers.transformers(model):
        for layer in _frozen_layers(wrapped):
            quantized.drop_floats(layer, served or layer.weight.dtype)
    return model


def _frozen_layers(wrapped: Wrapped) -> list[torch.nn.Linear]:
    if wrapped.sharded or isinstance(wrapped.outer, torch.nn.parallel.DistributedDataParallel):
        raise invalid("model", "is already under FSDP or DDP; call training.quantize before that")
    matching.require_floats(wrapped, "leave out training.quantize")
    # peft's trained copies of a module are frozen while their adapter is not the active one.
    copies: set[torch.nn.Module] = set()
    for module in wrapped.model.modules():
        if wrapping.holds_copies(module):
            copies.update(module.get_submodule("modules_to_save").modules())
        if wrapping.is_peft_layer(module) and module.merged:
            raise invalid("model", "has an adapter that is merged into its weights; call unmerge_adapter() first")
        if "_diffusers_hook" in vars(module) or "_hf_hook" in vars(module):
            raise invalid("model", "already has hooks that place its weights; call training.quantize before offloading")
    frozen = [layer for layer in quantized.int8_layers(wrapped.model) if not layer.weight.requires_grad]
    if not frozen:
        remedy = "add the LoRA or call requires_grad_(False) first; full fine-tuning needs no training.quantize"
        raise invalid("model", f"has no frozen linear layers in its blocks; {remedy}")
    if any(layer.weight.is_meta for layer in frozen):
        raise invalid("model", "has weights on the meta device; load them on every rank before training.quantize")
    return [layer for layer in frozen if layer not in copies and not isinstance(layer, quantized.Int8Linear)]
