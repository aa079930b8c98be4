"""The `flowtick` command. Each subcommand is a module with `add_flags` and `run`.

They import NumPy and the client only when they run, which keeps `--help` quick.
"""

import argparse
import os
import sys
import warnings

import flowtick
from flowtick.cli import adapter, generate, rollout, serve, status, verify
from flowtick.cli.terminal import say
from flowtick.errors import Error, RequestWarning

COMMANDS = {
    "serve": serve,
    "generate": generate,
    "rollout": rollout,
    "status": status,
    "adapter": adapter,
    "verify": verify,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="flowtick", description="Images and FlowGRPO rollouts from flow-matching models."
    )
    parser.add_argument("--version", action="version", version=flowtick.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        # No abbreviations: a later flag would make one that works today ambiguous.
        module.add_flags(commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False))
    # Otherwise gRPC logs lines of its own when a server stops, or a handshake fails.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    # Each command prints a result's warnings in its own way.
    warnings.simplefilter("ignore", RequestWarning)
    flags = vars(parser.parse_args())
    try:
        COMMANDS[flags.pop("command")].run(flags)
    except Error as error:
        say(f"flowtick: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
