"""A command's terminal: Ctrl-C, and output that is safe from the control characters in a prompt or a model's text."""

import re
import signal
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def inert(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str) -> None:
    """A message for the person, on standard error; standard output is for results."""
    print(inert(text), file=sys.stderr)


def interrupt_on_signals() -> None:
    """Have SIGTERM, like Ctrl-C, raise KeyboardInterrupt."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
