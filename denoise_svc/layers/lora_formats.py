"""A LoRA's tensors, in the spellings of peft, diffusers and kohya, read as factors of the checkpoint's modules."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import torch

from flowtick import v1 as pb
from flowtick.errors import invalid, quote

_WRAPPERS = re.compile(r"(?<![^.])(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod|base_layer)\.")
_PREFIXES = re.compile(r"^(base_model\.model\.|transformer\.|diffusion_model\.|module\.|lora_unet_)+")
# peft's own state_dict() holds the adapter's name before ".weight".
_KEY = re.compile(r"(?P<module>.+?)\.(?:lora[_.](?P<factor>A|B|down|up)(?:\.[^.]+)?\.weight|alpha)")
_ROLES = {"A": "down", "down": "down", "B": "up", "up": "up", None: "alpha"}


class Factors(NamedTuple):
    """One module's update, `scaling · up @ down`, in the dtype in which it was sent."""

    down: torch.Tensor  # [rank, in]
    up: torch.Tensor  # [out, rank]
    scaling: float


def own_name(key: str) -> str:
    """A tensor's name without what trainers wrap round a model."""
    return _PREFIXES.sub("", _WRAPPERS.sub("", key))


def require_floats(key: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape or not tensor.is_floating_point():
        given = f"{tensor.dtype} of shape {list(tensor.shape)}"
        raise invalid("weights", f"{quote(key)} is {given}; give floats of shape {list(shape)}")


def read(
    weights: Mapping[str, torch.Tensor], config: pb.LoraConfig, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Factors]:
    """The factors of each adapted module. `shapes` has [out, in] for every linear module of the checkpoint."""
    patterns = {own_name(pattern): alpha for pattern, alpha in config.alpha_pattern.items()}
    factors = {}
    for module, keys in _by_module(weights, shapes).items():
        if missing := {"down", "up"} - keys.keys():
            partner = "lora_A" if "down" in missing else "lora_B"
            raise invalid("weights", f"{quote(next(iter(keys.values())))} has no {partner} beside it; send both")
        down = weights[keys["down"]]
        up = weights[keys["up"]]
        rank = down.shape[0] if down.ndim and down.shape[0] else 1
        outputs, inputs = shapes[module]
        require_floats(keys["down"], down, (rank, inputs))
        require_floats(keys["up"], up, (outputs, rank))
        fitting = [pattern for pattern in patterns if f".{module}".endswith(f".{pattern}")]
        if "alpha" in keys:
            if weights[keys["alpha"]].numel() != 1:
                raise invalid("weights", f"{quote(keys['alpha'])} is not one number; give the layer's alpha")
            alpha = float(weights[keys["alpha"]])
        elif fitting:
            alpha = patterns[max(fitting, key=len)]
        else:
            alpha = config.alpha if config.HasField("alpha") else rank
        factors[module] = Factors(down, up, alpha / (math.sqrt(rank) if config.use_rslora else rank))
    return factors


def _by_module(weights: Mapping[str, torch.Tensor], targets: Mapping[str, object]) -> dict[str, dict[str, str]]:
    """The keys of each module's "down", "up" and "alpha"."""
    spellings = {spelling: module for module in targets for spelling in (module, module.replace(".", "_"))}
    modules: dict[str, dict[str, str]] = {}
    for key in weights:
        if not (match := _KEY.fullmatch(own_name(key))):
            remedy = "send only lora_A, lora_B and alpha tensors; DoRA and biases are not supported"
            raise invalid("weights", f"{quote(key)} is not part of a LoRA; {remedy}")
        if match["module"] not in spellings:
            raise invalid("weights", f"{quote(key)} fits no linear layer of the transformer; train on this model")
        found, role = modules.setdefault(spellings[match["module"]], {}), _ROLES[match["factor"]]
        if role in found:
            raise invalid("weights", f"{quote(key)} and {quote(found[role])} name the same tensor; send one adapter")
        found[role] = key
    return modules
