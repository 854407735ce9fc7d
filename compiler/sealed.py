"""The container of saved programs and cache entries. A file is whole, or it is refused.

    magic (8 bytes) | version (u32) | sections (u32) | the length of each (u64) | sections | sha256

Numbers are little-endian, and each section starts at a multiple of 64 bytes.
"""

import hashlib
import struct
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

_HEAD = struct.Struct("<8sII")
_ALIGNMENT = 64
_DIGEST_BYTES = hashlib.sha256().digest_size


class DamagedError(Exception):
    pass


def write(
    path: Path,
    magic: bytes,
    version: int,
    lengths: Sequence[int],
    sections: Iterable[bytes | memoryview],
) -> None:
    """Readers see the old file or the new one. Only one section need be in memory at a time."""

    def parts() -> Iterator[bytes | memoryview]:
        yield _HEAD.pack(magic, version, len(lengths)) + struct.pack(f"<{len(lengths)}Q", *lengths)
        for section in sections:
            yield bytes(-file.tell() % _ALIGNMENT)
            yield section

    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            digest = hashlib.sha256()
            for part in parts():
                digest.update(part)
                file.write(part)
            file.write(digest.digest())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def version_of(path: Path, magic: bytes) -> int | None:
    """None for a file of another kind."""
    with path.open("rb") as file:
        head = file.read(_HEAD.size)
    return _HEAD.unpack(head.ljust(_HEAD.size, b"\0"))[1] if head.startswith(magic) else None


def read(path: Path) -> list[memoryview]:
    content = np.fromfile(path, np.uint8).data
    body, digest = content[:-_DIGEST_BYTES], content[-_DIGEST_BYTES:]
    if len(body) < _HEAD.size or hashlib.sha256(body).digest() != bytes(digest):
        raise DamagedError("its checksum does not match")
    count = _HEAD.unpack_from(body)[2]
    sections, end = [], _HEAD.size + 8 * count
    for length in struct.unpack_from(f"<{count}Q", body, _HEAD.size):
        start = end + -end % _ALIGNMENT
        end = start + length
        sections.append(body[start:end])
    return sections
