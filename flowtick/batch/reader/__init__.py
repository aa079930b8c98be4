"""Prompt files, as people keep them, to rows. What is ambiguous is refused, with its line."""

import io
import json
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from flowtick.batch.reader import documents, tables
from flowtick.batch.reader.rows import Columns, Misread, Record, Row, line_at
from flowtick.errors import invalid, quote

_SUFFIXES = {
    ".txt": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
}
_UNREAD = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): 'is a workbook or a zip archive; save the sheet as "CSV UTF-8"',
    (b"\x1f\x8b",): "is compressed; unpack it, or pipe it to --prompts -",
    (b"{\\rtf",): "is rich text; save it as plain text",
    (b"version https://git-lfs",): "is a Git LFS pointer; fetch the file with `git lfs pull`",
}
# Single quotes too: what Python prints is better refused as JSON than taken for prompts.
_OBJECT = re.compile(r"""(?m)^ *\{\s*["'][^"'\n]*["']\s*:""")
_LIST = re.compile(r"""\s*\[\s*(["'{]|]\s*$)""")
_BARE_NAMES = re.compile(r"\s*(\w*([,;\t|]\w+)+)\n", re.ASCII)
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")


def read(
    source: str,
    format: str | None = None,
    encoding: str | None = None,
    column: str | None = None,
    metadata: Sequence[str] = (),
    parameter: Sequence[str] = (),
) -> tuple[list[Row], list[str]]:
    """The rows of a file, or of standard input for "-", and notes on how it was understood."""
    name = "standard input" if source == "-" else source
    columns = Columns(column, metadata, Path(source).parent, parameter)
    try:
        data = sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()
    except OSError as error:
        raise invalid("prompts", f"{name} cannot be read ({error.strerror}); give a file, or - for a pipe") from None
    try:
        records = _records(data, format, _SUFFIXES.get(Path(source).suffix.lower()), encoding, columns)
        rows = [columns.row(record) for record in records]
        if rows:
            columns.check_all_found()
    except Misread as error:
        raise invalid("prompts", f"{name}{', ' if error.place else ' '}{error}") from None
    if not rows:
        raise invalid("prompts", f"{name} holds no prompts")
    return rows, columns.summary()


def _records(
    data: bytes, format: str | None, by_suffix: str | None, encoding: str | None, columns: Columns
) -> Iterable[Record]:
    if (format or by_suffix) == "parquet" or data[:4] == data[-4:] == b"PAR1":
        return documents.parquet(data)
    if (format or by_suffix) == "arrow" or data.startswith(documents.ARROW_SIGNATURES):
        return documents.arrow(data)
    for signatures, problem in _UNREAD.items():
        if data.startswith(signatures):
            raise Misread("", problem)
    text = _decode(data, encoding)
    if format is None:
        format = by_suffix if by_suffix not in (None, "text") else _recognise(text, by_suffix == "text", columns)
    if format in ("json", "jsonl"):
        return documents.json_values(text, columns)
    if format in ("csv", "tsv"):
        return tables.records(text, "," if format == "csv" else "\t", columns)
    if columns.chosen:
        raise Misread("", "is read as text, which has no columns; give --format, or leave --column out")
    lines = enumerate((line.strip() for line in text.split("\n")), 1)
    return (Record(f"line {number}", {"prompt": line}) for number, line in lines if line)


def _decode(data: bytes, encoding: str | None) -> str:
    """Text whose lines end in a line feed. A byte-order mark wins over `encoding`."""
    if (detected := json.detect_encoding(data)) in ("utf-8-sig", "utf-16", "utf-32") or not encoding:
        encoding = detected
    remedy = "save it as UTF-8, or give its --encoding, such as cp1252 (Western Windows), gbk or utf-16-le"
    try:
        text = _line_feeds(data.decode(encoding))
    except LookupError:
        raise invalid("encoding", f"{quote(encoding)} is unknown; give one such as cp1252 or gbk") from None
    except UnicodeDecodeError as error:
        line = _line_feeds(error.object[: error.start].decode(encoding, "replace")).count("\n") + 1
        raise Misread(f"line {line}", f"byte {error.object[error.start]:#04x} is not {encoding}; {remedy}") from None
    # Files that were joined keep their byte-order marks, and DOS tools end a file with Ctrl-Z.
    text = re.sub("(?m)^\ufeff+", "", text).removesuffix("\x1a")
    if control := _CONTROL.search(text):
        problem = f"holds the control character {quote(control[0])}; remove it, or {remedy}"
        raise Misread(line_at(text, control.start()), problem)
    return text


def _line_feeds(text: str) -> str:
    # Not splitlines(), which also breaks a prompt at U+2028 and the like.
    return io.StringIO(text, newline=None).read()


def _recognise(text: str, named_text: bool, columns: Columns) -> str:
    """The format of a pipe or a .txt file. Only a pipe, and only on plain evidence, is read as other than text."""
    otherwise = "or --format text if each line is a prompt"
    if found := _LIST.match(text) or _OBJECT.search(text):
        if named_text or text[: found.start()].strip():
            raise Misread(line_at(text, found.start()), f"looks like JSON; give --format json, {otherwise}")
        return "json"
    if header := tables.find_header(text, ",", columns):
        first = not "".join(text.split("\n", header.line)[: header.line - 1]).strip()
        plain = first and len(header.names) > 1 and all(name.isidentifier() for name in header.names)
        if named_text or not (plain or columns.chosen):
            kind = "tsv" if header.delimiter == "\t" else "csv"
            raise Misread(f"line {header.line}", f"looks like a table's header; give --format {kind}, {otherwise}")
        return "csv"
    if not named_text and (names := _BARE_NAMES.match(text)):
        problem = f"looks like a table's header; name the prompts' column with --column, {otherwise}"
        raise Misread(line_at(text, names.start(1)), problem)
    return "text"
