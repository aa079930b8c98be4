"""For --patch: a user's function changes each transformer once it is loaded, as it does the trainer's copy."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from flowtick import wrapping
from flowtick.device.placement import is_out_of_memory
from flowtick.errors import invalid, quote
from flowtick.models import registry
from flowtick.nn import digests, quantized

Patch = Callable[[nn.Module], object]


def load(name: str) -> Patch:
    patch = registry.users_code("patch", name, "give module:function, of a module that the denoiser can import")
    if not callable(patch):
        raise invalid("patch", f"{quote(name)} is no function; give module:function")
    return patch


def apply(patch: Patch, model: nn.Module, dtype: torch.dtype) -> dict[str, Tensor]:
    """Returns a copy of each tensor that the patch added or changed."""
    before = digests.of_model(dtype, model)
    device = next(model.parameters()).device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)  # so that every replica has the same new weights
        try:
            returned = patch(model)
        except Exception as error:  # the user's own code
            if is_out_of_memory(error):
                raise
            raise invalid("patch", f"raised {quote(error)}; it must take a transformer, and change it") from error
    if isinstance(returned, nn.Module) and returned is not model:
        raise invalid("patch", f"returned another module, a {type(returned).__name__}; change the given one in place")
    if any(map(wrapping.is_peft_layer, model.modules())):
        raise invalid("patch", "added a LoRA of peft's; add that in the trainer, after the patch, and push it")
    if name := quantized.foreign_weight(model):
        raise invalid(
            "patch",
            f"quantised {name}, which no trainer could push; leave the weights in floats, or use --quantization",
        )
    nn.Module.to(model, device).requires_grad_(False).eval()
    after = digests.of_model(dtype, model)
    tensors = model.state_dict()
    return {name: tensors[name].to("cpu", copy=True) for name in after if after[name] != before.get(name)}
