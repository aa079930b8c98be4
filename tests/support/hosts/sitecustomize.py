"""A name server for a process that has this folder on its path: the JSON file in TEST_HOSTS maps names to addresses."""

import json
import os
import socket
from pathlib import Path

_resolve = socket.getaddrinfo


def getaddrinfo(host, *arguments, **keywords):
    addresses = json.loads(Path(os.environ["TEST_HOSTS"]).read_text()).get(host, [host])
    return [entry for address in addresses for entry in _resolve(address, *arguments, **keywords)]


socket.getaddrinfo = getaddrinfo
