"""What happens to a caller's own process in the fault run: it forks, and it is paused."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil

import flowtick

_PAUSE_SECONDS = 15
_FORK_PATIENCE = 60
# It stops itself once its request is under way, as at a breakpoint. The run's own sleeps and damage may refuse it.
_PAUSED_CALLER = """
import json, os, signal, sys, time, flowtick
address, request, file = sys.argv[1:]
client = flowtick.Client(address)
while True:
    stream = client.stream(**json.loads(request))
    try:
        next(stream)
        break
    except flowtick.Error:
        time.sleep(0.5)
os.kill(os.getpid(), signal.SIGSTOP)
stream.result().save(file)
"""


def fork(stack: flowtick.Stack, client: flowtick.Client) -> str:
    """A child tries its parent's busy client, and cleans up as at its exit. Returns what went wrong, if anything."""
    pid = os.fork()
    if not pid:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_FORK_PATIENCE)
        try:
            client.status()
        except flowtick.Error:
            client.close()
            stack.close()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return f"a fork ended with {status}" if status else ""


def call_with_a_pause(address: str, request: dict[str, Any], file: Path) -> flowtick.Result:
    command = [sys.executable, "-c", _PAUSED_CALLER, address, json.dumps(request), str(file)]
    with subprocess.Popen(command) as caller:
        try:
            while psutil.Process(caller.pid).status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
                time.sleep(0.1)
            time.sleep(_PAUSE_SECONDS)
        finally:
            caller.send_signal(signal.SIGCONT)
    if caller.returncode:
        raise flowtick.Error("a caller that was paused did not get its result")
    return flowtick.load(file)
