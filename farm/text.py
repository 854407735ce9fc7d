"""Text from models, engines and users, made safe to store and to show."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def storable(text: str, limit: int = 8000) -> str:
    """Valid UTF-8 with no NUL, of about `limit` characters at most.

    A long text keeps both ends: a compiler names the cause first, and a traceback last.
    """
    if len(text) > limit:
        half = limit // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"
    return text.replace("\0", r"\x00").encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """With whatever would steer a terminal spelled out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], storable(text, len(text)))


def one_line(text: str, width: int | None = None) -> str:
    line = printable(" ".join(text.split()))
    return line if width is None or len(line) <= width else line[: width - 3] + "..."
