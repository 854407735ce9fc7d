"""Which function imports which operator.

    @operator("Softsign")
    def softsign(b: Builder, node: Node) -> Value:
        x = node.input(0)
        return b.div(x, b.add(b.apply(Op.ABS, x), 1))

An importer serves from its opset until the next importer of that operator takes over. An
operator without one is expanded from its function body, where ONNX defines one.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import onnx.defs

from compiler.frontend.containers import Item
from compiler.frontend.node import Inline, Node
from compiler.ir.builder import Builder

Importer: TypeAlias = Callable[[Builder, Node], Item | Sequence[Item | None] | Inline]
"""It returns the node's outputs in order. One that the node does not ask for may be None."""

_F = TypeVar("_F", bound=Importer)
_IMPORTERS: dict[tuple[str, str], dict[int, Importer]] = defaultdict(dict)


def operator(*names: str, since: int = 1, domain: str = "") -> Callable[[_F], _F]:
    """Register an importer for each of `names`."""

    def register(importer: _F) -> _F:
        for name in names:
            if since in _IMPORTERS[domain, name]:
                raise ValueError(f"{name} has two importers for opset {since}")
            _IMPORTERS[domain, name][since] = importer
        return importer

    return register


def find_importer(domain: str, name: str, opset: int) -> Importer | None:
    versions = _IMPORTERS.get((domain, name), {})
    since = max((since for since in versions if since <= opset), default=None)
    return None if since is None else versions[since]


def has_body(schema: onnx.defs.OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class OperatorSupport:
    domain: str
    name: str
    versions: tuple[int, ...]
    """The opsets in which a supported version of the operator first appears."""


def operators() -> list[OperatorSupport]:
    """Every operator that has an importer or a function body, by domain and name."""
    found: dict[tuple[str, str], set[int]] = defaultdict(set)
    for schema in onnx.defs.get_all_schemas_with_history():
        if find_importer(schema.domain, schema.name, schema.since_version) or has_body(schema):
            found[schema.domain, schema.name].add(schema.since_version)
    for key, versions in _IMPORTERS.items():
        found.setdefault(key, set(versions))
    return [OperatorSupport(*key, tuple(sorted(found[key]))) for key in sorted(found)]
