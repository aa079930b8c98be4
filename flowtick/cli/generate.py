"""Make images, clips or text, from a prompt or a file of them."""

import argparse
import contextlib
import itertools
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from flowtick.cli import batch
from flowtick.cli import flags as shared
from flowtick.cli.terminal import inert, say
from flowtick.errors import invalid
from flowtick.protocol.parameters import PROMPTS, ROLLOUT_ONLY

if TYPE_CHECKING:
    from flowtick import Client, Result

# The output_type that a file's name asks for.
_SUFFIXES = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp", ".mp4": "mp4"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help='for the demo model, such as "a red circle"')
    text = "a .png, .jpg, .webp or .mp4 file (default: out.png or .mp4, then out2.png and so on)"
    text += "; several are numbered; tensors go in .npy"
    parser.add_argument("-o", "--output", type=Path, metavar="PATH", help=f"{text}. With --prompts, a folder")
    batch.add_flags(parser)
    shared.add_connection(parser)
    shared.add_parameters(parser, without=ROLLOUT_ONLY)


def run(flags: dict[str, Any]) -> None:
    from flowtick.client import request

    if flags["prompts"] is not None:
        batch.run("generate", flags)
        return
    batch.refuse_flags(flags)
    parameters = shared.parameters(flags)
    output = flags["output"] or Path("out.png")
    # All that can be checked is, before a stack is started.
    if parameters.keys().isdisjoint((*PROMPTS, "past_key_values", "image")):
        raise invalid("prompt", 'is missing; try: flowtick generate "a red circle" -o out.png')
    kind = _SUFFIXES.get(output.suffix.lower())
    if parameters.get("return_kv"):
        output = flags["output"] or Path("out.safetensors")
        if output.suffix != ".safetensors":
            raise invalid("output", f"{output} cannot hold a KV cache; give a name such as out.safetensors")
        kind = "latent"
    if kind is None or os.path.isdir(output):
        raise invalid("output", f"{output} is not the name of a PNG, JPEG, WebP or MP4 file; give one such as out.png")
    if parameters.setdefault("output_type", kind) not in (kind, "latent"):
        raise invalid("output_type", f"the command writes {output}; give {kind} or latent, or another -o")
    request.build(parameters)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(output.parent, os.W_OK):
            raise PermissionError(f"{output.parent} is read-only")
        with shared.connect(flags) as client:
            served = client.capabilities()
            if served.description:
                say(served.description)
            if "fps" in served.parameters and flags["output"] is None and "output_type" not in flags:
                output = Path("out.mp4")
                parameters["output_type"] = "mp4"
            result = _follow(client, parameters)
        for warning in result.warnings:
            say(f"warning: {warning}")
        _save(result, output, replaces=flags["output"] is not None)
    except OSError as error:
        raise invalid("output", f"cannot be written ({error}); choose another place") from None


def _follow(client: "Client", parameters: dict[str, Any]) -> "Result":
    from tqdm import tqdm

    from flowtick.client import calls

    with client.stream(**parameters) as events, tqdm(desc="queued", unit="step", leave=False) as bar:
        for event in events:
            if event.result:
                return event.result
            if event.kind == "progress":
                bar.set_description_str(event.phase, refresh=False)
                bar.total = event.total or None
                bar.update(event.step - bar.n)
    raise calls.cut_short()


def _save(result: "Result", output: Path, replaces: bool) -> None:
    """Only a name that the user gave `replaces` a file."""
    if result.text is not None:
        print(inert(result.text))
    if result.finish_reason == "length":
        say("warning: the text stopped at --max-tokens")
    files = _files(result, output.suffix)
    stem = output.stem if replaces else _claim_stem(output, [file.ending for file in files])
    for file in files:
        path = output.with_name(stem + file.ending)
        file.write(path)
        say(f"wrote {path}{file.note}")


class _File(NamedTuple):
    # What follows the stem in its name.
    ending: str
    write: Callable[[Path], object]
    note: str = ""


def _files(result: "Result", suffix: str) -> list[_File]:
    import numpy as np

    if result.past_key_values:
        return [_File(suffix, result.save)]
    files = []
    each = len(result.files) // len(result.seeds)
    for number, data in enumerate(result.files):
        index, frame = divmod(number, each)
        ending = f"-{index}" if len(result.seeds) > 1 else ""
        if each > 1:
            ending += f"-{frame:0{len(str(each - 1))}}"
        files.append(_File(ending + suffix, partial(Path.write_bytes, data=data), f" (seed {result.seeds[index]})"))
    for name in result.tensors:
        files.append(_File(f".{name}.npy", partial(np.save, arr=getattr(result, name))))
    return files


def _claim_stem(output: Path, endings: list[str]) -> str:
    """The first of out, out2, out3 and so on that has none of these files. Two commands never get the same one."""
    stem = output.stem
    for number in itertools.count(2):
        paths = [output.with_name(stem + ending) for ending in endings]
        with contextlib.suppress(FileExistsError):
            if not any(map(os.path.lexists, paths)):
                for path in paths:
                    path.touch(exist_ok=False)
                break
        stem = f"{output.stem}{number}"
    return stem
