"""Built code and the results of tuning, on disk.

A cache that is damaged, full or read-only costs time and nothing else.
"""

import dataclasses
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from compiler.files import container
from compiler.toolchains.toolchain import CodeObject, Resources

LIMIT_BYTES = 2 << 30

_CODE_MAGIC = b"FARMCODE"
_WINNER_MAGIC = b"FARMTUNE"
_VERSION = 1
# One for each first digit of a key. Each is pruned alone, which keeps a write's scan short.
_SHARDS = 16


def folder() -> Path:
    if chosen := os.environ.get("FARM_CACHE"):
        return Path(chosen).expanduser() / "kernels"
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base, "onnx-zoo-farm", "kernels")


def fetch(key: str) -> tuple[CodeObject, ...] | None:
    if (sections := _read(key, _CODE_MAGIC)) is None:
        return None
    index, *images = sections
    return tuple(
        CodeObject(bytes(image), {name: used and Resources(*used) for name, used in table.items()})
        for image, table in zip(images, json.loads(bytes(index)), strict=True)
    )


def store(key: str, code: Sequence[CodeObject]) -> None:
    index = [
        {name: used and dataclasses.astuple(used) for name, used in each.kernels.items()}
        for each in code
    ]
    _write(key, _CODE_MAGIC, [json.dumps(index).encode(), *(each.image for each in code)])


def fetch_winner(key: str) -> int | None:
    """The place of the quickest among the candidates that `key` stands for."""
    sections = _read(key, _WINNER_MAGIC)
    return None if sections is None else int(bytes(sections[0]))


def store_winner(key: str, winner: int) -> None:
    _write(key, _WINNER_MAGIC, [str(winner).encode()])


def _read(key: str, magic: bytes) -> list[memoryview] | None:
    path = _path(key)
    try:
        if container.version_of(path, magic) != _VERSION:
            return None
        sections = container.read(path)
    except (OSError, container.DamagedError):
        return None
    with suppress(OSError):
        os.utime(path)
    return sections


def _write(key: str, magic: bytes, sections: Sequence[bytes]) -> None:
    path = _path(key)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        container.write(path, magic, _VERSION, [len(each) for each in sections], sections)
        _prune(path.parent)


def _path(key: str) -> Path:
    return folder() / key[0] / key


def _prune(shard: Path) -> None:
    """Removes the entries that have gone unused the longest."""
    entries = [(path.stat(), path) for path in shard.iterdir()]
    entries.sort(key=lambda entry: entry[0].st_mtime_ns)
    excess = sum(status.st_size for status, _ in entries) - LIMIT_BYTES // _SHARDS
    for status, path in entries[:-1]:
        if excess <= 0:
            break
        path.unlink(missing_ok=True)
        excess -= status.st_size
