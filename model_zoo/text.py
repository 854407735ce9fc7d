"""The one place where the bytes of a user's text file become text."""

# What editors, shells and spreadsheets write. A short file says too little to choose among more.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
# Text may hold an end-of-file mark or a terminal's colour codes, which chardet takes for binary.
_CONTROLS_AS_SPACES = bytes.maketrans(b"\x1a\x1b", b"  ")


def decode(data: bytes) -> str:
    """The text with `\\n` for every line ending, and without a byte order or end-of-file mark."""
    import chardet  # Commands that read no file start without it.

    sample = data.translate(_CONTROLS_AS_SPACES)
    found = chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)
    text = data.decode(found["encoding"] or "utf-8", "replace")
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
