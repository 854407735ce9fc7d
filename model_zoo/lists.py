"""Lists of models, as editors and spreadsheets save them.

A list is either a table with a heading row, or plain cells that are all sources. Nothing that looks
like a source is skipped silently: where a line can be read in two ways, reading stops with an error
that names the line.
"""

import csv
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path

from model_zoo.errors import SourceError
from model_zoo.local import is_model_file
from model_zoo.text import decode

# A row's source is its first cell that is not empty, in this order of columns. A name comes last:
# beside a path it is only a label, and the zoo may have another model of that name.
_HEADINGS = (
    *("source", "sources"),
    *("model path", "path", "paths", "model file", "file", "files", "file name", "filename"),
    *("model", "models", "model name", "name"),
)
_SEPARATORS = "\t;,|"
_COMMENT = re.compile(r"\s#(?!\d).*")  # A name such as `export #2.onnx` has no comment.
_NUMBERED_ROW = re.compile(rf"\s*(#\d+) *[{_SEPARATORS}]")
_PREFIXED = re.compile(r"starter$|(starter|zoo|hf):\S")
_ZOO_NAME = re.compile(r"[A-Za-z*][\w.*?-]*[\d*?][\w.*?-]*")  # Zoo names hold their opset.
_END = "\0"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Item:
    line: int
    text: str


@dataclass(frozen=True)
class _Row:
    line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    @property
    def headings(self) -> list[str]:
        return [re.sub(r"[\s_]+", " ", cell.lower()) for cell in self.cells]


def read_list(path: Path) -> list[Item]:
    """A table's sources or, where there is no heading row, every cell."""
    try:
        text = decode(path.read_bytes())
    except OSError as error:
        raise SourceError(f"cannot read the model list {path}: {error.strerror}") from None
    if "\0" in text:
        raise SourceError(f"{path} is not text; save the list as text or CSV")
    try:
        items = _ListReader(path, text).items()
    except csv.Error as error:
        raise SourceError(f"{path} is not a list of models: {error}") from None
    if not items:
        raise SourceError(f"the model list {path} is empty")
    return items


def listed_path(text: str, folder: Path) -> Path:
    """The file that a cell names, if it is a path. Windows writes paths with backslashes."""
    return folder.absolute() / os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111


class _ListReader:
    def __init__(self, path: Path, text: str) -> None:
        self._path = path
        self._lines = [_without_comment(line) + "\n" for line in text.split("\n")]
        for number, line in enumerate(text.split("\n"), 1):
            # Row 1 looks just the same when it is commented out, so it cannot be read as a row.
            if found := _NUMBERED_ROW.match(line):
                advice = f'write "{found[1]}" in quotes for a row, or a space after # for a comment'
                self._warn(_Row(number, []), f"it starts with #; {advice}")

    def items(self) -> list[Item]:
        # The separator is the one that reveals a heading row soonest, and else the most frequent.
        separators = sorted(_SEPARATORS, key="".join(self._lines).count, reverse=True)
        readings = [self._rows(separator) for separator in separators]
        tables = [(rows, header) for rows in readings if (header := self._header(rows))]
        rows, header = min(tables, key=lambda table: table[1].line, default=(readings[0], None))
        *rows, last = rows
        if last.cells != [_END]:
            raise self._error(last, 'a quotation mark (") is never closed')
        if header is None:
            return [Item(row.line, cell) for row in rows for cell in row.filled]
        self._check_header(header)
        for row in rows[: rows.index(header)]:
            self._check_title(row, header)
        body = (row for row in rows if row.line > header.line and row.cells != header.cells)
        return [item for row in body if (item := self._item(row, header))]

    def _rows(self, separator: str) -> list[_Row]:
        """The rows that are not blank, and then one that is `_END` unless a quote is left open."""
        reader = csv.reader([*self._lines, _END], delimiter=separator, skipinitialspace=True)
        rows, line = [], 1
        for cells in reader:
            rows.append(_Row(line, [cell.strip().strip("\ufeff\u200b") for cell in cells]))
            line = reader.line_num + 1
        return [row for row in rows if row.filled]

    def _header(self, rows: list[_Row]) -> _Row | None:
        """The first row with a known heading, unless that word is a folder among other sources."""
        row = next((row for row in rows if set(row.headings) & set(_HEADINGS)), None)
        if row is None or any(map(_is_explicit, row.filled)):
            return None
        if all(map(self._exists, row.filled)):
            others = [other for other in rows[:-1] if other is not row]
            above = [cell for other in others if other.line < row.line for cell in other.filled]
            if not others or any(map(self._looks_like_source, above)):
                return None
        return row

    def _check_header(self, header: _Row) -> None:
        columns = zip(header.cells, header.headings, strict=True)
        known = [(cell, heading) for cell, heading in columns if heading in _HEADINGS]
        word = known[0][0]
        if all(map(self._looks_like_source, header.filled)):
            problem = f"{word!r} may be a heading or the folder of that name"
            raise self._error(header, f"{problem}; write ./{word} for the folder, or remove it")
        for cell, heading in known:
            if header.headings.count(heading) > 1:
                raise self._error(header, f"two columns are headed {cell!r}; rename one")

    def _check_title(self, row: _Row, header: _Row) -> None:
        place = f"is above the heading row on line {header.line}"
        first, *others = row.filled
        if self._looks_like_source(first):
            raise self._error(row, f"{first!r} {place}; move it down, or start its line with #")
        if " " not in first or any(map(self._looks_like_source, others)):
            self._warn(row, f"it {place}")

    def _item(self, row: _Row, header: _Row) -> Item | None:
        by_heading = dict(zip(header.headings, row.cells, strict=False))
        given = [cell for heading in _HEADINGS if (cell := by_heading.get(heading))]
        if not given:
            self._warn(row, "its model column is empty")
            return None
        source = given[0]
        is_name = not (_is_explicit(source) or self._exists(source))
        for column, cell in enumerate(row.cells):
            if not cell or cell == source:
                continue
            heading = header.headings[column] if column < len(header.cells) else ""
            if heading in _HEADINGS:
                competes = is_model_file(cell) and not _is_explicit(source)
            elif heading:
                competes = is_name and is_model_file(cell) and self._exists(cell)
            else:
                competes = self._looks_like_source(cell)
            if competes:
                problem = f"both {source!r} and {cell!r} may be the model"
                raise self._error(row, f"{problem}; give one a row, in a column headed `source`")
        return Item(row.line, source)

    def _exists(self, cell: str) -> bool:
        return os.path.lexists(listed_path(cell, self._path.parent))

    def _looks_like_source(self, cell: str) -> bool:
        return _is_explicit(cell) or bool(_ZOO_NAME.fullmatch(cell)) or self._exists(cell)

    def _error(self, row: _Row, problem: str) -> SourceError:
        return SourceError(f"{self._path}, line {row.line}: {problem}")

    def _warn(self, row: _Row, reason: str) -> None:
        log.warning("%s, line %d is skipped: %s", self._path, row.line, reason)


def _is_explicit(cell: str) -> bool:
    """Whether a cell is a source by its spelling alone."""
    return is_model_file(cell) or bool(_PREFIXED.match(cell))


def _without_comment(line: str) -> str:
    """Also blanks a Markdown fence, and the `sep=;` line that Excel reads."""
    if re.match(r"""\s*(#|```|"?sep=."?\s*$)""", line):
        return ""
    return line if '"' in line else _COMMENT.sub("", line)
