"""Reading a torch module through the modules that torch and peft put round it. Neither library is imported."""

from typing import Any

# The attributes under which torch's wrappers hold the module that they wrap.
_WRAPPED = ("_checkpoint_wrapped_module", "_orig_mod", "_fsdp_wrapped_module")


def wrapped_by(module: Any) -> Any:
    """The module inside one of torch's wrappers, or None if this is no wrapper."""
    for name in _WRAPPED:
        if name in module._modules:
            return module._modules[name]
    return None


def unwrap(module: Any) -> Any:
    inner = wrapped_by(module)
    return module if inner is None else unwrap(inner)


def is_peft_layer(module: Any) -> bool:
    return "base_layer" in module._modules and hasattr(type(module), "active_adapters")


def holds_copies(module: Any) -> bool:
    """Whether this is peft's wrapper for `modules_to_save`, which has a trained copy of a module for each adapter."""
    return "original_module" in module._modules and "modules_to_save" in module._modules


def copy_for(wrapper: Any, adapters: list[str]) -> Any:
    """The module that such a wrapper calls under these adapters."""
    if adapters and all(name in wrapper.modules_to_save for name in adapters):
        return wrapper.modules_to_save[adapters[0]]
    return wrapper.original_module


def active_adapters(layer: Any) -> list[str]:
    return [] if layer.disable_adapters else layer.active_adapters


def called(module: Any) -> Any:
    """The module that a call of this one reaches now. That may still be a layer of peft's."""
    module = unwrap(module)
    return called(copy_for(module, active_adapters(module))) if holds_copies(module) else module
