"""JSON, JSON Lines, Parquet and Arrow, whose values have types of their own."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from flowtick.batch.reader.rows import TOO_DEEP, Columns, Misread, Record
from flowtick.errors import quote

_ARROW_FILE = b"ARROW1"
ARROW_SIGNATURES = (_ARROW_FILE, b"\xff\xff\xff\xff")
_BETWEEN = re.compile(r"[\s,]*")


def json_values(text: str, columns: Columns) -> Iterator[Record]:
    """One value after another, a list of them, an object that holds nothing but that list, or an object of rows."""
    values = list(_values(text, 0))
    if len(values) == 1:
        start, _, whole = values[0]
        if _holds_rows(whole, columns):
            yield from _keyed_rows(whole)
            return
        if isinstance(whole, list):
            values = list(_values(text, start + 1))
        elif isinstance(whole, dict) and [type(value) for value in whole.values()] == [list]:
            _, after_key = _DECODER.raw_decode(text, text.index('"', start))
            values = list(_values(text, text.index("[", after_key) + 1))
    shared = Counter(line for _, line, _ in values)
    for number, (_, line, value) in enumerate(values, 1):
        place = f"line {line}" + (f", item {number}" if shared[line] > 1 else "")
        if not isinstance(value, str | dict):
            raise Misread(place, f"{quote(value)} is not a prompt; give a string, or an object with a prompt")
        yield Record(place, value if isinstance(value, dict) else {columns.chosen or "prompt": value})


def _holds_rows(value: Any, columns: Columns) -> bool:
    """Whether an object is no row itself, and has a row under each key, as editing benchmarks have it."""
    if not isinstance(value, dict) or not value or columns.prompts(value):
        return False
    return all(isinstance(member, dict) for member in value.values())


def _keyed_rows(members: dict[str, dict[str, Any]]) -> Iterator[Record]:
    column = "key"
    while any(column in member for member in members.values()):
        column = f"_{column}"
    for key, member in members.items():
        yield Record(f"key {quote(key)}", {column: key, **member})


def _values(text: str, position: int) -> Iterator[tuple[int, int, Any]]:
    """The offset, line and value of each item from `position` to the end of its list; from 0, of the text."""
    line = 1
    counted = 0
    nested = position > 0
    while (start := _BETWEEN.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        if nested and text[start] == "]":
            return
        line = line + text.count("\n", counted, start)
        counted = start
        try:
            value, position = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A line of JSON Lines that was cut short is only found out on the next.
            at = line if text.startswith('{"', start) else error.lineno
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise Misread(f"line {at}", f"is not valid JSON ({cause}); correct it, or give --format") from None
        except (ValueError, RecursionError) as error:
            if text[start] == "[" and not nested:
                list(_values(text, start + 1))  # which raises with the line of the item at fault
            raise Misread(f"line {line}", TOO_DEEP if isinstance(error, RecursionError) else str(error)) from None
        yield start, line, value


def _refuse_repeats(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{quote(name)} is given {count} times; keep one")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(values := dict(pairs)) < len(pairs):
        _refuse_repeats(name for name, _ in pairs)
    return values


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def parquet(data: bytes) -> Iterator[Record]:
    import pyarrow.parquet

    return _table("Parquet", data, lambda file: pyarrow.parquet.ParquetFile(file).read(use_threads=False))


def arrow(data: bytes) -> Iterator[Record]:
    """Arrow's file format, which is also Feather, or its stream format, which `datasets` saves."""
    import pyarrow.ipc

    opening = pyarrow.ipc.open_file if data.startswith(_ARROW_FILE) else pyarrow.ipc.open_stream
    return _table("Arrow", data, lambda file: opening(file).read_all())


def _table(format: str, data: bytes, read: Callable[[Any], Any]) -> Iterator[Record]:
    import pyarrow

    try:
        table = read(pyarrow.BufferReader(data))
        table.validate(full=True)
        _refuse_repeats(table.column_names)
        for index, field in enumerate(table.schema):
            if getattr(field.type, "unit", None) == "ns":  # finer than Python's times
                table = table.set_column(index, field.name, table[index].cast(pyarrow.string()))
        rows = table.to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise Misread("", f"cannot be read as {format} ({error})") from None
    return (Record(f"row {number}", values) for number, values in enumerate(rows, 1))
