"""Files that are mapped into memory, and giving back the pages that have been read."""

import mmap
from collections.abc import Iterable
from pathlib import Path

import numpy as np

_LARGE_FILE_BYTES = 1 << 30


def map_file(path: Path) -> memoryview:
    with path.open("rb") as file:
        empty = not file.read(1)
        return memoryview(b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def files_of(views: Iterable[object]) -> set[mmap.mmap]:
    """The read-only mappings that these arrays or memoryviews lie in."""
    files = set()
    for view in views:
        while isinstance(view, np.ndarray):
            view = view.base
        owner = view.obj if isinstance(view, memoryview) else None
        if isinstance(owner, mmap.mmap) and memoryview(owner).readonly:
            files.add(owner)
    return files


def release(files: Iterable[mmap.mmap]) -> None:
    """Pages that were read count as the process's memory. Those needed again are mapped again."""
    for file in files:
        file.madvise(mmap.MADV_DONTNEED)


def release_copied(views: Iterable[object]) -> None:
    """For after a copy was made of `views`. A small file's pages are not worth the time."""
    release(file for file in files_of(views) if len(file) >= _LARGE_FILE_BYTES)
