"""verl-omni's training workers, made to compute what the stack does. These functions run in those workers."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from diffusers import QwenImageTransformer2DModel
from verl.utils.torch_dtypes import PrecisionType

from flowtick.compat import trainers
from flowtick.errors import invalid, quote
from flowtick.models import registry
from flowtick.nn.structure import Structure

_PATCHED = "_verl_omni_ulysses_mask_patched"


def prepare(worker: Any, flags: Mapping[str, Any], algorithm: str) -> None:
    """Prepare the worker's policy and its reference for a stack with these flags. Raises if the bits would differ."""
    if flags["eager"] or not flags.get("exact", True):
        name = "enforce_eager" if flags["eager"] else "exact"
        raise invalid(name, "gives the stack other kernels than the trainer's; leave it at its default")
    engines = list(_engines(worker))
    dtype = PrecisionType.to_dtype(flags["dtype"])
    for role, engine in engines:
        _check(role, engine.engine_config, dtype)
    _remove_ulysses_patch()
    for role, engine in engines:
        _require_stock(role, engine.module)
    for _, engine in engines:
        trainers.prepare(engine.module, dtype, flags.get("quantization"))
        if algorithm == "dance_grpo":
            engine.prepare_model_inputs = partial(_with_exact_timesteps, engine.prepare_model_inputs)


def _engines(worker: Any) -> Iterator[tuple[str, Any]]:
    """One of Ray's actors may hold several of verl's workers."""
    for member in getattr(worker, "worker_dict", {"": worker}).values():
        for role in ("actor", "ref"):
            if trainer := getattr(member, role, None):
                yield role, trainer.engine


def _check(role: str, config: Any, dtype: torch.dtype) -> None:
    if config.strategy != "fsdp2":
        raise invalid("strategy", f"is {quote(config.strategy)} in the {role}'s config; set it to fsdp2")
    if config.ulysses_sequence_parallel_size != 1:
        raise invalid("ulysses_sequence_parallel_size", f"splits the {role}'s sequences; set it to 1")
    computes_in = PrecisionType.to_dtype((config.mixed_precision or {}).get("param_dtype", "bf16"))
    if computes_in != dtype:
        problem = f"is {dtype} in the rollout's config, and the {role} computes in {computes_in}"
        raise invalid("dtype", f"{problem}; make it equal to the {role}'s mixed_precision.param_dtype")


def _remove_ulysses_patch() -> None:
    """verl-omni wraps Qwen-Image's forward in code for Ulysses, which is off. The kit would take it for a change."""
    forward = QwenImageTransformer2DModel.forward
    original = inspect.getclosurevars(forward).nonlocals.get("_orig_forward")
    if original and getattr(forward, _PATCHED, False):
        setattr(original, _PATCHED, True)  # or verl-omni would wrap it again
        QwenImageTransformer2DModel.forward = original


def _require_stock(role: str, model: torch.nn.Module) -> None:
    """A modified model is exact only on one sample at a time, and verl-omni calls it on batches."""
    structure = Structure.of(model, registry.architecture_of(model))
    if structure.architecture is None:
        changes = [f"{name or 'it'} {change}" for name, change in structure.changes.items()]
        problem = changes[0] if changes else f"it is a {structure.model_class}"
        raise invalid("model", f"is not a stock one in the {role}: {problem}; train the checkpoint's own model")


def _with_exact_timesteps(prepare_inputs: Callable[..., Any], micro_batch: Any, step: int) -> Any:
    """verl-omni's trainer for Wan cuts timesteps to whole numbers, and its rollouts do not."""
    branches = prepare_inputs(micro_batch=micro_batch, step=step)
    for inputs in filter(None, branches):
        inputs["timestep"] = micro_batch["all_timesteps"][:, step]
    return branches
