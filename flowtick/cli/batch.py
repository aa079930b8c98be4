"""What `rollout` and `generate --prompts` share: the flags of a batch, and its progress on the terminal."""

import argparse
import contextlib
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flowtick.batch import FORMATS
from flowtick.cli import flags as shared
from flowtick.cli.terminal import inert, interrupt_on_signals, say
from flowtick.errors import Error, invalid
from flowtick.protocol.parameters import PROMPTS

if TYPE_CHECKING:
    from flowtick.batch.folder import Folder
    from flowtick.batch.job import BatchRun
    from flowtick.batch.plan import Plan

_READING = ("format", "encoding", "column", "metadata", "parameter")
# Warnings and failures past this many are only in the manifest.
_MOST_MESSAGES = 20


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("many prompts")
    text = "a file of prompts, or - for standard input; columns named like parameters win over the flags"
    group.add_argument("--prompts", metavar="FILE", help=text)
    group.add_argument("--format", choices=FORMATS, help="(default: from the file's name)")
    group.add_argument("--encoding", metavar="NAME", help="such as cp1252 (default: UTF-8, or a byte-order mark's)")
    group.add_argument("--column", metavar="NAME", help="the column that holds the prompts (default: prompt)")
    text = "pass this column into the manifest, though it is named like a parameter; may be repeated"
    group.add_argument("--metadata", action="append", metavar="NAME", help=text)
    text = "have a column set a parameter, as in image=input_image; NAME alone is for tag and the like; may be repeated"
    group.add_argument("--parameter", action="append", metavar="NAME[=COLUMN]", help=text)
    text = "requests in flight (default: 4 to 32 for each denoiser, by the size of a group)"
    group.add_argument("--concurrency", type=int, metavar="INT", help=text)


def refuse_flags(flags: dict[str, Any]) -> None:
    """For a command that was given no --prompts."""
    for name in (*_READING, "concurrency"):
        if flags[name] is not None:
            raise invalid(name, "is for a file of prompts; give --prompts too, or leave this out")


def run(method: str, flags: dict[str, Any]) -> None:
    from flowtick.batch.folder import Folder
    from flowtick.batch.job import BatchRun
    from flowtick.batch.listing import SHEET

    if (output := flags["output"]) is None or output.suffix.lower() in (".png", ".safetensors") or output.is_file():
        raise invalid("output", "must name a folder for the results, such as -o results")
    if flags["concurrency"] is not None and flags["concurrency"] < 1:
        raise invalid("concurrency", f"must be at least 1, not {flags['concurrency']}")
    plan = _plan(method, flags)
    # A scheduler's SIGTERM, like Ctrl-C, should leave a manifest of what was made.
    interrupt_on_signals()
    try:
        with Folder(output, plan) as folder:
            if folder.migrates:
                _say_migration(folder)
            with shared.connect(flags) as client:
                job = BatchRun(plan, folder, client)
                _follow(job, plan, flags["concurrency"], output)
    except OSError as error:
        raise invalid("output", f"cannot be written ({error}); make room, or choose another place") from None
    say(f"contact sheet: {output / SHEET}")
    if job.missing:
        raise Error(f"{len(job.missing)} of {len(plan.rows)} prompts failed; run the command again to retry them")


def _plan(method: str, flags: dict[str, Any]) -> "Plan":
    from flowtick.batch import reader
    from flowtick.batch.plan import Plan
    from flowtick.batch.reader.rows import Row

    parameters = shared.parameters(flags)
    forms = [name for name in PROMPTS if name in parameters and not name.startswith("negative")]
    if flags["prompts"] is None:
        refuse_flags(flags)
        if not forms:
            raise invalid("prompt", 'is missing; give one, such as "a red circle", or --prompts FILE')
        rows = [Row("", {name: parameters.pop(name) for name in forms})]
    elif forms:
        raise invalid(forms[0], "was given with --prompts; give one of them")
    else:
        rows, notes = reader.read(flags["prompts"], **_reading(flags))
        for note in notes:
            say(note)
    seed = parameters.pop("seed", None)
    return Plan(method, rows, parameters, seed)


def _reading(flags: dict[str, Any]) -> dict[str, Any]:
    """How to read the prompt file. A folder of an earlier release keeps the meaning that its columns had."""
    from flowtick.batch import folder, migration
    from flowtick.batch.reader.rows import fold

    reading = {name: flags[name] for name in _READING if flags[name]}
    if migration.applies_to_file(flags["output"] / folder.SETTINGS):
        asked = {fold(entry.rpartition("=")[2]) for entry in reading.get("parameter", ())}
        kept = [name for name in migration.METADATA_COLUMNS if fold(name) not in asked]
        reading["metadata"] = [*reading.get("metadata", ()), *kept]
    return reading


def _say_migration(folder: "Folder") -> None:
    from flowtick.batch import migration

    say(f"{folder.path} was begun by an earlier release, and goes on with that release's defaults")
    doubt = migration.doubt(folder.stored)
    if doubt:
        say(f"warning: the results in {folder.path} may be wrong: {doubt}. To be sure, give another folder with -o")


def _follow(job: "BatchRun", plan: "Plan", concurrency: int | None, output: Path) -> None:
    from tqdm import tqdm

    total = len(plan.rows)
    before = len(plan.rows) - len(job.missing)
    if before:
        say(f"{output} already holds {before} of {total} prompts")
    began = time.monotonic()
    outputs = 0
    said = set[str]()
    # Results come in waves, so the rate is the whole run's. A log file gets few updates.
    how = {"unit": "prompt", "smoothing": 0, "mininterval": 0.1 if sys.stderr.isatty() else 10, "leave": False}
    try:
        with tqdm(total=total, initial=before, **how) as bar, contextlib.closing(job.run(concurrency)) as outcomes:
            for index, outcome in outcomes:
                place = plan.rows[index].place or "the prompt"
                if isinstance(outcome, Error):
                    messages = {place: f"{place} failed: {outcome}"}
                else:
                    messages = {warning: f"warning, first at {place}: {warning}" for warning in outcome.warnings}
                    outputs += len(outcome.seeds)
                for key, message in messages.items():
                    if key not in said and len(said) < _MOST_MESSAGES:
                        said.add(key)
                        bar.write(inert(message), sys.stderr)
                bar.set_postfix_str(f"{outputs / (time.monotonic() - began):.3g} outputs/s", refresh=False)
                bar.update()
    except (KeyboardInterrupt, Error) as cause:
        remedy = "" if isinstance(cause, Error) else "; run the same command to go on"
        say(f"stopped with {total - len(job.missing)} of {total} prompts saved in {output}{remedy}")
        raise
    if made := total - before - len(job.missing):
        seconds = time.monotonic() - began
        say(f"made {outputs} output(s) for {made} prompt(s) in {seconds:.1f} s, {outputs / seconds:.3g} outputs/s")
