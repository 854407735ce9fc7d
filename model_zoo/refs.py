"""References to models: small enough to send to a worker and to store with a run."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Self

Shape = tuple[int, ...]


class Origin(StrEnum):
    STARTER = "starter"
    LOCAL = "local"
    HUB = "hub"


@dataclass(frozen=True)
class Repository:
    endpoint: str
    name: str
    revision: str = "main"


@dataclass(frozen=True)
class RemoteFile:
    path: str
    size: int | None = None
    sha256: str | None = None


@dataclass(frozen=True, kw_only=True)
class ModelRef:
    name: str
    source: str
    """A source that resolves to this model alone."""

    origin: Origin
    path: str
    """The model or its tarball, on disk or in `repository`; for a starter, its graph."""

    size: int = 0
    """Of the model in bytes, with a local file's external data; 0 when unknown."""

    sha256: str | None = None
    """Of the file at `path`, where a listing or manifest promises one."""

    opset: int | None = None
    tags: tuple[str, ...] = ()
    shapes: tuple[tuple[str, Shape], ...] = ()
    """Input shapes from the zoo's manifest."""

    repository: Repository | None = None
    files: tuple[RemoteFile, ...] = ()
    """What to download: `path` first, then the files that belong beside it."""

    @property
    def seeded(self) -> bool:
        """Whether the weights are seeded rather than trained."""
        return self.origin is Origin.STARTER

    @property
    def download_size(self) -> int:
        return sum(file.size or 0 for file in self.files)

    def to_json(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        repository = fields.get("repository")
        fields.update(
            origin=Origin(fields["origin"]),
            tags=tuple(fields.get("tags", ())),
            shapes=tuple((name, tuple(shape)) for name, shape in fields.get("shapes", ())),
            repository=repository and Repository(**repository),
            files=tuple(RemoteFile(**file) for file in fields.get("files", ())),
        )
        return cls(**fields)


def matches(pattern: str, *texts: str) -> bool:
    """Whether a glob, or a name that only looks like one, matches any text. Case is ignored."""
    pattern = pattern.lower()
    return any(text.lower() == pattern or fnmatchcase(text.lower(), pattern) for text in texts)


@dataclass(frozen=True, kw_only=True)
class Filter:
    """Keeps models that match any of `names`, none of `exclude`, all of `tags` and every bound."""

    names: Sequence[str] = ()
    exclude: Sequence[str] = ()
    tags: Sequence[str] = ()
    min_opset: int | None = None
    max_opset: int | None = None
    min_size: int | None = None
    max_size: int | None = None

    def apply(self, refs: Iterable[ModelRef]) -> list[ModelRef]:
        return [ref for ref in refs if self._keeps(ref)]

    def _keeps(self, ref: ModelRef) -> bool:
        return (
            (not self.names or any(matches(name, ref.name) for name in self.names))
            and not any(matches(name, ref.name) for name in self.exclude)
            and all(matches(normal_tag(tag), *ref.tags) for tag in self.tags)
            and _within(ref.opset, self.min_opset, self.max_opset)
            and _within(ref.size, self.min_size, self.max_size)
        )


def is_concrete(shape: object) -> bool:
    """Whether a shape in the zoo's metadata is all sizes. An open axis may be a name, 0 or -1."""
    return isinstance(shape, list) and all(isinstance(size, int) and size > 0 for size in shape)


def normal_tag(tag: str) -> str:
    """The zoo spells one tag `Computer_Vision` in paths and `body analysis` in its manifest."""
    return tag.strip().lower().replace("_", "-").replace(" ", "-")


def _within(value: int | None, low: int | None, high: int | None) -> bool:
    if value is None:
        return low is None and high is None
    return (low is None or value >= low) and (high is None or value <= high)
