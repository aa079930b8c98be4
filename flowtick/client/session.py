"""What a client remembers from call to call: whether its server has answered, what it sent there, and its warnings."""

import os
import re
import threading
import warnings
from dataclasses import dataclass, field

import grpc

from flowtick import v1 as pb
from flowtick.errors import Error, RequestWarning, quote
from flowtick.protocol.parameters import adapter_names


@dataclass(frozen=True)
class Sent:
    """By the name of each base tensor and each adapter that a client uploaded, the history that took it."""

    tensors: dict[str, str] = field(default_factory=dict)
    adapters: dict[str, str] = field(default_factory=dict)

    def check(self, result: pb.Result) -> None:
        """Refuse a result from a stack that has started again without these weights."""
        if not result.history:
            return
        lost = sorted(name for name, history in self.tensors.items() if history != result.history)
        if lost:
            raise _lost(f"{len(lost)} base tensors", f"send them again with update_weights: {quote(lost)}")
        for name in adapter_names(result.parameters):
            if self.adapters.get(name, result.history) != result.history:
                raise _lost(f"adapter {quote(name)}", "send it again with load_adapter")


def _lost(what: str, remedy: str) -> Error:
    problem = f"the stack restarted without the --state-dir that held the {what} that this client sent"
    return Error(f"{problem}; {remedy}", grpc.StatusCode.DATA_LOSS)


class Session:
    def __init__(self, address: str, queue_wait: float) -> None:
        self.address = address
        self.queue_wait = queue_wait
        # Whether a server was ever there, so that its silence is no mistake in the address.
        self.answered = False
        # Replaced whole, so that a request can hold on to what had been sent when it began.
        self.sent = Sent()
        self._warned: set[str] = set()
        self._lock = threading.Lock()
        self._pid = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that made the client."""
        return os.getpid() != self._pid

    def check_process(self) -> None:
        if self.is_inherited:
            problem = "this client belongs to the process that this one was forked from, and gRPC cannot be shared"
            remedy = (
                'call it from that process, or start this one with multiprocessing\'s "spawn" and make a client here'
            )
            raise Error(f"{problem}; {remedy}", grpc.StatusCode.FAILED_PRECONDITION)

    def note_upload(self, header: pb.WeightsHeader, reply: pb.WeightsVersion) -> None:
        with self._lock:
            tensors = self.sent.tensors | dict.fromkeys(reply.tensors, reply.history)
            adapters = dict(self.sent.adapters)
            if header.name:
                adapters[header.name] = reply.history
            self.sent = Sent(tensors, adapters)

    def note_unload(self, name: str) -> None:
        with self._lock:
            adapters = dict(self.sent.adapters)
            adapters.pop(name, None)
            self.sent = Sent(self.sent.tensors, adapters)

    def warn(self, warning: str) -> None:
        """Once for each cause: two warnings that differ only in their numbers have the same one."""
        cause = re.sub(r"\d+", "", warning)
        with self._lock:
            is_new = cause not in self._warned
            self._warned.add(cause)
        if is_new:
            warnings.warn(warning, RequestWarning, stacklevel=1)
