"""Tree ensembles. Every row walks down every tree at once, a level in each step."""

import graphlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from compiler.frontend.domains import ML
from compiler.frontend.node import Node, invalid
from compiler.frontend.ops.indexing import take_along
from compiler.frontend.ops.ml import rows_of, transformed
from compiler.frontend.registry import operator
from compiler.ir import regions
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op, Relation, identity
from compiler.ir.types import BOOL, I64, Array

_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_AVERAGE, _MEMBER = 0, 6
_AGGREGATES = (Op.ADD, Op.ADD, Op.MIN, Op.MAX)

OUTCOMES = np.array(
    [[1, 1, 0, 0], [1, 0, 0, 0], [0, 1, 1, 0], [0, 0, 1, 0], [0, 1, 0, 0], [1, 0, 1, 1], [0] * 4],
    BOOL,
)
"""For each mode, the test's result on a feature under, at and over the split, and on NaN."""


@dataclass(frozen=True)
class Forest:
    """Arrays by inner node. A child under zero is leaf `-1 - child`."""

    roots: Array
    features: Array
    splits: Array
    outcomes: Array
    children: Array
    """The child if the test fails, and the child if it holds."""
    members: Array
    """The values that pass a test of membership, filled up with NaN."""

    def depth(self) -> int:
        below = {n: [c for c in pair if c >= 0] for n, pair in enumerate(self.children.tolist())}
        depths: dict[int, int] = {}
        try:
            for index in graphlib.TopologicalSorter(below).static_order():
                depths[index] = 1 + max((depths[child] for child in below[index]), default=0)
        except (graphlib.CycleError, KeyError):
            raise invalid("the nodes do not form trees") from None
        return max(depths.values(), default=0)


@operator("TreeEnsemble", since=5, domain=ML)
def tree_ensemble(b: Builder, node: Node) -> Value:
    x, forest = rows_of(b, node.input(0)), _forest(node)
    aggregate, transform = node.integer("aggregate_function"), node.integer("post_transform")
    if aggregate not in range(len(_AGGREGATES)) or transform not in range(len(_TRANSFORMS)):
        raise invalid("aggregate_function or post_transform is out of range")
    leaves, op = reached_leaves(b, x, forest), _AGGREGATES[aggregate]
    weights = b.take(b.constant(node.array("leaf_weights"), x.dtype), leaves)
    targets = b.take(b.constant(node.integers("leaf_targetids"), I64), leaves)
    hits = b.equal(b.unsqueeze(targets, 1), b.iota(node.integer("n_targets"), 1, 3))
    y = b.reduce(op, b.where(hits, b.unsqueeze(weights, 1), identity(op, x.dtype)), [2], False)
    y = b.where(b.reduce(Op.MAX, hits, [2], keep=False), y, 0)
    y = b.div(y, len(forest.roots)) if aggregate == _AVERAGE else y
    return transformed(b, y, _TRANSFORMS[transform])


def _forest(node: Node) -> Forest:
    modes, splits = node.array("nodes_modes").ravel(), node.array("nodes_splits").ravel()
    names = ("featureids", "falsenodeids", "truenodeids", "falseleafs", "trueleafs")
    columns = [node.integers(f"nodes_{name}") for name in names]
    columns.append(node.integers("nodes_missing_value_tracks_true", [0] * len(modes)))
    if {len(each) for each in (*columns, splits)} != {len(modes)} or (modes > _MEMBER).any():
        raise invalid("the nodes' attributes differ in length, or a mode is unknown")
    table = np.array(columns, I64)
    outcomes = OUTCOMES[modes]
    outcomes[:, 3] |= table[5] != 0
    children = np.where(table[3:5], -1 - table[1:3], table[1:3]).T
    roots = np.array(node.integers("tree_roots"), I64)
    return Forest(roots, table[0], splits, outcomes, children, _members(node, modes))


def _members(node: Node, modes: Array) -> Array:
    tests = np.flatnonzero(modes == _MEMBER)
    values = node.array("membership_values").ravel() if tests.size else np.empty(0)
    sets = np.split(values, np.flatnonzero(np.isnan(values)) + 1)
    if len(sets) < len(tests):
        raise invalid("membership_values needs a set for each test of membership")
    members = np.full((len(modes), max(map(len, sets))), np.nan)
    for index, each in zip(tests, sets, strict=False):
        members[index, : len(each)] = each
    return members


def reached_leaves(b: Builder, x: Value, forest: Forest) -> Value:
    """[row, tree]: the leaf that is reached."""
    roots = b.broadcast(b.constant(forest.roots), (x.shape[0], len(forest.roots)))
    if forest.features.size == 0:
        return b.sub(-1, roots)
    if forest.features.min() < 0:
        raise invalid("a node tests a feature with a negative number")
    message = "the trees test a feature that the input does not have"
    b.require(int(forest.features.max()) + 1, Relation.AT_MOST, x.shape[1], message)
    features, outcomes = b.constant(forest.features), b.constant(forest.outcomes.ravel())
    splits, members = b.constant(forest.splits, x.dtype), b.constant(forest.members, x.dtype)
    children = b.constant(forest.children.ravel())

    def descend(b: Builder, level: Dim, state: list[Value]) -> Sequence[Value]:
        at = b.maximum(state[0], 0)
        feature, split = take_along(b, x, b.take(features, at), 1), b.take(splits, at)
        side = b.where(b.equal(feature, feature), 2, 3)
        side = b.where(b.less(feature, split), 0, b.where(b.equal(feature, split), 1, side))
        holds = b.take(outcomes, b.add(b.mul(at, 4), side))
        if forest.members.size:
            found = b.equal(b.take(members, at), b.unsqueeze(feature, 2))
            holds = b.apply(Op.OR, holds, b.reduce(Op.MAX, found, [2], keep=False))
        child = b.take(children, b.add(b.mul(at, 2), b.cast(holds, I64)))
        return b.constant(True), b.where(b.less(state[0], 0), state[0], child)

    return b.sub(-1, regions.loop(b, forest.depth(), [roots], descend)[0])
