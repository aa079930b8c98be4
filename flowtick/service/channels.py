"""Connections. gRPC ignores a misspelt option, so each of these has a test of its effect."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from flowtick.errors import invalid, quote
from flowtick.options import resolve_token

REQUEST_ID = "x-request-id"
# A request's size, by which a full queue can refuse it unread.
REQUEST_BYTES = "flowtick-request-bytes"
# Initial metadata by which a stage says that it has taken a job.
ACCEPTED = (("flowtick-accepted", "1"),)
# Together, on both ends, these find a frozen peer in 6 to 10 seconds.
KEEPALIVE = (
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
)
# gRPC would widen its windows until each call could buffer tens of megabytes, which no budget can see.
FIXED_WINDOWS = ("grpc.http2.bdp_probe", 0)
# That probe is a ping after each message, which times out if the caller is paused on receiving one.
PAUSABLE = (FIXED_WINDOWS, ("grpc.http2.lookahead_bytes", 2**22), ("grpc.http2.max_frame_size", 2**20))
_OPTIONS = (
    *KEEPALIVE,
    ("grpc.enable_http_proxy", 0),  # http_proxy would capture even loopback
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.min_reconnect_backoff_ms", 5000),  # despite its name, how long one try to connect may take
    ("grpc.use_local_subchannel_pool", 1),  # or a new channel would inherit an old one's back-off
    ("grpc.enable_retries", 0),  # which would keep a copy of what is sent
    ("grpc.max_receive_message_length", -1),
)


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split(address: str, field: str = "address") -> tuple[str, int]:
    host, _, port = address.rpartition(":") if isinstance(address, str) else ("", "", "")
    if not (host and "/" not in host and port.isascii() and port.isdigit() and 0 < int(port) < 65536):
        raise invalid(field, f"must be HOST:PORT, such as 127.0.0.1:50051, not {quote(address)}")
    return host.strip("[]"), int(port)


def read_pem(field: str, path: str | os.PathLike[str]) -> bytes:
    try:
        pem = Path(path).read_bytes()
    except (OSError, TypeError) as error:
        raise invalid(field, f"cannot be read ({error}); give the path of a PEM file") from None
    if b"-----BEGIN " not in pem:
        raise invalid(field, f"{path} is not in PEM form; convert it with openssl")
    return pem


@dataclass(frozen=True)
class Peer:
    """A server, and what it takes to be let in."""

    address: str
    metadata: tuple[tuple[str, str], ...] = ()
    credentials: grpc.ChannelCredentials | None = None
    # The name on its certificate, where the address is one that this name resolved to.
    name: str | None = None

    @classmethod
    def of(cls, address: str, token: str | None, tls: bool | str | os.PathLike[str] = False) -> "Peer":
        split(address)
        token = resolve_token(token)
        credentials = grpc.ssl_channel_credentials(None if tls is True else read_pem("tls", tls)) if tls else None
        return cls(address, (("authorization", f"Bearer {token}"),) if token else (), credentials)

    def open(self, library: Any, *more_options: tuple[str, int]) -> Any:
        """A channel of `grpc` or `grpc.aio`."""
        options = (*_OPTIONS, *more_options)
        if self.credentials is None:
            return library.insecure_channel(self.address, options)
        named = (("grpc.ssl_target_name_override", self.name),) if self.name else ()
        return library.secure_channel(self.address, self.credentials, (*options, *named))
