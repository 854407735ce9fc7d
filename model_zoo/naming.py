"""One name for each model of a sweep."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PurePosixPath

from model_zoo import archives
from model_zoo.cache import Cache
from model_zoo.errors import FetchError
from model_zoo.local import digest_of, model_files, printable
from model_zoo.refs import ModelRef, Origin
from model_zoo.settings import Settings
from model_zoo.skeleton import read_skeleton
from model_zoo.stored import data_set_paths


def with_unique_names(refs: Iterable[ModelRef], settings: Settings) -> list[ModelRef]:
    """Merge equal models of one name, and tell the others apart by their parent folders."""
    by_name: defaultdict[str, list[ModelRef]] = defaultdict(list)
    for ref in {(ref.repository, ref.path): ref for ref in refs}.values():
        by_name[ref.name].append(ref)
    named = []
    for group in by_name.values():
        named += group if len(group) == 1 else _disambiguated(_distinct(group, settings))
    return named


def _distinct(group: list[ModelRef], settings: Settings) -> list[ModelRef]:
    kept: dict[object, ModelRef] = {}
    for ref in sorted(group, key=lambda ref: not has_test_data(ref)):
        kept.setdefault(_identity(ref, settings) or ref, ref)
    return [ref for ref in group if ref in kept.values()]


def has_test_data(ref: ModelRef) -> bool:
    """Whether the model comes with stored inputs and outputs. A tarball is assumed to."""
    return archives.is_archive(ref.path) or (
        ref.origin is Origin.LOCAL and bool(data_set_paths(Path(ref.path).parent))
    )


def _identity(ref: ModelRef, settings: Settings) -> str | None:
    """The model's sha256, where it can be had without a download."""
    if ref.origin is not Origin.LOCAL:
        return ref.sha256
    path = Path(ref.path)
    try:
        if archives.is_archive(ref.path):
            return archives.model_sha256(path)
        return digest_of(
            model_files(path, read_skeleton(path, settings.strip_weights)), Cache(settings)
        )
    except (FetchError, OSError):
        return None


def _disambiguated(group: list[ModelRef]) -> list[ModelRef]:
    if len(group) == 1:
        return group
    parents = [_parents(ref) for ref in group]
    for depth in range(1, max(map(len, parents)) + 1):
        names = ["/".join([*folders[-depth:], group[0].name]) for folders in parents]
        if len(set(names)) == len(names):
            break
    else:  # Some share a folder, as `a.onnx`, `a.tar.gz` and `a/model.onnx` do.
        paths = [PurePosixPath("/", *_home(ref), ref.path.lstrip("/")) for ref in group]
        above = PurePosixPath(os.path.commonpath(paths)).parent
        names = [str(path.relative_to(above)) for path in paths]
    return [replace(ref, name=printable(name)) for ref, name in zip(group, names, strict=True)]


def _parents(ref: ModelRef) -> list[str]:
    """The folders above the one, if any, that gave the model its name."""
    path = PurePosixPath(ref.path.lstrip("/"))
    named_by_folder = path.parent.name == ref.name != path.stem
    return [*_home(ref), *path.parts[: -2 if named_by_folder else -1]]


def _home(ref: ModelRef) -> list[str]:
    if ref.repository is not None:
        return [ref.repository.revision[:12], *ref.repository.name.split("/")]
    return ["starter"] if ref.origin is Origin.STARTER else []
