"""Writing to a terminal, which would obey the control characters in a prompt or in a model's text."""

import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def inert(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str) -> None:
    """A message for the person, on standard error; standard output is for results."""
    print(inert(text), file=sys.stderr)
