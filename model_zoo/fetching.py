"""Turns a reference into a model on this node's disk. This runs on the worker."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath

from model_zoo import archives, starter
from model_zoo.cache import Cache, key_of
from model_zoo.catalog import STATS
from model_zoo.errors import FetchError
from model_zoo.external import external_files
from model_zoo.local import digest_of, files_under, model_files
from model_zoo.model import Model
from model_zoo.refs import ModelRef, Origin, Shape, is_concrete
from model_zoo.settings import Settings
from model_zoo.skeleton import read_skeleton, refuse_stand_ins
from model_zoo.sources import described, not_cached

_UNPACKED = "unpacked"


@contextmanager
def fetch(ref: ModelRef, settings: Settings | None = None) -> Iterator[Model]:
    """The model, checked and safe from eviction for as long as the context lasts."""
    settings = settings or Settings.from_environment()
    cache = Cache(settings)
    if ref.origin is Origin.HUB and not ref.files:
        ref = described(ref, settings)
    if ref.origin is Origin.LOCAL:
        _check_local(ref, cache)
    with ExitStack() as stack:
        path = Path(ref.path)
        if (key := cache_key(ref)) is not None:
            if ref.origin is Origin.HUB and settings.offline and not cache.holds(key):
                raise not_cached(ref)
            room = ref.size + (ref.download_size if archives.is_archive(ref.path) else 0)
            folder = stack.enter_context(
                cache.entry(key, ref.name, partial(_fill, ref, settings), room)
            )
            path = _model_in(folder, ref)
        yield _open_model(ref, path, settings)


def pull(ref: ModelRef, settings: Settings | None = None) -> None:
    """Bring a model into the cache."""
    with fetch(ref, settings):
        pass


def is_cached(ref: ModelRef, settings: Settings) -> bool:
    """Whether this node has the model: in its cache, or as a file of the user's."""
    if ref.origin is Origin.LOCAL:
        return os.access(ref.path, os.F_OK)  # `Path.exists` raises in a folder that is locked.
    return Cache(settings).holds(cache_key(ref) or "")


def download_size(refs: Iterable[ModelRef], settings: Settings) -> int:
    return sum(ref.download_size for ref in refs if not is_cached(ref, settings))


def cache_growth(ref: ModelRef, settings: Settings) -> int:
    """About how much the cache grows when the model is downloaded, unpacked or generated."""
    key = cache_key(ref)
    return 0 if key is None or Cache(settings).holds(key) else max(ref.size, ref.download_size)


def cache_key(ref: ModelRef) -> str | None:
    """The model's entry in the cache, or None for a local file that is read in place."""
    if ref.origin is Origin.STARTER:
        return key_of("starter", ref.path, starter.RECIPE)
    if ref.repository is not None:
        # A digest names the content whichever endpoint serves it.
        place = ref.repository if ref.sha256 is None else ref.repository.revision
        return key_of("hub", place, ref.path, ref.sha256, ref.download_size)
    with suppress(OSError):
        if archives.is_archive(ref.path):
            stat = Path(ref.path).stat()
            return key_of("archive", ref.path, stat.st_size, stat.st_ctime_ns)
    return None


def _open_model(ref: ModelRef, path: Path, settings: Settings) -> Model:
    skeleton = read_skeleton(path, settings.strip_weights)
    files = model_files(path, skeleton)
    return Model(
        name=ref.name,
        path=path,
        sha256=digest_of(files, Cache(settings)),
        size=sum(file.stat().st_size for file in files),
        skeleton=skeleton,
        seeded=ref.seeded,
        data_folder=path.parent if _owns_folder(path) else None,
        shapes=dict(ref.shapes) | _turnkey_shapes(path.with_name(STATS)),
    )


def _check_local(ref: ModelRef, cache: Cache) -> None:
    path = Path(ref.path)
    refuse_stand_ins(path)
    if ref.sha256 is not None and (digest := cache.sha256(path)) != ref.sha256:
        message = f"{path} has sha256 {digest}, but the zoo's manifest says {ref.sha256}"
        raise FetchError(message, "download")


def _fill(ref: ModelRef, settings: Settings, folder: Path) -> None:
    if ref.origin is Origin.STARTER:
        starter.write_starter(ref.path, folder)
    elif ref.origin is Origin.LOCAL:
        _unpack(Path(ref.path), folder)
    else:
        _download(ref, settings, folder)


def _download(ref: ModelRef, settings: Settings, folder: Path) -> None:
    from model_zoo import hub

    assert ref.repository is not None
    remote = PurePosixPath(ref.path)
    for file in ref.files:
        hub.download(ref.repository, file, folder / PurePosixPath(file.path).name)
    if archives.is_archive(ref.path):
        _unpack(folder / remote.name, folder)
        (folder / remote.name).unlink()
        return
    for location in external_files(read_skeleton(folder / remote.name, settings.strip_weights)):
        try:
            file = hub.describe(ref.repository, str(remote.parent / location))[1]
        except FetchError as error:
            if error.transient:
                raise
            raise FetchError(f"the external data file {location} is missing: {error}") from None
        hub.download(ref.repository, file, folder / location)


def _unpack(archive: Path, folder: Path) -> None:
    shutil.rmtree(folder / _UNPACKED, ignore_errors=True)
    try:
        archives.unpack(archive, folder / _UNPACKED)
    except BaseException:
        shutil.rmtree(folder / _UNPACKED, ignore_errors=True)
        raise


def _model_in(folder: Path, ref: ModelRef) -> Path:
    name = PurePosixPath(ref.path).name
    if ref.origin is Origin.STARTER:
        return folder / "model.onnx"
    if not archives.is_archive(name):
        return folder / name
    models = [path for path in files_under(folder / _UNPACKED) if path.suffix.lower() == ".onnx"]
    if len(models) > 1:
        models = [path for path in models if name.startswith(f"{path.stem}.t")] or models
    if not models:
        raise FetchError(f"{name} holds no .onnx file")
    if len(models) > 1:
        raise FetchError(f"{name} holds {len(models)} models; unpack it and give the folder")
    return models[0]


def _owns_folder(path: Path) -> bool:
    """Test data belongs to `model.onnx`, or else to a folder's only model."""
    others = (other for other in path.parent.glob("[!.]*.onnx") if other != path)
    return path.name == "model.onnx" or not any(others)


def _turnkey_shapes(path: Path) -> dict[str, Shape]:
    if not path.is_file():
        return {}
    import yaml

    # These are only hints: where they are unreadable, shapes are guessed as for any other model.
    with suppress(yaml.YAMLError, OSError, KeyError, TypeError, ValueError, AttributeError):
        shapes = yaml.safe_load(path.read_bytes())["onnx_input_dimensions"]
        return {str(name): tuple(shape) for name, shape in shapes.items() if is_concrete(shape)}
    return {}
