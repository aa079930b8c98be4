"""A batch's folder: whose it is, which rows it holds, and how a file gets into it whole."""

import contextlib
import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from flowtick.batch import migration
from flowtick.batch.plan import Plan, digest
from flowtick.client import result_file
from flowtick.client.result import Result
from flowtick.errors import Error, invalid, quote
from flowtick.media import mp4, png

SETTINGS = "batch.json"
MANIFEST = "manifest.jsonl"
_LOCK = ".flowtick.lock"
_DRAFT = ".flowtick.draft"
# The names of a batch's other files.
RESERVED = re.compile(r"manifest\.jsonl|index(-\d+)?\.html|\d{6,}(\.safetensors|(-\d+)+\.(png|mp4))")
_ELSEWHERE = "give another folder with -o"
_HEAD_BYTES = 512
_MARKS = {
    ".png": [png.MARK, f"tEXt{png.KEYWORD}".encode()],
    ".mp4": [png.KEYWORD.encode()],
    ".jsonl": [b'{"index": '],
}
_MEDIA = {".png": png, ".mp4": mp4}


def result_name(index: int) -> str:
    return f"{index:06d}.safetensors"


def image_names(index: int, count: int, parameters: Mapping[str, Any]) -> list[str]:
    """The files of a row's `count` images: one for each, or for each clip that they are the frames of."""
    if "fps" in parameters:
        return [f"{index:06d}-{output}.mp4" for output in range(count // parameters["num_frames"])]
    if layers := parameters.get("layers"):
        return [f"{index:06d}-{number // layers}-{number % layers}.png" for number in range(count)]
    return [f"{index:06d}-{output}.png" for output in range(count)]


class Folder:
    """Entering it takes the lock, and refuses all that can be refused before a model is loaded."""

    def __init__(self, path: Path, plan: Plan) -> None:
        self.path = path
        self._plan = plan
        self._lock = FileLock(path / _LOCK, timeout=0)
        # What an earlier run wrote in batch.json; empty for a new folder.
        self.stored: dict[str, Any] = {}
        self.settings: dict[str, Any] = {}
        # A digest of the settings. Each result holds it, which ties the file to this batch.
        self.id = ""

    def __enter__(self) -> Self:
        self._created = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise invalid("output", f"another run is using {self.path}; wait for it, or {_ELSEWHERE}") from None
        try:
            self.stored = self._read_settings()
            seed = self.stored.get("seed", secrets.randbits(32)) if self._plan.seed is None else self._plan.seed
            planned = self._plan.settings()
            self._check_inputs()
            self._agree({"format": result_file.FORMAT, **planned, "seed": seed})
            if self.migrates:
                self._refuse_wrong_results()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            (self.path / _DRAFT).unlink(missing_ok=True)
            (self.path / _LOCK).unlink(missing_ok=True)
            for folder in self._created:  # still empty only if no work began
                folder.rmdir()
        self._lock.release()

    @property
    def migrates(self) -> bool:
        """Whether the folder was begun by a release that recorded neither its defaults nor its flags."""
        return migration.applies_to(self.stored)

    def claim(self, model: str, served: dict[str, Any]) -> None:
        """Tie the folder to what the server runs. The model's name is only a label: a checkpoint may move."""
        self._agree(served)
        self.settings = dict(self.stored or self.settings)
        label = self.settings.pop("model", model)
        self.id = digest(self.settings)
        self.settings["model"] = label
        if not self.stored:
            self.write(SETTINGS, [json.dumps(self.settings, indent=1, sort_keys=True).encode(), b"\n"])

    def has(self, index: int) -> bool:
        """Whether a row's files are all there. One that is this batch's but cut short counts as missing."""
        self._check_own(name := result_name(index))
        try:
            with result_file.opened(self.path / name) as (record, _):
                if record["index"] != index:
                    return False
                names = image_names(index, record["pictures"], record["parameters"])
                return all(_is_whole(self.path / name) for name in names)
        except Error:
            return False

    def input_images(self, index: int) -> list[dict[str, Any]]:
        return self._plan.inputs.describe(self._plan.given(index), self.path)

    def save(self, index: int, result: Result) -> None:
        """The result goes last, so a row that has one has its images."""
        for name, file in zip(image_names(index, len(result.png), result.parameters), _files(result), strict=True):
            self.write(name, [file])
        origin = {"batch": self.id, "index": index, "prompt": self._plan.rows[index].parameters.get("prompt")}
        self.write(result_name(index), [result_file.encode(result, origin)])

    def write(self, name: str, parts: Iterable[bytes]) -> None:
        self._check_own(name)
        with (self.path / _DRAFT).open("wb") as draft:
            draft.writelines(parts)
            draft.flush()
            os.fsync(draft.fileno())
        (self.path / _DRAFT).replace(self.path / name)

    def _check_own(self, name: str) -> None:
        """Each kind of file shows near its start that flowtick wrote it."""
        try:
            with (self.path / name).open("rb") as file:
                start = file.read(_HEAD_BYTES)
        except FileNotFoundError:
            return
        suffix = Path(name).suffix
        if len(start) < _HEAD_BYTES and suffix in _MEDIA and _MEDIA[suffix].is_cut_short(start):
            return  # too little is left to show whose it was
        marks = _MARKS.get(suffix, [self.id.encode()])
        if start and not any(mark in start for mark in marks):
            raise invalid("output", f"{self.path / name} is not this batch's file; move it away, and run again")

    def _read_settings(self) -> dict[str, Any]:
        """Empty for a folder that holds no batch."""
        if not (file := self.path / SETTINGS).exists():
            if taken := sorted(filter(RESERVED.fullmatch, os.listdir(self.path))):
                raise invalid("output", f"{self.path} holds {taken[0]}, which this batch did not write; {_ELSEWHERE}")
            return {}
        with contextlib.suppress(ValueError, TypeError, KeyError):
            if (stored := json.loads(file.read_bytes()))["format"] > result_file.FORMAT:
                raise invalid("output", f"{self.path} has the newer format {stored['format']}; upgrade flowtick")
            if isinstance(stored["parameters"], dict) and isinstance(stored["seed"], int):
                return stored
        raise invalid("output", f"{file} is damaged, or is not flowtick's; {_ELSEWHERE}")

    def _check_inputs(self) -> None:
        hashes = self._plan.inputs.hashes
        if not self.stored and hashes:
            self.settings["input_images"] = sorted({sha256[:16] for sha256 in hashes.values()})
        known = set(self.stored.get("input_images", ()))
        for path, sha256 in hashes.items():
            if known and sha256[:16] not in known:
                problem = f"{path} is none of the input images that {self.path} was made with"
                raise invalid("output", f"{problem}; put that one back, or {_ELSEWHERE}")

    def _refuse_wrong_results(self) -> None:
        requests = map(self._plan.given, range(len(self._plan.rows)))
        fault = migration.fault(self.stored, requests, self._texts())
        if fault:
            problem = f"{self.path} holds wrong results of an earlier release: {fault}"
            raise invalid("output", f"{problem}. They still open; to make right ones, {_ELSEWHERE}")

    def _texts(self) -> Iterator[str | None]:
        for index in range(len(self._plan.rows)):
            with contextlib.suppress(Error), result_file.opened(self.path / result_name(index)) as (record, _):
                yield record["text"]

    def _agree(self, settings: dict[str, Any]) -> None:
        self.settings |= {name: value for name, value in settings.items() if value is not None}
        if not self.stored:
            return
        then = _flat({name: self.stored.get(name) for name in settings})
        now = _flat(settings)
        names = {*then, *now}
        changes = [
            "the prompts or their columns differ"
            if name == "rows"
            else f"{name} was {quote(then.get(name))} and is now {quote(now.get(name))}".replace(" None", " unset")
            for name in sorted(names)
            if then.get(name) != now.get(name)
        ]
        if changes:
            remedy = f"use the same ones, or {_ELSEWHERE}"
            raise invalid("output", f"{self.path} was made with other settings ({'; '.join(changes)}); {remedy}")


def _files(result: Result) -> Iterator[bytes]:
    if not (result.png and "fps" in result.parameters):
        yield from map(png.signed, result.png)
        return
    first_frames = result.png[:: result.parameters["num_frames"]]
    # A clip to watch; the result keeps the exact frames.
    for output, first in enumerate(first_frames):
        yield result.clip(output, png.settings_of(first))


def _flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with each parameter and each default as one of its own."""
    flat = {name: value for name, value in settings.items() if name not in ("parameters", "defaults")}
    flat |= settings.get("parameters") or {}
    for name, value in (settings.get("defaults") or {}).items():
        flat[f"the default {name}"] = value
    return flat


def _is_whole(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return bool(_MEDIA[path.suffix].is_whole(file))
    except FileNotFoundError:
        return False
