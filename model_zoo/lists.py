"""Lists of models, as editors and spreadsheets save them."""

import codecs
import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path

from model_zoo.errors import SourceError

# In order of preference: `farm results --format csv` has both a source and a model.
_HEADINGS = ("source", "sources", "model", "models", "model name", "name", "model path", "path")
_SEPARATORS = "\t;,|"
_COMMENT = re.compile(r"\s#(?!\d).*")  # Not in a name such as `export #2.onnx`.


@dataclass(frozen=True)
class Item:
    line: int
    text: str


def read_list(path: Path) -> list[Item]:
    """A table's column of models or, where there is no header, every cell."""
    try:
        text = _decode(path.read_bytes())
    except OSError as error:
        raise SourceError(f"cannot read the model list {path}: {error.strerror}") from None
    if "\0" in text:
        raise SourceError(f"{path} is not text; save the list as text or CSV")
    lines = [_without_comment(line) for line in io.StringIO(text, newline=None)]
    try:
        column = _column(lines)
        items = _cells(lines) if column is None else column
    except csv.Error as error:
        raise SourceError(f"{path} is not a list of models: {error}") from None
    if not items:
        raise SourceError(f"the model list {path} is empty")
    return items


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    if b"\0" in data[:2]:
        return data.decode("utf-16-le" if data[0] else "utf-16-be", "replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def _without_comment(line: str) -> str:
    if re.match(r"""\s*(#|```|"?sep=."?\s*$)""", line):
        return ""
    return line if '"' in line else _COMMENT.sub("", line)


def _rows(lines: list[str], separator: str) -> list[tuple[int, list[str]]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return [(reader.line_num, [cell.strip().strip("\ufeff\u200b") for cell in r]) for r in reader]


def _column(lines: list[str]) -> list[Item] | None:
    """The cells under a known heading. Title rows above it are passed over."""
    for separator in sorted(_SEPARATORS, key="".join(lines).count, reverse=True):
        rows = _rows(lines, separator)
        for index, (_, cells) in enumerate(rows):
            headings = [re.sub(r"[\s_]+", " ", cell.lower()) for cell in cells]
            if heading := next((h for h in _HEADINGS if h in headings), None):
                column = headings.index(heading)
                return [
                    Item(line, row[column])
                    for line, row in rows[index + 1 :]
                    if len(row) > column and row[column] and row != cells
                ]
    return None


def _cells(lines: list[str]) -> list[Item]:
    separator = max(_SEPARATORS, key="".join(lines).count)
    return [Item(line, cell) for line, cells in _rows(lines, separator) for cell in cells if cell]
