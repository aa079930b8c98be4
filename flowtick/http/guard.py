"""Who is let in: callers with a token, and no page of another site that a visitor has open."""

import ipaddress
from collections.abc import Sequence
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler
from grpc import StatusCode

from flowtick.errors import Error, quote
from flowtick.service.server import authorised

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data: blob:; "
        "media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
# The names by which a program on this machine, or in a container on it, finds it. No site can register them.
_LOCAL_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")


async def add_browser_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


class Guard:
    """It decides from the headers, before any body is read."""

    def __init__(self, tokens: Sequence[str], names: Sequence[str]) -> None:
        self._tokens = tokens
        self._names = {*_LOCAL_NAMES, *(name.lower() for name in names)}

    @web.middleware
    async def check(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not self._tokens and request.path != "/health":
            self._check_host(request)
        if request.method not in ("GET", "HEAD"):
            self._check_site(request)
        if self._tokens and request.path.startswith("/v1/"):
            self._check_token(request)
        return await handler(request)

    def _check_host(self, request: web.Request) -> None:
        """A site can point its own name at this server, and its pages then count as ours. They never have a token."""
        name = _hostname(f"//{request.host}")
        if name not in self._names and not _is_address(name):
            remedy = "use its IP address or localhost, list the name in --http-hosts, or set FLOWTICK_TOKEN"
            raise _forbidden("Host", f"this server does not answer to {quote(request.host)}; {remedy}")

    def _check_site(self, request: web.Request) -> None:
        """Browsers send Sec-Fetch-Site to secure addresses, and Origin with every POST. Programs send neither."""
        site = request.headers.get("Sec-Fetch-Site")
        origin = request.headers.get("Origin")
        if site is not None:
            ours = site == "same-origin"
        else:
            ours = origin is None or origin.partition("://")[2].lower() == request.host.lower()
        if not ours:
            remedy = "call this server from that site's own, or have a proxy pass the Host header on"
            raise _forbidden("Origin", f"a page of another site may not send requests; {remedy}")

    def _check_token(self, request: web.Request) -> None:
        offered = request.headers.get("Authorization", "")
        if not any(authorised(offered, token) for token in self._tokens):
            remedy = "give the server's token as the API key, in `Authorization: Bearer TOKEN`"
            raise Error(f"token: missing or wrong; {remedy}", StatusCode.UNAUTHENTICATED, "token")


def _forbidden(header: str, message: str) -> Error:
    return Error(f"{header}: {message}", StatusCode.PERMISSION_DENIED, header)


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
