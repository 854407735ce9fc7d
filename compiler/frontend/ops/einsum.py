"""Einsum, as diagonals, sums and batched matrix products."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from compiler.frontend.node import Node, invalid
from compiler.frontend.registry import operator
from compiler.ir import dims
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op
from compiler.ir.types import replaced

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@dataclass(frozen=True)
class _Term:
    value: Value
    labels: list[str]
    """A letter for each axis. Those of an ellipsis are numbers, counted from its end."""

    def sizes(self, labels: Sequence[str]) -> list[Dim]:
        return [self.value.shape[self.labels.index(label)] for label in labels]

    def arranged(self, b: Builder, labels: Sequence[str]) -> Value:
        return b.transpose(self.value, [self.labels.index(label) for label in labels])


@operator("Einsum", since=12)
def einsum(b: Builder, node: Node) -> Value:
    operands = node.inputs()
    written, output = _parse(node.text("equation"), [x.rank for x in operands])
    terms = [_diagonal(b, x, labels) for x, labels in zip(operands, written, strict=True)]
    result = terms.pop(0)
    while terms:
        # Sharing a label keeps the intermediate from being an outer product.
        shared = [len(set(term.labels) & set(result.labels)) for term in terms]
        other = terms.pop(shared.index(max(shared)))
        later = {*output, *(label for term in terms for label in term.labels)}
        left = _summed(b, result, {*later, *other.labels})
        result = _product(b, left, _summed(b, other, {*later, *left.labels}), later)
    return _summed(b, result, output).arranged(b, output)


def _parse(equation: str, ranks: list[int]) -> tuple[list[list[str]], list[str]]:
    left, arrow, right = "".join(equation.split()).partition("->")
    texts = left.split(",")
    if len(texts) != len(ranks):
        raise invalid(f"the equation {equation!r} is not for {len(ranks)} inputs")
    inputs = [_labels(text, rank) for text, rank in zip(texts, ranks, strict=True)]
    uses = Counter(label for labels in inputs for label in labels)
    hidden = sum(label.isdigit() for label in uses)
    if not arrow:
        right = "..." + "".join(sorted(c for c in uses if c.isalpha() and uses[c] == 1))
    output = _labels(right, len(right) + (hidden - 3 if "..." in right else 0))
    if len(set(output)) < len(output) or not uses.keys() >= set(output):
        raise invalid(f"the output of {equation!r} repeats a letter or has a new one")
    return inputs, output


def _labels(text: str, rank: int) -> list[str]:
    match = _TERM.fullmatch(text)
    if not match:
        raise invalid(f"{text!r} is not letters with at most one ellipsis")
    hidden = rank - len(match[1]) - len(match[3])
    if hidden < 0 or (hidden and not match[2]):
        raise invalid(f"{text!r} does not describe {rank} axes")
    return [*match[1], *map(str, reversed(range(hidden))), *match[3]]


def _diagonal(b: Builder, x: Value, labels: list[str]) -> _Term:
    """A term in which no label is repeated."""
    for label in labels:
        if labels.count(label) > 1:
            first = labels.index(label)
            second, size = labels.index(label, first + 1), x.shape[first]
            x = b.match(x, replaced(x.shape, second, size), f"the axes {label!r} differ")
            x = b.move_axis(x, second, first + 1)
            x = b.reshape(x, (*x.shape[:first], size * size, *x.shape[first + 2 :]))
            x = b.slice(x, first, 0, size, size + 1)
            return _diagonal(b, x, labels[:second] + labels[second + 1 :])
    return _Term(x, labels)


def _summed(b: Builder, term: _Term, kept: Collection[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    labels = [label for label in term.labels if label in kept]
    return _Term(b.reduce(Op.ADD, term.value, axes, keep=False), labels)


def _product(b: Builder, left: _Term, right: _Term, kept: Collection[str]) -> _Term:
    shared = [label for label in left.labels if label in right.labels]
    batch = [label for label in shared if label in kept]
    inner = [label for label in shared if label not in kept]
    rows = [label for label in left.labels if label not in shared]
    columns = [label for label in right.labels if label not in shared]
    common = b.common_shape(tuple(left.sizes(batch + inner)), tuple(right.sizes(batch + inner)))
    outer, depth = common[: len(batch)], common[len(batch) :]
    heights, widths = left.sizes(rows), right.sizes(columns)
    x = b.broadcast(left.arranged(b, batch + rows + inner), (*outer, *heights, *depth))
    y = b.broadcast(right.arranged(b, batch + inner + columns), (*outer, *depth, *widths))
    x = b.reshape(x, (*outer, dims.product(heights), dims.product(depth)))
    y = b.reshape(y, (*outer, dims.product(depth), dims.product(widths)))
    product = b.matmul(x, y) if inner else b.mul(x, y)
    return _Term(b.reshape(product, (*outer, *heights, *widths)), batch + rows + columns)
