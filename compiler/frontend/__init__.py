"""From ONNX to the typed graph.

`loading` reads the file, `parser` checks it, and `translator` walks it and calls the importers in
`ops`, which `registry` finds. `model` ties these together.
"""

import importlib
import pkgutil

from compiler.frontend import ops
from compiler.frontend.loading import Model
from compiler.frontend.model import Imported, import_model
from compiler.frontend.ports import Shapes
from compiler.frontend.registry import OperatorSupport, operators

__all__ = ["Imported", "Model", "OperatorSupport", "Shapes", "import_model", "operators"]

# Each file registers its importers. Loading them now keeps that out of a model's compile time.
for _module in pkgutil.iter_modules(ops.__path__):
    importlib.import_module(f"{ops.__name__}.{_module.name}")
