"""One update on disk: a safetensors file, with the upload's header in its metadata, and the digest that guards it."""

import hashlib
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from google.protobuf import json_format

from flowtick import v1 as pb
from flowtick.errors import Error
from flowtick.protocol import adapter_keys, tensors

# What is written, checked and passed on at a time.
BLOCK_BYTES = 4 * 2**20
_HEADER_KEY = "flowtick_header"


class Damaged(Exception):
    """The file does not hold what was stored. The message completes "the file ..."."""


class Digest:
    """Names an update by its content, whatever its name and the order of its tensors.

    Each tensor has a CRC-32, because SHA-256 over the bytes would take longer than the rest of a push.
    """

    def __init__(self, header: pb.WeightsHeader) -> None:
        self._header = header
        self._left = [tensors.byte_size(spec, "weights") for spec in header.tensors]
        self._checksums = [0] * len(self._left)
        self._index = 0
        self.size = sum(self._left)

    def add(self, piece: bytes) -> None:
        rest = memoryview(piece)
        while rest:
            while not self._left[self._index]:
                self._index += 1
            part = rest[: self._left[self._index]]
            self._checksums[self._index] = zlib.crc32(part, self._checksums[self._index])
            self._left[self._index] -= len(part)
            rest = rest[len(part) :]

    def __str__(self) -> str:
        specs = zip(self._header.tensors, self._checksums, strict=True)
        listed = sorted([spec.name, spec.dtype, list(spec.shape), checksum] for spec, checksum in specs)
        lora = self._header.lora
        alpha = lora.alpha if lora.HasField("alpha") else None
        patterns = sorted(lora.alpha_pattern.items())
        scaling: list[object] = [self._header.HasField("lora"), alpha, patterns, lora.use_rslora]
        # An adapter that names no transformer is the first's, so naming that one changes nothing.
        if lora.transformer == adapter_keys.SECOND:
            scaling.append(lora.transformer)
        return hashlib.sha256(json.dumps([listed, scaling]).encode()).hexdigest()[:32]


def owners_alone(path: str, flags: int) -> int:
    """An opener for a file that no other user may read."""
    return os.open(path, flags, 0o600)


class Writer:
    def __init__(self, path: Path, header: pb.WeightsHeader) -> None:
        self.digest = Digest(header)
        front = _front(header)
        # Where the tensors' bytes begin.
        self.start = len(front)
        with open(path, "wb", opener=owners_alone) as file:
            file.write(front)
        self._file = path.open("ab")

    def write(self, block: list[bytes]) -> None:
        """Once this returns, other processes can read the block."""
        for piece in block:
            self.digest.add(piece)
            self._file.write(piece)
        self._file.flush()

    def make_durable(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


class Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                self.start = 8 + int.from_bytes(file.read(8), "little")
                if self.start > size:
                    raise Damaged("is cut short")
                table = json.loads(file.read(self.start - 8))
            self.header = json_format.Parse(table["__metadata__"][_HEADER_KEY], pb.WeightsHeader())
            self.digest = Digest(self.header)
        except FileNotFoundError:
            raise Damaged("is missing") from None
        except (ValueError, LookupError, TypeError, RecursionError, json_format.ParseError, Error):
            raise Damaged("has a broken header") from None
        if size != self.start + self.digest.size:
            raise Damaged(f"has {size} bytes in place of {self.start + self.digest.size}")

    def blocks(self, expected: str | None) -> Iterator[bytes]:
        """The tensors' bytes. The last block comes only if the digest matches, so no one gets a damaged whole."""
        left = self.digest.size
        if not left:
            self._check(expected)
        with self._path.open("rb") as file:
            file.seek(self.start)
            while left:
                block = file.read(min(left, BLOCK_BYTES))
                if not block:
                    raise Damaged("is cut short")
                self.digest.add(block)
                left -= len(block)
                if not left:
                    self._check(expected)
                yield block

    def _check(self, expected: str | None) -> None:
        if expected not in (None, str(self.digest)):
            raise Damaged("does not match its checksum")


def _front(header: pb.WeightsHeader) -> bytes:
    table: dict[str, object] = {"__metadata__": {_HEADER_KEY: json_format.MessageToJson(header, indent=None)}}
    start = 0
    for spec in header.tensors:
        end = start + tensors.byte_size(spec, "weights")
        code = tensors.SAFETENSORS_CODES[spec.dtype]
        table[spec.name] = {"dtype": code, "shape": [*spec.shape], "data_offsets": [start, end]}
        start = end
    text = json.dumps(table).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
