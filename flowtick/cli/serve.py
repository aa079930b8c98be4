"""Run the stack until Ctrl-C; SIGTERM lets the requests in flight finish."""

import argparse
import queue
import signal
from typing import Any

from flowtick import options
from flowtick.cli.terminal import interrupt_on_signals
from flowtick.service import logs
from flowtick.service.process import READY


def add_flags(parser: argparse.ArgumentParser) -> None:
    for title, group in options.SERVE.items():
        group.add_flags(parser, title)


def run(flags: dict[str, Any]) -> None:
    from flowtick.launcher.stack import Stack

    logs.configure("launcher", options.ServerOptions.pick(flags).log_level)
    interrupt_on_signals()
    with Stack(flags) as stack:
        received: queue.SimpleQueue[int] = queue.SimpleQueue()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: received.put(number))
        print(READY + stack.address, flush=True)
        if stack.http_address:
            url = f"{'https' if 'tls_cert' in flags else 'http'}://{stack.http_address}"
            print(f"the playground is at {url}/ and OpenAI's routes at {url}/v1", flush=True)
        if _next(received) == signal.SIGTERM:
            interrupt_on_signals()
            stack.drain()


def _next(received: "queue.SimpleQueue[int]") -> int:
    # A signal that lands on another thread does not wake this one.
    while True:
        try:
            return received.get(timeout=0.2)
        except queue.Empty:
            continue
