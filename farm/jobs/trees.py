"""A copy of a repository at one commit, from which a job's process imports its engine."""

import importlib
import importlib.util
import os
import sys
import tarfile
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from farm.results import OWN_ENGINE

SHIPPED_PACKAGE = "farm_checked_trees"
"""On a cluster, the trees reach the nodes as tar files in a package of this name."""

USUAL_IMPORT_ROOTS = (".", "src", "python")
"""The folders of a repository in which its top-level packages commonly lie."""


@dataclass(frozen=True)
class Tree:
    name: str
    folder: str | None
    """None for a tree that is shipped."""
    import_roots: tuple[str, ...]
    """Relative to the folder."""

    def enter(self, engine: str) -> None:
        """From now on, this process and its children see this tree's engine, and work in it."""
        folder = Path(self.folder) if self.folder else self._unpacked()
        roots = [str(folder / root) for root in self.import_roots if (folder / root).is_dir()]
        if engine == OWN_ENGINE:  # The supervisor has imported the farm's own copy.
            for name in list(sys.modules):
                if name.partition(".")[0] == "compiler" or name == "farm.engines.own":
                    del sys.modules[name]
        sys.path[:0] = roots
        sys.dont_write_bytecode = False  # Every round of timing imports the engine again.
        importlib.invalidate_caches()
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
        os.chdir(folder)

    def _unpacked(self) -> Path:
        spec = importlib.util.find_spec(SHIPPED_PACKAGE)
        assert spec is not None and spec.origin is not None
        folder = Path(spec.origin).with_name(self.name)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as staging:
                with tarfile.open(folder.with_suffix(".tar")) as archive:
                    archive.extractall(staging, filter="tar")
                with suppress(OSError):  # Another worker of this node was quicker.
                    Path(staging, self.name).rename(folder)
        return folder
