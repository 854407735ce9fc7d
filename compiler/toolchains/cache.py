"""Built code on disk. A cache that is damaged, full or read-only costs time and nothing else."""

import dataclasses
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from compiler.files import container
from compiler.toolchains.toolchain import CodeObject, Resources

LIMIT_BYTES = 2 << 30

_MAGIC = b"FARMCODE"
_VERSION = 1
# One for each first digit of a key. Each is pruned alone, which keeps a write's scan short.
_SHARDS = 16


def folder() -> Path:
    if chosen := os.environ.get("FARM_CACHE"):
        return Path(chosen).expanduser() / "kernels"
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base, "onnx-zoo-farm", "kernels")


def fetch(key: str) -> tuple[CodeObject, ...] | None:
    path = _path(key)
    try:
        if container.version_of(path, _MAGIC) != _VERSION:
            return None
        index, *images = container.read(path)
    except (OSError, container.DamagedError):
        return None
    with suppress(OSError):
        os.utime(path)
    return tuple(
        CodeObject(bytes(image), {name: used and Resources(*used) for name, used in table.items()})
        for image, table in zip(images, json.loads(bytes(index)), strict=True)
    )


def store(key: str, code: Sequence[CodeObject]) -> None:
    index = [
        {name: used and dataclasses.astuple(used) for name, used in each.kernels.items()}
        for each in code
    ]
    sections = [json.dumps(index).encode(), *(each.image for each in code)]
    path = _path(key)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        container.write(path, _MAGIC, _VERSION, [len(each) for each in sections], sections)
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
