"""Writes `promises.txt`. Run it for each release, and see that its diff only adds lines."""

from pathlib import Path
from tempfile import TemporaryDirectory

from tests.released import PROMISES, promises

with TemporaryDirectory() as folder:
    PROMISES.write_text("".join(f"{line}\n" for line in sorted(promises(Path(folder)))))
