"""What TopK and non-maximum suppression ask of a sort, on any target."""

from collections.abc import Callable
from dataclasses import dataclass

from compiler.codegen.expressions.body import Term
from compiler.codegen.expressions.elements import Elements
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.indexing import unflatten
from compiler.ir.types import F32, DType, arithmetic_type


@dataclass(frozen=True)
class Ranking:
    """Asks for the `k` lowest keys in each of `rows` rows."""

    rows: Dim
    length: Dim
    k: Dim
    key: Callable[[Elements, Dim, Dim], Term]
    """Gives the key of an element from its row and its place in the row."""
    key_bytes: int = 4


def ranking_of_top_k(value: Value) -> Ranking:
    op, (x,) = value.op, value.inputs
    assert isinstance(op, p.TopK)

    def key(elements: Elements, row: Dim, at: Dim) -> Term:
        element = elements.at(x, (*unflatten(row, x.shape[:-1]), at))
        return _key_of(elements, element, x.dtype, op.largest)

    return Ranking(dims.product(x.shape[:-1]), x.shape[-1], op.k, key, _key_bytes(x.dtype))


def _key_of(elements: Elements, element: Term, dtype: DType, largest: bool) -> Term:
    """An unsigned integer that is lower the better the element is."""
    computed = arithmetic_type(dtype)
    bits = 8 * _key_bytes(dtype)
    template = f"key_of_f{bits}({{}})" if computed.kind == "f" else f"(u{bits}){{}}"
    if computed.kind == "i":
        template = f"({template} ^ (u{bits})1 << {bits - 1})"
    return elements.body.let(f"u{bits}", "~" * largest + template, element)


def _key_bytes(dtype: DType) -> int:
    return max(dtype.itemsize, 4)


class NmsProblems:
    """The independent problems of a non-maximum suppression: one for each class of each image.

    Each is solved by ranking its boxes by score, and then going through them in that order.
    """

    def __init__(self, value: Value) -> None:
        self._boxes, self._scores, self._threshold, self._floor = value.inputs
        self.count = dims.product(self._scores.shape[:2])
        self.length = self._scores.shape[2]
        self.limit = value.shape[2]
        self.ranking = Ranking(self.count, self.length, self.length, self._key)

    def threshold(self, elements: Elements) -> Term:
        return elements.at(self._threshold, ())

    def box(self, elements: Elements, problem: Dim, at: Dim) -> Term:
        image, _ = unflatten(problem, self._scores.shape[:2])
        corners = (elements.at(self._boxes, (image, at, i)) for i in range(4))
        return elements.body.let("Box", "box_between({}, {}, {}, {})", *corners)

    def passes(self, elements: Elements, problem: Dim, at: Dim) -> Term:
        score, floor = self._score(elements, problem, at), elements.at(self._floor, ())
        return elements.body.let("i32", "{} > {}", score, floor)

    def _score(self, elements: Elements, problem: Dim, at: Dim) -> Term:
        return elements.at(self._scores, (*unflatten(problem, self._scores.shape[:2]), at))

    def _key(self, elements: Elements, problem: Dim, at: Dim) -> Term:
        """Boxes that do not pass come last, those with a score of NaN too."""
        key = _key_of(elements, self._score(elements, problem, at), F32, largest=True)
        return elements.body.let("u32", "{} ? {} : ~0u", self.passes(elements, problem, at), key)
