"""A saved program's file. Section 0 is its JSON, and the rest are its code and its arrays."""

import json
import math
import os
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from compiler.errors import Category, Error
from compiler.files import container
from compiler.ir.types import static
from compiler.plan import Buffer
from compiler.runtime.engine import Engine
from compiler.saved.compiled import Compiled
from compiler.saved.encoding import Decoder, Encoder, Section
from compiler.saved.upgrades import upgraded

VERSION = 2

_MAGIC = b"\x89FARMPRG"


def is_saved_program(path: str | os.PathLike[str]) -> bool:
    """Whether the file starts like a saved program, of any version."""
    try:
        return Path(path).is_file() and container.version_of(Path(path), _MAGIC) is not None
    except OSError:
        return False


def size_without_weights(compiled: Compiled, engine: Engine) -> int:
    return sum(len(each) for each in _sections(compiled, engine, {}) if isinstance(each, bytes))


def write(path: Path, compiled: Compiled, engine: Engine, notes: Mapping[str, str]) -> None:
    def contents(section: Section) -> bytes | memoryview:
        if isinstance(section, bytes):
            return section
        array = engine.contents(section) if isinstance(section, Buffer) else section
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data

    sections = _sections(compiled, engine, notes)
    container.write(path, _MAGIC, VERSION, list(map(_length, sections)), map(contents, sections))


def _sections(compiled: Compiled, engine: Engine, notes: Mapping[str, str]) -> list[Section]:
    encoder = Encoder(set(engine.weights()))
    program = encoder.encode(compiled)
    document = {
        "notes": dict(notes),
        "program": program,
        "rows": encoder.rows,
        "compressed": [at for at, each in enumerate(encoder.sections) if isinstance(each, bytes)],
    }
    sections = [json.dumps(document, separators=(",", ":")).encode(), *encoder.sections]
    return [zlib.compress(each) if isinstance(each, bytes) else each for each in sections]


def _length(section: Section) -> int:
    if isinstance(section, Buffer):
        return math.prod(static(section.shape) or ()) * section.dtype.itemsize
    return len(section) if isinstance(section, bytes) else section.nbytes


def read(path: Path) -> tuple[Compiled, dict[str, str]]:
    """The program, whose plan holds its weights, and its notes."""

    def refusal(reason: str) -> Error:
        return Error(Category.INVALID_MODEL, f"cannot load {path}: {reason}")

    try:
        version = container.version_of(path, _MAGIC)
        if version is None:
            raise refusal("it is not a saved program")
        if version > VERSION:
            raise refusal(
                f"its format is version {version}, and this release reads up to version {VERSION}"
            )
        packed, *sections = container.read(path)
    except OSError as error:
        raise refusal(error.strerror or str(error)) from error
    except container.DamagedError as error:
        raise refusal(f"it is damaged or cut off ({error})") from error
    try:
        document = json.loads(zlib.decompress(packed))
        for at in document["compressed"]:
            sections[at] = memoryview(zlib.decompress(sections[at]))
        rows = upgraded(document["rows"], version)
        compiled = Decoder(rows, sections.__getitem__).decode(document["program"])
        return compiled, document["notes"]
    except (LookupError, TypeError, ValueError, zlib.error) as error:
        raise refusal(f"it holds something that this release does not know ({error})") from error
