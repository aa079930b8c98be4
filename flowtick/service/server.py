"""The gRPC server that all three services run: token, TLS, errors, health, reflection and draining."""

import asyncio
import hmac
import ipaddress
import signal
import socket
import ssl
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.message import DecodeError, Message
from google.rpc import error_details_pb2  # noqa: F401 (reflection serves what is imported; grpcurl needs these)
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from flowtick.errors import Error, invalid
from flowtick.options import TOKEN_VARIABLE, ServerOptions
from flowtick.service import channels
from flowtick.service.logs import log
from flowtick.service.process import READY, RESTART_WITH

M = TypeVar("M", bound=Message)
_HEALTH_INTERVAL = 0.1
_OPTIONS = (
    *channels.KEEPALIVE,
    ("grpc.http2.min_ping_interval_without_data_ms", 2000),
    ("grpc.so_reuseport", 0),  # or two servers would share a port silently
    # Past its own limit on calls not yet handed to Python, gRPC cancels them; ours says when to retry.
    ("grpc.server.max_pending_requests", 2**20),
    ("grpc.server.max_pending_requests_hard_limit", 2**20),
    ("grpc.server_max_unrequested_time_in_server", 24 * 3600),  # seconds; by default it cancels them after 30
)


class Service(Protocol):
    name: str  # in the proto

    def register(self, server: grpc.aio.Server) -> None: ...

    def healthy(self) -> bool: ...


@dataclass(frozen=True)
class LimitedToken:
    """A second token, good only for some of the service's methods."""

    token: str
    methods: Collection[str]


async def read_request(context: Any, kind: type[M]) -> tuple[M, int]:
    """The request of a call with a streamed reply, and its size.

    Such handlers read it themselves. gRPC would read it before they could refuse it, and keep it twice until they end.
    """
    data = await context.read()
    if not isinstance(data, bytes):
        raise invalid("request", "did not arrive; send one message")
    try:
        return kind.FromString(data), len(data)
    except DecodeError:
        raise invalid("request", f"is not a {kind.__name__} message, or is nested too deeply to read") from None


