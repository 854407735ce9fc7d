"""Text from models, engines and users, made safe to store and to show."""

from reports.formats.document import one_line, printable

__all__ = ["one_line", "printable", "storable"]


def storable(text: str, limit: int = 8000) -> str:
    """Valid UTF-8 with no NUL, of about `limit` characters at most.

    A long text keeps both ends: a compiler names the cause first, and a traceback last.
    """
    if len(text) > limit:
        half = limit // 2
        text = f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"
    return text.replace("\0", r"\x00").encode(errors="backslashreplace").decode()
