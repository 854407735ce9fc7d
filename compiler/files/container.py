"""The container of saved programs and cache entries. A file is whole, or it is refused.

    magic (8 bytes) | version (u32) | sections (u32) | the length of each (u64) | sections | sha256

Numbers are little-endian, and each section starts at a multiple of 64 bytes.
"""

import hashlib
import itertools
import struct
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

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
    head = _HEAD.pack(magic, version, len(lengths)) + struct.pack(f"<{len(lengths)}Q", *lengths)
    digest, position = hashlib.sha256(), 0
    with _replacing(path) as file:
        for section in itertools.chain([head], sections):
            for part in (bytes(-position % _ALIGNMENT), section):
                digest.update(part)
                position += file.write(part)
        file.write(digest.digest())


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    if path.exists() and not path.is_file():
        # A device or a pipe is written to, never replaced.
        with path.open("wb") as file:
            yield file
        return
    destination = path.resolve()
    draft = destination.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            yield file
        draft.replace(destination)
    except OSError as error:
        if error.filename:
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):
            draft.unlink()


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
