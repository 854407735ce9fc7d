"""From a file's text to records: names and raw values, each with its place in the file."""

import csv
import io
import json
import logging
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache

from farm.errors import UsageError
from farm.importing.values import is_nothing
from farm.results import Status
from reports.formats.cells import from_cell

_SEPARATORS = ",;\t|"
_STATUSES = frozenset(Status)
_QUOTING = 'a quotation mark is not closed; inside a quoted cell, write it as ""'
# Beside a list of rows, other fields such as `status` or `duration_s` describe the whole list.
_SHARED = (
    *("run", "started", "commit", "dirty", "branch", "rerun_of", "versions"),
    *("target", "precision", "engine", "hardware", "batch", "series_batch", "tuned"),
    *("host", "toolchain", "driver", "cores"),
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Record:
    place: str
    values: dict[str, object]


@dataclass(frozen=True)
class Table:
    records: list[Record]
    separator: str | None = None
    """None for JSON."""
    unread: Collection[str] = ()
    """The fields beside a list of rows that were not given to the rows."""


def read_table(text: str, name: str, required: Collection[str]) -> Table:
    if not text.strip():
        raise UsageError(f"{name} is empty")
    if re.match(r'\s*(\[\s*([{\[\]"\d]|$)|\{)', text):
        return _json_table(text, name)
    if "\0\0\0" in text[:100] or text.startswith("PK\x03\x04"):
        raise UsageError(f"{name} is not text: save it as CSV or JSON")
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    separator = _separator(text, name, required)
    return Table(list(_csv_records(text, name, separator, required)), separator)


@lru_cache(maxsize=1024)
def _field(heading: str) -> str:
    return re.sub(r"[\W_]+", "_", heading.lower()).strip("_")


def _json_table(text: str, name: str) -> Table:
    """One list of rows, several one after another, or a row on each line."""
    rows: list[tuple[object, dict[str, object]]] = []
    unread: set[str] = set()
    decoder, start = json.JSONDecoder(), re.compile(r"[^\s\ufeff]")
    end = 0
    while found := start.search(text, end):
        try:
            value, end = decoder.raw_decode(text, found.start())
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{name} is not valid JSON: {error}") from None
        shared = {}
        if isinstance(value, dict) and "model" not in map(_field, value):
            lists = [each for each in value.values() if isinstance(each, list)]
            if len(lists) == 1:
                outer = {_field(key): each for key, each in value.items() if each is not lists[0]}
                shared = {key: each for key, each in outer.items() if _is_shared(key, each)}
                unread |= outer.keys() - shared.keys()
                value = lists[0]
        rows += [(row, shared) for row in (value if isinstance(value, list) else [value])]
    records = []
    for number, (row, shared) in enumerate(rows, 1):
        place = f"{name}, row {number}"
        if not isinstance(row, dict):
            raise UsageError(f"{place} is not an object, as those of `farm results` are")
        if row:
            own = {_field(key): value for key, value in row.items()}
            own |= {key: value for key, value in shared.items() if is_nothing(own.get(key))}
            records.append(Record(place, own))
    return Table(records, unread=unread)


def _is_shared(field: str, value: object) -> bool:
    return field in _SHARED and isinstance(value, dict) == (field == "versions")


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
    """The separator with which some line has all the required columns."""
    fewest = list(required)
    for separator in sorted(_SEPARATORS, key=text.count, reverse=True):
        for _, cells in _lines(text, name, separator):
            fields = set(map(_field, cells))
            if not (missing := [field for field in required if field not in fields]):
                return separator
            fewest = min(fewest, missing, key=len)
    raise UsageError(f"{name} is neither JSON nor a table with a column for {', '.join(fewest)}")


def _csv_records(
    text: str, name: str, separator: str, required: Collection[str]
) -> Iterator[Record]:
    headings = (list(map(_field, cells)) for _, cells in _lines(text, name, separator, strict=True))
    header = next(fields for fields in headings if set(required) <= set(fields))
    above_header = True
    unterminated = text.count("\n") + 1
    for number, cells in _lines(text, name, separator, strict=True):
        place = f"{name}, line {number}"
        filled = [cell for cell in cells if cell.strip()]
        # A header may come again, where files were joined.
        if len(filled) >= len(required) and set(required) <= set(map(_field, cells)):
            header, above_header = list(map(_field, cells)), False
            if twice := [field for field in header if field and header.count(field) > 1]:
                raise UsageError(f"{place}: there are two columns named {twice[0]}")
            continue
        if not filled or (len(filled) == 1 and filled[0].startswith("#")):
            continue
        if above_header and not _is_result(cells, header):
            if len(filled) >= len(required):
                log.warning("%s is skipped: it is above the header, and taken for a title", place)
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


def _is_result(cells: list[str], header: list[str]) -> bool:
    """Tells a title or a comment from a row that sorting has moved above the header."""
    row = dict(zip(header, cells, strict=False))
    is_dated = any(map(str.isdigit, row.get("started", "")))
    is_comment = re.match(r"#(?!\d)", cells[0])
    return _field(row.get("status", "")) in _STATUSES and is_dated and not is_comment


def _holds_a_row(cell: str, separator: str, columns: int) -> bool:
    """Whether a later line of the cell splits into a row's cells, one of them a status."""
    rows = (line.split(separator) for line in cell.split("\n")[1:])
    return any(len(row) >= columns and not _STATUSES.isdisjoint(row) for row in rows)
