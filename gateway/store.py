"""The stack's state on disk: `state.json`, and each update that it names as `updates/ID.safetensors`."""

import asyncio
import contextlib
import fcntl
import json
import os
import re
import uuid
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import BinaryIO

import grpc
from google.protobuf import json_format

from flowtick import tensors
from flowtick import v1 as pb
from flowtick.errors import Error, invalid

FORMAT = 1
_HEADER_KEY = "flowtick_header"
_UPDATE_FILE = re.compile(r"[0-9a-f]{32}\.safetensors")
_WRITE_BYTES = 8 * 2**20


class Store:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.state = pb.StageState()
        # The checkpoint that the updates belong to; empty while there are none.
        self.fingerprint = ""
        try:
            (folder / "updates").mkdir(parents=True, exist_ok=True)
            self._lock = (folder / "lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise invalid("state_dir", f"another gateway uses {folder}; give each its own") from None
        except OSError as error:
            raise invalid("state_dir", f"{folder} cannot be written ({error.strerror}); give another folder") from None
        if (folder / "state.json").exists():
            self._load()
        for file in (folder / "updates").iterdir():
            if _UPDATE_FILE.fullmatch(file.name) and file.stem not in _updates(self.state):
                file.unlink()  # an upload that a crash cut short

    def _load(self) -> None:
        remedy = "restore it, or give an empty folder and send the weights again"
        try:
            saved = json.loads((self._folder / "state.json").read_bytes())
            if saved["format"] != FORMAT:
                raise invalid("state_dir", f"{self._folder} is in format {saved['format']}; upgrade flowtick")
            self.fingerprint = saved["fingerprint"]
            json_format.ParseDict(saved["state"], self.state)
        except (ValueError, KeyError, TypeError, json_format.ParseError) as error:
            raise invalid("state_dir", f"{self._folder / 'state.json'} is damaged ({error}); {remedy}") from None
        for update in _updates(self.state):
            if not self._path(update).exists():
                raise invalid("state_dir", f"{self._path(update)} is missing; {remedy}")

    async def commit(self, state: pb.StageState, fingerprint: str) -> None:
        """Make `state` the stack's, durably, and delete the updates that it no longer needs."""
        fingerprint = fingerprint if _updates(state) else ""
        saved = {"format": FORMAT, "fingerprint": fingerprint, "state": json_format.MessageToDict(state)}

        def write() -> None:
            with (draft := self._folder / "state.json.new").open("wb") as file:
                file.write(json.dumps(saved, indent=1, sort_keys=True).encode())
                _flush(file)
            _flush_folder(self._folder / "updates")
            draft.replace(self._folder / "state.json")
            _flush_folder(self._folder)

        with _disk():
            await asyncio.to_thread(write)
        dropped = _updates(self.state) - _updates(state)
        self.state, self.fingerprint = state, fingerprint
        for update in dropped:
            await asyncio.to_thread(self.discard, update)

    async def write(self, header: pb.WeightsHeader, data: AsyncIterator[bytes]) -> str:
        """Keep an upload, and return its ID. `data` raises unless it holds exactly the header's bytes."""
        update, offset = uuid.uuid4().hex, 0
        table: dict[str, object] = {"__metadata__": {_HEADER_KEY: json_format.MessageToJson(header, indent=None)}}
        for spec in header.tensors:
            span = [offset, offset := offset + tensors.byte_size(spec, "weights")]
            table[spec.name] = {
                "dtype": tensors.SAFETENSORS_CODES[spec.dtype],
                "shape": [*spec.shape],
                "data_offsets": span,
            }
        front = json.dumps(table).encode()
        front += b" " * (-len(front) % 8)
        try:
            with _disk(), self._path(update).open("wb") as file:
                held = bytearray(len(front).to_bytes(8, "little") + front)
                async for piece in data:
                    held += piece
                    if len(held) >= _WRITE_BYTES:
                        await asyncio.to_thread(file.write, held)
                        held = bytearray()
                file.write(held)
                await asyncio.to_thread(_flush, file)
        except BaseException:
            self.discard(update)
            raise
        return update

    @contextlib.contextmanager
    def read(self, update: str) -> Iterator[AsyncIterator[pb.WeightsPart]]:
        """An update as the parts of an upload, named by its ID."""

        async def parts(file: BinaryIO, header: pb.WeightsHeader) -> AsyncIterator[pb.WeightsPart]:
            yield pb.WeightsPart(header=header)
            while block := await asyncio.to_thread(file.read, _WRITE_BYTES):
                for piece in tensors.pieces(block):
                    yield pb.WeightsPart(data=piece)

        with contextlib.ExitStack() as opened:
            try:
                file = opened.enter_context(self._path(update).open("rb"))
                table = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), 2**30)))
                header = json_format.Parse(table["__metadata__"][_HEADER_KEY], pb.WeightsHeader())
            except (OSError, ValueError, KeyError, json_format.ParseError) as error:
                message = f"the stored update {update} cannot be read ({error}); send those weights again"
                raise Error(message, grpc.StatusCode.DATA_LOSS) from None
            header.name = update
            yield parts(file, header)

    def discard(self, update: str) -> None:
        """Delete an update, unless the state needs it."""
        if update not in _updates(self.state):
            self._path(update).unlink(missing_ok=True)

    def _path(self, update: str) -> Path:
        return self._folder / "updates" / f"{update}.safetensors"


def _updates(state: pb.StageState) -> set[str]:
    return {*state.base.values(), *state.adapters.values()}


def _flush(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _flush_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"the gateway cannot write to its --state-dir ({error.strerror}); make room there, and try again"
        raise Error(message, grpc.StatusCode.RESOURCE_EXHAUSTED) from None
