"""From a file's text to records: names and raw values, each with its place in the file."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache

from farm.errors import UsageError
from farm.results import Status
from reports.formats.cells import from_cell

_SEPARATORS = ",;\t|"
_LONGEST_PREAMBLE = 30
_STATUSES = frozenset(Status)
_QUOTING = 'a quotation mark is not closed; inside a quoted cell, write it as ""'


@dataclass(frozen=True)
class Record:
    place: str
    values: dict[str, object]


@dataclass(frozen=True)
class Table:
    records: list[Record]
    separator: str | None = None
    """None for JSON."""


def read_table(text: str, name: str, required: Collection[str]) -> Table:
    if not text.strip():
        raise UsageError(f"{name} is empty")
    if re.match(r'\s*(\[\s*([{\[\]"\d]|$)|\{)', text):
        return Table(list(_json_records(text, name)))
    if "\0\0\0" in text[:100] or text.startswith("PK\x03\x04"):
        raise UsageError(f"{name} is not text: save it as CSV or JSON")
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    separator = _separator(text, name, required)
    return Table(list(_csv_records(text, name, separator, required)), separator)


@lru_cache(maxsize=1024)
def _field(heading: str) -> str:
    return re.sub(r"[\W_]+", "_", heading.lower()).strip("_")


def _json_records(text: str, name: str) -> Iterator[Record]:
    """One list of rows, several one after another, or a row on each line."""
    rows: list[object] = []
    decoder, start = json.JSONDecoder(), re.compile(r"[^\s\ufeff]")
    end = 0
    while found := start.search(text, end):
        try:
            value, end = decoder.raw_decode(text, found.start())
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{name} is not valid JSON: {error}") from None
        if isinstance(value, dict) and "model" not in map(_field, value):
            lists = [each for each in value.values() if isinstance(each, list)]
            value = lists[0] if len(lists) == 1 else value
        rows += value if isinstance(value, list) else [value]
    for number, row in enumerate(rows, 1):
        place = f"{name}, row {number}"
        if not isinstance(row, dict):
            raise UsageError(f"{place} is not an object, as those of `farm results` are")
        if row:
            yield Record(place, {_field(key): value for key, value in row.items()})


def _lines(
    text: str, name: str, separator: str, *, strict: bool = False
) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row, with the number of the line on which the row begins."""
    source = io.StringIO(text)
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=strict)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{name}, line {number}: {_QUOTING} ({error})") from None


def _separator(text: str, name: str, required: Collection[str]) -> str:
    """The separator with which one of the first lines has all the required columns."""
    fewest = list(required)
    for separator in _SEPARATORS:
        for number, cells in _lines(text, name, separator):
            missing = [field for field in required if field not in map(_field, cells)]
            if not missing:
                return separator
            fewest = min(fewest, missing, key=len)
            if number > _LONGEST_PREAMBLE:
                break
    raise UsageError(f"{name} is neither JSON nor a table with a column for {', '.join(fewest)}")


def _csv_records(
    text: str, name: str, separator: str, required: Collection[str]
) -> Iterator[Record]:
    header: list[str] = []
    unterminated = text.count("\n") + 1
    for number, cells in _lines(text, name, separator, strict=True):
        place = f"{name}, line {number}"
        filled = [cell for cell in cells if cell.strip()]
        # A header may come again, where files were joined.
        if len(filled) >= len(required) and set(required) <= set(map(_field, cells)):
            header = list(map(_field, cells))
            if twice := [field for field in header if field and header.count(field) > 1]:
                raise UsageError(f"{place}: there are two columns named {twice[0]}")
            continue
        if not header or not filled or (len(filled) == 1 and filled[0].startswith("#")):
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            raise UsageError(f"{place} has more cells than the header: quote any {separator!r}")
        if any(_holds_a_row(cell, separator, len(required)) for cell in cells):
            raise UsageError(f"{place}: {_QUOTING} (one cell holds the next rows)")
        if len(cells) < len(header) and number == unterminated:
            raise UsageError(
                f"{place} has {len(cells)} of {len(header)} cells and no line ending: "
                "the file seems to be cut off"
            )
        # Only the farm's own export has escapes. Elsewhere a backslash is just a backslash.
        values = (from_cell(cell, escaped="signature" in header) for cell in cells)
        yield Record(place, dict(zip(header, values, strict=False)))


def _holds_a_row(cell: str, separator: str, columns: int) -> bool:
    """Whether a later line of the cell splits into a row's cells, one of them a status."""
    rows = (line.split(separator) for line in cell.split("\n")[1:])
    return any(len(row) >= columns and not _STATUSES.isdisjoint(row) for row in rows)
