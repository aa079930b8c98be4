"""What the blocking and the asynchronous client decide alike: the call to make, its errors, and when to try again."""

import math
import random
import time
from collections.abc import Mapping
from typing import Any

import grpc

from flowtick import v1 as pb
from flowtick.client import request as requests
from flowtick.client.session import Session
from flowtick.errors import Error, invalid, is_transport_failure
from flowtick.protocol.parameters import ROLLOUT_ONLY, given, timeout
from flowtick.service.channels import REQUEST_BYTES

# Seconds past `timeout` that the gateway gets to report it, before the client gives up on its own.
_GRACE = 0.5
_LONGEST_WAIT = 5.0
# Seconds between the tries of a request whose stack is asleep or gone.
_OUTAGE_INTERVAL = 0.2
# How a call ends when its server goes away.
LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


class Outage:
    """How the prompts of one list wait while their stack sleeps or restarts. They share one clock."""

    def __init__(self, patience: float) -> None:
        """`patience` is the seconds for which the server may be gone. A sleep has no limit."""
        self._patience = patience
        self._gone_since: float | None = None

    def end(self) -> None:
        self._gone_since = None

    def is_worth_waiting_for(self) -> bool:
        """Call this when the server does not answer."""
        now = time.monotonic()
        since = self._gone_since or now
        self._gone_since = since
        return now - since < self._patience


class Call:
    """A request, over all its tries."""

    def __init__(
        self, method: str | None, parameters: Mapping[str, Any], session: Session, outage: Outage | None = None
    ) -> None:
        """With no method, this is a stream: of a rollout if any parameter belongs to one."""
        self.request = request = requests.build(parameters)
        self.method = method or ("Rollout" if set(given(request)) & set(ROLLOUT_ONLY) else "Generate")
        if not request.HasField("progress"):
            request.progress = method is None
        if not request.HasField("output_type") and method != "Encode":
            request.output_type = "pil"
        self.metadata = ((REQUEST_BYTES, str(request.ByteSize())),)
        _refuse_empty_window(self.method.lower(), parameters, request)
        self.session = session
        self._outage = outage
        self._sent = session.sent
        self._tries = 0
        self._timeout = timeout(request)
        self._began = time.monotonic()
        self._queued_since = self._began

    def next_try(self) -> tuple[pb.Request, float | None]:
        """The request and its gRPC timeout."""
        self._sent = self.session.sent
        if self._timeout is None:
            return self.request, None
        if self._tries:
            self.request.timeout = max(self._seconds_left(), 1e-3)
        return self.request, self.request.timeout + _GRACE

    def receive(self, message: pb.Event) -> None:
        """Call this with each message of a reply."""
        self._note_answer()
        if message.HasField("result"):
            self._sent.check(message.result)
            for warning in message.result.warnings:
                self.session.warn(warning)

    def back_off(self, failure: grpc.RpcError) -> float:
        """Seconds to wait before the next try. Raises the failure as an Error if there is to be none."""
        error = explain(failure, self.session, self.request)
        self._tries += 1
        if not is_transport_failure(failure):
            self._note_answer()
        if error.retry_after is not None:
            wait = min(error.retry_after * 1.5 ** min(self._tries - 1, 20), _LONGEST_WAIT) * random.uniform(1, 1.5)
            queued = time.monotonic() - self._queued_since
            if queued + wait < self.session.queue_wait and wait < self._seconds_left():
                return wait
        elif self._waits_out(failure, error):
            if self._seconds_left() <= 0:
                message = f"timeout: {self._timeout:g} s passed while the request waited ({error})"
                raise Error(message, grpc.StatusCode.DEADLINE_EXCEEDED, "timeout") from None
            self._queued_since = time.monotonic()
            return min(_OUTAGE_INTERVAL * random.uniform(0.5, 1.5), self._seconds_left())
        raise error from None

    def _waits_out(self, failure: grpc.RpcError, error: Error) -> bool:
        if self._outage is None:
            return False
        if is_transport_failure(failure):
            return error.code in LOST and self.session.answered and self._outage.is_worth_waiting_for()
        # Every other precondition is that of a field.
        is_asleep = error.code == grpc.StatusCode.FAILED_PRECONDITION and error.field is None
        return is_asleep

    def _note_answer(self) -> None:
        self.session.answered = True
        if self._outage:
            self._outage.end()

    def _seconds_left(self) -> float:
        return (self._timeout or math.inf) - (time.monotonic() - self._began)


def _refuse_empty_window(method: str, parameters: Mapping[str, Any], request: pb.Request) -> None:
    """The gateway cannot see it: on the wire an empty list is unset, which would put noise on every step."""
    if method != "rollout" or parameters.get("sde_steps") is None:
        return
    if not (request.sde_steps or request.HasField("sde_window_size")):
        remedy = "for no noise, call generate, or leave sde_steps out and give noise_level=0 and logprobs=False"
        raise invalid("sde_steps", f"is empty, and a rollout needs a window; {remedy}")


def explain(failure: Any, session: Session, request: pb.Request | None = None) -> Error:
    """A server's own error, or gRPC's in plain words."""
    error = Error.from_wire(failure)
    if not is_transport_failure(failure):
        return error
    address = session.address
    if error.code == grpc.StatusCode.UNAVAILABLE:
        remedy = "start it with `flowtick serve`, or check the address and whether it uses TLS"
        if session.answered:
            remedy = "it has stopped or is restarting, or this process was paused for longer than its --stall-timeout"
        error = Error(f"no flowtick server answers at {address}; {remedy}", error.code)
        error.add_note(f"gRPC says: {failure.details()}")
    elif error.code == grpc.StatusCode.DEADLINE_EXCEEDED:
        error = Error(f"timeout: {address} did not answer in time; allow longer", error.code, "timeout")
    elif error.code == grpc.StatusCode.RESOURCE_EXHAUSTED and request is not None:
        largest = max(request.ListFields(), key=lambda item: pb.Request(**{item[0].name: item[1]}).ByteSize())[0].name
        error = invalid(largest, f"makes the request too large ({error}); send less, or raise --max-request-bytes")
    return error


def check(method: str, parameters: Mapping[str, Any]) -> pb.CheckRequest:
    checked = pb.CheckRequest(method=requests.text("method", method), request=requests.build(parameters))
    _refuse_empty_window(method, parameters, checked.request)
    return checked


def closed(cause: Exception) -> Error:
    return Error(f"the client is closed ({cause}); make a new one", grpc.StatusCode.CANCELLED)


def cut_short() -> Error:
    return Error("the reply ended without a result; send the request again", grpc.StatusCode.UNAVAILABLE)
