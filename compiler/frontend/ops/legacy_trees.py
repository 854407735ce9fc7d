"""TreeEnsembleRegressor and TreeEnsembleClassifier, which the converters for scikit-learn and for
boosting libraries write. Where ONNX is vague, they follow ONNX Runtime."""

import numpy as np

from compiler.frontend.domains import ML
from compiler.frontend.node import Node, invalid
from compiler.frontend.ops.ml import best_label, listed, rows_of, transformed
from compiler.frontend.ops.trees import OUTCOMES, Forest, reached_leaves
from compiler.frontend.registry import operator
from compiler.ir.builder import Builder
from compiler.ir.graph import Value
from compiler.ir.primitives import Op, identity
from compiler.ir.primitives.elementwise import numpy_function
from compiler.ir.types import BOOL, F32, F64, I64, Array

_MODES = [f"BRANCH_{test}" for test in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
_AGGREGATES = {"SUM": Op.ADD, "AVERAGE": Op.ADD, "MIN": Op.MIN, "MAX": Op.MAX}

_Ids = dict[tuple[int, int], int]
"""From a tree's id and a node's to the node's place in a `Forest`."""


@operator("TreeEnsembleRegressor", domain=ML)
def tree_ensemble_regressor(b: Builder, node: Node) -> Value:
    aggregate = node.one_of("aggregate_function", *_AGGREGATES)
    y, _ = _scores(b, node, "target", node.positive("n_targets"), _AGGREGATES[aggregate])
    if aggregate == "AVERAGE":
        y = b.div(y, len(set(node.integers("nodes_treeids"))))
    y = b.cast(b.add(y, _base_values(b, node, y)), F32)
    transform = node.text("post_transform")
    # ONNX Runtime applies no other transform to a single target.
    return transformed(b, y, transform) if y.shape[1] != 1 or transform == "PROBIT" else y


@operator("TreeEnsembleClassifier", domain=ML)
def tree_ensemble_classifier(b: Builder, node: Node) -> list[Value]:
    labels = listed(node, "classlabels")
    if len(labels) == 0:
        raise invalid("there are no class labels")
    scores, scored = _scores(b, node, "class", len(labels), Op.ADD)
    voted = set(node.integers("class_ids"))
    if len(labels) == 2 and len(voted) == 1:
        return _binary(b, node, scores, voted.pop())
    scores = b.add(scores, _base_values(b, node, scores))
    # A class that no tree votes for cannot win, unless it has a base value.
    contest = scores if _given_base(node).size else b.where(scored, scores, -np.inf)
    scores = transformed(b, b.cast(scores, F32), node.text("post_transform"))
    return [best_label(b, node, contest), scores]


def _binary(b: Builder, node: Node, scores: Value, column: int) -> list[Value]:
    """The trees fill one column. Whichever it is, its score speaks for the second class: it is a
    probability if no weight is negative, and else a margin."""
    base, transform = _given_base(node), node.text("post_transform")
    score = b.add(b.slice(scores, 1, column, 1), float(base[column]) if column < base.size else 0)
    score, is_probability = b.cast(score, F32), (listed(node, "class_weights") >= 0).all()
    wins = b.cast(b.less(0.5 if is_probability else 0, b.squeeze(score, 1)), I64)
    if column == 0 and base.size < 2:
        other = b.sub(int(is_probability and transform != "LOGISTIC"), score)
        scores = b.concat([other, score], 1)
        transform = "NONE" if transform.startswith("SOFTMAX") else transform
    else:
        scores = b.pad(score, (0, column), (0, 1 - column))
    return [
        b.take(b.constant(listed(node, "classlabels")), wins),
        transformed(b, scores, transform),
    ]


def _given_base(node: Node) -> Array:
    given = node.has("base_values") or node.has("base_values_as_tensor")
    return listed(node, "base_values") if given else np.zeros(0)


def _base_values(b: Builder, node: Node, scores: Value) -> Value:
    base = _given_base(node)
    if base.size not in (0, scores.shape[1]):
        raise invalid(f"there are {base.size} base values for {scores.shape[1]} scores")
    return b.constant(base if base.size else 0, scores.dtype)


def _scores(b: Builder, node: Node, prefix: str, count: int, op: Op) -> tuple[Value, Value]:
    """[row, target]: the aggregate of the leaves that are reached, and whether any has a weight."""
    x = rows_of(b, node.input(0))
    x = x if x.dtype == F64 else b.cast(x, F32)
    forest, places = _forest(node)
    trees, ids, targets = (node.integers(f"{prefix}_{s}") for s in ("treeids", "nodeids", "ids"))
    weights = listed(node, f"{prefix}_weights")
    if not len(trees) == len(ids) == len(targets) == len(weights):
        raise invalid(f"the attributes {prefix}_* differ in length")
    if not all(0 <= target < count for target in targets):
        raise invalid(f"{prefix}_ids must be from 0 to {count - 1}")
    owners = np.array([_place(places, *key) for key in zip(trees, ids, strict=True)], I64)
    # Old converters also gave weights to inner nodes, where they have no effect.
    used = np.flatnonzero(owners < 0)
    if count == 1:
        # With one target, ONNX Runtime reads only a leaf's first weight. skl2onnx relies on that:
        # for `decision_leaf` and `decision_path`, it lists each leaf once for every class.
        used = used[np.unique(owners[used], return_index=True)[1]]
    cells = (-1 - owners[used], np.array(targets, I64)[used])
    table = np.full((-min(places.values()), count), identity(op, x.dtype), x.dtype)
    numpy_function(op).at(table, cells, weights[used])
    has_weight = np.zeros(table.shape, BOOL)
    has_weight[cells] = True
    leaves = reached_leaves(b, x, forest)
    scores = b.reduce(op, b.take(b.constant(table), leaves), [1], keep=False)
    scored = b.reduce(Op.MAX, b.take(b.constant(has_weight), leaves), [1], keep=False)
    return scores if op is Op.ADD else b.where(scored, scores, 0), scored


def _forest(node: Node) -> tuple[Forest, _Ids]:
    modes, splits = node.texts("nodes_modes"), listed(node, "nodes_values")
    names = ("treeids", "nodeids", "featureids", "falsenodeids", "truenodeids")
    trees, ids, features, *branches = (node.integers(f"nodes_{name}") for name in names)
    missing = node.integers("nodes_missing_value_tracks_true", ()) or [0] * len(modes)
    if {len(each) for each in (trees, ids, features, *branches, missing, splits)} != {len(modes)}:
        raise invalid("the attributes nodes_* differ in length")
    if unknown := set(modes) - {*_MODES, "LEAF"}:
        raise invalid(f"{min(unknown)!r} is not a mode of a node")
    inner = [at for at, mode in enumerate(modes) if mode != "LEAF"]
    leaves = [at for at, mode in enumerate(modes) if mode == "LEAF"]
    places = {(trees[at], ids[at]): place for place, at in enumerate(inner)}
    places |= {(trees[at], ids[at]): -1 - place for place, at in enumerate(leaves)}
    if len(places) != len(modes) or not leaves:
        raise invalid("two nodes of a tree have the same id, or there is no leaf")
    children = [[_place(places, trees[at], side[at]) for side in branches] for at in inner]
    outcomes = OUTCOMES[[_MODES.index(modes[at]) for at in inner]]
    outcomes[:, 3] |= np.array(missing, BOOL)[inner]
    roots: dict[int, int] = {}
    for key in zip(trees, ids, strict=True):
        roots.setdefault(key[0], places[key])
    forest = Forest(
        roots=np.array(list(roots.values()), I64),
        features=np.array(features, I64)[inner],
        splits=splits[inner],
        outcomes=outcomes,
        children=np.array(children, I64).reshape(-1, 2),
        members=np.empty((len(inner), 0)),
    )
    return forest, places


def _place(places: _Ids, tree: int, node: int) -> int:
    if (tree, node) not in places:
        raise invalid(f"tree {tree} has no node {node}")
    return places[tree, node]
