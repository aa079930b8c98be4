"""Keeps one service running on this machine."""

import itertools
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol

from flowtick.errors import Error
from flowtick.launcher.child import Child, Command
from flowtick.service import channels
from flowtick.service.logs import log

_LONGEST_PAUSE = 30.0
_ANNOUNCE_PAUSE = 0.5


class Supervisor(Protocol):
    """Its service's first address is `ready`; each later one goes to the `moved` that it was given."""

    role: str
    address: str
    ready: Future[str]

    def stop(self) -> None: ...


def announce(moved: Callable[[], None], stopped: threading.Event) -> None:
    """Call `moved` until it succeeds. It writes a file, and the disk may be full for a while."""
    for attempt in itertools.count():
        try:
            return moved()
        except OSError as error:
            if stopped.wait(_ANNOUNCE_PAUSE):
                return
            if attempt == 0:
                log("warning", "a stage's new address waits for room in TMPDIR", reason=str(error))


class LocalSupervisor:
    def __init__(
        self, command: Command, moved: Callable[[], None], same_port: bool = False, first_flags: Sequence[str] = ()
    ) -> None:
        """`first_flags` go to the first process, and not to its successors."""
        self.role = command.role
        self.address = ""
        self._command = command
        self._moved = moved
        self._same_port = same_port
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self.child = Child(command, *first_flags)
        self.ready = self.child.ready
        # What the first process asks for its successors: all there once it is ready.
        self.restart_flags = self.child.restart_flags
        threading.Thread(target=self._supervise, name=f"flowtick-{self.role}", daemon=True).start()

    def stop(self) -> None:
        """No service has anything to save, and a gateway that said goodbye would have its clients print that."""
        self.signal(signal.SIGKILL)
        self.child.process.wait()

    def signal(self, number: int) -> None:
        """Ask it to end, for good."""
        with self._lock:
            self._stopped.set()
        self.child.process.send_signal(number)

    def _supervise(self) -> None:
        if self.ready.exception():
            return
        self.address = self.ready.result()
        flags = list(self.restart_flags)
        if self._same_port:
            flags.append(f"--port={channels.split(self.address)[1]}")
        pause = 0.0
        while True:
            status = self.child.process.wait()
            if self._stopped.wait(pause):
                return
            log("warning", "restarting a service that ended", role=self.role, status=status)
            try:
                with self._lock:
                    if self._stopped.is_set():
                        return
                    self.child = Child(self._command, *flags)
                self.address = self.child.ready.result()
            except (Error, OSError) as error:
                pause = min(2 * pause + 0.5, _LONGEST_PAUSE)
                if not self._stopped.is_set():
                    log("error", "the service did not come back", role=self.role, reason=str(error))
            else:
                pause = 0.0
                announce(self._moved, self._stopped)
