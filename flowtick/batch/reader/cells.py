"""A cell's value as the type that the Request gives its parameter. Ranges are the gateway's to check."""

import json
import math
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor

from flowtick.errors import invalid, quote
from flowtick.protocol.parameters import FIELDS, PLURALS, TENSORS, is_list

_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
# pandas writes 7.0 in a column with gaps. 7.000 is left out: in much of Europe it is 7000.
_WHOLE = re.compile(r"([+-]?[0-9]{1,30})([.,]00?)?")
_REAL = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(,[0-9]{3})+")
# From here on, a double does not hold every whole number.
_EXACT = 2**53


def parse(name: str, value: Any, from_table: bool, folder: Path) -> Any:
    """None if the cell leaves the parameter unset."""
    if name == "sde_steps" and value in ([], "[]"):
        raise invalid(name, "is empty, and a rollout needs a window; for no noise, set noise_level=0 and logprobs=no")
    if name == "adapter" and value in ([], "[]"):
        return []
    if value is None or value == [] or (isinstance(value, float) and math.isnan(value)):
        return None
    if name in ("prompt", "negative_prompt"):
        if not from_table:
            return value
        # A lone space is the negative prompt that Qwen-Image's authors use.
        return value.strip() or (" " if value and name == "negative_prompt" else None)
    if isinstance(value, str) and not (value := value.strip()):
        return None
    if name == "image":
        return [_image(item, folder) for item in _items(name, value)]
    if name == "mask_image":
        return _image(value, folder)
    if name in TENSORS:
        return _array(name, folder / value) if isinstance(value, str) else value
    if name == "extra_args":
        return _json(name, value) if isinstance(value, str) else value
    several = is_list(name) or (name in PLURALS and isinstance(value, list))
    return [_scalar(name, item) for item in _items(name, value)] if several else _scalar(name, value)


def holds_images(value: Any) -> bool:
    """As Hugging Face data sets hold one, or a list of them."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and first.keys() == {"bytes", "path"}


def _items(name: str, value: Any) -> list[Any]:
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value]
    if name == "image":
        return _json(name, value) if value.startswith("[") else [value]
    if name == "seeds" and _GROUPED.fullmatch(value):
        raise invalid(name, f"{value} is ambiguous; write {value.replace(',', '')} for one seed, or [{value}]")
    # JSON's, Python's and NumPy's ways to print a list, or its items alone.
    return re.findall(r"""[^\s,;'"]+""", value.strip("[]()"))


def _scalar(name: str, value: Any) -> Any:
    kind = FIELDS[name].type
    if kind == FieldDescriptor.TYPE_STRING:
        return value
    if isinstance(value, Decimal):
        value = str(int(value) if value == int(value) else value)
    if kind == FieldDescriptor.TYPE_BOOL:
        return _TRUTHS.get(str(value).casefold(), value)
    return _real(name, value) if kind == FieldDescriptor.TYPE_DOUBLE else _whole(name, value)


def _real(name: str, value: Any) -> Any:
    if not isinstance(value, str) or not _REAL.fullmatch(value):
        return value
    if _THOUSANDS.fullmatch(value):
        raise invalid(name, f"{value} is ambiguous; write {value.replace(',', '.')} or {value.replace(',', '')}")
    return float(value.replace(",", "."))


def _whole(name: str, value: Any) -> Any:
    if isinstance(value, str) and (match := _WHOLE.fullmatch(value)):
        number = int(match[1])
        exact = not match[2] or abs(int(match[1])) < _EXACT
    elif isinstance(value, float) and value.is_integer():
        number = int(value)
        exact = abs(value) < _EXACT
    elif isinstance(value, str) and _REAL.fullmatch(value) and "e" in value.lower():
        number = 0
        exact = False
    else:
        return value
    if not exact:
        raise invalid(name, f"{value} may have been rounded; store the column as text or integers, with every digit")
    return number


def _image(value: Any, folder: Path) -> Any:
    """A path, a file's bytes, or the pair of them that Hugging Face data sets hold."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    return folder / value if isinstance(value, str) else value


def _array(name: str, path: Path) -> np.ndarray:
    try:
        return np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise invalid(name, f"{quote(str(path))} is not a NumPy .npy file ({error})") from None


def _json(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise invalid(name, f"{quote(text)} is not JSON ({error})") from None
