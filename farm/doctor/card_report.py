"""The one file in which the owner of a card sends back its self-test and its benchmarks."""

import dataclasses
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import compiler
from farm import provenance
from farm.doctor import benchmarks, selftest
from farm.doctor.findings import Finding
from farm.errors import UsageError
from farm.results import is_simulated

_FORMAT = 1
# The file is meant for others to read, so it has only the variables that choose or change a GPU.
_VARIABLES = (
    *("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    *("HSA_OVERRIDE_GFX_VERSION", "HSA_XNACK", "GPU_ENABLE_WGP_MODE"),
)


def write_report(path: Path, target: compiler.TargetInfo) -> Iterator[Finding]:
    """Runs every check. The file is saved after each, since a new card may hang its machine."""
    path = _file_to_replace(path)
    revision = provenance.revision_of(Path(compiler.__file__), provenance.DISTRIBUTION)
    contents: dict[str, Any] = {
        "format": _FORMAT,
        "complete": False,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "target": target,
        "simulated": is_simulated(target.name),
        "revision": revision,
        "versions": provenance.versions(),
        "variables": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "self_test": [],
        "benchmarks": [],
    }
    _save(path, contents)
    for finding in selftest.self_test(target.name):
        contents["self_test"].append(finding)
        _save(path, contents)
        yield finding
    for finding, timings in benchmarks.benchmarks(target):
        contents["benchmarks"].append(dataclasses.asdict(finding) | {"candidates": timings})
        _save(path, contents)
        yield finding
    _save(path, contents | {"complete": True})


def _file_to_replace(path: Path) -> Path:
    """Saving renames a draft, which must not take the place of a device or of a symbolic link."""
    with suppress(OSError):  # Saving will then fail too, and say why.
        if path.exists() and not path.is_file():
            raise UsageError(f"cannot write {path}: it is not a regular file")
        if path.is_symlink():
            return Path(os.path.realpath(path))
    return path


def _save(path: Path, contents: dict[str, Any]) -> None:
    draft = Path(f"{path}.{os.getpid()}.tmp")
    try:
        with draft.open("w") as file:
            print(json.dumps(contents, indent=2, default=dataclasses.asdict), file=file, flush=True)
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            draft.unlink()
