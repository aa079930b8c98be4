"""What a file's columns mean: the prompt, a row's own parameters, or metadata."""

import base64
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flowtick.batch.reader import cells, chat
from flowtick.client import request
from flowtick.errors import Error, invalid, quote
from flowtick.protocol.parameters import TABLE

_MAX_DEPTH = 100
TOO_DEEP = f"is nested over {_MAX_DEPTH} levels deep; flatten it"


@dataclass(frozen=True)
class Record:
    """A row as its format gives it."""

    place: str  # such as "line 7"
    values: dict[str, Any]
    # A table's cells are all text, so it cannot tell an empty string from no value.
    from_table: bool = False


@dataclass(frozen=True)
class Row:
    place: str
    parameters: dict[str, Any]
    metadata: dict[str, Any] = field(default_factory=dict)


class Misread(Exception):
    """Why a file cannot be read, and where; the place is empty if the whole file is at fault."""

    def __init__(self, place: str, problem: str) -> None:
        super().__init__(f"{place}: {problem}" if place else problem)
        self.place = place


def line_at(text: str, offset: int) -> str:
    return "line " + str(text.count("\n", 0, offset) + 1)


def fold(name: str) -> str:
    """`Negative Prompt`, `negative-prompt` and `negativePrompt` are one name."""
    return re.sub(r"[\s_-]", "", name).casefold()


_PARAMETERS = {fold(name): name for name in TABLE if name not in ("prompt", "progress", "preview_every")}
# Data sets such as GenEval have the first three columns, and a record of earlier results has the others.
_USUALLY_METADATA = {fold(name) for name in ("tag", "priority", "metadata", "adapter_version", "adapter_versions")}


class Columns:
    def __init__(self, chosen: str | None, metadata: Sequence[str], folder: Path, asked: Sequence[str] = ()) -> None:
        """`chosen` holds the prompts, and paths in cells start from `folder`.

        `metadata` are never parameters. Nor are `_USUALLY_METADATA`, unless they are `asked` for. Each of those is a
        parameter's name, or PARAMETER=COLUMN.
        """
        self.chosen = chosen
        self._folder = folder
        self._metadata = {fold(name) for name in metadata}
        # The parameter that each column sets, by its folded name.
        self._parameters = {column: name for column, name in _PARAMETERS.items() if column not in _USUALLY_METADATA}
        # The columns that were named for a parameter, and that no row has had yet.
        self._unseen: dict[str, str] = {}
        self._assign(asked)
        self.notes: list[str] = []
        self._applied: dict[str, None] = {}
        self._carried: dict[str, None] = {}

    def _assign(self, asked: Sequence[str]) -> None:
        assigned: dict[str, str] = {}
        for entry in asked:
            name, is_mapped, column = entry.partition("=")
            column = column if is_mapped else name
            if fold(name) == "prompt":
                raise invalid("parameter", "does not choose the prompts' column; use --column")
            if fold(name) not in _PARAMETERS:
                raise invalid("parameter", f"{quote(name)} is not one that a column can set; check its spelling")
            if fold(column) in self._metadata:
                raise invalid("parameter", f"{quote(column)} is also given as --metadata; give one of them")
            if fold(column) in assigned:
                raise invalid("parameter", f"the column {quote(column)} is given twice; give it once")
            assigned[fold(column)] = _PARAMETERS[fold(name)]
            self._parameters.pop(fold(name), None)
            if is_mapped:
                self._unseen[fold(column)] = column
        self._parameters |= assigned

    def check_all_found(self) -> None:
        for column in self._unseen.values():
            raise Misread("", f"has no column {quote(column)} for --parameter, among {quote(list(self._carried))}")

    def prompts(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that may be the prompts' column."""
        wanted = fold(self.chosen or "prompt")
        found = [name for name in names if fold(name) == wanted]
        return [self.chosen] if self.chosen and self.chosen in found else found

    def missing(self, place: str, names: Iterable[str], otherwise: str = "") -> Misread:
        problem = f"has no {quote(self.chosen or 'prompt')} column among {quote(list(names))}"
        return Misread(place, f"{problem}; name the one that holds the prompts with --column{otherwise}")

    def row(self, record: Record) -> Row:
        if not (found := self.prompts(record.values)):
            raise self.missing(record.place, record.values)
        if len(found) > 1:
            raise Misread(record.place, f"has both {quote(found[0])} and {quote(found[1])}; choose with --column")
        if request.is_nested_over(record.values, _MAX_DEPTH):
            raise Misread(record.place, TOO_DEEP)
        row = Row(record.place, {})
        sources = dict[str, str]()
        for column, value in record.values.items():
            self._unseen.pop(fold(column), None)
            name = "prompt" if column == found[0] else self._parameter(column)
            if name is None:
                row.metadata[column] = _as_json(value)
                self._carried[column] = None
            elif sources.setdefault(name, column) != column:
                raise Misread(record.place, f"{quote(sources[name])} and {quote(column)} both set {name}; keep one")
            else:
                self._set(row, name, value, record.from_table)
        if "image" not in sources:
            self._refuse_unused_images(record)
        if not row.parameters.get("prompt", "").strip():
            if "image" not in row.parameters:
                raise Misread(record.place, "the prompt is empty; fill it in, or remove the row")
            row.parameters.setdefault("prompt", "")
        return row

    def _refuse_unused_images(self, record: Record) -> None:
        """The row would be generated from its text alone, though it is most likely an edit."""
        for column, value in record.values.items():
            if self._parameter(column) is None and fold(column) not in self._metadata and cells.holds_images(value):
                remedy = f"give --parameter image={column} to start from them, or --metadata {column} not to"
                raise Misread(record.place, f"the column {quote(column)} holds images, and sets nothing; {remedy}")

    def summary(self) -> list[str]:
        """Which columns did what, so that a misspelt parameter is seen."""
        applied = [name for name in self._applied if name != "prompt"]
        uses = {"columns that set parameters": applied, "columns that only pass into the manifest": self._carried}
        return self.notes + [f"{use}: {', '.join(names)}" for use, names in uses.items() if names]

    def _parameter(self, column: str) -> str | None:
        return None if fold(column) in self._metadata else self._parameters.get(fold(column))

    def _set(self, row: Row, name: str, value: Any, from_table: bool) -> None:
        self._applied[name] = None
        try:
            if name in ("prompt", "negative_prompt") and chat.is_chat(value):
                note = f"the system turn of {name} is left out: the model uses its own template"
                if len(value) > 1 and note not in self.notes:
                    self.notes.append(note)
                value = chat.user_turn(name, value)
            if (value := cells.parse(name, value, from_table, self._folder)) is not None:
                request.build({name: value})
                row.parameters[name] = value
        except Error as error:
            raise Misread(row.place, str(error)) from None


def _as_json(value: Any) -> Any:
    """Parquet has types that JSON lacks, and pandas writes NaN for a missing value."""
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value if value is None or isinstance(value, str | int | float) else str(value)
