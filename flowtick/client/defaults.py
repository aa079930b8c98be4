"""The values of `serve --default`, read as a request is. The launcher and the gateway both check them here."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from flowtick import v1 as pb
from flowtick.client import request as requests
from flowtick.errors import Error, invalid, quote
from flowtick.protocol.parameters import BULKY, FIELDS, PLURALS, Role, given, keywords, with_role

_SETTINGS = with_role(Role.ENCODING, Role.IMAGE, Role.EXPLORING, Role.TEXT_GENERATION, Role.WEIGHTS)
_TAKEN = {*_SETTINGS, "negative_prompt", "num_outputs_per_prompt", "seed", "extra_args", "metadata"}
_TAKEN -= {*BULKY, "adapter_version", "adapter_versions"}


def read(defaults: Sequence[str] | Mapping[str, Any]) -> pb.Request:
    """A request that holds the defaults, given a dict or entries of the form NAME=VALUE."""
    values = defaults if isinstance(defaults, Mapping) else _entries(defaults)
    try:
        request = requests.build(values)
    except Error as error:
        raise invalid("default", str(error)) from None
    for name in given(request):
        if name not in _TAKEN:
            raise invalid("default", f"{name} belongs to one request, and cannot have a default; send it with each")
    return request


def as_flags(defaults: pb.Request) -> list[str]:
    """The flags that `read` turns back into `defaults`."""
    flags = []
    for name, value in keywords(defaults).items():
        text = value if isinstance(value, str) else json.dumps(value)
        flags.append(f"--default={name}={text}")
    return flags


def _entries(entries: Any) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for entry in entries if isinstance(entries, list | tuple) else [entries]:
        if not isinstance(entry, str) or "=" not in entry:
            raise invalid("default", f"must be NAME=VALUE, such as num_inference_steps=8, not {quote(entry)}")
        name, _, text = entry.partition("=")
        name = name.replace("-", "_")
        if name in values:
            raise invalid("default", f"{quote(name)} is given twice; give it once")
        values[name] = _value(name, text)
    return values


def _value(name: str, text: str) -> Any:
    """Text stays text. A number, a switch, a list or a dict is JSON; `build` refuses anything else by its name."""
    is_text = name in FIELDS and FIELDS[name].type == FieldDescriptor.TYPE_STRING
    if is_text and not (text.startswith("[") and name in (*PLURALS, *PLURALS.values(), "outputs")):
        return text
    if text in ("True", "False"):
        return text == "True"
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
