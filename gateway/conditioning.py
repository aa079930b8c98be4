"""The encoder's tensors at the gateway. Those of a repeated prompt are fetched once, and shared by its requests."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from cachetools import LRUCache

from flowtick import v1 as pb
from flowtick.protocol import parameters, tensors
from flowtick.v1 import stages_pb2_grpc

Arrays = dict[str, np.ndarray]
# The cache's size, as a share of --max-queue-bytes.
_CACHE_SHARE = 32
# What an entry costs beside its tensors' bytes.
_OVERHEAD = 1024
_CONDITIONING = pb.Job.CONDITIONING_FIELD_NUMBER
_DATA = pb.Tensor.DATA_FIELD_NUMBER
# A map's entry is a message of these two fields.
_KEY = 1
_VALUE = 2


class Recent:
    """The tensors of the latest prompts, by their keys in the encoder's cache."""

    def __init__(self, max_queue_bytes: int) -> None:
        self._held: LRUCache[bytes, Arrays] = LRUCache(max_queue_bytes // _CACHE_SHARE, _size)

    def get(self, key: bytes) -> Arrays | None:
        return self._held.get(key)

    def add(self, key: bytes, arrays: Arrays) -> None:
        if _size(arrays) <= self._held.maxsize:
            self._held[key] = arrays


@dataclass
class EncodedJob:
    """A job, and the encoder's tensors for it. Those stay out of its message, which would copy them several times."""

    message: pb.Job
    encoded: Arrays = field(default_factory=dict)

    def serialise(self) -> bytes:
        """The message with the tensors in its `conditioning`. On the wire, a message is its fields in any order."""
        parts: list[bytes | memoryview] = [self.message.SerializeToString()]
        for name, array in self.encoded.items():
            described = pb.Tensor(dtype=array.dtype.name, shape=array.shape).SerializeToString()
            tensor = _field(_VALUE, described, *_field(_DATA, tensors.raw(array).data))
            parts += _field(_CONDITIONING, *_field(_KEY, name.encode()), *tensor)
        return b"".join(parts)


class DenoiserStub(stages_pb2_grpc.DenoiserStub):
    """Its `Run` takes an `EncodedJob`."""

    def __init__(self, channel: Any) -> None:
        super().__init__(channel)
        self.Run = channel.unary_stream("/flowtick.v1.Denoiser/Run", EncodedJob.serialise, pb.Event.FromString)


def returned(job: pb.Job, capabilities: pb.Capabilities, encoded: Arrays | None = None) -> tuple[Arrays, list[str]]:
    """One copy of each tensor that the caller asked for, and the names of the others."""
    if job.method in ("generate", "decode"):
        return {}, []
    held = {name: tensors.decode(tensor) for name, tensor in job.conditioning.items()} | (encoded or {})
    arrays = {}
    for name in parameters.conditioning_names(capabilities):
        embeds = name.removesuffix("_mask")
        if name in held:
            arrays[name] = held[name]
        elif embeds in held:
            arrays[name] = np.ones(held[embeds].shape[:2], np.int64)
    named = job.request.outputs or arrays
    left_out = [name for name in arrays if name not in named]
    return {name: array for name, array in arrays.items() if name in named}, left_out


def _field(number: int, *parts: bytes | memoryview) -> list[bytes | memoryview]:
    """A length-delimited field of protobuf's wire format, whose contents are these parts."""
    return [_varint(number << 3 | 2), _varint(sum(map(len, parts))), *parts]


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*digits, number])


def _size(arrays: Mapping[str, np.ndarray]) -> int:
    return _OVERHEAD + sum(array.nbytes for array in arrays.values())
