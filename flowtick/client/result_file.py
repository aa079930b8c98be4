"""A result as a safetensors file: its tensors, and the rest as JSON in the metadata."""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from flowtick.client.result import Result
from flowtick.errors import invalid, quote
from flowtick.protocol import tensors
from flowtick.protocol.parameters import DELIVERY

FORMAT = 1
# One key, because safetensors writes several in an order that changes from run to run.
_KEY = "flowtick"
_AS_THEY_ARE = ("seeds", "sde_steps", "text", "finish_reason", "warnings", "weights_version")
# A file need not have these.
_OPTIONAL = ("pipeline", "adapter_version", "left_out", "kv_metadata", "noise_scale", "numerics", "audio_sample_rate")


def encode(result: Result, origin: Mapping[str, Any]) -> bytes:
    """The same bytes for the same result: timings and the request's ID are left out. `origin` leads the metadata."""
    arrays = result.tensors | ({"pixels": result.pixels} if result.files else {})
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    record = {"format": FORMAT, **origin, **{name: getattr(result, name) for name in _AS_THEY_ARE}}
    parameters = {name: value for name, value in result.parameters.items() if name not in DELIVERY}
    record["parameters"] = json.loads(json.dumps(parameters, sort_keys=True))  # extra_args arrive in any order
    record |= {"sigmas": result.sigmas.tolist(), "pictures": len(result.png)}
    record |= {name: getattr(result, name) for name in _OPTIONAL}
    record["crc32"] = _checksum(record, arrays)
    return safetensors.numpy.save(arrays, {_KEY: json.dumps(record)})


def save(result: Result, path: str | os.PathLike[str]) -> None:
    if not isinstance(path, str | os.PathLike):
        raise invalid("path", f"must be a file's path, not {quote(path)}")
    try:
        Path(path).write_bytes(encode(result, {}))
    except OSError as error:
        raise invalid("path", f"{path} cannot be written ({error.strerror}); make its folder, or room") from None


def load(path: str | os.PathLike[str]) -> Result:
    """The result in a `.safetensors` file that a batch job or `Result.save` wrote."""
    with opened(path) as (record, file):
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is not a dict)
        if record.pop("crc32") != _checksum(record, arrays):
            raise ValueError("its checksum does not match")
        rest = {name: record[name] for name in (*_AS_THEY_ARE, "parameters")}
        rest |= {name: record[name] for name in _OPTIONAL if name in record}
        return Result(tensors=arrays, sigmas=np.array(record["sigmas"], np.float32), **rest)


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[tuple[dict[str, Any], Any]]:
    """A file's metadata, and its tensors to read as they are needed."""
    if not isinstance(path, str | os.PathLike):
        raise invalid("path", f"must be a file's path, not {quote(path)}")
    if not os.path.isfile(path):
        problem = "is a folder" if os.path.isdir(path) else "does not exist"
        raise invalid("path", f"{path} {problem}; give one of the .safetensors files that a manifest.jsonl lists")
    try:
        with safe_open(os.fspath(path), "np") as file:
            if _KEY not in (metadata := file.metadata() or {}):
                raise invalid("path", f"{path} is not a flowtick result; open it with the safetensors library")
            if (record := json.loads(metadata[_KEY]))["format"] > FORMAT:
                problem = f"has format {record['format']}, and this release reads up to {FORMAT}"
                raise invalid("path", f"{path} {problem}; upgrade flowtick")
            yield record, file
    except OSError as error:
        raise invalid("path", f"{path} cannot be read ({error})") from None
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        remedy = "delete it, and run the command that made it again"
        raise invalid("path", f"{path} is damaged, or is not a safetensors file ({error}); {remedy}") from None


def _checksum(record: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> int:
    value = zlib.crc32(json.dumps(record).encode())
    for name, array in sorted(arrays.items()):
        value = zlib.crc32(f"{name} {array.dtype.name} {list(array.shape)}".encode(), value)
        value = zlib.crc32(tensors.raw(array).data, value)
    return value
