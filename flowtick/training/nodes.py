"""A stack on each node of a trainer, on the trainer's own GPUs."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch

import flowtick
from flowtick.client.blocking import Client
from flowtick.errors import invalid
from flowtick.training import ranks


@contextlib.contextmanager
def serve_on_each_node(model: str | os.PathLike[str] = "demo", **flags: Any) -> Iterator[Client]:
    """Start a stack on each node, with a denoiser for each rank's GPU, and give each rank a client of its node's.

    Call it on every rank, under torchrun. Meanwhile `push`, `check` and `asleep` reach every stack.
    """
    first = ranks.rank() - int(os.environ.get("LOCAL_RANK", ranks.rank()))
    if torch.cuda.is_available():
        flags.setdefault("denoisers", int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    with contextlib.ExitStack() as opened:
        address = opened.enter_context(flowtick.serve(model, **flags)).address if ranks.rank() == first else ""
        client = opened.enter_context(Client(ranks.of_each(address)[first], flags.get("token")))
        served = client.capabilities()
        models = ranks.of_each((served.fingerprint, served.numerics.digest))
        for rank, own in enumerate(models):
            if own != models[0]:
                remedy = "give every node the same checkpoint, packages and kind of GPU"
                raise invalid("model", f"gives other bits on the node of rank {rank} than on the first; {remedy}")
        with ranks.led_by(first):
            yield client


@contextlib.contextmanager
def asleep(client: Client | None) -> Iterator[None]:
    """Lend the stack's GPUs to the trainer. Call it on every rank. After an exception, the stack stays asleep."""
    ranks.wait_for_all()
    ranks.ask(client, Client.sleep)
    yield
    torch.cuda.empty_cache()
    ranks.wait_for_all()
    ranks.ask(client, Client.wake)
