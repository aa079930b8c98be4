"""How much of an upload is under way at once, which is what sets its speed over a long round trip."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import flowtick
from flowtick.options import MIB
from flowtick.service.channels import split


class Wire:
    """A proxy for one connection, which can hold back all that the server says."""

    def __init__(self, server):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.server = socket.create_connection(split(server))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.answering = threading.Event()
        self.answering.set()
        self.sent = 0
        self.progress = threading.Event()

    def run(self):
        with self.listener, self.server, self.listener.accept()[0] as client, contextlib.suppress(OSError):
            threading.Thread(target=self._answer, args=(client,), daemon=True).start()
            while data := client.recv(MIB):
                self.server.sendall(data)
                self.sent += len(data)
                self.progress.set()

    def _answer(self, client):
        with contextlib.suppress(OSError):
            while data := self.server.recv(MIB):
                self.answering.wait()
                client.sendall(data)


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "least", "most"), [([], 4, 9), ([f"--max-queue-bytes={1024 * MIB}"], 0.5, 1.1)])
def test_a_round_trip_carries_as_much_as_a_full_queue_has_room_for(running, bare_stages, flags, least, most):
    wire = Wire(running.gateway(bare_stages, *flags).address)
    with ThreadPoolExecutor(2) as threads, flowtick.Client(wire.address) as client:
        threads.submit(wire.run)
        client.status()
        wire.answering.clear()
        upload = threads.submit(client.update_weights, {"nothing": np.zeros(32 * MIB, np.uint8)})
        while wire.progress.wait(1):
            wire.progress.clear()
        in_one_trip = wire.sent
        wire.answering.set()
        assert upload.exception().field == "weights" and wire.sent > 32 * MIB
    assert least * MIB < in_one_trip < most * MIB
