"""How large a model may be. Past any of these it is refused, with the category `limit`."""

from collections.abc import Sequence

from compiler.errors import Category, Error
from compiler.ir.dims import MAX_SIZE

MAX_NODES = 1_000_000
"""Nodes in all graphs, with each call of a function counted as its body."""

MAX_NESTING = 32
"""Subgraphs and function calls inside one another."""

MAX_PATHS = 64
"""Copies of the nodes that follow branches whose results differ in rank."""

MAX_COPIES = 100
"""How often the average node may be imported. Loops and branches import theirs more than once."""

MAX_AXES = 32
"""The rank of a tensor. NumPy allows 64 axes, and some importers split each axis in two."""

MAX_RUN_TIME_AXES = 12
"""The rank of a tensor if an axis is chosen at run time. The arithmetic on its sizes is cubic in
the rank."""

NEWEST_OPSET = 29
"""The newest supported opset of ai.onnx. A later one might change any operator's meaning."""


def check_shape(shape: Sequence[object], subject: str) -> None:
    if len(shape) > MAX_AXES:
        raise Error(Category.LIMIT, f"{subject} has more than {MAX_AXES} axes")
    for size in shape:
        if isinstance(size, int) and size > MAX_SIZE:
            raise Error(Category.LIMIT, f"an axis of {subject} is longer than {MAX_SIZE}: {size}")
