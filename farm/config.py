"""farm.toml. Its top-level keys are the flags of `farm sweep`, and a flag overrides its key."""

# ruff: noqa: RUF009 (`_key` makes a dataclass field)

import dataclasses
import difflib
import json
import math
import os
import re
import reprlib
import tomllib
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

from farm.errors import UsageError
from farm.files import read_text
from farm.results import OWN_ENGINE, Status
from model_zoo.sizes import parse_size

FILE_NAME = "farm.toml"
VERSION = 1
PRECISIONS = ("fp32", "fp16", "bf16")
_SWEPT_PRECISIONS = ("fp32", "fp16")
DEFAULT_TIMEOUT_S = 900.0

_DURATION = re.compile(
    r"(?:([\d.]+) ?h(?:ours?)? ?)?(?:([\d.]+) ?m(?:in|inutes?)? ?)?(?:([\d.]+) ?s(?:ec|econds?)?)?"
)


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("give text in quotes")
    return value.strip()


def _texts(value: object) -> tuple[str, ...]:
    return tuple(map(_text, value if isinstance(value, list) else [value]))


def _words(value: object) -> tuple[str, ...]:
    parts = (part.strip() for text in _texts(value) for part in text.split(","))
    return tuple(dict.fromkeys(filter(None, parts)))


def _some_of(choices: Collection[str]) -> Callable[[object], tuple[str, ...]]:
    def read(value: object) -> tuple[str, ...]:
        words = tuple(dict.fromkeys(word.lower() for word in _words(value)))
        if not words or not set(words) <= set(choices):
            raise ValueError(f"choose from {', '.join(choices)}")
        return words

    return read


def _path(value: object) -> Path:
    return Path(_text(value)).expanduser()


def _switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("give true or false")
    return value


def _count(value: object) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", str(value)):
        raise ValueError("give a whole number from 1 up")
    return int(str(value))


def _counts(value: object) -> tuple[int, ...]:
    given = [str(each) for each in (value if isinstance(value, list) else [value])]
    if not (counts := tuple(dict.fromkeys(map(_count, _words(given))))):
        raise ValueError("give whole numbers from 1 up, such as 1,16,64")
    return counts


def _engines(value: object) -> tuple[str, ...]:
    """The path of an engine's file may itself contain a comma."""
    lists = ([text] if os.path.isfile(text) else _words(text) for text in _texts(value))  # noqa: PTH113
    if not (engines := tuple(dict.fromkeys(name for names in lists for name in names))):
        raise ValueError("name an engine")
    return engines


def _options(value: object) -> dict[str, Any]:
    """A table, or flags of the form KEY=VALUE, in which a value that is JSON is read as such."""
    if isinstance(value, dict):
        return dict(json.loads(json.dumps(value, default=str)))
    options: dict[str, Any] = {}
    for key, equals, text in (each.partition("=") for each in _texts(value)):
        if not (key.strip() and equals):
            raise ValueError("write an option as KEY=VALUE")
        options[key.strip()] = text
        with suppress(ValueError):
            options[key.strip()] = json.loads(text, parse_constant=str)
    return options


def _positive(value: object) -> float:
    try:
        if 0 < (number := float(str(value))) < math.inf:
            return number
    except ValueError:
        pass
    raise ValueError("give a number above 0")


def _percent(value: object) -> float:
    try:
        if (percent := _positive(str(value).removesuffix("%"))) >= 0.5:
            return percent
    except ValueError:
        pass
    raise ValueError("give a percentage from 0.5 up, such as 5 or 2.5%")


def _seconds(value: object) -> float:
    text = str(value).strip().lower()
    try:
        if parts := _DURATION.fullmatch(text):
            hours, minutes, seconds = map(float, parts.groups("0"))
            return _positive(3600 * hours + 60 * minutes + seconds)
        return _positive(text)
    except ValueError:
        raise ValueError("give a time above 0, such as 90, 90s, 15m or 1h30m") from None


def _seconds_or_zero(value: object) -> float:
    return 0.0 if re.fullmatch(r"0(\.0)?[smh]?", str(value).strip()) else _seconds(value)


def _size(value: object) -> int:
    try:
        return parse_size(str(value))
    except ValueError:
        raise ValueError("give a size such as 500M or 8G") from None


def _memory(value: object) -> int:
    if (size := _size(value)) < 1_000_000:
        raise ValueError("give a size with its unit, such as 500M or 8G")
    return size


