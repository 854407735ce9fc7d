import numpy as np
import pytest

import compiler
from tests.compiler.operators.nodes import OneNode, floats, symbolic

ML = {"domain": "ai.onnx.ml", "opset": 1}
WORDS = np.array([["b", "é", "?"], ["a", "b", ""]], object)
FEATURES = floats(5, 3)


def test_categories_map_both_ways(target):
    table = {"cats_strings": ["a", "b", "é"], "cats_int64s": [7, -2, 9], **ML}
    OneNode("CategoryMapper", symbolic(WORDS), default_int64=3, **table).matches_runtime(target)
    OneNode("CategoryMapper", np.array([9, 0, 7]), **table).matches_runtime(target)


def test_a_program_says_what_runs_on_the_host(target):
    node = OneNode("CategoryMapper", WORDS, cats_strings=["a"], cats_int64s=[1], **ML)
    assert compiler.compile(node.model, target).host_operators == ("CategoryMapper",)


def test_a_key_may_be_nan():
    table = {"keys_floats": [np.nan, 2.0], "values_int64s": [5, 6], **ML, "opset": 4}
    OneNode("LabelEncoder", np.float32([2, np.nan, 0]), **table).gives(np.array([6, 5, -1]))


def test_unique_strings(target):
    OneNode("Unique", WORDS, outputs=4).matches_runtime(target)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_n_grams_of_strings(mode, target):
    pool = {"pool_strings": ["a", "b", "b", "é", "b", "?"], "ngram_counts": [0, 2]}
    columns = {"ngram_indexes": [3, 0, 1, 2], "weights": [1.0, 2.0, 3.0, 4.0]}
    lengths = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 1}
    node = OneNode("TfIdfVectorizer", symbolic(WORDS), mode=mode, **pool, **columns, **lengths)
    node.matches_runtime(target)


@pytest.mark.parametrize("pattern", ["[[:alpha:]]+", "(a"])
def test_a_pattern_that_would_be_misread_is_refused(pattern):
    OneNode("RegexFullMatch", WORDS, pattern=pattern).is_refused("pattern")


@pytest.mark.parametrize(
    ("operator", "x", "attributes"),
    [
        ("LabelEncoder", WORDS, {"classes_strings": ["a", "b"]}),
        ("OneHotEncoder", WORDS, {"cats_strings": ["a", "b"]}),
        ("OneHotEncoder", np.array([4, 2, 0]), {"cats_int64s": [2, 4]}),
        ("Scaler", FEATURES, {"offset": [1.0, 2.0, 3.0], "scale": [0.5, 2.0, 1.0]}),
        ("Normalizer", FEATURES, {"norm": "MAX"}),
        ("Normalizer", FEATURES, {"norm": "L1"}),
        ("Normalizer", FEATURES, {"norm": "L2"}),
        ("FeatureVectorizer", FEATURES, {"inputdimensions": [4]}),
        (
            "Imputer",
            np.where(FEATURES > 0, np.nan, FEATURES),
            {"imputed_value_floats": [1.0, 2.0, 3.0], "replaced_value_float": np.nan},
        ),
        (
            "LinearRegressor",
            FEATURES,
            {"coefficients": floats(6), "intercepts": floats(2), "targets": 2},
        ),
    ],
)
def test_preprocessing_and_regression(operator, x, attributes, target):
    OneNode(operator, symbolic(x, 0), **attributes, **ML).matches_runtime(target)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
def test_linear_classifier(transform, target):
    model = {"coefficients": floats(9), "intercepts": floats(3), "classlabels_strings": list("xyz")}
    node = OneNode("LinearClassifier", FEATURES, post_transform=transform, outputs=2, **model, **ML)
    node.matches_runtime(target)


def test_an_unknown_category_can_be_an_error():
    node = OneNode("OneHotEncoder", np.array([4, 0]), cats_int64s=[2, 4], zeros=0, **ML)
    node.is_refused("none of the categories")
