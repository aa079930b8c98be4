"""A request's body, JSON or a form, as one dict of fields. It is read within the gateway's limits."""

import asyncio
import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError
from grpc import StatusCode

from flowtick.errors import Error, invalid, quote

_PIECE_BYTES = 2**18
_MAX_PARTS = 4096
# Two prompts, each byte of which JSON may write as six, and the other fields.
_PROMPTS_IN_A_BODY = 16


class FormText(str):
    """A form's value. Forms have no types, so it may stand for a number, a switch or a list."""


class Memory:
    """The bytes of the bodies and replies in flight."""

    def __init__(self) -> None:
        self.bytes = 0

    @contextlib.contextmanager
    def share(self) -> Iterator["Share"]:
        share = Share(self)
        try:
            yield share
        finally:
            self.bytes -= share.bytes


class Share:
    """What one request counts for."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self.bytes = 0

    def add(self, size: int) -> None:
        self.bytes += size
        self._memory.bytes += size

    def check(self, limit: int) -> None:
        if self._memory.bytes > limit:
            message = f"the queue is full, at {self._memory.bytes} bytes; retry in 1 s, or raise --max-queue-bytes"
            raise Error(message, StatusCode.RESOURCE_EXHAUSTED, retry_after=1.0)


class Reader:
    def __init__(self, request: web.Request, limits: Mapping[str, int], share: Share, with_files: bool) -> None:
        self._request = request
        self._share = share
        self._with_files = with_files
        self._queue_bytes = limits["max_queue_bytes"]
        bounds = {"--max-request-bytes": limits["max_request_bytes"], "--max-queue-bytes": self._queue_bytes}
        if not with_files:
            bounds["--max-prompt-bytes"] = _PROMPTS_IN_A_BODY * max(limits["max_prompt_bytes"], 2**16)
        self._flag, self._most = min(bounds.items(), key=lambda bound: bound[1])

    async def fields(self, seconds: float) -> dict[str, Any]:
        self._check_size(self._request.content_length or 0)
        kind = self._request.content_type
        try:
            async with asyncio.timeout(seconds):
                if kind == "application/json":
                    return await self._json()
                if kind == "multipart/form-data" and self._with_files:
                    return await self._form()
        except TimeoutError:
            message = f"the request took over {seconds:g} s to arrive; raise --stall-timeout"
            raise Error(message, StatusCode.DEADLINE_EXCEEDED) from None
        except (ValueError, RuntimeError, HttpProcessingError, web.RequestPayloadError) as error:
            raise invalid("body", f"is not whole, valid {kind} ({quote(str(error))})") from None
        wanted = "multipart/form-data or application/json" if self._with_files else "application/json"
        raise invalid("Content-Type", f"must be {wanted}, not {quote(kind)}")

    async def _json(self) -> dict[str, Any]:
        data = bytearray()
        async for piece in self._request.content.iter_chunked(_PIECE_BYTES):
            self._count()
            data += piece
        fields = json.loads(data)
        if not isinstance(fields, dict):
            raise invalid("body", f'must be an object, such as {{"prompt": "a red circle"}}, not {quote(fields)}')
        return fields

    async def _form(self) -> dict[str, Any]:
        """`name[]`, or a name that comes again, makes a list."""
        values: dict[str, list[Any]] = {}
        lists = set()
        parts = 0
        async for part in await self._request.multipart():
            parts += 1
            if not isinstance(part, BodyPartReader) or not part.name or parts > _MAX_PARTS:
                raise invalid("body", f"must be a flat form of at most {_MAX_PARTS} named parts")
            data = bytearray()
            while not part.at_eof():
                data += await part.read_chunk(_PIECE_BYTES)
                self._count()
            name = part.name.removesuffix("[]")
            if name != part.name or name in values:
                lists.add(name)
            values.setdefault(name, []).append(FormText(data.decode()) if part.filename is None else bytes(data))
        return {name: items if name in lists else items[0] for name, items in values.items()}

    def _count(self) -> None:
        size = self._request.content.total_bytes
        self._check_size(size)
        self._share.add(size - self._share.bytes)
        self._share.check(self._queue_bytes)

    def _check_size(self, size: int) -> None:
        if size > self._most:
            message = f"body: is over {self._most} bytes; send less, or raise {self._flag}"
            raise Error(message, StatusCode.RESOURCE_EXHAUSTED, "body")
