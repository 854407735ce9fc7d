"""How large a model may be. Past any of these it is refused, with the category `limit`."""

MAX_NODES = 1_000_000
"""Nodes in all graphs, with each call of a function counted as its body."""

MAX_NESTING = 32
"""Subgraphs and function calls inside one another."""

MAX_PATHS = 64
"""Copies of the nodes that follow branches whose results differ in rank."""

MAX_COPIES = 100
"""How often the average node may be imported. Loops and branches import theirs more than once."""

NEWEST_OPSET = 29
"""Of ai.onnx. What a later version changes is not known, so it is not guessed."""
