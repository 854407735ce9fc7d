"""Copies of a base commit and of the working tree. Building and importing happen only in those."""

import os
import shutil
import subprocess
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from farm.diagnose.git import environment, git
from farm.engines import ONNXRUNTIME, OPENVINO
from farm.errors import FarmError, GateFailed, UsageError
from farm.jobs.trees import SHIPPED_PACKAGE, USUAL_IMPORT_ROOTS, Tree
from farm.results import OWN_ENGINE
from farm.sweep.code import EngineCode

_SUBMODULE_MODE = "160000"


@dataclass(frozen=True)
class Sides:
    base: Tree
    candidate: Tree
    remarks: Sequence[str]


def find_repository(engines: Sequence[EngineCode], given: Path | None) -> Path:
    """The top of the repository that the first engine is developed in."""
    engine = engines[0]
    here, there = _top(given or Path.cwd()), _top(engine.location.parent)
    if here is None and given:
        raise UsageError(f"{given} is not in a git repository")
    if there and not git(there, "ls-files", "--", str(engine.location.resolve())).stdout:
        there = None  # A virtual environment often lies inside some other repository.
    has_engine = here and not engine.is_users and _root_with(here, engine, USUAL_IMPORT_ROOTS)
    if (top := here if given or has_engine else there or here) is None:
        raise UsageError("neither this folder nor the engine is in a git repository; see --repo")
    return top


def take_snapshots(
    repository: Path, commit: str, engines: Sequence[EngineCode], build: str | None, scratch: Path
) -> Sides:
    base, candidate = scratch / "base", scratch / "candidate"
    _check_out(repository, commit, base)
    _copy_working_tree(repository, candidate)
    roots, remarks = list(USUAL_IMPORT_ROOTS), []
    for engine in engines:
        location = engine.location.parent.resolve() / engine.location.name
        inside = location.is_relative_to(repository)
        folder = location.parent.relative_to(repository) if inside else Path(".farm-engine")
        if not engine.is_users:
            continue
        roots.insert(0, str(folder))
        # An adapter that is new, ignored or kept elsewhere drives both sides.
        lacking = [top for top in (base, candidate) if not (top / folder / location.name).exists()]
        for top in lacking:
            _copy(location, top / folder / location.name)
        if lacking:
            remarks.append(f"The base has no {location.name}, so both sides use the present one.")
    if build:
        _build(build, base, UsageError, "the base")
        _build(build, candidate, GateFailed, "the working tree")
    for engine in engines:
        # Otherwise both sides would import one installed copy, and could never differ.
        is_peer = engine is not engines[0] and engine.name in (ONNXRUNTIME, OPENVINO)
        if not is_peer and not all(_root_with(top, engine, roots) for top in (base, candidate)):
            raise UsageError(
                f"the engine {engine.name} is not in {repository} at both commits; "
                "see --engine, --repo and --build"
            )
    trees = (Tree(top.name, str(top), tuple(dict.fromkeys(roots))) for top in (base, candidate))
    return Sides(next(trees), next(trees), remarks)


def packed(sides: Sides, scratch: Path) -> tuple[Sides, Path]:
    """The trees as a package for a cluster. Tar files keep the modes and links that Ray drops."""
    package = scratch / SHIPPED_PACKAGE
    package.mkdir()
    (package / "__init__.py").touch()
    for tree in (sides.base, sides.candidate):
        assert tree.folder is not None
        with tarfile.open(package / f"{tree.name}.tar", "w:gz", compresslevel=1) as archive:
            archive.add(tree.folder, tree.name, filter=_unless_git)
    base, candidate = (replace(tree, folder=None) for tree in (sides.base, sides.candidate))
    return replace(sides, base=base, candidate=candidate), package


def _unless_git(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if member.name.endswith("/.git") else member


def _top(folder: Path) -> Path | None:
    found = git(folder, "rev-parse", "--show-toplevel")
    return None if found.returncode else Path(found.stdout.removesuffix("\n")).resolve()


def _root_with(top: Path, engine: EngineCode, roots: Sequence[str]) -> bool:
    name = engine.location.name.partition(".")[0]
    # Many repositories have a folder called `compiler`.
    marks = ["compiler/backend.py"] if engine.name == OWN_ENGINE else [name, f"{name}.*"]
    return any(any((top / root).glob(mark)) for root in roots for mark in marks)


def _borrow_objects(repository: Path, folder: Path) -> None:
    """Makes `folder` a repository that reads the other's objects, and leaves no trace in it.

    A build often asks git for its version. A clone would do, but not of CI's shallow checkouts.
    """
    folder.mkdir(parents=True, exist_ok=True)
    hashes = _git(repository, "rev-parse", "--show-object-format").strip()
    _git(folder, "init", "--quiet", f"--object-format={hashes}")
    origin = (repository / _git(repository, "rev-parse", "--git-common-dir").strip()).resolve()
    (folder / ".git/objects/info/alternates").write_bytes(os.fsencode(origin / "objects"))
    if (origin / "shallow").exists():
        shutil.copy(origin / "shallow", folder / ".git")


def _check_out(repository: Path, commit: str, folder: Path) -> None:
    if git(repository, "config", "--get-regexp", r"^remote\..*\.promisor$").stdout:
        # Only a partial clone itself can fetch the files that it lacks. A diff makes it do so.
        nothing = _git(repository, "hash-object", "-t", "tree", os.devnull).strip()
        _git(repository, "diff", "--shortstat", nothing, commit)
    _borrow_objects(repository, folder)
    _git(folder, "reset", "--quiet", "--hard", commit)
    for entry in _git(folder, "ls-files", "--stage", "-z").split("\0"):
        facts, _, name = entry.partition("\t")
        if facts.startswith(_SUBMODULE_MODE) and (repository / name / ".git").exists():
            _check_out(repository / name, facts.split()[1], folder / name)


def _copy_working_tree(repository: Path, folder: Path) -> None:
    """Every file that git does not ignore, as it is now."""
    _borrow_objects(repository, folder)
    listed = _git(repository, "ls-files", "--cached", "--others", "--exclude-standard", "-z")
    for name in dict.fromkeys(filter(None, listed.split("\0"))):
        source = repository / name
        if source.is_symlink() or source.is_file():
            _copy(source, folder / name)
        elif (source / ".git").exists():
            _copy_working_tree(source, folder / name)
    if not (head := git(repository, "rev-parse", "--verify", "HEAD")).returncode:
        _git(folder, "reset", "--quiet", head.stdout.strip())


def _copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        if source.is_dir() and not source.is_symlink():
            shutil.copytree(source, destination, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy2(source, destination, follow_symlinks=False)
    except FileNotFoundError:
        pass  # Such as a database's journal, which was there a moment ago.
    except OSError as error:
        raise FarmError(f"cannot copy {source}: {error}") from None


def _build(command: str, folder: Path, failure: type[FarmError], side: str) -> None:
    built = subprocess.run(
        command, shell=True, cwd=folder, stdin=subprocess.DEVNULL, stdout=2, env=environment()
    )
    if built.returncode:
        raise failure(f"{side} does not build: --build ended with code {built.returncode}")


def _git(folder: Path, *arguments: str) -> str:
    done = git(folder, *arguments)
    if done.returncode:
        raise FarmError(f"git {arguments[0]} failed: {done.stderr}")
    return done.stdout
