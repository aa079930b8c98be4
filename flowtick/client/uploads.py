"""Weights on the caller's side, from a dict, a file or a folder, as the parts of an upload."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from flowtick import v1 as pb
from flowtick.checkpoint import Checkpoint
from flowtick.client import adapter_sources, peft_model, sources
from flowtick.client.request import text
from flowtick.errors import Error, invalid, quote
from flowtick.protocol import adapter_keys, tensors

# A dict of tensors, a path, or for an adapter a model.
WeightsSource = Any
# Each message has a cost of its own, and larger ones than this fall out of the processor's cache.
_PIECE_BYTES = 2**20
_TRANSFORMERS = (adapter_keys.FIRST, adapter_keys.SECOND)


@dataclass
class Upload:
    """Tensors are read one at a time, as they are sent."""

    header: pb.WeightsHeader = field(default_factory=pb.WeightsHeader)
    readers: list[Callable[[], np.ndarray]] = field(default_factory=list)
    failure: Error | None = None

    def add(self, listed: Mapping[str, sources.Unread], prefix: str = "") -> None:
        for name, (dtype, shape, read) in listed.items():
            if dtype not in tensors.DTYPES:
                raise invalid("weights", f"{quote(name)} has dtype {dtype}; use one of {', '.join(tensors.FLOATS)}")
            self.header.tensors.add(name=prefix + name, dtype=dtype, shape=shape)
            self.readers.append(read)

    def parts(self) -> Iterator[pb.WeightsPart]:
        yield pb.WeightsPart(header=self.header)
        for piece in tensors.joined(self._arrays(), _PIECE_BYTES):
            yield pb.WeightsPart(data=piece)

    def _arrays(self) -> Iterator[np.ndarray]:
        for spec, read in zip(self.header.tensors, self.readers, strict=True):
            try:
                array = read()
            except (RuntimeError, TypeError, ValueError, OSError, MemoryError, SafetensorError) as error:
                # gRPC would hide an exception raised here. Ending early has the server refuse the whole upload.
                self.failure = invalid("weights", f"{quote(spec.name)} cannot be read ({error}); give whole tensors")
                return
            yield array

    @contextlib.contextmanager
    def blame(self) -> Iterator[None]:
        """Report a tensor that could not be read in place of the server's complaint that it never came."""
        try:
            yield
        except Error as error:
            raise self.failure or error from None


def base(weights: WeightsSource, transformer: str | None = None) -> Upload:
    upload = Upload()
    for owner, listed in _base_tensors(weights):
        if transformer is not None:
            adapter_keys.check_transformer(transformer, listed)
        owner = transformer or owner
        upload.add(listed, f"{owner}." if owner else "")
    return upload


def _base_tensors(weights: WeightsSource) -> Iterator[tuple[str | None, Mapping[str, sources.Unread]]]:
    """Those of each file, with the transformer that its folder is named after."""
    if isinstance(weights, Mapping):
        yield None, sources.from_dict(weights)
        return
    path = _path(weights)
    files = [path]
    if path.is_dir():
        parts = [name for name in _TRANSFORMERS if (path / name).is_dir()]
        files = [file for part in parts or [""] for file in _weight_files(path, part)]
    for file in files:
        folder = Path(os.path.abspath(file)).parent.name
        yield folder if folder in _TRANSFORMERS else None, sources.from_file(file)[0]


def adapter(name: str, weights: WeightsSource, alpha: float | None, transformer: str | None = None) -> Upload:
    if peft_model.is_model(weights):
        found = adapter_sources.from_model(weights, alpha)
    elif isinstance(weights, Mapping):
        found = adapter_sources.from_dict(weights, alpha)
    else:
        found = adapter_sources.from_path(_path(weights), alpha)
    if transformer is not None:
        adapter_keys.check_transformer(transformer, found.tensors)
        if found.config.transformer not in ("", transformer):
            problem = f"is {transformer}, but the model has its LoRA on {found.config.transformer}"
            raise invalid("transformer", f"{problem}; leave it out")
        found.config.transformer = transformer
    upload = Upload(pb.WeightsHeader(name=text("name", name), lora=found.config))
    upload.add(found.tensors)
    return upload


def _weight_files(folder: Path, part: str) -> list[Path]:
    try:
        return Checkpoint(folder.name, folder).weight_files(part)
    except Error as error:
        if error.field == "variant":
            problem = f"{folder / part} has its weights only in several variants"
            raise invalid("weights", f"{problem}; give the file itself") from None
        raise invalid("weights", error.problem) from None


def _path(weights: Any) -> Path:
    if not isinstance(weights, str | os.PathLike):
        raise invalid("weights", f"must be a dict of tensors, a file or a folder, not {type(weights).__name__}")
    if not os.path.exists(path := Path(weights).expanduser()):
        raise invalid("weights", f"{quote(str(path))} does not exist on the caller's machine; check the path")
    return path
