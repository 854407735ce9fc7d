"""Support vector machines, in the form and with the algorithms of LIBSVM."""

import itertools
from collections.abc import Sequence

import numpy as np

from compiler.frontend.contrib import contrib
from compiler.frontend.domains import ML
from compiler.frontend.idioms import clip, of_rank
from compiler.frontend.node import Node, invalid
from compiler.frontend.ops.ml import best_label, listed, rows_of, transformed
from compiler.frontend.registry import operator
from compiler.ir import regions
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op
from compiler.ir.types import F32, I64, Array

_MOST_ITERATIONS = 100
_TOLERANCE = 0.005
_LEAST_PROBABILITY = 1e-7


def _numbers(node: Node, name: str, count: int) -> Array:
    """The first `count` numbers of an attribute."""
    numbers = np.array(node.numbers(name), F32)
    if numbers.size < count:
        raise invalid(f"{name} has {numbers.size} numbers, and needs {count}")
    return numbers[:count]


def _matrix(node: Node, name: str, rows: int) -> Array:
    numbers = np.array(node.numbers(name), F32)
    if rows < 1 or numbers.size % rows or not numbers.size:
        raise invalid(f"the {numbers.size} numbers of {name} do not make {rows} rows")
    return numbers.reshape(rows, -1)


def _features(b: Builder, node: Node, vectors: Array) -> Value:
    x = rows_of(b, b.cast(node.input(0), F32))
    return b.match(x, (x.shape[0], vectors.shape[1]), "the input has the wrong number of features")


def _linear(b: Builder, node: Node, rows: int) -> Value:
    weights = _matrix(node, "coefficients", rows)
    y = b.matmul(_features(b, node, weights), b.constant(weights.T))
    return b.add(y, b.constant(_numbers(node, "rho", 1)))


def _squared_distances(b: Builder, x: Value, vectors: Value) -> Value:
    """From differences: the expansion into a matrix product cancels where two points are close."""
    difference = b.sub(b.unsqueeze(x, 1), vectors)
    return b.reduce(Op.ADD, b.mul(difference, difference), [2], keep=False)


@contrib("CDist(A, B: F) -> C", metric="sqeuclidean")
def pairwise_distances(b: Builder, node: Node) -> Value:
    x, y = of_rank(node.input(0), 2, "A"), of_rank(node.input(1), 2, "B")
    squares = _squared_distances(b, x, b.match(y, (y.shape[0], x.shape[1]), "A and B differ"))
    is_squared = node.one_of("metric", "euclidean", "sqeuclidean") == "sqeuclidean"
    return squares if is_squared else b.apply(Op.SQRT, squares)


def _kernel(b: Builder, node: Node, count: int) -> Value:
    """[row, support vector]"""
    vectors = _matrix(node, "support_vectors", count)
    x, kind = (
        _features(b, node, vectors),
        node.one_of("kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID"),
    )
    gamma, offset, degree = (
        _numbers(node, "kernel_params", 3).tolist()
        if node.numbers("kernel_params", ())
        else (0, 0, 0)
    )
    if kind == "RBF":
        return b.apply(Op.EXP, b.mul(_squared_distances(b, x, b.constant(vectors)), -gamma))
    products = b.matmul(x, b.constant(vectors.T))
    if kind == "LINEAR":
        return products
    affine = b.add(b.mul(products, gamma), offset)
    return b.apply(Op.TANH, affine) if kind == "SIGMOID" else b.apply(Op.POW, affine, degree)


@operator("SVMRegressor", domain=ML)
def svm_regressor(b: Builder, node: Node) -> Value:
    """As in ONNX Runtime, `post_transform` has no effect."""
    if count := node.integer("n_supports"):
        kernel = _kernel(b, node, count)
        y = b.matmul(kernel, b.constant(_numbers(node, "coefficients", count)[:, None]))
        y = b.add(y, b.constant(_numbers(node, "rho", 1)))
    else:
        y = _linear(b, node, 1)
    return b.where(b.less(0, y), b.scalar(1, F32), -1) if node.flag("one_class") else y


