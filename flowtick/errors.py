"""The one exception that flowtick raises, its form on the wire, and the one warning."""

import difflib
from collections.abc import Iterable
from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

# A status travels twice in a trailer, percent-encoded once, and clients refuse trailers over 8 KiB.
_MAX_MESSAGE_BYTES = 1200


class Error(Exception):
    """A failure, with its gRPC status `code` and the `field` at fault, if one is."""

    def __init__(
        self,
        message: str,
        code: grpc.StatusCode = grpc.StatusCode.INTERNAL,
        field: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.field = field
        self.retry_after = retry_after

    def __reduce__(self) -> tuple[Any, ...]:
        return Error, (str(self), self.code, self.field, self.retry_after)

    @property
    def problem(self) -> str:
        """The message without its field's name, for a caller that knows the field by another."""
        return str(self).removeprefix(f"{self.field}: ")

    def to_wire(self) -> tuple[grpc.StatusCode, str, tuple[tuple[str, bytes], ...]]:
        """The arguments of `context.abort`."""
        message = str(self).encode(errors="replace")[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
        status = status_pb2.Status(code=self.code.value[0], message=message)
        if self.field:
            violation = error_details_pb2.BadRequest.FieldViolation(field=self.field, description=message)
            status.details.add().Pack(error_details_pb2.BadRequest(field_violations=[violation]))
        if self.retry_after is not None:
            retry = error_details_pb2.RetryInfo()
            retry.retry_delay.FromNanoseconds(int(self.retry_after * 1e9))
            status.details.add().Pack(retry)
        return tuple(rpc_status.to_status(status))

    @classmethod
    def from_wire(cls, failure: Any) -> "Error":
        """The error in a failed call, blocking or asynchronous."""
        error = cls(failure.details() or failure.code().name, failure.code())
        status = _status(failure) or status_pb2.Status()
        bad = error_details_pb2.BadRequest()
        retry = error_details_pb2.RetryInfo()
        for detail in status.details:
            if detail.Unpack(bad):
                error.field = bad.field_violations[0].field
            elif detail.Unpack(retry):
                error.retry_after = retry.retry_delay.ToNanoseconds() / 1e9
        return error


class RequestWarning(UserWarning):
    """Part of a request was cut, or had no effect. `result.warnings` has all of a result's own."""


def is_transport_failure(failure: Any) -> bool:
    """Whether a call failed in gRPC itself, rather than with an Error that the server raised."""
    return _status(failure) is None


def _status(failure: Any) -> status_pb2.Status | None:
    try:
        return rpc_status.from_call(failure)
    except ValueError:  # gRPC or a proxy has put its own code or message in place of the server's
        return None


def invalid(field: str, message: str) -> Error:
    """A bad, unsupported or oversized value. `message` says what is wrong, and what to do."""
    return Error(f"{field}: {message}", grpc.StatusCode.INVALID_ARGUMENT, field)


def unavailable(message: str) -> Error:
    """A stage cannot take the work now; another replica, or a later try, may."""
    return Error(message, grpc.StatusCode.UNAVAILABLE)


def did_you_mean(name: str, known: Iterable[str], otherwise: str) -> str:
    """The remedy for an unknown name: the known one that is nearest to it, if any is near."""
    near = difflib.get_close_matches(name, known, 1)
    return f"did you mean {near[0]}?" if near else otherwise


def quote(text: object) -> str:
    """A caller's value, short and escaped, for a message."""
    shown = repr(text)
    return shown if len(shown) <= 160 else shown[:157] + "..."
