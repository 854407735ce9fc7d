"""Text in CSV cells: harmless in a spreadsheet or a terminal, and restored exactly on import."""

import re

from reports.formats.document import UNPRINTABLE

_FORMULA = r"(?='*(?:\t|\s*[=+\-@]))"
_ESCAPE = r"(?:x[0-9a-f]{2}|u[0-9a-f]{4})"
_TO_ESCAPE = re.compile(rf"(\\*)(?:({UNPRINTABLE.pattern})|(?<=\\)(?={_ESCAPE}))")
_ESCAPED = re.compile(rf"(\\+)({_ESCAPE})")


def to_cell(text: str) -> str:
    """Escapes control characters, and puts an apostrophe before what would run as a formula.

    Backslashes are doubled only where they would otherwise read as part of such an escape.
    """

    def escape(match: re.Match[str]) -> str:
        if not match[2]:
            return 2 * match[1]
        code = ord(match[2])
        return 2 * match[1] + (f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}")

    return re.sub(f"^{_FORMULA}", "'", _TO_ESCAPE.sub(escape, text))


def from_cell(cell: str, *, escaped: bool) -> str:
    """Undoes `to_cell`. Without `escaped`, it removes only the apostrophe."""

    def unescape(match: re.Match[str]) -> str:
        pairs, odd = divmod(len(match[1]), 2)
        return "\\" * pairs + (chr(int(match[2][1:], 16)) if odd else match[2])

    text = re.sub(f"^'{_FORMULA}", "", cell.strip().strip("\u200b\ufeff"))
    return _ESCAPED.sub(unescape, text) if escaped else text
