"""Models to test: where they come from, their stored test data, and inputs for those without.

The driver turns sources into references with `resolve`; a worker turns one into files with `fetch`.

The exported names are listed in `api` and imported on first use. A command that needs only a small
module of this package, such as `text`, therefore starts without importing ONNX.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from model_zoo.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # `from model_zoo import hub` asks here first, and imports the submodule if we decline.
        if name.startswith("_") or find_spec(f"{__name__}.{name}"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("model_zoo.api"), name)
