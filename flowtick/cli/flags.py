"""The flags that commands share: a request's parameters, made from the proto, and where to send it."""

import argparse
import contextlib
import json
from collections.abc import Iterator
from typing import Any

from google.protobuf.descriptor import FieldDescriptor

import flowtick
from flowtick import options
from flowtick.cli.terminal import say
from flowtick.errors import invalid
from flowtick.protocol.parameters import FIELDS, PLURALS, TENSORS, descriptions, is_list

# The flags of `flowtick serve` that shape a stack which a command starts for itself.
_STACK: dict[type[options.Options], tuple[str, ...]] = {
    options.ModelOptions: (
        "model",
        "revision",
        "variant",
        "pipeline",
        "device",
        "dtype",
        "threads",
        "deterministic",
        "offload",
    ),
    options.StackOptions: ("denoisers", "preparers", "thinker", "encoder_device"),
    options.DenoiserOptions: (
        "vae_tile_above",
        "offload_modulation",
        "quantization",
        "eager",
        "exact",
        "sequence_parallel",
        "cfg_parallel",
        "shard_weights",
    ),
}
# --metadata names a column of a prompt file.
_RENAMED = {"metadata": "metadata_in_files"}
_TYPES = {FieldDescriptor.TYPE_INT32: int, FieldDescriptor.TYPE_INT64: int, FieldDescriptor.TYPE_DOUBLE: float}


def add_parameters(parser: argparse.ArgumentParser, without: tuple[str, ...] = ()) -> None:
    group = parser.add_argument_group("parameters")
    for name, field in FIELDS.items():
        if name in ("prompt", "progress", "preview_every", *PLURALS.values(), *without):
            continue
        kind = _TYPES.get(field.type, str)
        how: dict[str, Any] = {"type": kind, "metavar": kind.__name__.upper()}
        if field.type == FieldDescriptor.TYPE_BOOL:
            how = {"action": argparse.BooleanOptionalAction}
        elif name in TENSORS:
            how = {"type": _array, "metavar": "FILE.npy"}
        elif name == "past_key_values":
            how = {"type": _cache, "metavar": "FILE.safetensors"}
        elif name == "extra_args":
            how = {"type": json.loads, "metavar": "JSON"}
        elif name == "image":
            how = {"action": "append", "metavar": "FILE"}
        elif name == "mask_image":
            how = {"metavar": "FILE"}
        elif is_list(name):
            how |= {"nargs": "+"}
        text = descriptions()[name].replace("%", "%%") or f"As --{name.removeprefix('negative_').replace('_', '-')}."
        if name in PLURALS:
            how |= {"action": "append"}
            text += " Repeat it for several."
        flag = _RENAMED.get(name, name)
        group.add_argument("--" + flag.replace("_", "-"), default=argparse.SUPPRESS, help=text, **how)


def parameters(flags: dict[str, Any]) -> dict[str, Any]:
    given = {}
    for name in FIELDS:
        value = flags.get(_RENAMED.get(name, name))
        if value is not None:
            given[name] = value
    return given | {name: given[name][0] for name in PLURALS if len(given.get(name, ())) == 1}


def _array(path: str) -> Any:
    import numpy as np

    try:
        return np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise argparse.ArgumentTypeError(f"{path!r} is not a NumPy .npy file ({error})") from None


def _cache(path: str) -> Any:
    try:
        cache = flowtick.load(path).past_key_values
    except flowtick.Error as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if cache is None:
        raise argparse.ArgumentTypeError(f"{path!r} holds no cache; make it with --return-kv")
    return cache


def add_connection(parser: argparse.ArgumentParser, own_stack: bool = True) -> None:
    group = parser.add_argument_group("server")
    text = "a running stack" + ("; without it, one is started and stopped" if own_stack else " (default: %(default)s)")
    group.add_argument(
        "--server", metavar="HOST:PORT", default=None if own_stack else options.DEFAULT_ADDRESS, help=text
    )
    group.add_argument("--token", help=f"the server's token; {options.TOKEN_VARIABLE} hides it from ps")
    text = "use TLS, trusting this PEM file or else the system's authorities"
    group.add_argument("--tls", nargs="?", const=True, default=False, metavar="FILE", help=text)
    if not own_stack:
        return
    for title, kind in options.SERVE.items():
        if kind in _STACK:
            kind.add_flags(parser, f"{title}, without --server", only=_STACK[kind])


@contextlib.contextmanager
def connect(flags: dict[str, Any]) -> Iterator["flowtick.Client"]:
    """A client of --server, or of a stack that lasts as long as it does."""
    stack = {name: flags[name] for names in _STACK.values() for name in names if name in flags}
    with contextlib.ExitStack() as opened:
        if (address := flags["server"]) is None:
            if flags["tls"]:
                raise invalid("tls", "is for reaching --server; give that too, or leave this out")
            say(f"starting {stack.get('model', 'demo')}")
            address = opened.enter_context(flowtick.serve(token=flags["token"], **stack)).address
        elif stack:
            raise invalid(next(iter(stack)), "sets up a new stack, but --server names a running one; give one of them")
        yield opened.enter_context(flowtick.Client(address, flags["token"], flags["tls"]))
