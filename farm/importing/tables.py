"""From a file's text to records: names and raw values, each with its place in the file."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache

from farm.errors import UsageError

_SEPARATORS = ",;\t|"
_LONGEST_PREAMBLE = 30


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


def _lines(text: str, name: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        yield from ((reader.line_num, cells) for cells in reader)
    except csv.Error as error:
        raise UsageError(f"{name}, line {reader.line_num}: {error}") from None


def _separator(text: str, name: str, required: Collection[str]) -> str:
    """The one under which some early line is the header."""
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
    for number, cells in _lines(text, name, separator):
        place = f"{name}, line {number}"
        filled = [cell for cell in cells if cell.strip()]
        # A header may come again, where files were joined.
        if len(filled) >= len(required) and set(required) <= set(map(_field, cells)):
            header = list(map(_field, cells))
            if twice := [field for field in header if field and header.count(field) > 1]:
                raise UsageError(f"{place}: there are two columns named {twice[0]}")
        elif not header or not filled or (len(filled) == 1 and filled[0].startswith("#")):
            continue
        elif any(cell.strip() for cell in cells[len(header) :]):
            raise UsageError(f"{place} has more cells than the header: quote any {separator!r}")
        else:
            yield Record(place, dict(zip(header, map(_unguarded, cells), strict=False)))


def _unguarded(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from running the cell."""
    return re.sub(r"^'(?=\s*[=+\-@])", "", cell.strip().strip("\u200b\ufeff"))
