"""From a raw value to a field's type. What could mean two things is refused, never guessed."""

import dataclasses
import json
import math
import re
import types
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from enum import StrEnum
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

_NOTHING = {"", "-", "\u2013", "\u2014", "null", "none", "nan", "na", "n/a", "#n/a", "<na>", "\\n"}
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_SHAPE = re.compile(r"\d+(x\d+)*")
_SHAPES_ADVICE = 'write the sizes that ran as {"input": [1, 3, 224, 224]} or input=1x3x224x224'


def is_nothing(value: object) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str) and value.strip().lower() in _NOTHING)


def decimal_mark(numbers: Iterable[object], separator: str | None) -> str | None:
    """The file's own, as its plain cases show it. None if they don't, or they disagree."""
    marks = set()
    for text in numbers:
        if isinstance(text, str) and not _GROUPED.fullmatch(text):
            found = re.findall(r"[.,]", text)
            if found and found.count(found[-1]) == 1:
                marks.add(found[-1])
    if not marks and separator in (",", None):
        return "."
    return marks.pop() if len(marks) == 1 else None


def convert(value: object, kind: Any, mark: str | None = ".") -> Any:
    """Raises ValueError, which says what the value should be."""
    if isinstance(kind, types.UnionType):
        return None if value is None else convert(value, get_args(kind)[0], mark)
    if kind is str:
        if isinstance(value, list | dict):
            raise ValueError("it should be text")
        return str(value)
    if kind is bool:
        if (truth := _TRUTH.get(str(value).lower())) is None:
            raise ValueError("it should be true or false")
        return truth
    if kind in (int, float):
        return _number(value, kind, mark)
    if get_origin(kind) is None and issubclass(kind, StrEnum):
        word = re.sub(r"[ -]", "_", str(value).strip().lower())
        if word not in list(kind):
            raise ValueError(f"it should be one of {', '.join(kind)}")
        return kind(word)
    if kind == tuple[float, ...] and isinstance(value, str) and "[" not in value:
        return _samples(value, mark)
    return _structure(_decoded(value) if isinstance(value, str) else value, kind)


def _samples(text: str, mark: str | None) -> tuple[float, ...]:
    """Numbers in a row. A comma may separate them, or be part of one."""
    items = re.split(r";" if ";" in text else r"(?a)\s*,\s+|\s+,?", text.strip(",; "))
    if mark != "." and re.fullmatch(r"\d+(,\d+)+", text):
        if mark is None or text.count(",") > 1:
            raise ValueError("its commas may be decimal; put spaces between the numbers")
    elif len(items) == 1 or any(item.count(".") > 1 for item in items):
        items = re.findall(r"[^\s;,]+", text)
    # A spreadsheet leaves a cell of several numbers as it is, so points alone are decimal.
    mark = (decimal_mark(items, ";") or mark) if "," in "".join(items) else "."
    return tuple(_number(item, float, mark) for item in items)


def _decoded(text: str) -> object:
    """A cell's JSON, or the same as Python prints it, or plain numbers in a row."""
    for attempt in (text, text.replace("'", '"'), "[" + re.sub(r"[\s;,]+", ",", text) + "]"):
        try:
            if isinstance(value := json.loads(attempt), list | dict):
                return value
        except (ValueError, RecursionError):
            continue
    raise ValueError("it should be JSON")


def _structure(value: object, kind: Any) -> Any:
    if get_origin(kind) is tuple:
        if not isinstance(value, list):
            raise ValueError("it should be a list")
        return tuple(convert(item, get_args(kind)[0]) for item in value)
    if not isinstance(value, dict):
        raise ValueError("it should be an object")
    if get_origin(kind) is Mapping:
        return {key: convert(item, get_args(kind)[1]) for key, item in value.items()}
    kinds = types_of(kind)
    required = (name for name, each in kinds.items() if not isinstance(each, types.UnionType))
    if missing := [name for name in required if value.get(name) is None]:
        raise ValueError(f"each item needs a {missing[0]}")
    return kind(**{name: convert(value.get(name), each) for name, each in kinds.items()})