def _table(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("give a table, such as { input = ... }")
    return value


def _shape(value: object) -> tuple[int, ...]:
    sizes = value if isinstance(value, list) else re.split(r" ?[x,] ?", str(value))
    if not all(re.fullmatch(r"[0-9]+", str(size)) for size in sizes):
        raise ValueError('write a shape as [1, 3, 224, 224] or "1x3x224x224"')
    return tuple(map(int, sizes))


def _shapes(value: object) -> tuple[dict[str, tuple[int, ...]], ...]:
    tables = map(_table, value if isinstance(value, list) else [value])
    return tuple({name: _shape(shape) for name, shape in table.items()} for table in tables)


def _values(value: object) -> dict[str, object]:
    def plain(item: object) -> bool:
        if isinstance(item, list):
            return all(map(plain, item))
        return isinstance(item, str | int) or (isinstance(item, float) and math.isfinite(item))

    if not all(map(plain, _table(value).values())):
        raise ValueError("give each input a finite number, a string or nested lists of them")
    return _table(value)


def _ranges(value: object) -> dict[str, tuple[float, float]]:
    ranges = {}
    for name, pair in _table(value).items():
        match pair:
            case [int() | float() as low, int() | float() as high] if 0 <= high - low < math.inf:
                ranges[name] = (low, high)
            case _:
                raise ValueError("write a range as [least, greatest]")
    return ranges


def _tolerances(value: object) -> dict[str, float]:
    by_precision = value if isinstance(value, dict) else dict.fromkeys(PRECISIONS, value)
    if not by_precision.keys() <= set(PRECISIONS):
        raise ValueError("give one number, or { fp32 = ..., fp16 = ..., bf16 = ... }")
    return {precision: _positive(number) for precision, number in by_precision.items()}


def _key(read: Callable[[object], Any], default: object) -> Any:
    return field(default_factory=lambda: default, metadata={"read": read})


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    shapes: tuple[Mapping[str, tuple[int, ...]], ...] = _key(_shapes, ())
    values: Mapping[str, object] = _key(_values, {})
    ranges: Mapping[str, tuple[float, float]] = _key(_ranges, {})
    tolerance: Mapping[str, float] = _key(_tolerances, {})
    """By precision."""
    timeout: float | None = _key(_seconds, None)
    memory: int | None = _key(_memory, None)
    dataset: Path | None = _key(_path, None)


@dataclass(frozen=True, kw_only=True)
class Config:
    db: str = _key(_text, "farm.db")
    sources: tuple[str, ...] = _key(_texts, ("starter",))
    target: str = _key(_text, "auto")
    precision: tuple[str, ...] = _key(_some_of(PRECISIONS), _SWEPT_PRECISIONS)
    batch: tuple[int, ...] = _key(_counts, ())
    engine: tuple[str, ...] = _key(_engines, (OWN_ENGINE,))
    engine_option: Mapping[str, Any] = _key(_options, {})
    tune: bool = _key(_switch, False)
    dataset: Path | None = _key(_path, None)
    locate_timeout: float = _key(_seconds_or_zero, 60.0)
    tolerance: Mapping[str, float] = _key(_tolerances, {})
    timeout: float = _key(_seconds, DEFAULT_TIMEOUT_S)
    memory: int | None = _key(_memory, None)

    budget: float = _key(_seconds, 20.0)
    threshold: float = _key(_percent, 5.0)
    """These two are for `farm check`."""

    address: str | None = _key(_text, None)
    hardware: str | None = _key(_text, None)
    workers: int | None = _key(_count, None)
    jobs_per_gpu: int | None = _key(_count, None)
    cores: int | None = _key(_count, None)
    node_timeout: float = _key(_seconds, 60.0)
    scale_timeout: float | None = _key(_seconds, None)

    name: tuple[str, ...] = _key(_words, ())
    exclude: tuple[str, ...] = _key(_words, ())
    tag: tuple[str, ...] = _key(_words, ())
    min_opset: int | None = _key(_count, None)
    max_opset: int | None = _key(_count, None)
    min_size: int | None = _key(_size, None)
    max_size: int | None = _key(_size, None)
    last_status: tuple[str, ...] = _key(_some_of([*Status, "failed", "new"]), ())

    cache: Path | None = _key(_path, None)
    cache_limit: int | None = _key(_size, None)
    mirror: Path | None = _key(_path, None)
    offline: bool = _key(_switch, False)

    models: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """For each model name or glob, the fields of `ModelSettings` that its table sets."""

    def with_flags(self, flags: Mapping[str, object]) -> Self:
        """This configuration with the command line's flags applied. None means not given."""
        given = {key: value for key, value in flags.items() if value is not None}
        return dataclasses.replace(self, **_read(Config, given, "--"))

    def model(self, name: str) -> ModelSettings:
        """Later globs override earlier ones, and the model's own name overrides them all."""
        settings = ModelSettings(
            timeout=self.timeout, memory=self.memory, tolerance=self.tolerance, dataset=self.dataset
        )
        patterns = [pattern for pattern in self.models if covers(pattern, name)]
        for pattern in sorted(patterns, key=lambda pattern: pattern.lower() == name.lower()):
            given = self.models[pattern]
            tolerance = {**settings.tolerance, **given.get("tolerance", {})}
            settings = dataclasses.replace(settings, **{**given, "tolerance": tolerance})
        return settings


def covers(pattern: str, name: str) -> bool:
    return pattern.lower() == name.lower() or fnmatchcase(name.lower(), pattern.lower())


def load_config(path: Path | None = None) -> Config:
    """Reads `path`, else the file that FARM_CONFIG names, else ./farm.toml if there is one."""
    if path is None and os.environ.get("FARM_CONFIG"):
        path = Path(os.environ["FARM_CONFIG"])
    if path is None and not Path(FILE_NAME).exists():
        return Config()
    path = path or Path(FILE_NAME)
    try:
        return parse_config(_anchored(tomllib.loads(read_text(path)), path.parent))
    except (tomllib.TOMLDecodeError, _Invalid) as error:
        raise UsageError(f"{path}: {error}") from None


class _Invalid(UsageError):
    pass


def parse_config(document: Mapping[str, Any]) -> Config:
    document = dict(document)
    if (version := document.pop("version", VERSION)) not in (VERSION, str(VERSION)):
        raise _Invalid(f"version is {version!r}, and this release reads version {VERSION}")
    tables = document.pop("models", {})
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise _Invalid('write each model\'s settings under [models."NAME"]')
    models = {
        pattern: _read(ModelSettings, table, f'models."{pattern}".')
        for pattern, table in tables.items()
    }
    return Config(**_read(Config, document, ""), models=models)


def _read(kind: type[Any], table: Mapping[str, object], prefix: str) -> dict[str, Any]:
    readers = {
        each.name: each.metadata["read"] for each in dataclasses.fields(kind) if each.metadata
    }
    read = {}
    for spelled, value in table.items():
        key = spelled.replace("-", "_")
        label = prefix + (key.replace("_", "-") if prefix == "--" else spelled)
        if key not in readers:
            known = [*readers, "models"] if kind is Config else list(readers)
            close = difflib.get_close_matches(key.lower(), known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
            raise _Invalid(f"unknown key {label}; {hint}")
        try:
            read[key] = readers[key](value)
        except ValueError as error:
            shown = "that" if key == "db" else reprlib.repr(value)  # A URL may hold a password.
            raise _Invalid(f"{label} cannot be {shown}: {error}") from None
    return read


def _anchored(document: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Resolves the paths in a file against its folder, so that any command finds them."""

    def anchor(value: object) -> object:
        if isinstance(value, list):
            return list(map(anchor, value))
        if not isinstance(value, str) or not (text := value.strip()):
            return value
        mark = next((mark for mark in ("@", "sqlite:///") if text.startswith(mark)), "")
        if text == "starter" or (not mark and re.match(r"[A-Za-z][\w+]+:", text)):
            return text
        return mark + str(folder / Path(text.removeprefix(mark)).expanduser())

    def anchor_engines(value: object) -> object:
        if isinstance(value, list):
            return list(map(anchor_engines, value))
        is_file = isinstance(value, str) and re.search(r"\.py(:\w+)?$", value)
        return anchor(value) if is_file else value

    anchored = dict(document)
    for key in anchored.keys() & {"db", "sources", "cache", "mirror", "dataset"}:
        anchored[key] = anchor(anchored[key])
    if isinstance(engines := anchored.get("engine"), str) and not (folder / engines).is_file():
        engines = [name.strip() for name in engines.split(",")]
    if engines is not None:
        anchored["engine"] = anchor_engines(engines)
    if isinstance(tables := anchored.get("models"), dict):
        for table in tables.values():
            if isinstance(table, dict) and "dataset" in table:
                table["dataset"] = anchor(table["dataset"])
    return anchored
