"""Resolves the sources that a user typed. This runs on the driver, and downloads no model."""

import difflib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import astuple, replace
from functools import cached_property
from pathlib import Path, PurePosixPath

from model_zoo import catalog, starter
from model_zoo.cache import Cache, key_of
from model_zoo.errors import FetchError, SourceError
from model_zoo.lists import listed_path, read_list
from model_zoo.local import is_model_file, local_refs, stem
from model_zoo.naming import with_unique_names
from model_zoo.refs import ModelRef, Origin, RemoteFile, Repository, matches
from model_zoo.settings import Settings

_HF = re.compile(r"(?P<repo>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(?P<revision>[\w.-]+))?/(?P<path>.+)")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9]+):(.*)", re.DOTALL)


def resolve(sources: Sequence[str], settings: Settings | None = None) -> list[ModelRef]:
    """The models of all `sources`, uniquely named. No source at all means `starter`."""
    resolver = _Resolver(settings or Settings.from_environment())
    refs = [ref for source in sources or ["starter"] for ref in resolver.source(source)]
    return with_unique_names(refs, resolver.settings)


def resolve_one(source: str, settings: Settings | None = None) -> ModelRef:
    """The one model of `source`, which may also be the bare name of a starter."""
    if _is_bare_name(source) and not os.path.lexists(source) and _starters(source):
        source = f"starter:{source}"
    refs = resolve([source], settings)
    if len(refs) > 1:
        some = ", ".join(ref.source for ref in refs[:3])
        raise SourceError(f"{source} is {len(refs)} models; name one, such as {some}")
    return refs[0]


class _Resolver:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @cached_property
    def zoo(self) -> list[ModelRef]:
        return catalog.zoo_refs(self.settings)

    def source(self, source: str) -> list[ModelRef]:
        if not source.strip() or "\0" in source:
            raise SourceError(f"{source!r} is not a source")
        if source == "starter":
            return starter.starter_refs()
        if os.path.lexists(source):
            return local_refs(source, self.settings)
        if source.startswith("@"):
            return self._listed(Path(source[1:]).expanduser())
        if not (prefixed := _SCHEME.fullmatch(source)):
            return local_refs(source, self.settings)
        scheme, rest = prefixed.groups()
        if scheme == "starter":
            return _starters(rest) or _no_match(source, starter.starter_refs())
        if scheme == "zoo":
            return catalog.select(self.zoo, rest) or _no_match(source, self.zoo)
        if scheme == "hf":
            return [self._hub_file(rest)]
        raise SourceError(
            f"unknown source {source!r}: give starter, zoo:validated, zoo:all, zoo:GLOB, "
            "hf:REPO/FILE, @LIST or a path"
        )

    def _listed(self, path: Path) -> list[ModelRef]:
        refs = []
        for item in read_list(path):
            try:
                refs += self.source(_listed_source(item.text, path.parent))
            except SourceError as error:
                raise SourceError(f"{path}, line {item.line}: {error}") from None
        return refs

    def _hub_file(self, text: str) -> ModelRef:
        match = _HF.fullmatch(text)
        if not match or not is_model_file(match["path"]) or ".." in text:
            raise SourceError(f"hf:{text} names no model; write hf:OWNER/REPO/PATH.onnx")
        repository = Repository(catalog.endpoint(), match["repo"], match["revision"] or "main")
        ref = ModelRef(
            name=_hub_name(repository.name, PurePosixPath(match["path"])),
            source=f"hf:{text}",
            origin=Origin.HUB,
            path=match["path"],
            tags=("hf",),
            repository=repository,
        )
        try:
            return described(ref, self.settings)
        except FetchError:  # The worker asks again, and the answer becomes this model's result.
            return ref


def described(ref: ModelRef, settings: Settings) -> ModelRef:
    """Pins an `hf:` reference to a commit and digest: the last known ones if the hub is down."""
    assert ref.repository is not None
    cache, key = Cache(settings), key_of("file", ref.repository, ref.path)
    try:
        if settings.offline:
            raise not_cached(ref)
        from model_zoo import hub

        repository, file = hub.describe(ref.repository, ref.path)
        cache.remember(key, json.dumps([astuple(repository), astuple(file)]))
    except FetchError as error:
        if not error.transient or not (remembered := cache.recall(key)):
            raise
        place, facts = json.loads(remembered)
        repository, file = Repository(*place), RemoteFile(*facts)
    return replace(
        ref, repository=repository, files=(file,), size=file.size or 0, sha256=file.sha256
    )


def not_cached(ref: ModelRef) -> FetchError:
    message = f"{ref.source} is not in the cache, and the farm is offline"
    return FetchError(message, "download", transient=True)


def _hub_name(repository: str, path: PurePosixPath) -> str:
    """The file's stem, unless that is as generic as `onnx/model.onnx` or `encoder_model.onnx`."""
    words = re.split(r"[-_.]", stem(path))
    if "model" not in words:
        return stem(path)
    folders = [part for part in path.parent.parts if part != "onnx"]
    owner = folders[-1] if folders else repository.rpartition("/")[2]
    return "-".join([owner, *(word for word in words if word != "model")])


def _listed_source(text: str, folder: Path) -> str:
    """In a list, paths are relative to it, and a bare name is a starter's or the zoo's."""
    if text.startswith("@"):
        raise SourceError("a list cannot include another list")
    if text == "starter" or _SCHEME.fullmatch(text):
        return text
    path = listed_path(text, folder)
    if os.path.lexists(path) or not _is_bare_name(text):
        return str(path)
    return f"starter:{text}" if text.endswith(starter.SUFFIX) else f"zoo:{text}"


def _is_bare_name(text: str) -> bool:
    return not (is_model_file(text) or re.search(r"[/\\:]", text))


def _starters(pattern: str) -> list[ModelRef]:
    return [
        ref
        for ref in starter.starter_refs()
        if matches(pattern, ref.name, ref.name.removesuffix(starter.SUFFIX))
    ]


def _no_match(source: str, refs: list[ModelRef]) -> list[ModelRef]:
    wanted = source.partition(":")[2].lower()
    names = [ref.name for ref in refs]
    close = [name for name in names if wanted and wanted in name.lower()][:3]
    close = close or difflib.get_close_matches(wanted, names)
    hint = f"; did you mean {', '.join(close)}?" if close else ""
    raise SourceError(f"{source} matches no model{hint}")
