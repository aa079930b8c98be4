"""CSV and TSV. The header is the first line that names the prompts' column, and shows the delimiter."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from flowtick.batch.reader.rows import Columns, Misread, Record, line_at
from flowtick.errors import quote

_DELIMITERS = ",;\t|"
# Lines of titles and notes that may stand above the header.
_PREAMBLE = 50
_LONGEST_CELL = 2**31 - 1
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|sum:?|summe|gesamt(ergebnis)?|合计|总计", re.IGNORECASE)
_QUOTING = 'put the whole cell in quotes, and write each " inside it as ""'


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    # Whether a space follows each delimiter, as in a table that was typed.
    spaced: bool
    names: list[str]


def find_header(text: str, usual: str, columns: Columns) -> Header | None:
    """`usual` is the delimiter of a table whose single column shows none."""
    csv.field_size_limit(_LONGEST_CELL)
    for number, line in enumerate(text.split("\n", _PREAMBLE)[:_PREAMBLE], 1):
        for delimiter in usual + _DELIMITERS:
            if columns.prompts(names := _names(line, delimiter)):
                return Header(number, delimiter, f"{delimiter} " in line, names)
    return None


def _names(line: str, delimiter: str) -> list[str]:
    names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    while names and not names[-1]:
        names.pop()
    return names


def records(text: str, usual: str, columns: Columns) -> Iterator[Record]:
    if not (header := find_header(text, usual, columns)):
        if first := re.search(r"\S.*", text):
            widest = max((_names(first[0], delimiter) for delimiter in usual + _DELIMITERS), key=len)
            raise columns.missing(line_at(text, first.start()), widest, ", or add a header")
        return
    names = header.names
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise Misread(f"line {header.line}", f"has two columns named {quote(twice[0])}; rename one")
    *above, _, body = (text + "\n").split("\n", header.line)
    if len(names) == 1 and (below := find_header(body, usual, columns)) and len(below.names) > 1:
        problem = f"looks like a header, and so does line {header.line}; remove the one that is not"
        raise Misread(f"line {header.line + below.line}", problem)
    if any(line.strip(_DELIMITERS + ' "') for line in above):
        columns.notes.append(f"the header is on line {header.line}; what stands above it is skipped")
    rows = _split(body, header)
    _refuse_totals(rows, names.index(columns.prompts(names)[0]))
    for place, cells in rows:
        shown = [cell.strip() for cell in cells]
        if not any(shown) or shown[: len(names)] == names:  # a header repeats where files were joined
            continue
        if len(cells) < len(names) or any(shown[len(names) :]):
            raise Misread(place, f"has {len(cells)} cell(s), but the header has {len(names)}; {_remedy(cells, header)}")
        if len(names) == 1 and "\n" in shown[0]:
            count = shown[0].count("\n") + 1
            columns.notes.append(f"{place}: quotes make {count} lines one prompt")
        pairs = enumerate(zip(names, cells, strict=False), 1)
        yield Record(place, {name or f"column {n}": cell for n, (name, cell) in pairs if name or cell}, True)


def _refuse_totals(rows: list[tuple[str, list[str]]], prompts: int) -> None:
    """A spreadsheet's last row may add up the others."""
    filled = [(place, cells) for place, cells in rows if "".join(cells).strip()]
    if len(filled) < 2:
        return
    place, cells = filled[-1]
    for cell in {cells[0], *cells[prompts : prompts + 1]}:
        if _TOTAL.fullmatch(cell.strip()):
            problem = f"{quote(cell.strip())} looks like a row of totals"
            raise Misread(place, f"{problem}; remove it, or move it up if it is a prompt")


def _remedy(cells: list[str], header: Header) -> str:
    if len(cells) < len(header.names):
        return f"give every cell, with {header.delimiter!r} between them, or remove the line"
    whole = ", or give --format tsv to take whole lines" if len(header.names) == 1 and header.delimiter == "," else ""
    return f"put quotes around a cell that holds {header.delimiter!r}{whole}"


def _split(body: str, header: Header) -> list[tuple[str, list[str]]]:
    try:
        return list(_cells(body, header))
    except Misread:
        # Many TSV files have no quoting at all, and a prompt in one may start with a quotation.
        if header.delimiter != "\t" or re.search(r'(?m)(^|\t)"([^"\t]|"")*"(\t|$)', body):
            raise
        return list(_cells(body, header, quoting=csv.QUOTE_NONE))


def _are_rows(lines: list[str], header: Header) -> bool:
    """Whether each line of a row is a whole row by itself, as between two stray quotes."""
    if len(lines) < 2 or len(header.names) < 2:
        return False
    # In prose, a space follows a comma.
    between_cells = re.escape(header.delimiter) + ("" if header.spaced else "(?! )")
    return all(len(re.findall(between_cells, line)) == len(header.names) - 1 for line in lines if line)


def _cells(body: str, header: Header, **dialect: Any) -> Iterator[tuple[str, list[str]]]:
    delimiter = header.delimiter
    done = 0
    lines = body.split("\n")
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=header.spaced, strict=True, **dialect)
    try:
        for cells in reader:
            if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                raise csv.Error("it runs over other rows")
            place = f"line {header.line + done + 1}"
            if _are_rows(lines[done : reader.line_num], header):
                problem = f"a quote joins it to the rows down to line {header.line + reader.line_num}"
                raise Misread(place, f"{problem}; {_QUOTING}, or give a prompt of several such lines in JSONL")
            yield place, cells
            done = reader.line_num
    except csv.Error as error:
        place = f"line {header.line + done + 1}"
        raise Misread(place, f"a quote does not close at the end of its cell ({error}); {_QUOTING}") from None
