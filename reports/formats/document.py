"""Headings, sentences and tables: what the terminal, Markdown and the page have in common."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


class Tone(StrEnum):
    PLAIN = "plain"
    BAD = "bad"
    DOUBTFUL = "doubtful"
    GOOD = "good"


class Prose(str):
    """A sentence of the farm's own, whose backticks mark code. In other text they are literal."""


class Link(str):
    """An address that a user has given, which a format may make clickable."""


@dataclass(frozen=True)
class Section:
    title: str
    notes: Sequence[str] = ()
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    tone: Tone = Tone.PLAIN
    reproduce: str | None = None
    """A shell command, which every format leaves ready to copy."""
    subjects: Sequence[Any] = ()
    """The findings that the rows describe, for a format that links to them. None is left out."""
    log: str | None = None
    """What a job printed, line by line as it stands."""


def printable(text: str) -> str:
    """With whatever would steer a terminal, or is not allowed in XML, spelled out."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str, width: int | None = None) -> str:
    line = printable(" ".join(text.split()))
    return line if width is None or len(line) <= width else line[: width - 3] + "..."


def last_lines(log: str | None, count: int = 15) -> str | None:
    lines = (log or "").splitlines()
    left_out = [f"[{len(lines) - count} lines left out]"] * (len(lines) > count)
    return "\n".join([*left_out, *lines[-count:]]) or None