@operator("SVMClassifier", domain=ML)
def svm_classifier(b: Builder, node: Node) -> list[Value]:
    """There is one classifier for each pair of classes, and the class with most votes wins."""
    classes, transform = len(listed(node, "classlabels")), node.text("post_transform")
    counts = node.integers("vectors_per_class", ())
    if not any(counts):
        scores = _linear(b, node, classes)
        return [best_label(b, node, scores), transformed(b, scores, transform)]
    if len(counts) != classes or classes < 2 or min(counts) < 0:
        raise invalid("vectors_per_class needs a count for each of two or more classes")
    pairs = list(itertools.combinations(range(classes), 2))
    margins = b.matmul(
        _kernel(b, node, sum(counts)), b.constant(_pair_weights(node, counts, pairs))
    )
    margins = b.add(margins, b.constant(_numbers(node, "rho", len(pairs))))
    first, second = (b.constant(side, I64) for side in zip(*pairs, strict=True))
    winners = b.unsqueeze(b.where(b.less(0, margins), first, second), 1)
    votes = b.reduce(Op.ADD, b.cast(b.equal(winners, b.iota(classes, 1, 3)), I64), [2], keep=False)
    if node.numbers("prob_a", ()):
        scores = transformed(b, _coupled(b, _pairwise(b, node, margins, pairs, classes)), transform)
    elif classes > 2:
        scores = transformed(b, margins, transform)
    elif transform.startswith("SOFTMAX"):
        # ONNX Runtime takes such a margin to be a probability already.
        scores = b.concat([b.sub(1, margins), margins], 1)
    else:
        scores = transformed(b, b.concat([b.apply(Op.NEG, margins), margins], 1), transform)
    return [best_label(b, node, votes), scores]


def _pair_weights(node: Node, counts: Sequence[int], pairs: Sequence[tuple[int, int]]) -> Array:
    """[support vector, pair]. A vector has a coefficient against each class but its own."""
    given = _numbers(node, "coefficients", (len(counts) - 1) * sum(counts)).reshape(-1, sum(counts))
    own = [slice(*ends) for ends in itertools.pairwise(np.cumsum([0, *counts]))]
    weights = np.zeros((sum(counts), len(pairs)), F32)
    for column, (i, j) in enumerate(pairs):
        weights[own[i], column], weights[own[j], column] = given[j - 1, own[i]], given[i, own[j]]
    return weights


def _pairwise(
    b: Builder, node: Node, margins: Value, pairs: Sequence[tuple[int, int]], classes: int
) -> Value:
    """[row, i, j]: the probability that class i beats class j, by Platt scaling; 0 if i = j."""
    slope, offset = (b.constant(_numbers(node, name, len(pairs))) for name in ("prob_a", "prob_b"))
    wins = b.apply(Op.SIGMOID, b.apply(Op.NEG, b.add(b.mul(margins, slope), offset)))
    wins = clip(b, wins, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    pair_of = np.zeros((classes, classes), I64)
    for at, (i, j) in enumerate(pairs):
        pair_of[i, j] = pair_of[j, i] = at
    wins = b.take(wins, b.constant(pair_of), 1)
    gap = b.sub(b.iota(classes, 1, 2), b.iota(classes, 0, 2))
    return b.where(b.equal(gap, 0), 0, b.where(b.less(0, gap), wins, b.sub(1, wins)))


def _coupled(b: Builder, wins: Value) -> Value:
    """Class probabilities from pairwise ones, by the second method of Wu, Lin and Weng (2004).

    It minimises p'Qp by coordinate descent. LIBSVM stops early, so a result that is to agree with
    it must take the same steps. A row that has converged is left as it is.
    """
    rows, classes, _ = wins.shape
    assert isinstance(classes, int)
    losses = b.transpose(wins, (0, 2, 1))
    diagonal = b.reduce(Op.ADD, b.mul(losses, losses), [2])
    is_diagonal = b.equal(b.iota(classes, 0, 2), b.iota(classes, 1, 2))
    q = b.where(is_diagonal, diagonal, b.apply(Op.NEG, b.mul(wins, losses)))

    def residual(b: Builder, p: Value) -> Value:
        qp = b.reduce(Op.ADD, b.mul(q, b.unsqueeze(p, 1)), [2], keep=False)
        return b.sub(b.reduce(Op.ADD, b.mul(p, qp), [1]), qp)

    def update_class(b: Builder, index: Dim, state: list[Value]) -> Sequence[Value]:
        (p,) = state
        steps = b.div(residual(b, p), b.squeeze(diagonal, 2))
        step = b.slice(steps, 1, index, 1)
        p = b.where(b.equal(b.iota(classes), index), b.add(p, step), p)
        return b.constant(True), b.div(p, b.add(step, 1))

    def update_all(b: Builder, iteration: Dim, state: list[Value]) -> Sequence[Value]:
        error = b.reduce(Op.MAX, b.apply(Op.ABS, residual(b, state[0])), [1])
        is_open = b.apply(Op.LE, _TOLERANCE / classes, error)
        (updated,) = regions.loop(b, classes, state, update_class)
        return b.reduce(Op.MAX, is_open, [0, 1]), b.where(is_open, updated, state[0])

    start = b.full((rows, classes), 1 / classes, F32)
    return regions.loop(b, _MOST_ITERATIONS, [start], update_all)[0]
