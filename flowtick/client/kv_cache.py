"""A KV cache in a caller's hands."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from google.protobuf import json_format

from flowtick import v1 as pb
from flowtick.errors import invalid, quote
from flowtick.protocol.parameters import CACHE


@dataclass(frozen=True, eq=False)
class KVCache:
    """What `return_kv` returns, and `past_key_values` takes. tensor.proto describes both parts."""

    # [layers, 2, heads, tokens, head size], in the model's dtype.
    tensor: np.ndarray = field(repr=False)
    # Plain values, which JSON can hold.
    metadata: dict[str, Any]


def metadata_as_dict(metadata: pb.KVMetadata | pb.Numerics) -> dict[str, Any]:
    """With its maps sorted: protobuf orders them anew in each process, and equal results must give equal files."""
    fields = json_format.MessageToDict(metadata, always_print_fields_with_no_presence=True)
    return {name: dict(sorted(value.items())) if isinstance(value, dict) else value for name, value in fields.items()}


def metadata_as_message(metadata: Any) -> pb.KVMetadata:
    try:
        return json_format.ParseDict(metadata, pb.KVMetadata())
    except (json_format.ParseError, TypeError) as error:
        raise invalid(CACHE, f"has metadata that no result had ({quote(str(error))}); pass it on unchanged") from None
