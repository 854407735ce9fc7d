"""A node's cache: folders that are filled once, shared between processes and evicted by age.

Each entry has two lock files, both `flock`ed so that a killed process leaves nothing held. Whoever
uses or fills an entry holds `.use` shared, and eviction takes it exclusively or moves on. `.fill`
lets one process fill while the others wait. Lock files are never removed: a process could be
waiting on the old one.
"""

import errno
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from model_zoo.errors import FetchError
from model_zoo.settings import Settings

_RECEIPT = "receipt.json"
_CONTENT = "content"

# Smaller files are hashed every time. That takes milliseconds, and one could be rewritten so
# quickly that its timestamp does not change.
_REMEMBER_DIGESTS_FROM = 16 << 20


@dataclass(frozen=True)
class Entry:
    key: str
    label: str | None
    """What the entry holds; None while it is unfinished."""

    size: int
    last_used: float


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


class Cache:
    def __init__(self, settings: Settings) -> None:
        self.root = settings.cache_folder
        self._limit = settings.limit

    @contextmanager
    def entry(
        self, key: str, label: str, fill: Callable[[Path], object], size: int = 0
    ) -> Iterator[Path]:
        """The folder for `key`, which `fill` writes if it is missing or has been tampered with.

        After an interruption `fill` finds what it left, so that it can resume. `size` is the room
        that it is expected to need.
        """
        folder = self._folder(key)
        with self._disk_errors():
            use = self._open_lock(key, "use")
        try:
            with self._disk_errors():
                fcntl.flock(use, fcntl.LOCK_SH)
                if not self.holds(key):
                    self._fill(key, label, fill, size)
                with suppress(PermissionError):
                    os.utime(folder / _RECEIPT)
            yield folder / _CONTENT
        finally:
            os.close(use)

    def check_writable(self) -> None:
        """Writes no data: on a full disk, the cache may still make room by evicting."""
        with self._disk_errors():
            self.root.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.root).close()

    def holds(self, key: str) -> bool:
        folder = self._folder(key)
        try:
            receipt = json.loads((folder / _RECEIPT).read_bytes())
            return all(
                _signature(folder / _CONTENT / name) == signature
                for name, signature in receipt["files"].items()
            )
        except (OSError, ValueError, KeyError):
            return False

    def entries(self) -> list[Entry]:
        """Every entry, least recently used first."""
        found = (_read_entry(folder) for folder in (self.root / "entries").glob("*"))
        return sorted(filter(None, found), key=lambda entry: entry.last_used)

    def limit(self, used: int) -> int:
        if self._limit is not None:
            return self._limit
        existing = next(folder for folder in (self.root, *self.root.parents) if folder.exists())
        return (used + shutil.disk_usage(existing).free) // 2

    def make_room(self, needed: int = 0) -> list[Entry]:
        """Evict until `needed` more bytes fit under the cap. Entries in use stay, cap or not."""
        entries = self.entries()
        used = sum(entry.size for entry in entries)
        excess = used + needed - self.limit(used)
        evicted = []
        for entry in entries:
            if excess > 0 and self.evict(entry.key):
                excess -= entry.size
                evicted.append(entry)
        return evicted

    def evict(self, key: str) -> bool:
        """Remove an entry unless it is in use."""
        use = self._open_lock(key, "use")
        try:
            fcntl.flock(use, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (self._folder(key) / _RECEIPT).unlink(missing_ok=True)
            shutil.rmtree(self._folder(key), ignore_errors=True)
        except BlockingIOError:
            return False
        finally:
            os.close(use)
        return True

    def recall(self, key: str) -> str | None:
        """A short text kept by `remember`. These are outside the cap."""
        try:
            return (self.root / "notes" / key).read_text("utf-8")
        except (OSError, ValueError):
            return None

    def remember(self, key: str, text: str) -> None:
        # A note only saves work, so a cache that cannot be written is no reason to fail.
        with suppress(OSError):
            _write_atomically(self.root / "notes" / key, text)

    def sha256(self, path: Path) -> str:
        """A file's digest; that of a large file is computed once for as long as it is untouched."""
        stat = path.stat()
        key = key_of("sha256", str(path), stat.st_size, stat.st_ctime_ns, stat.st_ino)
        large = stat.st_size >= _REMEMBER_DIGESTS_FROM
        if large and (known := self.recall(key)):
            return known
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if large:
            self.remember(key, digest)
        return digest

    def _folder(self, key: str) -> Path:
        return self.root / "entries" / key

    def _open_lock(self, key: str, kind: str) -> int:
        (self.root / "locks").mkdir(parents=True, exist_ok=True)
        return os.open(self.root / "locks" / f"{key}.{kind}", os.O_RDWR | os.O_CREAT, 0o666)

    def _fill(self, key: str, label: str, fill: Callable[[Path], object], size: int) -> None:
        folder = self._folder(key)
        content = folder / _CONTENT
        lock = self._open_lock(key, "fill")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if self.holds(key):
                return
            if (folder / _RECEIPT).exists():
                shutil.rmtree(folder)
            if size:
                self.make_room(size)
            content.mkdir(parents=True, exist_ok=True)
            fill(content)
            files = {str(path.relative_to(content)): _signature(path) for path in _files(content)}
            _write_atomically(folder / _RECEIPT, json.dumps({"label": label, "files": files}))
            self.make_room()
        finally:
            os.close(lock)

    @contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            full = error.errno in {errno.ENOSPC, errno.EDQUOT}
            cause = "its disk is full" if full else error.strerror or str(error)
            message = f"cannot write the cache at {self.root}: {cause}"
            raise FetchError(message, "download", transient=True) from error


def _signature(path: Path) -> list[int]:
    # Whole seconds, because the archivers that copy a cache to an offline node keep no more.
    stat = path.stat()
    return [stat.st_size, int(stat.st_mtime)]


def _files(folder: Path) -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def _read_entry(folder: Path) -> Entry | None:
    with suppress(OSError, ValueError, KeyError):
        receipt = json.loads((folder / _RECEIPT).read_bytes())
        size = sum(size for size, _ in receipt["files"].values())
        return Entry(folder.name, receipt["label"], size, (folder / _RECEIPT).stat().st_mtime)
    try:
        size = sum(path.stat().st_size for path in _files(folder))
        return Entry(folder.name, None, size, folder.stat().st_mtime)
    except OSError:  # Another process is changing it.
        return None


def _write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}")
    try:
        temporary.write_text(text, "utf-8")
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
