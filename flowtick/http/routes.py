"""What each route does. A caller who leaves cancels its handler, and so its request."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
from functools import partial
from pathlib import Path
from typing import Any

from aiohttp import web
from grpc import StatusCode

from flowtick.client import calls
from flowtick.client.aio import AsyncClient
from flowtick.client.events import Event
from flowtick.errors import Error, quote
from flowtick.http import capabilities, errors, fields, replies
from flowtick.http.bodies import Memory, Reader, Share
from flowtick.http.fields import Order
from flowtick.service import probe

_PLAYGROUND = Path(__file__).parent / "playground"
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_PIECE_BYTES = 2**18
# A comment, which readers skip. It keeps proxies from closing a quiet stream.
_STILL_HERE = b":\n\n"


class Routes:
    def __init__(self, client: AsyncClient, gateway_tls: str | bool, stall_timeout: float) -> None:
        self._client = client
        self._gateway_tls = gateway_tls
        self._stall_timeout = stall_timeout
        self._memory = Memory()
        self._started = int(time.time())

    def table(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/images/generations", self._generations),
            web.post("/v1/images/edits", self._edits),
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._model),
            web.get("/v1/capabilities", self._capabilities),
            web.get("/health", self._health),
            _static("/", _PLAYGROUND / "index.html"),
            *(_static(f"/playground/{file.name}", file) for file in _PLAYGROUND.iterdir() if file.suffix in _TYPES),
        ]

    async def _health(self, _: web.Request) -> web.Response:
        healthy = await asyncio.to_thread(probe.healthy, self._client.address, self._gateway_tls)
        return web.json_response({"status": "ok" if healthy else "unavailable"}, status=200 if healthy else 503)

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": list((await self._listing()).values())})

    async def _model(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        models = await self._listing()
        if name not in models:
            raise _no_model(name)
        return web.json_response(models[name])

    async def _listing(self) -> dict[str, dict[str, Any]]:
        base = (await self._client.capabilities()).model
        shared = {"object": "model", "created": self._started, "owned_by": "flowtick"}
        models = {base: {"id": base, **shared}}
        for adapter in (await self._client.status()).adapter_details:
            details = {"parent": base, "rank": adapter.rank, "version": adapter.version}
            models.setdefault(adapter.name, {"id": adapter.name, **shared, **details})
        return models

    async def _capabilities(self, _: web.Request) -> web.Response:
        return web.json_response(capabilities.describe(await self._client.capabilities()))

    async def _generations(self, request: web.Request) -> web.StreamResponse:
        return await self._images(request, "image_generation")

    async def _edits(self, request: web.Request) -> web.StreamResponse:
        return await self._images(request, "image_edit")

    async def _images(self, request: web.Request, kind: str) -> web.StreamResponse:
        served = await self._client.capabilities()
        edit = kind == "image_edit"
        with self._memory.share() as share:
            given = await Reader(request, served.limits, share, with_files=edit).fields(self._stall_timeout)
            order = await asyncio.to_thread(fields.read, given, served, edit)
            answer = partial(self._stream, kind) if order.stream else self._whole
            async with contextlib.aclosing(self._events(order, share)) as events:
                return await answer(request, order, events)

    async def _events(self, order: Order, share: Share) -> AsyncGenerator[Event, None]:
        """The last is the result."""
        try:
            async with contextlib.aclosing(self._client.stream(**order.parameters)) as events:
                async for event in events:
                    if event.result:
                        share.add(sum(map(len, event.result.files)))
                    yield event
        except Error as error:
            if (error.code, order.names.get(error.field or "")) == (StatusCode.NOT_FOUND, "model"):
                raise _no_model(order.model) from None
            raise errors.renamed(error, order.names) from None

    async def _whole(self, request: web.Request, order: Order, events: AsyncIterator[Event]) -> web.StreamResponse:
        async for event in events:
            if event.result:
                body = await asyncio.to_thread(replies.whole, order, event.result)
                headers = {"Content-Type": "application/json", "X-Request-Id": event.result.request_id}
                response = web.StreamResponse(headers=headers | {"Content-Length": str(len(body))})
                await self._write(request, response, body)
                return response
        raise calls.cut_short()

    async def _stream(
        self, kind: str, request: web.Request, order: Order, events: AsyncIterator[Event]
    ) -> web.StreamResponse:
        """The status waits for the first event, so that a refusal has its own."""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"})
        previews = Counter[int]()  # by output
        try:
            async for event in events:
                data = _STILL_HERE
                if event.result:
                    data = await asyncio.to_thread(replies.completed, kind, order, event.result)
                elif event.image and previews[event.output] != order.partial_images:
                    data = await asyncio.to_thread(replies.partial, kind, order, event, previews[event.output])
                    previews[event.output] += 1
                elif event.kind == "progress" and order.progress:
                    data = replies.event(
                        f"{kind}.progress", {"phase": event.phase, "step": event.step, "total": event.total}
                    )
                await self._write(request, response, data)
        except Error as error:
            if not response.prepared:
                raise
            await self._write(request, response, replies.event("error", errors.body(error)))
        return response

    async def _write(self, request: web.Request, response: web.StreamResponse, data: bytes) -> None:
        await response.prepare(request)
        try:
            for start in range(0, len(data), _PIECE_BYTES):
                async with asyncio.timeout(self._stall_timeout):
                    await response.write(data[start : start + _PIECE_BYTES])
        except TimeoutError:
            if request.transport:
                request.transport.abort()
            raise ConnectionAbortedError("the reply was left unread") from None


def _no_model(name: str) -> Error:
    remedy = "choose one from /v1/models, or leave it out"
    return Error(f"model: {quote(name)} is not the model or a loaded adapter; {remedy}", StatusCode.NOT_FOUND, "model")


def _static(path: str, file: Path) -> web.RouteDef:
    data = file.read_bytes()

    async def send(_: web.Request) -> web.Response:
        return web.Response(body=data, content_type=_TYPES[file.suffix], charset="utf-8")

    return web.get(path, send)
