"""The contact sheet: a page of images, a section for each result."""

import base64
import json
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

from flowtick.client.result import Result
from flowtick.errors import invalid, quote
from flowtick.media import mp4, png
from flowtick.protocol import tensors


def render(**values: Any) -> Iterator[bytes]:
    loader = jinja2.PackageLoader("flowtick.batch", ".")
    template = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True).get_template("sheet.html")
    return map(utf8, template.generate(plain=_plain, **values))


def contact_sheet(
    results: Result | Sequence[Result],
    path: str | os.PathLike[str],
    scores: Any = None,
    prompts: Sequence[str] | None = None,
) -> None:
    """Write one HTML file that holds the results' images, layers or clips.

    `scores` has a number for each image: one list, or a list for each result. Results do not hold their prompts, so
    `prompts` has one for each.
    """
    results = [results] if isinstance(results, Result) else list(results)
    for index, result in enumerate(results):
        if not isinstance(result, Result) or not (result.files or "pixels" in result.tensors):
            raise invalid("results", f"number {index} has no images: it is {quote(result)}; leave it out")
    prompts = [prompts] if isinstance(prompts, str) else prompts
    if prompts is not None and len(prompts) != len(results):
        raise invalid("prompts", f"holds {len(prompts)}, for {len(results)} results; give one for each")
    shown = [_embedded(result) for result in results]
    numbers = iter(_scores(scores, sum(len(files) for files in shown)))
    groups = [
        {
            "index": index,
            "prompt": prompts[index] if prompts else "",
            "images": [file for files in shown[index] for file in files],
            "scores": [] if scores is None else [next(numbers) for _ in shown[index]],
            "log_probs": None if result.all_log_probs is None else result.all_log_probs.tolist(),
            "seeds": result.seeds or [None] * len(shown[index]),
            **{name: getattr(result, name) for name in ("sde_steps", "text", "warnings", "parameters")},
        }
        for index, result in enumerate(results)
    ]
    try:
        Path(path).write_bytes(b"".join(render(groups=groups, pages={})))
    except OSError as error:
        raise invalid("path", f"{path} cannot be written ({error.strerror}); make its folder, or room") from None


def _embedded(result: Result) -> list[list[str]]:
    """Each output's files, as URLs that hold them."""
    if "fps" in result.parameters:
        mp4.library("results")
        clips = [result.clip(output) for output in range(len(result.seeds))]
        return [[_data_url("video/mp4", clip)] for clip in clips]
    outputs = result.pixels.reshape(len(result.pixels), -1, *result.pixels.shape[-3:])
    return [[_data_url("image/png", png.encode(image)) for image in images] for images in outputs]


def _data_url(kind: str, file: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(file).decode()}"


def _scores(scores: Any, images: int) -> list[float]:
    if scores is None:
        return []
    try:
        numbers = [float(number) for row in scores for number in tensors.as_array(row).reshape(-1)]
    except (TypeError, ValueError):
        raise invalid("scores", f"must be numbers, not {quote(scores)}") from None
    if len(numbers) != images or not all(map(math.isfinite, numbers)):
        raise invalid("scores", f"holds {len(numbers)} numbers; give a finite one for each of the {images} images")
    return numbers


def _plain(value: Any) -> str:
    """A row's value, short enough for the sheet."""
    text = value if isinstance(value, str) and value.strip() else json.dumps(value, ensure_ascii=False, default=_brief)
    return text if len(text) <= 200 else text[:199] + "…"


def _brief(value: Any) -> str:
    """A file's name or a tensor's shape; neither depends on where the command ran."""
    return getattr(value, "name", None) or str(getattr(value, "shape", "…"))


def utf8(text: str) -> bytes:
    # A lone surrogate in a JSON column goes back to the escape that it came as.
    return text.encode(errors="backslashreplace")
