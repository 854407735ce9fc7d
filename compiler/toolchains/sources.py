"""The files of `kernels/`."""

import posixpath
import re
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent
_INSTALLED = _PACKAGE / "kernels"

KERNELS = _INSTALLED if _INSTALLED.is_dir() else _PACKAGE.parent / "kernels"
"""Inside the package in a wheel, and beside it in a checkout."""

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"]+)"', re.MULTILINE)


def included_files(source: str) -> dict[str, str]:
    """The text of each file that `source` may include, at any depth, by its path in `kernels/`.

    Conditions are not evaluated, and a missing file is left for the toolchain to report.
    """
    files: dict[str, str] = {}
    pending = [("", source)]
    while pending:
        folder, text = pending.pop()
        for name in dict.fromkeys(_INCLUDE.findall(text)):
            candidates = (posixpath.normpath(posixpath.join(folder, name)), name)
            path = next((each for each in candidates if (KERNELS / each).is_file()), None)
            if path and path not in files:
                files[path] = (KERNELS / path).read_text(encoding="utf-8")
                pending.append((posixpath.dirname(path), files[path]))
    return dict(sorted(files.items()))
