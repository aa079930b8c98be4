"""Results to a batch."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowtick import sde
from flowtick.client.result import Result
from flowtick.device.placement import to_torch
from flowtick.errors import Error, invalid, quote
from flowtick.models import FlowModel, registry
from flowtick.protocol import parameters
from flowtick.protocol.parameters import NEGATIVE
from flowtick.training.batch import Batch, Setting, UsedAdapter


def collate(rollouts: Result | Iterable[Result]) -> Batch:
    """One batch from rollouts of one image size. Prompts, schedules, windows, guidance and SDE types may differ.

    Rollouts with `noise_level=0` give their states, as distillation needs, and no log-probs.
    """
    return _join(rollouts, _moves)


def collate_clean(results: Result | Iterable[Result]) -> Batch:
    """A row for each finished image, whose `latents` are its own: for losses that add noise themselves."""
    return _join(results, _images)


def _join(results: Result | Iterable[Result], rows_of: Callable[[Result, int], Batch]) -> Batch:
    parts: list[Batch] = []
    images = 0
    for index, result in enumerate(results if isinstance(results, Iterable) else [results]):
        if isinstance(result, Error):
            raise invalid("rollouts", f"number {index} failed ({result}); send it again, or leave it out") from result
        if not isinstance(result, Result) or not result.sde_steps:
            remedy = "give results of rollout(), without the indices that rollout_many adds"
            raise invalid("rollouts", f"number {index} is not a rollout, but {quote(result)}; {remedy}")
        part = rows_of(result, index)
        parts.append(dataclasses.replace(part, sample=part.sample + images))
        _check_alike(part, parts[0], index)
        images += len(result.seeds)
    if not parts:
        raise invalid("rollouts", "is empty; give one or more results of rollout()")
    names = [name for name, value in vars(parts[0]).items() if isinstance(value, Tensor) and name != "leaves"]
    joined: dict[str, Any] = {name: torch.cat([getattr(part, name) for part in parts]) for name in names}
    joined["leaves"] = torch.block_diag(*(part.leaves for part in parts))
    return dataclasses.replace(parts[0], **joined, settings=tuple(one for part in parts for one in part.settings))


def _check_alike(part: Batch, first: Batch, index: int) -> None:
    if (part.width, part.height) != (first.width, first.height):
        sizes = f"is {part.width}×{part.height}, and number 0 is {first.width}×{first.height}"
        raise invalid("rollouts", f"number {index} {sizes}; collate each size on its own")
    ours, theirs = (one.settings[0].prompt_embeds for one in (part, first))
    remedy = "collate each stack's rollouts on their own"
    if part.family is not first.family:
        raise invalid("rollouts", f"numbers 0 and {index} are of different models; {remedy}")
    if part.latents.shape[1:] != first.latents.shape[1:]:
        raise invalid(
            "rollouts",
            f"numbers 0 and {index} differ in frames, layers or length of sound; collate each count on its own",
        )
    if (ours.dtype, ours.shape[1]) != (theirs.dtype, theirs.shape[1]):
        raise invalid("rollouts", f"the embeddings of numbers 0 and {index} differ in width or dtype; {remedy}")


def _require(result: Result, index: int, needed: list[str]) -> None:
    """A tensor of the prompts that is absent may be one that the request never had; `left_out` tells."""
    missing = [name for name in needed if name not in result.tensors]
    missing += [name for name in result.left_out if not name.endswith("_mask") and name not in missing]
    # A stored file without a pipeline's name is of Qwen-Image, and has no `left_out`.
    named = result.parameters.get("outputs")
    if (
        named
        and not result.pipeline
        and result.parameters["true_cfg_scale"] > 1
        and f"{NEGATIVE}prompt_embeds" not in named
    ):
        missing.append(f"{NEGATIVE}prompt_embeds")
    if missing:
        remedy = "name that in outputs" if "latents" in missing else "add that, or leave outputs unset"
        raise invalid("outputs", f"rollout {index} left out {', '.join(missing)}; {remedy}")


def _moves(rollout: Result, index: int) -> Batch:
    asked = rollout.parameters
    steps = rollout.sde_steps
    outputs = len(rollout.seeds)
    if asked["noise_level"] and not asked["logprobs"]:
        raise invalid("logprobs", f"rollout {index} has noise and no log-probs; leave logprobs on to train")
    # Without the state after the last step, each step's own is in `all_next_latents`.
    gaps = "all_latents" in rollout.tensors and rollout.all_latents.shape[1] == len(steps)
    needed = (
        ["all_latents", "all_log_probs", "prompt_embeds"] if asked["logprobs"] else ["all_latents", "prompt_embeds"]
    )
    _require(rollout, index, [*needed, "all_next_latents"] if gaps else needed)
    family = _family(rollout, index)
    parts, states = _states(rollout, family, "all_latents", 2)
    after = _states(rollout, family, "all_next_latents", 2)[1] if gaps else states[:, 1:]
    own = torch.arange(outputs)[:, None].expand(outputs, len(steps))
    nodes = own if rollout.nodes is None else to_torch(rollout.nodes)
    sample, at = (nodes == own).nonzero(as_tuple=True)
    sigmas = rollout.sigmas.tolist()
    noise = (asked["sde_type"], asked["noise_level"], asked["include_logprob_normalizer"], rollout.noise_scale)
    setting = _setting(rollout, parts)
    settings = []
    for step in steps:
        transition = sde.Transition.noisy(sigmas, step, *noise)
        settings.append(dataclasses.replace(setting, transition=transition, dt=sigmas[step + 1] - sigmas[step]))
    log_probs = to_torch(rollout.all_log_probs) if asked["logprobs"] else torch.full(own.shape, math.nan)
    own_sigmas = torch.tensor(sigmas, dtype=torch.float32)[steps][at]
    return Batch(
        latents=states[sample, at],
        next_latents=after[sample, at],
        sigmas=own_sigmas,
        timesteps=own_sigmas * 1000,
        log_probs=log_probs[sample, at],
        sample=sample,
        step=torch.tensor(steps)[at],
        leaves=nodes.T[at] == sample[:, None],
        settings=tuple(settings[position] for position in at.tolist()),
        **_shared(rollout, index, len(sample)),
    )


def _images(result: Result, index: int) -> Batch:
    _require(result, index, ["latents", "prompt_embeds"])
    if result.parameters.get("stop_step", math.inf) < result.parameters["num_inference_steps"]:
        raise invalid("stop_step", f"rollout {index} stopped early, so its latents are not clean; let it finish")
    parts, latents = _states(result, _family(result, index), "latents", 1)
    outputs = len(result.seeds)
    return Batch(
        latents=latents,
        next_latents=latents,
        sigmas=torch.zeros(outputs),
        timesteps=torch.zeros(outputs),
        log_probs=torch.full((outputs,), math.nan),
        sample=torch.arange(outputs),
        step=torch.full((outputs,), len(result.sigmas) - 1),
        leaves=torch.eye(outputs, dtype=torch.bool),
        settings=(_setting(result, parts),) * outputs,
        clean=True,
        **_shared(result, index, outputs),
    )


def _family(result: Result, index: int) -> type[FlowModel]:
    family = registry.for_result(result.pipeline or "qwen_image")
    if family is None:
        remedy = "import the module that defines its FlowModel, or upgrade flowtick"
        raise invalid("rollouts", f"number {index} is of the unknown pipeline {quote(result.pipeline)}; {remedy}")
    return family


def _states(result: Result, family: type[FlowModel], name: str, leading: int) -> tuple[sde.Parts, Tensor]:
    """One of the result's tensors of states, with its parts joined. `leading` dimensions come before a state's own."""
    parts = {part: to_torch(result.tensors[sde.part_name(name, part)]) for part in ("", *family.state_parts)}
    shapes = {part: tuple(tensor.shape[leading:]) for part, tensor in parts.items()}
    layout = sde.Parts(shapes, parameters.given_frames(result.tensors))
    return layout, layout.join(parts)


def _adapters(result: Result) -> tuple[UsedAdapter, ...]:
    """Those that had an effect."""
    names = np.atleast_1d(result.parameters.get("adapter") or []).tolist()
    versions = np.broadcast_to(result.adapter_version or 0, len(names)).tolist()
    scales = np.broadcast_to(result.parameters.get("lora_scale", 1.0), len(names)).tolist()
    return tuple(adapter for adapter in map(UsedAdapter, names, versions, scales) if adapter.scale)


def _shared(result: Result, index: int, rows: int) -> dict[str, Any]:
    return {
        "weights_version": torch.full((rows,), result.weights_version),
        "adapter_version": torch.full((rows,), int(np.max(result.adapter_version or 0))),
        "group": torch.full((rows,), index),
        "height": result.parameters["height"],
        "width": result.parameters["width"],
        "family": _family(result, index),
    }


def prompt_tensors(result: Result, parts: sde.Parts) -> dict[str, Tensor]:
    """What the model read beside its state, without a batch's dimension."""
    sampled = (
        *(sde.part_name(name, part) for name in (*parameters.OUTPUTS, *parameters.TRAJECTORY) for part in parts.shapes),
        *parameters.TOKENS,
        parameters.AUDIO,
        "prompt_embeds_mask",
        f"{NEGATIVE}prompt_embeds_mask",
    )
    return {name: to_torch(array[0]) for name, array in result.tensors.items() if name not in sampled}


def _setting(result: Result, parts: sde.Parts) -> Setting:
    """What all of a result's rows share. Its transition is a placeholder, which `_moves` replaces."""
    named = prompt_tensors(result, parts)
    return Setting(
        transition=sde.Transition(1.0, 0.0),
        prompt_embeds=named.pop("prompt_embeds"),
        negative_prompt_embeds=named.pop(f"{NEGATIVE}prompt_embeds", None),
        true_cfg_scale=result.parameters.get("true_cfg_scale", 1.0),
        cfg_normalize=result.parameters.get("cfg_normalize", False),
        guidance_scale=result.parameters.get("guidance_scale"),
        others=named,
        numerics=result.numerics,
        parameters=result.parameters,
        adapters=_adapters(result),
        parts=parts,
    )
