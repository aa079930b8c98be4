"""The adapters of `--adapter`. Each is only where its name starts: a stack that is run again keeps what was trained."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.json_format import MessageToDict

import flowtick
from flowtick.checkpoint import hub
from flowtick.errors import Error, invalid, quote
from flowtick.options import START_ADAPTERS_FILE, AdapterOptions

# By name, the digest of the weights that the flag last loaded. None where the folder does not say.
Record = dict[str, str | None]


def find(chosen: AdapterOptions) -> dict[str, Any]:
    """Each one's weights, on this machine. A bad source is refused here, before a model is loaded."""
    found = {}
    for name, source in chosen.sources().items():
        with _naming(name):
            found[name] = hub.adapter(source) if isinstance(source, str) else source
            _upload(name, found[name])
    return found


def load(client: "flowtick.Client", adapters: dict[str, Any], state_dir: Path | None) -> None:
    """Load those that the stack lacks, and those whose weights have changed since the flag last loaded them."""
    if state_dir is None:
        for name, weights in adapters.items():
            with _naming(name):
                client.load_adapter(name, weights)
        return
    file = state_dir / START_ADAPTERS_FILE
    stored = client.status().adapters
    record: Record = _read(file) if file.exists() else dict.fromkeys(stored)
    for name, weights in adapters.items():
        with _naming(name):
            digest = _digest(name, weights)
            is_unchanged = name in record and record[name] in (None, digest)
            if not (name in stored and is_unchanged):
                client.load_adapter(name, weights)
        record[name] = digest
        _write(file, record)
    if not file.exists():
        _write(file, record)


def _upload(name: str, weights: Any) -> Any:
    from flowtick.client import uploads  # which imports NumPy

    return uploads.adapter(name, weights, None)


def _digest(name: str, weights: Any) -> str:
    """Of the tensors and their scaling, wherever the file lies and whenever it was written."""
    upload = _upload(name, weights)
    tensors = {}
    for spec, read in zip(upload.header.tensors, upload.readers, strict=True):
        tensors[spec.name] = [spec.dtype, list(spec.shape), hashlib.sha256(read().tobytes()).hexdigest()]
    described = json.dumps([tensors, MessageToDict(upload.header.lora)], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()


def _read(file: Path) -> Record:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise invalid("state_dir", f"{file} is damaged ({error}); delete it to keep the stored adapters") from None


def _write(file: Path, record: Record) -> None:
    draft = file.with_suffix(".new")
    try:
        draft.touch(0o600)
        draft.write_text(json.dumps(record, indent=1))
        draft.replace(file)
    except OSError as error:
        raise invalid("state_dir", f"{file} cannot be written ({error.strerror}); make room there") from None


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"adapter: {quote(name)}: {error}", error.code, "adapter") from None
