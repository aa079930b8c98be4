"""LoRA adapters, in the spellings of peft, diffusers and kohya. They are applied beside the weights, never merged."""

import itertools
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import torch

from denoise_svc.layers.linear import Linear
from flowtick import v1 as pb
from flowtick.device import Placement
from flowtick.errors import invalid, quote

_WRAPPERS = re.compile(r"(?<![^.])(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod|base_layer)\.")
_PREFIXES = re.compile(r"^(base_model\.model\.|transformer\.|diffusion_model\.|module\.|lora_unet_)+")
# peft's own state_dict() holds the adapter's name before ".weight".
_KEY = re.compile(r"(?P<module>.+?)\.(?:lora[_.](?P<factor>A|B|down|up)(?:\.[^.]+)?\.weight|alpha)")
_ROLES = {"A": "down", "down": "down", "B": "up", "up": "up", None: "alpha"}
_serials = itertools.count()


def own_name(key: str) -> str:
    """A tensor's name without what trainers wrap round a model."""
    return _PREFIXES.sub("", _WRAPPERS.sub("", key))


def require_floats(key: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape or not tensor.is_floating_point():
        given = f"{tensor.dtype} of shape {list(tensor.shape)}"
        raise invalid("weights", f"{quote(key)} is {given}; give floats of shape {list(shape)}")


class _Factors(NamedTuple):
    columns: slice
    down: torch.Tensor  # [rank, in]
    up: torch.Tensor  # [out, rank]
    scaling: float


class Adapter:
    def __init__(
        self,
        weights: Mapping[str, torch.Tensor],
        config: pb.LoraConfig,
        targets: Mapping[str, tuple[str, slice, int]],
        placement: Placement,
    ) -> None:
        """`targets` gives, for each of the checkpoint's linear modules, the layer that holds it, its output columns
        there, and its input width.
        """
        self.serial, self._placement = next(_serials), placement
        self.layers: dict[str, list[_Factors]] = {}
        self._on_device: dict[str, list[tuple[Linear, Linear]]] = {}
        patterns = {own_name(pattern): alpha for pattern, alpha in config.alpha_pattern.items()}
        for module, found in _by_module(weights, targets).items():
            layer, columns, inputs = targets[module]
            if missing := {"down", "up"} - found.keys():
                partner = "lora_A" if "down" in missing else "lora_B"
                raise invalid("weights", f"{quote(next(iter(found.values())))} has no {partner} beside it; send both")
            down, up = weights[found["down"]], weights[found["up"]]
            rank = down.shape[0] if down.ndim and down.shape[0] else 1
            for role, shape in (("down", (rank, inputs)), ("up", (columns.stop - columns.start, rank))):
                require_floats(found[role], weights[found[role]], shape)
            if "alpha" not in found:
                fitting = [pattern for pattern in patterns if f".{module}".endswith(f".{pattern}")]
                alpha = (
                    patterns[max(fitting, key=len)] if fitting else config.alpha if config.HasField("alpha") else rank
                )
            elif weights[found["alpha"]].numel() == 1:
                alpha = float(weights[found["alpha"]])
            else:
                raise invalid("weights", f"{quote(found['alpha'])} is not one number; give the layer's alpha")
            scaling = alpha / (math.sqrt(rank) if config.use_rslora else rank)
            down, up = (factor.to(placement.dtype, copy=True) for factor in (down, up))
            self.layers.setdefault(layer, []).append(_Factors(columns, down, up, scaling))

    def linears(self, layer: str) -> list[tuple[Linear, Linear]]:
        """Each pair of factors on the device, which they reach when first used."""
        if layer not in self._on_device:
            upload = self._placement.upload
            self._on_device[layer] = [(Linear(upload(one.down)), Linear(upload(one.up))) for one in self.layers[layer]]
        return self._on_device[layer]

    def leave_device(self) -> None:
        self._on_device.clear()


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


class Lora(NamedTuple):
    """An adapter at a request's strength."""

    adapter: Adapter
    scale: float

    @property
    def key(self) -> tuple[int, float]:
        """For caches, which must not keep the adapter alive. No later adapter has the same one."""
        return self.adapter.serial, self.scale

    def add(self, layer: str, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """Add the adapter's part to `y`, the layer's own output for `x`."""
        for factors, (down, up) in zip(self.adapter.layers[layer], self.adapter.linears(layer), strict=True):
            y[:, factors.columns].add_(up(down(x)).mul_(factors.scaling * self.scale))
        return y
