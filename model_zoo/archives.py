"""The zoo's tarballs, unpacked without trusting them."""

import gzip
import hashlib
import shutil
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO

from model_zoo.errors import FetchError
from model_zoo.sizes import format_size
from model_zoo.skeleton import refuse_stand_ins

SUFFIXES = (".tar.gz", ".tgz", ".tar")

MAX_MEMBERS = 10_000
# Weights hardly compress, but test tensors of zeros do, so small archives get a flat allowance.
MAX_EXPANSION = 50
ALLOWANCE = 256 << 20
_BLOCK = 1 << 20


class _BoundedGzip(gzip.GzipFile):
    """Refuses huge reads: tarfile reads an extended header whole, however large it claims to be."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= 4 * _BLOCK:
            raise tarfile.ReadError("a header is absurdly large")
        return super().read(size)


def is_archive(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def unpack(archive: Path, folder: Path) -> None:
    """Write an archive's regular files under `folder`."""
    with _files_in(archive) as files:
        for name, content in files:
            try:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                out = (folder / name).open("wb")
            except (FileExistsError, IsADirectoryError, NotADirectoryError):
                raise FetchError(f"{archive.name} has {name} as both file and folder") from None
            with out:
                shutil.copyfileobj(content, out)


def model_sha256(archive: Path) -> str | None:
    """The digest of the model inside, without unpacking it."""
    with _files_in(archive) as files:
        for name, content in files:
            if name.suffix.lower() == ".onnx":
                digest = hashlib.sha256()
                while block := content.read(_BLOCK):
                    digest.update(block)
                return digest.hexdigest()
    return None


@contextmanager
def _files_in(archive: Path) -> Iterator[Iterator[tuple[PurePosixPath, IO[bytes]]]]:
    refuse_stand_ins(archive)
    try:
        with archive.open("rb") as file:
            compressed = file.peek(2).startswith(b"\x1f\x8b")
            stream = _BoundedGzip(fileobj=file) if compressed else file
            with tarfile.open(fileobj=stream, mode="r:") as tar:
                yield _checked_files(tar, archive)
            stream.read(_BLOCK)  # Past tar's padding, to where gzip checks its checksum.
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        cause = str(error).splitlines()[0].rstrip(":")
        raise FetchError(
            f"{archive.name} is cut off, damaged or not a tar archive: {cause}"
        ) from None


def _checked_files(
    tar: tarfile.TarFile, archive: Path
) -> Iterator[tuple[PurePosixPath, IO[bytes]]]:
    limit = max(ALLOWANCE, MAX_EXPANSION * archive.stat().st_size)
    total = 0
    for count, member in enumerate(tar, 1):
        name = PurePosixPath(member.name)
        total += member.size
        if count > MAX_MEMBERS:
            raise FetchError(f"{archive.name} has over {MAX_MEMBERS} members", "limit")
        if total > limit:
            message = f"{archive.name} expands to over {format_size(limit)}, the limit for its size"
            raise FetchError(message, "limit")
        if name.is_absolute() or ".." in name.parts:
            raise FetchError(f"{archive.name} has a member outside its folder: {member.name!r}")
        if member.isdir() or name.name.startswith("._") or "__MACOSX" in name.parts:
            continue
        content = tar.extractfile(member) if member.isfile() else None
        if content is None:
            raise FetchError(f"{archive.name} has a link or special file: {member.name!r}")
        yield name, content
