"""The ONNX Model Zoo's catalog, built from a listing of its files.

Only the `.onnx` files are required, because copies of the zoo differ in what else they hold. A
tarball adds stored test data, the manifest adds opsets, digests and input shapes, and a
`turnkey_stats.yaml` adds the input shapes of the model beside it.
"""

import json
import logging
import os
import re
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from pathlib import Path, PurePosixPath

from model_zoo.cache import Cache, key_of
from model_zoo.errors import FetchError, SourceError
from model_zoo.local import files_under
from model_zoo.refs import (
    ModelRef,
    Origin,
    RemoteFile,
    Repository,
    Shape,
    is_concrete,
    matches,
    normal_tag,
)
from model_zoo.settings import Settings
from model_zoo.text import decode

ZOO_REPO = "onnxmodelzoo/legacy_models"
MANIFEST = "ONNX_HUB_MANIFEST.json"
STATS = "turnkey_stats.yaml"

_OPSET = re.compile(r"_Opset(\d+)|[-_](\d\d?)(?:-int8|-qdq)?$")
_LFS_POINTER_BYTES = 200

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Record:
    """The manifest's entry for one model."""

    opset: int | None = None
    tags: tuple[str, ...] = ()
    shapes: tuple[tuple[str, Shape], ...] = ()
    sha256: str | None = None
    tarball_sha256: str | None = None


def endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def zoo_refs(settings: Settings) -> list[ModelRef]:
    """Every model of the zoo, from the mirror if there is one and else from the hub."""
    if settings.mirror is not None:
        return _catalog(*_mirror_listing(settings.mirror), settings.mirror)
    repository = Repository(endpoint(), ZOO_REPO)
    return _catalog(*_hub_listing(repository, settings), repository)


def select(refs: list[ModelRef], pattern: str) -> list[ModelRef]:
    """`all`, `validated`, or a glob over names, file names and paths."""
    if pattern == "all":
        return refs
    if pattern == "validated":
        return [ref for ref in refs if "validated" in ref.tags]
    if exact := [ref for ref in refs if ref.name == pattern]:
        return exact
    return [ref for ref in refs if matches(pattern, ref.name, *_spellings(ref.path))]


def _spellings(path: str) -> list[str]:
    """What a glob may match: the path within the zoo, the file's name, and its stem."""
    parts = path.replace(".tar.gz", ".onnx").split("/")
    depth = len(parts) - parts.index("validated") if "validated" in parts else 3 + ("skip" in parts)
    return ["/".join(parts[-depth:]), parts[-1], parts[-1].removesuffix(".onnx")]


def _mirror_listing(mirror: Path) -> tuple[list[RemoteFile], str]:
    if not mirror.is_dir():
        raise SourceError(f"the zoo mirror {mirror} is not a folder")
    files = [
        RemoteFile(path.relative_to(mirror).as_posix(), path.stat().st_size)
        for path in files_under(mirror)
        if path.exists()
    ]
    manifest = mirror / MANIFEST
    return files, decode(manifest.read_bytes()) if manifest.exists() else ""


def _hub_listing(repository: Repository, settings: Settings) -> tuple[list[RemoteFile], str]:
    cache, key = Cache(settings), key_of("listing", repository)
    problem = FetchError(
        "the zoo's listing is not in the cache: run `farm zoo list` online first, or give --mirror",
        "download",
    )
    if not settings.offline:
        from model_zoo import hub

        try:
            files = hub.list_files(repository)
            listed = any(file.path == MANIFEST for file in files)
            manifest = decode(hub.read(repository, MANIFEST)) if listed else ""
        except FetchError as error:
            problem = error
        else:
            cache.remember(key, json.dumps([[astuple(file) for file in files], manifest]))
            return files, manifest
    if not (remembered := cache.recall(key)):
        raise problem
    if not settings.offline:
        log.warning("%s; using the listing from the last time", problem)
    rows, manifest = json.loads(remembered)
    return [RemoteFile(*row) for row in rows], manifest


def _records(manifest: str) -> dict[str, _Record]:
    records = {}
    try:
        for item in json.loads(manifest or "[]"):
            metadata = item.get("metadata", {})
            ports = metadata.get("io_ports", {}).get("inputs", ())
            records[item["model_path"]] = _Record(
                opset=item.get("opset_version"),
                tags=tuple(metadata.get("tags", ())),
                shapes=tuple(
                    (port["name"], tuple(port["shape"]))
                    for port in ports
                    if port.get("shape") and is_concrete(port["shape"])
                ),
                sha256=metadata.get("model_sha"),
                tarball_sha256=metadata.get("model_with_data_sha"),
            )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        log.warning("ignoring the zoo's manifest, which is damaged: %s", error)
        return {}
    return records


def _catalog(files: Iterable[RemoteFile], manifest: str, home: Repository | Path) -> list[ModelRef]:
    by_path = {file.path: file for file in files}
    records = _records(manifest)
    # Outside `validated`, a tarball with no model beside it holds a model of over 2 GB that the
    # zoo does not count among its own.
    models = {path for path in by_path if path.endswith(".onnx")} | {
        path.removesuffix(".tar.gz") + ".onnx"
        for path in by_path
        if path.startswith("validated/") and path.endswith(".tar.gz")
    }
    return [_ref(path, by_path, records.get(path, _Record()), home) for path in sorted(models)]


def _ref(
    model_path: str, listing: dict[str, RemoteFile], record: _Record, home: Repository | Path
) -> ModelRef:
    path = PurePosixPath(model_path)
    model = listing.get(model_path)
    tarball = listing.get(model_path.removesuffix(".onnx") + ".tar.gz")
    if tarball and (model is None or (tarball.size or 0) > _LFS_POINTER_BYTES):
        # A tarball has the model as well as its test data.
        main = RemoteFile(tarball.path, tarball.size, tarball.sha256 or record.tarball_sha256)
    else:
        assert model is not None
        main = RemoteFile(model.path, model.size, model.sha256 or record.sha256)
    stats = listing.get(str(path.with_name(STATS)))
    # File names repeat among the exported models; their folders' names do not.
    by_folder = path.parts[0] != "validated" and (
        path.stem == "model" or path.parent.name.startswith(path.stem)
    )
    name = (by_folder and path.parent.name) or path.stem
    repository = home if isinstance(home, Repository) else None
    return ModelRef(
        name=name,
        source=f"zoo:{name}",
        origin=Origin.HUB if repository else Origin.LOCAL,
        path=str(home / main.path) if isinstance(home, Path) else main.path,
        size=(model or main).size or 0,
        sha256=main.sha256,
        opset=record.opset or _opset_in(path.stem),
        tags=_tags(path, record),
        shapes=record.shapes,
        repository=repository,
        files=tuple(filter(None, (main, stats))) if repository else (),
    )


def _opset_in(stem: str) -> int | None:
    match = _OPSET.search(stem)
    return int(match[1] or match[2]) if match else None


def _tags(path: PurePosixPath, record: _Record) -> tuple[str, ...]:
    tags = [*path.parts[:-2], *record.tags]
    if path.parent.name.startswith(f"{path.stem}_"):
        tags.append(path.parent.name.removeprefix(f"{path.stem}_"))
    if path.stem.endswith(("-int8", "-qdq")):
        tags += ["quantised", path.stem.rpartition("-")[2]]
    return tuple(dict.fromkeys(map(normal_tag, tags)))
