"""From ONNX to the typed graph.

`loading` reads the file, `parser` checks it, and `translator` walks it and calls the importers in
`ops`, which `registry` finds. `model` ties these together.
"""

from compiler.frontend.loading import Model
from compiler.frontend.model import Imported, import_model
from compiler.frontend.ports import Shapes
from compiler.frontend.registry import OperatorSupport, operators

__all__ = ["Imported", "Model", "OperatorSupport", "Shapes", "import_model", "operators"]