def listenable(host: str, port: int, field: str = "port") -> socket.socket:
    """A socket bound to the address, or an error that says why there can be none."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise invalid("host", f"{host!r} cannot be resolved ({error}); give one of this machine's addresses") from None
    holder = socket.socket(family, kind)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        holder.bind(address)
    except OSError as error:
        holder.close()
        remedy = f"stop what uses it, or choose another --{field.replace('_', '-')}"
        raise invalid(field, f"cannot listen on {channels.join(host, port)} ({error.strerror}); {remedy}") from None
    return holder


def check(options: ServerOptions) -> grpc.ServerCredentials | None:
    """Find what would stop the server from starting, before a model is loaded. Returns its TLS credentials."""
    if not options.token:
        require_loopback(options)
    listenable(options.host, options.port).close()
    if options.tls_cert is None or options.tls_key is None:
        return None
    pair = channels.read_pem("tls_key", options.tls_key), channels.read_pem("tls_cert", options.tls_cert)
    tls_context(options)
    return grpc.ssl_server_credentials([pair])


def tls_context(options: ServerOptions) -> ssl.SSLContext | None:
    if options.tls_cert is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(options.tls_cert, options.tls_key, password="")
    except ssl.SSLError as error:
        raise invalid("tls_key", f"does not fit the certificate ({error}); give its own, unencrypted key") from None
    except OSError as error:
        raise invalid("tls_cert", f"or its key cannot be read ({error}); give the paths of PEM files") from None
    return context


def require_loopback(options: ServerOptions) -> None:
    """For a server without a token."""
    if options.published is None:
        with listenable(options.host, 0) as probe:
            host = probe.getsockname()[0]
    else:  # in Docker's form, where a port alone is published on every address
        host = options.published.rpartition(":")[0].strip("[]")
    if options.published == "none" or _is_loopback(host):
        return
    problem = f"is needed at {options.published or options.host}, or anyone who can reach that could use the server"
    raise invalid("token", f"{problem}; set {TOKEN_VARIABLE} to a secret, such as the output of `openssl rand -hex 24`")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def stop_signals(options: ServerOptions) -> asyncio.Queue[float]:
    """Each SIGTERM and SIGINT, as the seconds of grace that it gives."""
    stop: asyncio.Queue[float] = asyncio.Queue()
    for number, grace in ((signal.SIGTERM, options.drain_timeout), (signal.SIGINT, 0.0)):
        asyncio.get_running_loop().add_signal_handler(number, stop.put_nowait, grace)
    return stop


async def serve(
    service: Service,
    options: ServerOptions,
    max_request_bytes: int = -1,
    limited: LimitedToken | None = None,
    loopback_port: int | None = None,
    more_options: tuple[tuple[str, int], ...] = (),
) -> None:
    """Serve until SIGINT, or until SIGTERM and the end of the calls in flight."""
    limit = ("grpc.max_receive_message_length", min(max_request_bytes, 2**31 - 1))
    settings = dict([*_OPTIONS, limit, *more_options])
    server = grpc.aio.server(interceptors=[_Guard(options.token, limited)], options=list(settings.items()))
    checks = health.aio.HealthServicer()
    service.register(server)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = (service.name, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(names, server, descriptor_pool.Default())
    address = channels.join(options.host, options.port)
    credentials = check(options)
    port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    if loopback_port is not None:
        listenable("127.0.0.1", loopback_port, "loopback_port").close()
        print(f"{RESTART_WITH}--loopback-port={server.add_insecure_port(f'127.0.0.1:{loopback_port}')}", flush=True)

    stop = stop_signals(options)
    await _set_health(checks, service, False)
    await server.start()
    watching = asyncio.create_task(_watch_health(checks, service, channels.join(options.host, port)))
    grace = await stop.get()
    watching.cancel()
    log("info", "draining", seconds=grace)
    await _set_health(checks, service, False)
    draining = asyncio.create_task(server.stop(grace))
    # A second signal ends the wait.
    await asyncio.wait([draining, asyncio.create_task(stop.get())], return_when=asyncio.FIRST_COMPLETED)
    await server.stop(0)


async def _set_health(checks: Any, service: Service, healthy: bool) -> None:
    states = health_pb2.HealthCheckResponse
    for name in ("", service.name):
        await checks.set(name, states.SERVING if healthy else states.NOT_SERVING)


async def _watch_health(checks: Any, service: Service, address: str) -> None:
    healthy = announced = False
    while True:
        if service.healthy() != healthy:
            healthy = not healthy
            await _set_health(checks, service, healthy)
            log("info", "healthy" if healthy else "unhealthy", address=address)
        if healthy and not announced:
            print(READY + address, flush=True)
            announced = True
        await asyncio.sleep(_HEALTH_INTERVAL)


def authorised(offered: str, token: str) -> bool:
    """Whether an authorization header holds the token. It compares in constant time."""
    return hmac.compare_digest(offered.encode(errors="replace"), f"Bearer {token}".encode())


class _Guard(grpc.aio.ServerInterceptor):
    """Checks the token before a request is read, and turns our handlers' exceptions into statuses."""

    def __init__(self, token: str | None, limited: LimitedToken | None) -> None:
        self._token = token
        self._limited = limited

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        refusal = self._refusal(details)
        if refusal:
            return grpc.stream_stream_rpc_method_handler(_reporting(refusal))
        handler = await continuation(details)
        if handler is None or not details.method.startswith("/flowtick."):
            return handler
        if handler.unary_stream:  # see read_request
            return grpc.stream_stream_rpc_method_handler(
                _reporting(handler.unary_stream), response_serializer=handler.response_serializer
            )
        kind = next(kind for kind in ("unary_unary", "stream_unary", "stream_stream") if getattr(handler, kind))
        return handler._replace(**{kind: _reporting(getattr(handler, kind))})

    def _refusal(self, details: Any) -> Callable[..., Awaitable[None]] | None:
        service, _, method = details.method.removeprefix("/").partition("/")
        offered = dict(details.invocation_metadata).get("authorization", "")
        if not self._token or service == health.SERVICE_NAME or authorised(offered, self._token):
            return None
        if not self._limited or not authorised(offered, self._limited.token):
            return _deny
        return None if service == reflection.SERVICE_NAME or method in self._limited.methods else _forbid


async def _forbid(*_: Any) -> None:
    message = "token: the generate token cannot change weights, sleep or abort; use the server's main token"
    raise Error(message, grpc.StatusCode.PERMISSION_DENIED, "token")


async def _deny(*_: Any) -> None:
    remedy = "give the server's token in FLOWTICK_TOKEN, or as token="
    raise Error(f"token: missing or wrong; {remedy}", grpc.StatusCode.UNAUTHENTICATED, "token")


def _reporting(handler: Callable[[Any, Any], Awaitable[Any]]) -> Any:
    async def call(request: Any, context: Any) -> Any:
        try:
            return await handler(request, context)
        except Error as error:
            status = error.to_wire()
        except grpc.aio.InternalError:
            # The caller left in the middle of a write. After anything but a cancel, gRPC would try to send a status.
            raise asyncio.CancelledError from None
        except Exception as error:
            log("error", "handler failed", error=error)
            status = Error(f"an unexpected {type(error).__name__}; the server's log has the details").to_wire()
        try:
            await context.abort(*status)
        except grpc.aio.InternalError:
            raise asyncio.CancelledError from None

    return call
