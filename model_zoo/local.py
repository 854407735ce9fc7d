"""Models in files and folders."""

import glob
import hashlib
import logging
import os
from contextlib import suppress
from pathlib import Path, PurePath

import onnx

from model_zoo import archives
from model_zoo.cache import Cache
from model_zoo.errors import FetchError, SourceError
from model_zoo.external import external_files, external_path
from model_zoo.refs import ModelRef, Origin
from model_zoo.settings import Settings
from model_zoo.skeleton import default_opset, read_skeleton, refuse_stand_ins

_SUFFIXES = (".onnx", *archives.SUFFIXES)

log = logging.getLogger(__name__)


def is_model_file(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def stem(path: PurePath) -> str:
    suffix = next((s for s in _SUFFIXES if path.name.lower().endswith(s)), path.suffix)
    return path.name[: len(path.name) - len(suffix)] or path.name


def files_under(folder: Path) -> list[Path]:
    """Every file that is not hidden, sorted. Links are followed, each folder once."""
    found: list[Path] = []
    seen: set[str] = set()
    for parent, folders, names in os.walk(folder, onerror=_warn_unreadable, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(f for f in folders if not f.startswith(".") and f != "__MACOSX")
        found += (Path(parent, name) for name in names if not name.startswith("."))
    return sorted(found)


def _warn_unreadable(error: OSError) -> None:
    if isinstance(error, PermissionError):
        log.warning("skipping %s: %s", error.filename, error.strerror)


def local_refs(source: str, settings: Settings) -> list[ModelRef]:
    """The models of a file, folder or glob. No shell expands the globs in farm.toml or a list."""
    # Not `resolve`: a link keeps its own name, and its own neighbours as external data.
    path = Path(os.path.abspath(os.path.expanduser(source)))  # noqa: PTH100, PTH111
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for an overlong name)
        files = files_under(path)
    elif os.path.lexists(path) or not {"*", "?"} & set(source):
        return [_ref(path, settings)]
    else:
        found = map(Path, glob.glob(str(path).replace("[", "[[]"), recursive=True))  # noqa: PTH207
        files = sorted({file for each in found for file in files_under(each) or [each]})
    refs = [_ref(file, settings) for file in files if is_model_file(file.name)]
    if not refs:
        raise SourceError(f"{source} holds no .onnx file and no zoo tarball")
    return refs


def _ref(path: Path, settings: Settings) -> ModelRef:
    size, opset = 0, None
    # What is wrong with the file becomes its job's result, when a worker fetches it.
    with suppress(OSError, FetchError):
        size = path.stat().st_size
        if not archives.is_archive(path.name):
            skeleton = read_skeleton(path, settings.strip_weights)
            opset = default_opset(skeleton)
            size = sum(file.stat().st_size for file in model_files(path, skeleton))
    name = path.parent.name if path.name.lower() == "model.onnx" else stem(path)
    return ModelRef(
        name=printable(name or "model"),
        source=str(path),
        origin=Origin.LOCAL,
        path=str(path),
        size=size,
        opset=opset,
        tags=("local",),
    )


def printable(name: str) -> str:
    """A file's name as text: bytes that are not UTF-8 become escapes."""
    return os.fsencode(name).decode("utf-8", "backslashreplace")


def model_files(path: Path, skeleton: onnx.ModelProto) -> list[Path]:
    """The model and its external data, which must all be there."""
    external = sorted(external_files(skeleton).items())
    return [path, *(_external_file(path, location, size) for location, size in external)]


def digest_of(files: list[Path], cache: Cache) -> str:
    digests = "".join(map(cache.sha256, files))
    return digests if len(files) == 1 else hashlib.sha256(digests.encode()).hexdigest()


def _external_file(model: Path, location: str, size: int) -> Path:
    path = external_path(model, location)
    if not path.is_file():
        message = f"the external data file {location} of {model.name} is missing"
        raise FetchError(message, stage="parse")
    if (actual := path.stat().st_size) < size:
        refuse_stand_ins(path)
        message = f"the external data file {location} is cut off: {actual} of {size} bytes"
        raise FetchError(message, stage="parse")
    return path
