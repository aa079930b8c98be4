"""Services started one by one, as an operator would, with no launcher to restart them."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import flowtick
from tests.support import forks

ROOT = Path(__file__).parents[2]
FAULTY = "--pipeline=tests.support.faulty:Faulty"
COMMAND = sys.executable, "-m", "flowtick"


class Service:
    def __init__(self, command, environment=None, popen=subprocess.Popen):
        self.log_file = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        environment = os.environ | (environment or {})
        self.process = popen(
            command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=self.log_file, text=True
        )
        self._address = None

    @property
    def address(self):
        """Waits until it is ready."""
        if self._address is None:
            line = self.process.stdout.readline()
            assert line.startswith("ready on "), line + self.log
            self._address = line.split()[-1]
        return self._address

    @property
    def log(self):
        return Path(self.log_file.name).read_text()

    def stop(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()


class Services(contextlib.ExitStack):
    def __init__(self, forked=False):
        super().__init__()
        self._popen = forks.popen if forked else subprocess.Popen

    def run(self, *command, environment=None):
        service = Service([str(word) for word in command], environment, self._popen)
        self.callback(service.stop)
        return service

    def start(self, module, *flags, environment=None):
        parent = f"--parent={os.getpid()}"
        return self.run(sys.executable, "-m", module, "--port=0", parent, *flags, environment=environment)

    def encoder(self, *flags):
        return self.start("encoder_svc", "--device=cpu", "--threads=1", *flags)

    def denoiser(self, *flags):
        return self.start("denoise_svc", "--device=cpu", "--threads=1", FAULTY, *flags)

    def stages(self, *flags):
        return self.encoder(*flags), self.denoiser(*flags)

    def gateway(self, stages, *flags, reset=True):
        """Tests share stages, so by default it drops the weights that an earlier gateway left there."""
        flags += ("--reset-weights",) * reset
        encoder, *denoisers = stages
        targets = [f"--encoder={encoder.address}", *(f"--denoiser={denoiser.address}" for denoiser in denoisers)]
        return self.start("gateway", *targets, *flags)

    def client(self, service, **options):
        return self.enter_context(flowtick.Client(service.address, **options))


def with_names(file):
    """The environment of a process that looks names up in this JSON file."""
    return {"PYTHONPATH": str(ROOT / "tests/support/hosts"), "TEST_HOSTS": str(file)}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def program(name):
    """One that `make test-slow` installs where it can. CI must have them all."""
    found = shutil.which(name, path=os.pathsep.join([str(ROOT / ".tools/conda/bin"), os.environ["PATH"]]))
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return found


def gone(pids):
    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(alive, pids))
