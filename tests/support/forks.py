"""Stages and ranks that are forked from a process which has imported the libraries.

Importing them is nine tenths of a tiny stage's start. A fork is still a process of its own, which runs the same module
with the same flags over real sockets. Tests of starting, stopping, memory or the environment use the real thing.
"""

import contextlib
import gc
import multiprocessing.connection
import os
import runpy
import signal
import subprocess
import sys
import threading
from multiprocessing.reduction import DupFd
from types import SimpleNamespace
from unittest import mock

import flowtick
from flowtick.launcher import child

STAGES = ("encoder_svc", "denoise_svc")
_POLLING = threading.Lock()
_CONTEXT = multiprocessing.get_context("forkserver")
# Not gRPC, which does not survive a fork, and so nothing of ours.
_CONTEXT.set_forkserver_preload(
    ["torch", "torch._dynamo", "peft", "diffusers.models.transformers", "diffusers.models.autoencoders"]
)


def serve(*arguments, **flags):
    with forking():
        return flowtick.serve(*arguments, **flags)


def forking():
    """For the stages that `flowtick.serve` starts meanwhile. The gateway starts as it always does."""
    return mock.patch.object(child, "subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": popen}))


def popen(command, **options):
    """`subprocess.Popen`, but for a stage."""
    is_stage = "-m" in command and command[command.index("-m") + 1] in STAGES
    return (Fork if is_stage else subprocess.Popen)(command, **options)


class Fork:
    """As much of `subprocess.Popen` as the launcher and the tests use, for a command `python -m MODULE`."""

    def __init__(self, command, env, cwd=None, stdout=None, stderr=None, pass_fds=(), **_):
        self.args = command
        # By the number that each has in the command, or in any process.
        descriptors = {number: number for number in pass_fds} | {1: 1, 2: stderr.fileno() if stderr else 2}
        if stdout == subprocess.PIPE:
            reading, descriptors[1] = os.pipe()
            self.stdout = open(reading)  # noqa: SIM115
        sent = {number: _Descriptor(own) for number, own in descriptors.items()}
        words = command[command.index("-m") + 1 :]
        self._process = _CONTEXT.Process(target=_run, args=(words, dict(env), cwd or os.getcwd(), sent), daemon=True)
        with _POLLING:
            self._process.start()
        if stdout == subprocess.PIPE:
            os.close(descriptors[1])
        self.pid = self._process.pid
        self.returncode = None
        self._ended = threading.Event()
        threading.Thread(target=self._reap, daemon=True).start()

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        if not self._ended.wait(timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _reap(self):
        """The status can be read only once, and each `start` polls every earlier process."""
        multiprocessing.connection.wait([self._process.sentinel])
        with _POLLING:
            self.returncode = self._process.exitcode
        self._ended.set()


class _Descriptor:
    """Arrives in the fork as its own number for the same file."""

    def __init__(self, number):
        self._number = number

    def __reduce__(self):
        return _detach, (DupFd(self._number),)


def _detach(duplicate):
    return duplicate.detach()


def _run(words, environment, folder, descriptors):
    gc.freeze()
    threading.Thread(target=_follow_tests, daemon=True).start()
    for number in (1, 2):
        os.dup2(descriptors[number], number)
        os.close(descriptors.pop(number))
    for number in descriptors.values():
        os.set_inheritable(number, False)
    renamed = {f"--heartbeat={theirs}": f"--heartbeat={ours}" for theirs, ours in descriptors.items()}
    renamed[f"--parent={multiprocessing.parent_process().pid}"] = f"--parent={os.getppid()}"
    sys.argv = [renamed.get(word, word) for word in words]
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    runpy.run_module(words[0], run_name="__main__", alter_sys=True)


def _follow_tests():
    multiprocessing.parent_process().join()
    os._exit(1)
