"""Whether a batch came from a trainer's model as that is now, and if not, why not."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import grpc
import numpy as np

from flowtick import v1 as pb
from flowtick.client import peft_model
from flowtick.client.blocking import Client
from flowtick.client.result import Result
from flowtick.errors import Error, invalid, quote
from flowtick.training import matching, policy, ranks
from flowtick.training.batch import Batch, UsedAdapter
from flowtick.training.collating import collate
from flowtick.training.comparing import Comparison

_PUSH = "call training.push after each update, and then make the rollouts"


class _Own(NamedTuple):
    """One of the model's active adapters, as `Digests` describes a stack's."""

    tensors: dict[str, str]
    scalings: dict[str, float]


def check(client: Client | None, model: Any, batch: Batch | Result | Iterable[Result]) -> None:
    """Raise `flowtick.Error`, with the cause, unless the batch came from this model as it is now.

    Call it on every rank. Only rank 0 uses its client.
    """
    batch = batch if isinstance(batch, Batch) else collate(batch)
    stack = Comparison(client, model, "leave out this check")
    active = peft_model.active_adapters(stack.named())
    contents = [peft_model.contents(stack.named(), [name]) for name in active]
    whole = peft_model.contents(stack.named(), active)
    # What is trained beside a LoRA goes with it. A transformer without one has all its weights in the base.
    adapted = tuple({name.partition(".")[0] + "." for name in whole.loras})
    in_adapter = {name for name in whole.trained if name.startswith(adapted)}
    base = {name: tensor for name, tensor in whole.weights().items() if name not in in_adapter}
    _check_base(stack, base, whole, min(ranks.of_each(int(batch.weights_version.min()))))
    own = [_digests(stack, one, in_adapter) for one in contents]
    for used in sorted(set().union(*ranks.of_each({setting.adapters for setting in batch.settings}))):
        ranks.ask(client, partial(_check_adapters, status=stack.status, own=own, used=used))
    numerics = matching.numerics_of(batch)
    if not batch.clean and numerics and numerics["exact"]:
        # Digests cannot see a difference in code, nor which stack made the batch.
        drift = max(ranks.of_each(policy.drift(model, batch[:1])))
        if drift:
            problem = f"has a drift of {drift:.2g}, though the stack now has this model's weights"
            raise invalid("batch", f"{problem}; make it again on this stack, and give both sides the same --patch")


def _check_base(stack: Comparison, base: dict[str, Any], whole: peft_model.Contents, oldest: int) -> None:
    for name in stack.differing(base)[:1]:
        if name in whole.trained:
            raise invalid("model", f"has not been pushed since {name} changed; {_PUSH}")
        remedy = "serve this model's checkpoint, or push the model once before you add a LoRA"
        raise invalid("model", f"has another base than the stack: {name} differs; {remedy}")
    if oldest < stack.status.base_version:
        problem = f"is of an older version, {oldest}, and the base weights changed at {stack.status.base_version}"
        raise invalid("batch", f"{problem}; make the rollouts after the push")


def _digests(stack: Comparison, contents: peft_model.Contents, in_adapter: set[str]) -> _Own:
    tensors = {name: stack.digest(lora.down, lora.up) for name, lora in contents.loras.items()}
    tensors |= {name: stack.digest(tensor) for name, tensor in contents.trained.items() if name in in_adapter}
    return _Own(tensors, {name: lora.scaling for name, lora in contents.loras.items()})


def _check_adapters(client: Client, status: pb.Status, own: list[_Own], used: tuple[UsedAdapter, ...]) -> None:
    """`used` are those of some of the batch's rollouts."""
    if own and not used:
        held = _held_as(client, status, own[0])
        if held is None:
            raise invalid("model", f"has not been pushed, and the batch was made without an adapter; {_PUSH} with it")
        raise invalid("batch", f"was made without an adapter; give the rollouts adapter={quote(held.name)}")
    if len(used) != len(own):
        names = ", ".join(quote(one.name) for one in used)
        problem = f"was made with the adapters {names}, and the model has {len(own)} active"
        raise invalid("batch", f"{problem}; give the rollouts those that the model runs")
    for adapter, ours in zip(used, own, strict=True):
        _check_adapter(client, status, ours, adapter)


def _check_adapter(client: Client, status: pb.Status, own: _Own, used: UsedAdapter) -> None:
    theirs = _stack_digests(client, used.name, used.version)
    if theirs is None or dict(theirs.tensors) != own.tensors:
        raise _explain_mismatch(client, status, own, used, theirs)
    for layer, scaling in own.scalings.items():
        if np.float32(theirs.scalings[layer] * used.scale) == np.float32(scaling):
            continue
        if np.float32(theirs.scalings[layer]) == np.float32(scaling):
            raise invalid("batch", f"was made with lora_scale={used.scale:g}, and the model's is 1; leave that out")
        problem = f"scales the LoRA of {layer} by {scaling:g}, and the batch by {theirs.scalings[layer] * used.scale:g}"
        raise invalid("model", f"{problem}; {_PUSH}, without lora_scale")


def _explain_mismatch(
    client: Client, status: pb.Status, own: _Own, used: UsedAdapter, theirs: pb.Digests | None
) -> Error:
    held = _held_as(client, status, own, first=used.name)
    made_with = f"version {used.version} of the adapter {quote(used.name)}"
    if held and held.name == used.name:
        problem = f"is of an older version: it was made with {made_with}, and the model is version {held.version}"
        return invalid("batch", f"{problem}; make the rollouts after the push, without adapter_version")
    if held:
        problem = f"was made with another adapter, {quote(used.name)}, and this model is {quote(held.name)}"
        return invalid("batch", f"{problem}; give the rollouts adapter={quote(held.name)}")
    if theirs is None:
        return invalid("model", f"has not been pushed, and the stack no longer has {made_with}; {_PUSH}")
    name, _ = min(own.tensors.items() ^ dict(theirs.tensors).items())
    return invalid("model", f"has not been pushed as it is now: {name} differs from {made_with}; {_PUSH}")


def _held_as(client: Client, status: pb.Status, own: _Own, first: str = "") -> pb.AdapterStatus | None:
    """The stack's adapter that has these tensors, if one does."""
    for details in sorted(status.adapter_details, key=lambda details: details.name != first):
        theirs = _stack_digests(client, details.name, details.version)
        if theirs is not None and dict(theirs.tensors) == own.tensors:
            return details
    return None


def _stack_digests(client: Client, name: str, version: int) -> pb.Digests | None:
    """None if the stack no longer has that version."""
    try:
        return client.digests(adapter=name, adapter_version=version or None)
    except Error as error:
        if error.code not in (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.FAILED_PRECONDITION):
            raise
        return None
