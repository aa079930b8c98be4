"""Noticing cheaply that a model has changed since it was bound: by the identity of all that its modules hold."""

import itertools
import operator
import sys
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from flowtick import wrapping
from flowtick.nn import modules

# The attribute under which the trainer kit keeps what it knows of a model.
NOTES = "_flowtick"
# What a trainer switches from call to call. Bound layers read these as they run.
_CHECKPOINTING = ("gradient_checkpointing", "_gradient_checkpointing_func")
_SWITCHES = dict.fromkeys(("training", *_CHECKPOINTING, "_disable_adapters", "_active_adapter", NOTES))
# FSDP2 swaps a parameter for its shard and back.
_PLAIN: dict[Any, Any] = {nn.Parameter: Tensor, DTensor: Tensor}


class Watch:
    def __init__(self, model: nn.Module) -> None:
        self._modules = parts = list(model.modules())
        self._attributes = [vars(module) for module in parts]
        self._tensors: list[Any] = [table for module in parts for table in (module._parameters, module._buffers)]
        self._tables: list[Any] = [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
        self._lists: list[list[Any]] = []
        self._constants: list[Tensor] = []
        classes = set()
        for module in parts:
            self._tables += [module._modules, *modules.hook_tables(module)]
            buffers = map(module._buffers.get, module._non_persistent_buffers_set)
            self._constants += [buffer for buffer in buffers if buffer is not None]
            classes.add(type(module))
            for name, value in vars(module).items():
                if name.startswith("_") or wrapping.is_peft_layer(module):
                    continue
                if isinstance(value, Tensor):
                    self._constants.append(value)
                elif isinstance(value, list):
                    self._lists.append(value)
                elif hasattr(value, "__dict__") and not isinstance(value, dict):  # such as an attention processor
                    self._tables.append(vars(value))
                    classes.add(type(value))
        bases = {base for kind in classes for base in kind.__mro__}
        homes = {base.__module__ for base in bases if base.__module__.startswith("diffusers.")}
        self._code = [*map(vars, bases), *(vars(sys.modules[home]) for home in homes), vars(F)]
        self._seen = self._state()
        self._versions = self._constants_versions()

    def unchanged(self) -> bool:
        state = self._state()
        same = len(state) == len(self._seen) and all(map(operator.is_, state, self._seen))
        return same and self._constants_versions() == self._versions

    def _state(self) -> list[Any]:
        """This runs before every pass of a trainer's, over some 8,000 modules, so it has no loop in Python."""
        flatten = itertools.chain.from_iterable
        attributes = map(operator.or_, self._attributes, itertools.repeat(_SWITCHES))
        kinds = list(map(type, flatten(map(dict.values, self._tensors))))
        return [
            *flatten(map(dict.values, itertools.chain(attributes, filter(None, self._tables)))),
            *map(type, self._modules),
            *flatten(self._lists),
            *flatten(map(operator.methodcaller("values"), self._code)),
            *map(_PLAIN.get, kinds, kinds),
        ]

    def _constants_versions(self) -> list[int]:
        return [tensor._version for tensor in self._constants if not tensor.is_inference()]
