"""Which layers compute in int8, and a linear layer that holds its weight in int8 alone."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from flowtick import wrapping
from flowtick.errors import invalid
from flowtick.nn import describing, gradients, kernels, modules
from flowtick.nn.kernels.int8 import MOST_INPUTS, Quantized

INT8 = "int8"


class Int8Linear(nn.Linear):
    """What an `nn.Linear` becomes in place. Its two parameters shard and offload as its weight did."""

    integers: nn.Parameter
    # The bits of fp32 numbers, as int32, so that no cast rounds them. diffusers' offloading would not keep up a buffer.
    scales: nn.Parameter
    rounded_from: torch.dtype
    # In a denoiser: its weight in floats, on the host, for an adapter that edits it.
    floats: Callable[[], Tensor]

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """For code that reads its shape, dtype or device, as peft does."""
        return _Dropped(self.integers, self.rounded_from)

    def forward(self, x: Tensor) -> Tensor:
        """Outside our passes, as in diffusers' own pipeline."""
        chosen = kernels.choose(x.device, self.rounded_from, quantization=INT8)
        weight = Quantized(self.integers, self.scales.view(torch.float32))
        y = gradients.int8_linear(chosen, x.reshape(-1, x.shape[-1]), weight, self.bias)
        return y.view(*x.shape[:-1], self.out_features)


class _Dropped(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor, dtype: torch.dtype) -> "_Dropped":
        return Tensor._make_wrapper_subclass(cls, like.shape, dtype=dtype, device=like.device)

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        problem = "has code that reads or changes the float weight of a layer which is held in int8 alone"
        remedy = "have it call the layer, or use the model in floats; to merge a LoRA, load the float model again"
        raise invalid("model", f"{problem}; {remedy}")


def int8_layers(model: nn.Module) -> list[nn.Linear]:
    """The plain linear layers of its blocks. Embedders and the last layer stay in floats, as do LoRAs."""
    found: list[nn.Linear] = []
    for blocks in modules.block_lists(model):
        if not any(isinstance(member, nn.Dropout | nn.Linear) for member in blocks):  # which an MLP's list holds
            found += filter(is_plain_linear, _linears(blocks))
    return [
        one for one in dict.fromkeys(found) if describing.class_of(one) is nn.Linear and one.in_features <= MOST_INPUTS
    ]


def is_plain_linear(layer: nn.Linear) -> bool:
    """Whether a call of it is a matmul, and runs no code of a user's or a quantiser's."""
    stock = Int8Linear if isinstance(layer, Int8Linear) else nn.Linear
    if modules.own_hooks(layer) or modules.own_forward(layer) != stock.forward.__get__(layer):
        return False
    return modules.is_float(layer.weight) and not any(describing.replaced_methods(type(layer)))


def drop_floats(layer: Any, dtype: torch.dtype) -> None:
    """In place, so that whatever holds the layer still does. `dtype` is the served one."""
    weight = layer._parameters["weight"]
    tensors = {name: tensor.to(weight.device) for name, tensor in rounded(weight, dtype).items()}
    del layer._parameters["weight"]
    layer.__class__ = Int8Linear
    for name, tensor in tensors.items():
        layer.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
    layer.rounded_from = dtype


def rounded(weight: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """An `Int8Linear`'s tensors for this weight. They are made on the host, so a sleeping stage needs no GPU."""
    chosen = kernels.choose(torch.device("cpu"), dtype, quantization=INT8).int8
    assert chosen
    integers, scales = chosen.quantize(weight.detach().to("cpu", dtype))
    return {"integers": integers, "scales": scales.view(torch.int32)}


def held_in_int8(model: nn.Module) -> dict[str, Int8Linear]:
    """By the name that each one's weight has in a checkpoint."""
    named = model.named_modules(remove_duplicate=False)
    return {f"{name}.weight": layer for name, layer in named if isinstance(layer, Int8Linear)}


def as_floats(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some of the model's named tensors, with a weight that has only a shape in the place of each layer's integers."""
    found = dict(tensors)
    for name, layer in held_in_int8(model).items():
        prefix = name.removesuffix("weight").lstrip(".")
        del found[f"{prefix}integers"], found[f"{prefix}scales"]
        found[f"{prefix}weight"] = layer.weight
    return found


def foreign_weight(model: nn.Module) -> str | None:
    """The name of a weight that another library has quantised, if the model has any."""
    for prefix, module in model.named_modules():
        for name, weight in module.named_parameters(prefix, recurse=False):
            if not (modules.is_float(weight) or isinstance(module, Int8Linear)):
                return name
    return None


def _linears(module: Any) -> Iterator[nn.Linear]:
    if isinstance(module, nn.Linear):
        yield module
    for child in [module.base_layer] if wrapping.is_peft_layer(module) else module.children():
        yield from _linears(child)
