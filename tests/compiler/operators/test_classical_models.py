"""Tree ensembles, support vector machines, maps and text features, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import compiler
from tests.compiler.operators.nodes import MICROSOFT, OneNode, floats, symbolic
from tests.compiler.references import open_session

ML = {"domain": "ai.onnx.ml", "opset": 1}
ROWS = floats(24, 3).round(1)
TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"]
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]


def forest(prefix, targets, low=-1.0):
    """Three trees with two tests each, and one that is a single leaf. The ids have gaps."""
    nodes = [(9, 0, "LEAF", 0, 0)]
    for tree in range(3):
        nodes += [(tree, 0, MODES[tree], 2, 5), (tree, 2, MODES[tree + 3], 6, 7)]
        nodes += [(tree, leaf, "LEAF", 0, 0) for leaf in (5, 6, 7)]
    names = ("treeids", "nodeids", "modes", "truenodeids", "falsenodeids")
    attributes = {
        f"nodes_{name}": each for name, each in zip(names, zip(*nodes, strict=True), strict=True)
    }
    votes = [(*node[:2], t) for node in nodes if node[2] == "LEAF" for t in targets]
    names = ("treeids", "nodeids", "ids")
    attributes |= {
        f"{prefix}_{name}": each for name, each in zip(names, zip(*votes, strict=True), strict=True)
    }
    return attributes | {
        "nodes_featureids": [at % 3 for at in range(len(nodes))],
        "nodes_values": floats(len(nodes), low=-0.4, high=0.4).round(1),
        "nodes_missing_value_tracks_true": [at % 2 for at in range(len(nodes))],
        f"{prefix}_weights": floats(len(votes), low=low) / 4,
    }


def with_gaps(x):
    return symbolic(np.where(floats(*x.shape, high=2) > 1.6, np.float32("nan"), x), 0)


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_a_tree_regressor_aggregates_its_leaves(aggregate, target):
    options = {"n_targets": 3, "aggregate_function": aggregate, "base_values": [0.5, 0.0, 2.0]}
    trees = forest("target", [0, 2])
    OneNode("TreeEnsembleRegressor", with_gaps(ROWS), **trees, **options, **ML).matches_runtime(
        target
    )


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("targets", [1, 2])
def test_a_tree_regressor_transforms_its_scores(targets, transform):
    trees = forest("target", range(targets), low=0.1)
    options = {"n_targets": targets, "post_transform": transform}
    OneNode("TreeEnsembleRegressor", ROWS, **trees, **options, **ML).matches_runtime()


@pytest.mark.parametrize("aggregate", ["SUM", "MAX"])
@pytest.mark.parametrize("targets", [1, 2])
def test_a_leaf_that_lists_a_target_several_times(targets, aggregate):
    """skl2onnx writes such trees for a classifier's `decision_leaf`."""
    options = {"n_targets": targets, "aggregate_function": aggregate}
    trees = forest("target", [0, targets - 1, 0])
    OneNode("TreeEnsembleRegressor", ROWS, **trees, **options, **ML).matches_runtime()


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_trees_take_other_types(dtype):
    x, trees = (ROWS * 2).astype(dtype), forest("class", [0, 1, 2])
    OneNode(
        "TreeEnsembleClassifier", x, **trees, classlabels_int64s=[4, 5, 6], outputs=2, **ML
    ).matches_runtime()


@pytest.mark.parametrize("transform", TRANSFORMS[:3])
@pytest.mark.parametrize("low", [-1.0, 0.0])
@pytest.mark.parametrize(
    ("classes", "voted", "base"),
    [
        (3, [0, 1, 2], []),
        (3, [0, 2], [0.1, 0.2, -0.1]),
        (2, [0], []),
        (2, [0], [0.1]),
        (2, [0], [0.1, 0.2]),
        (2, [1], []),
        (2, [1], [0.1]),
    ],
)
def test_a_tree_classifier(classes, voted, base, low, transform):
    options = {"classlabels_strings": list("abc"[:classes]), "post_transform": transform}
    options |= forest("class", voted, low) | ({"base_values": base} if base else {})
    OneNode("TreeEnsembleClassifier", ROWS, **options, outputs=2, **ML).matches_runtime()


def test_of_two_classes_with_scores_of_their_own_the_higher_wins():
    """ONNX Runtime answers 0 or 1 here, whatever the labels are."""
    options = forest("class", [0, 1]) | {"classlabels_int64s": [5, 7]}
    node = OneNode("TreeEnsembleClassifier", ROWS, **options, outputs=2, **ML)
    _, scores = node.expected()
    node.gives(np.array([5, 7])[scores.argmax(1)], scores)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"nodes_truenodeids": [8] * 16}, "has no node 8"),
        ({"nodes_truenodeids": [0] * 16}, "do not form trees"),
        ({"nodes_values": [0.0]}, "differ in length"),
        ({"nodes_modes": ["BRANCH"] * 16}, "not a mode"),
        ({"n_targets": 1}, "target_ids"),
    ],
)
def test_malformed_trees_are_invalid(change, cause):
    options = forest("target", [0, 1]) | {"n_targets": 2} | change
    OneNode("TreeEnsembleRegressor", ROWS, **options, **ML).is_invalid(cause)


