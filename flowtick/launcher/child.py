"""One service process, from its start to its end."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from flowtick.errors import Error
from flowtick.service.process import FAILED, READY, RESTART_WITH

_ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Command:
    role: str
    module: str
    flags: list[str]
    # Tokens go here: a command line is public.
    environment: dict[str, str] = field(default_factory=dict)


class Child:
    def __init__(self, command: Command, *flags: str) -> None:
        self._role = command.role
        # Its address, once it is warm; or why it never was.
        self.ready: Future[str] = Future()
        # What it says that its successor must be given.
        self.restart_flags: list[str] = []
        environment = {"GRPC_VERBOSITY": "ERROR", **os.environ, **command.environment}
        if (_ROOT / "pyproject.toml").exists():  # a checkout, which may not be installed
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, (str(_ROOT), os.environ.get("PYTHONPATH"))))
        self.process = subprocess.Popen(
            # -P, so that a folder named "gateway" in the working directory is not taken for ours.
            [sys.executable, "-P", "-m", command.module, *command.flags, *flags, f"--parent={os.getpid()}"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            env=environment,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C reaches the launcher alone, which stops its children in order
        )
        threading.Thread(target=self._listen, name=f"flowtick-{command.role}", daemon=True).start()

    def wait(self, patience: float) -> None:
        """For its end. Past `patience` seconds, it is killed."""
        try:
            self.process.wait(patience)
        except subprocess.TimeoutExpired:
            pass
        finally:
            self.process.kill()
            self.process.wait()

    def _listen(self) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                if line.startswith(READY) and not self.ready.done():
                    self.ready.set_result(line.removeprefix(READY).strip())
                elif line.startswith(RESTART_WITH) and not self.ready.done():
                    self.restart_flags.append(line.removeprefix(RESTART_WITH).rstrip("\n"))
                elif line.startswith(FAILED) and not self.ready.done():
                    message, code, at_fault = json.loads(line.removeprefix(FAILED))
                    self.ready.set_exception(Error(message, grpc.StatusCode[code], at_fault))
                else:
                    sys.stderr.write(line)
        if not self.ready.done():
            killed = self.process.wait() == -signal.SIGKILL
            cause = "was killed, most likely for lack of memory; use a smaller model or --dtype bfloat16"
            self.ready.set_exception(
                Error(f"the {self._role} " + (cause if killed else "did not start; see its log above"))
            )