def shape_sets(value: object) -> tuple[dict[str, tuple[int, ...]], ...]:
    """One set of input shapes or several. Inputs that have no name are numbered."""
    if isinstance(value, str):
        named = [part.rpartition("=") for part in re.split(r"[,;\s]+", value.strip())]
        if all(_SHAPE.fullmatch(sizes) for *_, sizes in named) and re.search("[x=]", value):
            value = {name or str(at): sizes for at, (name, _, sizes) in enumerate(named)}
        else:
            value = _decoded(value)
    if isinstance(value, list):
        if all(isinstance(item, dict) for item in value):
            return tuple(shapes for item in value for shapes in shape_sets(item))
        each = value if isinstance(value[0], list | str) else [value]
        value = {str(at): shape for at, shape in enumerate(each)}
    if not isinstance(value, dict):
        raise ValueError(_SHAPES_ADVICE)
    return ({name: _shape(shape) for name, shape in value.items()},)


def _shape(value: object) -> tuple[int, ...]:
    sizes = value.split("x") if isinstance(value, str) and _SHAPE.fullmatch(value) else value
    try:
        return tuple(convert(sizes, tuple[int, ...]))
    except ValueError:
        raise ValueError(_SHAPES_ADVICE) from None


@cache
def types_of(record: Any) -> dict[str, Any]:
    hints = get_type_hints(record)
    return {field.name: hints[field.name] for field in dataclasses.fields(record)}


def _number(value: object, kind: type, mark: str | None) -> float:
    if isinstance(value, str):
        value = _plain_digits(value, mark)
    try:
        number = float(value) if isinstance(value, str | int | float) else math.nan
    except (ValueError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not 0 <= number < math.inf:
        raise ValueError("it should be a number, from 0 up and without a unit")
    if kind is int and not (number.is_integer() and number < 2**63):
        raise ValueError("it should be a whole number")
    return int(number) if kind is int else number


def _plain_digits(text: str, mark: str | None) -> str:
    text = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))", "", text.strip())
    if grouped := _GROUPED.fullmatch(text):
        if mark is None and grouped[1] == ",":
            whole, fraction = text.split(",")
            raise ValueError(f"write {whole}{fraction} or {whole}.{fraction}, whichever it means")
        return text.replace(grouped[1], "." if mark in (grouped[1], None) else "")
    for group, decimal in (",.", ".,"):
        if re.fullmatch(rf"[1-9]\d{{0,2}}([{group}]\d{{3}})+([{decimal}]\d*)?", text):
            text = text.replace(group, "")
    return text.replace(",", ".")


def may_start_with_year(text: str) -> bool:
    """Whether a date such as 26-12-24, which `instant` reads day first, has another reading."""
    found = re.match(r"\D*([0-2]\d|3[01])([/.-])(?:0?[1-9]|1[0-2])\2([0-2]\d|3[01])(?!\d)", text)
    return found is not None and found[1] != found[3]


def instant(value: object) -> datetime:
    """A time without a zone is in UTC."""
    from dateutil import parser, tz

    text = str(value).strip()
    # As a Unix time, ten such digits would lie beyond the year 2033.
    if compact := re.fullmatch(r"(20\d{6})((?:\d\d){1,3})", text):
        text = f"{compact[1]}T{compact[2]}"
    if re.fullmatch(r"\d{10}(\.\d+)?|\d{13}", text):
        return datetime.fromtimestamp(float(text) / (1000 if float(text) > 1e11 else 1), UTC)
    advice = "write it as 2026-12-24T03:00:00Z"
    if not re.search(r"\d{4}|\d+[/.-]\d+[/.-]\d\d|\d+-[A-Za-z]+-\d\d", text):
        raise ValueError(advice)

    def zone(name: str | None, offset: int | None) -> Any:
        if name and offset is None:
            raise ValueError(advice)  # A name such as IST stands for several zones.
        return tz.tzoffset(name, offset or 0)

    try:
        found = {datetime.fromisoformat(text)}
    except ValueError:
        # What the text leaves open shows as a difference between two readings.
        readings = [(False, datetime(2000, 1, 1)), (not text[:4].isdigit(), datetime(2004, 3, 3))]
        try:
            text = re.sub(r"(?:UTC|GMT)(?=[+-]\d)", "", text)
            found = {parser.parse(text, dayfirst=d, default=at, tzinfos=zone) for d, at in readings}
        except (ValueError, OverflowError):
            raise ValueError(advice) from None
    if len(found) > 1:
        raise ValueError(f"it could be more than one day; {advice}")
    moment = found.pop()
    if not 1970 < moment.year < 9999:
        raise ValueError(advice)
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
