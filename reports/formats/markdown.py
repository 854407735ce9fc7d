"""Sections as a pull-request comment."""

import html
import re
from collections.abc import Sequence

from reports.formats.document import Link, Prose, Section, one_line, printable

LIMIT = 60_000
"""Bytes. GitHub takes 65,536 characters, and whoever posts the comment may add a few."""

_MOST_ROWS = 100
_LONGEST_TEXT = 400
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])")
_LINKED = re.compile(r"@(?=\w)|#(?=\d)|:(?=//)|\bwww(?=\.)")
"""What GitHub turns into a mention or a link, even after a backslash."""


def render(sections: Sequence[Section]) -> str:
    rows = _MOST_ROWS
    while not _fits(text := _render(sections, rows)) and rows:
        rows //= 2
    # A triage has a section for each cause, and no rows to cut.
    kept = len(sections)
    while not _fits(text):
        kept = kept * 9 // 10
        text = f"{_render(sections[:kept], rows)}\n{_more(len(sections) - kept)}\n"
    return text


def _fits(text: str) -> bool:
    return len(text.encode()) <= LIMIT


def _more(count: int) -> str:
    return f"And {count:,} more; `--format json` has them all."


def escape(text: str) -> str:
    text = html.escape(_MARKUP.sub(r"\\\g<0>", one_line(text, _LONGEST_TEXT)), quote=False)
    return _LINKED.sub(r"\g<0>&#8203;", text)


def _cell(text: str) -> str:
    """A cell that is only a web address stays a link."""
    is_link = isinstance(text, Link) and re.fullmatch(r"https?://[\w.~:/?#@&+,;=%-]+", text)
    return f"<{text}>" if is_link else escape(text)


def _paragraph(text: str) -> str:
    if not isinstance(text, Prose):
        return escape(text)
    parts = re.split(r"(\s*`[^`]*`\s*)", text)
    return "".join(part if index % 2 else escape(part) for index, part in enumerate(parts))


def _code_block(command: str, language: str = "sh") -> str:
    """Its fence is longer than any run of backticks inside it, so nothing can close it early."""
    fence = "`" * max([2, *map(len, re.findall("`+", command))]) + "`"
    return f"{fence}{language}\n{printable(command)}\n{fence}"


def _render(sections: Sequence[Section], most: int) -> str:
    blocks = []
    for number, section in enumerate(sections):
        blocks.append(f"{'###' if number else '##'} {escape(section.title)}")
        blocks += map(_paragraph, section.notes)
        if section.reproduce:
            blocks.append(_code_block(section.reproduce))
        if section.log:
            blocks.append(_code_block(section.log, "text"))
        if section.rows:
            rule = ["---"] * len(section.header)
            table = [section.header, rule, *section.rows[:most]]
            blocks.append("\n".join(f"| {' | '.join(map(_cell, row))} |" for row in table))
        if len(section.rows) > most:
            blocks.append(_more(len(section.rows) - most))
    return "\n\n".join(blocks) + "\n"
