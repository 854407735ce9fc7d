"""Byte counts as people write them."""

import re

_SIZE = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])i?)?b?\s*", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Read `500M`, `1.5 GB` or `2GiB`. Every unit is a power of 1024."""
    match = _SIZE.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is not a size; write it like 500M or 1.5G")
    number, unit = match.groups()
    return int(float(number) * 1024 ** " kmgt".index((unit or " ").lower()))


def format_size(size: float) -> str:
    if size < 1024:
        return f"{size:.0f} B"
    for unit in ("KiB", "MiB", "GiB"):
        size /= 1024
        if size < 1024:
            return f"{size:.1f} {unit}"
    return f"{size / 1024:.2f} TiB"
