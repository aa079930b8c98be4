"""The processes of the ranks other than 0. If one dies or freezes, this process exits, and is restarted whole."""

import multiprocessing
import os
import select
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import psutil

from flowtick.device import memory_file
from flowtick.errors import Error
from flowtick.service import process
from flowtick.service.logs import log

_FROZEN_SECONDS = 10
# A rank that is loading may be silent this many times longer: importing torch from a slow disk stops its heartbeat.
_STARTING_PATIENCE = 10


class Processes:
    def __init__(self, count: int) -> None:
        # The file through which the ranks find each other. It has no name, so a crash leaves nothing behind.
        self.meeting = memory_file.create("flowtick-ranks")
        self.pipes: list[Connection] = []
        self._children: list[subprocess.Popen[bytes]] = []
        self._loaded = False
        for rank in range(1, count + 1):
            self._start(rank)

    def replies(self) -> list[Any]:
        """The next message from each rank. One that is an Error is raised."""
        replies = [pipe.recv() for pipe in self.pipes]
        for reply in replies:
            if isinstance(reply, Error):
                raise reply
        return replies

    def note_loaded(self) -> None:
        self._loaded = True

    def abort(self, reason: str, **details: Any) -> NoReturn:
        log("error", f"{reason}, so the denoiser exits", **details)
        for child in self._children:
            child.kill()
        process.leave(1)

    def _start(self, rank: int) -> None:
        ours, theirs = multiprocessing.Pipe()
        heartbeat, beating = os.pipe()
        given = theirs.fileno(), beating
        command = [sys.executable, "-P", "-m", "denoise_svc.ranks.follower", *map(str, given)]
        with theirs:
            # In a group of its own, a rank that is stopped when this process dies gets SIGHUP from the kernel.
            child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=2, pass_fds=[*given, self.meeting], process_group=0
            )
        os.close(beating)
        self._children.append(child)
        self.pipes.append(ours)
        watched = rank, psutil.Process(child.pid), heartbeat
        threading.Thread(target=self._watch, args=watched, name=f"rank-{rank}", daemon=True).start()

    def _watch(self, rank: int, child: psutil.Process, heartbeat: int) -> NoReturn:
        """Missed beats are counted, since a clock also runs while this process is paused."""
        poller = select.poll()
        poller.register(heartbeat, select.POLLIN)
        missed = 0
        while missed * process.HEARTBEAT_INTERVAL < self._patience(child):
            if not poller.poll(1000 * process.HEARTBEAT_INTERVAL):
                missed += 1
            elif os.read(heartbeat, 4096):
                missed = 0
            else:
                self.abort("a rank has died", rank=rank)
        self.abort("a rank is frozen", rank=rank)

    def _patience(self, child: psutil.Process) -> float:
        if self._loaded or child.status() == psutil.STATUS_STOPPED:
            return _FROZEN_SECONDS
        return _FROZEN_SECONDS * _STARTING_PATIENCE
