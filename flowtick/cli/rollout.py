"""Make FlowGRPO rollouts for a prompt, or a file of them, and save them in a folder."""

import argparse
from pathlib import Path
from typing import Any

from flowtick.cli import batch
from flowtick.cli import flags as shared


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="one prompt, in place of --prompts")
    text = "the folder for the results, the manifest and the contact sheet; a second run makes only what it lacks"
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", required=True, help=text)
    batch.add_flags(parser)
    shared.add_connection(parser)
    shared.add_parameters(parser)


def run(flags: dict[str, Any]) -> None:
    batch.run("rollout", flags)