def machine(kernel, vectors, rows):
    return {
        "kernel_type": kernel,
        "kernel_params": [0.7, 0.3, 3.0],
        "support_vectors": floats(vectors * 3),
        "coefficients": floats(rows * vectors, low=-2, high=2),
    }


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("options", [{}, {"one_class": 1}, {"post_transform": "LOGISTIC"}])
def test_a_support_vector_regressor(kernel, options):
    options = options | machine(kernel, 5, 1)
    OneNode(
        "SVMRegressor", symbolic(ROWS, 0), n_supports=5, rho=[0.2], **options, **ML
    ).matches_runtime()


def support_vector_classifier(classes, has_probabilities, transform="NONE"):
    pairs = classes * (classes - 1) // 2
    options = machine("RBF", 2 * classes, classes - 1) | {"rho": floats(pairs) / 4}
    if has_probabilities:
        options |= {"prob_a": floats(pairs, low=-3, high=-1), "prob_b": floats(pairs)}
    options |= {"vectors_per_class": [2] * classes, "classlabels_ints": range(3, 3 + classes)}
    return OneNode(
        "SVMClassifier", symbolic(ROWS, 0), post_transform=transform, **options, outputs=2, **ML
    )


@pytest.mark.parametrize("transform", TRANSFORMS[:3])
@pytest.mark.parametrize("has_probabilities", [False, True])
@pytest.mark.parametrize("classes", [2, 4])
def test_a_support_vector_classifier(classes, has_probabilities, transform):
    support_vector_classifier(classes, has_probabilities, transform).matches_runtime()


def test_probabilities_are_coupled_in_compiled_loops(target):
    support_vector_classifier(3, True).matches_runtime(target)


def test_machines_without_support_vectors_are_linear():
    common = {"rho": [0.2], "kernel_params": [0.0] * 3}
    OneNode("SVMRegressor", ROWS, coefficients=floats(3), **common, **ML).matches_runtime()
    options = {"coefficients": floats(9), **common, "classlabels_strings": list("abc")}
    OneNode("SVMClassifier", ROWS, **options, outputs=2, **ML).matches_runtime()


@pytest.mark.parametrize(
    "labels", [{"classlabels_int64s": [7, 3, 5]}, {"classlabels_strings": list("cab")}]
)
def test_zip_map_gives_a_dict_for_each_row(labels, target, tmp_path):
    node = OneNode("ZipMap", symbolic(ROWS, 0), **labels, **ML)
    compiler.compile(node.model, target).save(tmp_path / "program")
    assert compiler.load(tmp_path / "program").run(node.feed) == node.expected()


def test_dict_vectorizer_takes_a_dict(target):
    model = OneNode("DictVectorizer", ROWS, string_vocabulary=list("abc"), **ML).model
    value = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(TensorProto.STRING, value))
    program, feed = compiler.compile(model, target), {"x0": {"c": 2.0, "z": 5.0, "a": 0.5}}
    np.testing.assert_array_equal(program.run(feed), open_session(model).run(None, feed))
    np.testing.assert_array_equal(program.run({"x0": {}}), [[[0, 0, 0]]])
    with pytest.raises(compiler.Error, match="must be a dict"):
        program.run({"x0": ROWS})


TEXTS = np.array(["Hello, wide  world", "", "a naïve b;cd", "x"], object)


@pytest.mark.parametrize("mark", [0, 1])
@pytest.mark.parametrize(
    "options",
    [
        {"tokenexp": "[a-zA-Z0-9_]+", "mincharnum": 2},
        {"tokenexp": "[0-9]+", "mincharnum": 1},
        {"tokenexp": ".", "mincharnum": 1},
        {"separators": [" ", "(,|;)"], "mincharnum": 1},
        {"separators": [""], "mincharnum": 1},
    ],
)
def test_tokenizer(options, mark):
    OneNode("Tokenizer", TEXTS, mark=mark, pad_value="#", **options, **MICROSOFT).matches_runtime()


@pytest.mark.parametrize("positive", [0, 1])
@pytest.mark.parametrize("keys", [TEXTS, np.array([3, -1], np.int32), np.array([2**40])])
def test_murmur_hash(keys, positive):
    OneNode("MurmurHash3", keys, seed=5, positive=positive, **MICROSOFT).matches_runtime()


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_pairwise_distances(metric):
    OneNode("CDist", ROWS, floats(4, 3), metric=metric, **MICROSOFT).matches_runtime()
