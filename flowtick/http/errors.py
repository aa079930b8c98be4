"""Errors in OpenAI's form, with the statuses from which its SDKs choose an exception and whether to retry."""

import math
from collections.abc import Mapping
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from grpc import StatusCode

from flowtick.errors import Error, quote
from flowtick.service.logs import log

_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.ABORTED: 409,
    StatusCode.RESOURCE_EXHAUSTED: 413,  # when a later try would not fit either
    StatusCode.FAILED_PRECONDITION: 503,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES = {(StatusCode.UNAUTHENTICATED, "token"): "invalid_api_key", (StatusCode.NOT_FOUND, "model"): "model_not_found"}


def body(error: Error) -> dict[str, Any]:
    status = _status(error)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = _CODES.get((error.code, error.field or ""), error.code.name.lower())
    return {"error": {"message": str(error), "type": kind, "param": error.field, "code": code}}


def renamed(error: Error, names: Mapping[str, str]) -> Error:
    """The gateway's error, under the name by which the caller gave its field."""
    if error.field is None or error.field not in names:
        return error
    name = names[error.field]
    # "size: width must be …" says which half of it is at fault.
    kept = f"{error.field} " if name == "size" else ""
    return Error(f"{name}: {kept}{error.problem}", error.code, name, error.retry_after)


@web.middleware
async def answer_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Error as error:
        return _response(error)
    except web.HTTPMethodNotAllowed as refusal:
        message = f"{quote(request.path)} takes {refusal.headers['Allow']}, not {request.method}"
        answer = body(Error(message, StatusCode.INVALID_ARGUMENT))
        return web.json_response(answer, status=405, headers={"Allow": refusal.headers["Allow"]})
    except web.HTTPNotFound:
        routes = "/v1/images/generations, /v1/images/edits, /v1/models, /v1/capabilities, /v1/status and /health"
        return _response(Error(f"{quote(request.path)} is not a route; there are {routes}", StatusCode.NOT_FOUND))
    except ConnectionError:
        return web.Response(status=499)  # the caller has left, so no one reads this
    except Exception as error:
        if request.writer.output_size:
            raise  # too late for a status: aiohttp logs it, and closes the connection
        log("error", "handler failed", error=error)
        return _response(Error(f"an unexpected {type(error).__name__}; the server's log has the details"))


def _status(error: Error) -> int:
    if error.retry_after is not None:
        return 429
    if error.code == StatusCode.FAILED_PRECONDITION and error.field:  # such as an adapter's version that is gone
        return 409
    return _STATUSES.get(error.code, 500)


def _response(error: Error) -> web.Response:
    status = _status(error)
    headers = {}
    if error.retry_after is not None:
        headers["Retry-After"] = str(math.ceil(error.retry_after))
        headers["Retry-After-Ms"] = str(math.ceil(1000 * error.retry_after))
    elif status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    elif status in (500, 504) or (status == 409 and error.field):
        headers["X-Should-Retry"] = "false"  # the gateway has tried again wherever that could help
    return web.json_response(body(error), status=status, headers=headers)
