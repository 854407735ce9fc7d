"""One name for each model of a sweep."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PurePosixPath

from model_zoo import archives
from model_zoo.cache import Cache
from model_zoo.errors import FetchError
from model_zoo.local import printable
from model_zoo.refs import ModelRef, Origin
from model_zoo.stored import data_set_paths


def with_unique_names(refs: Iterable[ModelRef], cache: Cache) -> list[ModelRef]:
    """Merge equal models of one name, and tell the others apart by their parent folders."""
    by_name: defaultdict[str, list[ModelRef]] = defaultdict(list)
    for ref in {(ref.repository, ref.path): ref for ref in refs}.values():
        by_name[ref.name].append(ref)
    named = []
    for group in by_name.values():
        named += group if len(group) == 1 else _told_apart(_distinct(group, cache))
    return named


def _distinct(group: list[ModelRef], cache: Cache) -> list[ModelRef]:
    kept: dict[object, ModelRef] = {}
    for ref in sorted(group, key=lambda ref: not _has_test_data(ref)):
        kept.setdefault(_identity(ref, cache) or ref, ref)
    return [ref for ref in group if ref in kept.values()]


def _has_test_data(ref: ModelRef) -> bool:
    return archives.is_archive(ref.path) or (
        ref.origin is Origin.LOCAL and bool(data_set_paths(Path(ref.path).parent))
    )


def _identity(ref: ModelRef, cache: Cache) -> str | None:
    """The model's sha256, where it can be had without a download."""
    if ref.origin is not Origin.LOCAL:
        return ref.sha256
    from model_zoo.fetching import open_model

    try:
        if archives.is_archive(ref.path):
            return archives.model_sha256(Path(ref.path))
        return open_model(ref, Path(ref.path), cache).sha256
    except (FetchError, OSError):
        return None


def _told_apart(group: list[ModelRef]) -> list[ModelRef]:
    if len(group) == 1:
        return group
    parents = [_parents(ref) for ref in group]
    for depth in range(1, max(map(len, parents)) + 1):
        names = ["/".join([*folders[-depth:], group[0].name]) for folders in parents]
        if len(set(names)) == len(names):
            break
    else:  # Some share a folder, as `a.onnx`, `a.tar.gz` and `a/model.onnx` do.
        names = [
            "/".join([*folders, PurePosixPath(ref.path).name])
            for folders, ref in zip(parents, group, strict=True)
        ]
        shared = min(len(p) for p in parents) if len({tuple(p) for p in parents}) == 1 else 0
        names = ["/".join(name.split("/")[max(shared - 1, 0) :]) for name in names]
    return [replace(ref, name=printable(name)) for ref, name in zip(group, names, strict=True)]


def _parents(ref: ModelRef) -> list[str]:
    """The folders above the one, if any, that gave the model its name."""
    if ref.origin is Origin.STARTER:
        return ["starter"]
    path = PurePosixPath(ref.path)
    folders = [part for part in path.parent.parts if part != "/"]
    if folders and folders[-1] == ref.name and path.stem != ref.name:
        folders.pop()
    if ref.repository is not None:
        folders[:0] = [ref.repository.revision[:12], *ref.repository.name.split("/")]
    return folders
