"""The ai.onnx.ml operators on tensors: encoders, preprocessing and linear models."""

import math

import numpy as np

from compiler.frontend.containers import Maps
from compiler.frontend.domains import ML
from compiler.frontend.node import Node, invalid
from compiler.frontend.ops.norms import unit_length
from compiler.frontend.ops.reductions import arg_extreme, softmax
from compiler.frontend.packing import blank
from compiler.frontend.registry import operator
from compiler.ir.builder import Builder
from compiler.ir.graph import Value
from compiler.ir.primitives import Op, Relation, text
from compiler.ir.types import F32, I64, STRING, Array, is_float


def listed(node: Node, stem: str) -> Array:
    """The list that one of several attributes holds, by the type of its elements."""
    for suffix in ("_tensor", "_as_tensor"):
        if node.has(stem + suffix):
            return node.array(stem + suffix).ravel()
    if node.has(f"{stem}_strings"):
        return np.array(node.texts(f"{stem}_strings"), STRING)
    for suffix in ("_int64s", "_ints"):
        if node.has(stem + suffix):
            return np.array(node.integers(stem + suffix), I64)
    return np.array(node.numbers(f"{stem}_floats" if node.has(f"{stem}_floats") else stem), F32)


def rows_of(b: Builder, x: Value) -> Value:
    """[N, features]. A vector is one row."""
    return b.with_rank(x, 2)


def _mapped(b: Builder, node: Node, keys: Array, values: Array) -> Value:
    x = node.input(0)
    if len(keys) != len(values) or (keys.dtype == STRING) != (x.dtype == STRING):
        raise invalid(f"needs as many values as keys, and keys that {x.type} can hold")
    default: object
    if node.has("default_tensor"):
        default = node.array("default_tensor")
    elif values.dtype == STRING:
        default = node.text("default_string")
    else:
        default = (
            node.number("default_float")
            if is_float(values.dtype)
            else node.integer("default_int64")
        )
    table = np.concatenate([values, np.array(default).astype(values.dtype).ravel()[:1]])
    return b.take(b.constant(table), b.emit(text.Find(), x, b.constant(keys)))


@operator("CategoryMapper", "LabelEncoder", domain=ML)
def category_mapper(b: Builder, node: Node) -> Value:
    """From strings to numbers or back, by the input's type."""
    if node.operator == "LabelEncoder":
        words = listed(node, "classes")
        numbers = np.arange(len(words), dtype=I64)
    else:
        words, numbers = listed(node, "cats"), np.array(node.integers("cats_int64s"), I64)
    pair = (words, numbers) if node.input(0).dtype == STRING else (numbers, words)
    return _mapped(b, node, *pair)


@operator("LabelEncoder", since=2, domain=ML)
def label_encoder(b: Builder, node: Node) -> Value:
    return _mapped(b, node, listed(node, "keys"), listed(node, "values"))


@operator("OneHotEncoder", domain=ML)
def one_hot_encoder(b: Builder, node: Node) -> Value:
    x, categories = node.input(0), b.constant(listed(node, "cats"))
    if x.dtype == STRING:
        hot = b.equal(b.unsqueeze(b.emit(text.Find(), x, categories), -1), b.iota(categories.size))
    else:
        hot = b.equal(b.unsqueeze(b.cast(x, I64), -1), categories)
    if not node.flag("zeros"):
        known = b.reduce(Op.MIN, b.reduce(Op.MAX, hot, [-1]), range(hot.rank), keep=False)
        b.require(b.read(known)[0], Relation.EQUAL, 1, "a value is in none of the categories")
    return b.cast(hot, F32)


@operator("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(b: Builder, node: Node) -> Value:
    x, indices = node.inputs(2)
    return b.take(b.with_rank(x, max(x.rank, 2)), b.reshape(indices, [indices.size]), -1)


@operator("FeatureVectorizer", domain=ML)
def feature_vectorizer(b: Builder, node: Node) -> Value:
    inputs, widths = node.inputs(), node.integers("inputdimensions")
    if len(inputs) != len(widths):
        raise invalid("inputdimensions needs a width for each input")
    parts = [rows_of(b, b.cast(x, F32)) for x in inputs]
    pairs = zip(parts, widths, strict=True)
    return b.concat([b.pad(x, (0, 0), (0, width - x.shape[1])) for x, width in pairs], 1)


@operator("DictVectorizer", domain=ML)
def dict_vectorizer(b: Builder, node: Node) -> Value:
    given = node.item(0)
    assert isinstance(given, Maps)
    if given.keys.dtype == STRING:
        vocabulary = np.array(node.texts("string_vocabulary"), STRING)
    else:
        vocabulary = np.array(node.integers("int64_vocabulary"), I64)
    values = b.concat([given.values, blank(b, given.dtype, (1,))], 0)
    return rows_of(b, b.take(values, b.emit(text.Find(), b.constant(vocabulary), given.keys)))


@operator("ZipMap", domain=ML)
def zip_map(b: Builder, node: Node) -> Maps:
    keys, x = b.constant(listed(node, "classlabels")), rows_of(b, node.input(0))
    return Maps(keys, b.match(x, (x.shape[0], keys.size), "needs one label for each column"))


@operator("Binarizer", domain=ML)
def binarizer(b: Builder, node: Node) -> Value:
    x = node.input(0)
    real = x if is_float(x.dtype) else b.cast(x, F32)
    return b.cast(b.less(node.number("threshold"), real), x.dtype)


@operator("Scaler", domain=ML)
def scaler(b: Builder, node: Node) -> Value:
    offset, scale = (b.constant(node.numbers(name), F32) for name in ("offset", "scale"))
    return b.mul(b.sub(b.cast(node.input(0), F32), offset), scale)


@operator("Imputer", domain=ML)
def imputer(b: Builder, node: Node) -> Value:
    x = node.input(0)
    gap = (
        node.number("replaced_value_float")
        if is_float(x.dtype)
        else node.integer("replaced_value_int64")
    )
    missing = b.apply(Op.NOT, b.equal(x, x)) if np.isnan(gap) else b.equal(x, gap)
    return b.where(missing, b.cast(b.constant(listed(node, "imputed_value")), x.dtype), x)


@operator("Normalizer", domain=ML)
def normalizer(b: Builder, node: Node) -> Value:
    x, order = b.cast(node.input(0), F32), node.choice("norm", {"MAX": 0, "L1": 1, "L2": 2})
    if order:
        return unit_length(b, x, -1, order)
    largest = b.reduce(Op.MAX, x, [-1])
    return b.div(x, b.where(b.equal(largest, 0), 1, largest))


def transformed(b: Builder, scores: Value, transform: str) -> Value:
    """A model's `post_transform` of scores [N, targets]."""
    match transform:
        case "NONE":
            return scores
        case "LOGISTIC":
            return b.apply(Op.SIGMOID, scores)
        case "SOFTMAX":
            return softmax(b, scores, [1])
        case "SOFTMAX_ZERO":
            absent = b.equal(scores, 0)
            return b.where(absent, 0, softmax(b, b.where(absent, -np.inf, scores), [1]))
        case "PROBIT":
            return b.mul(_inverse_erf(b, b.sub(b.mul(scores, 2), 1)), math.sqrt(2))
    raise invalid(f"{transform!r} is not a post_transform")


def _inverse_erf(b: Builder, x: Value) -> Value:
    """Winitzki's approximation, by which ONNX's reference and ONNX Runtime define PROBIT."""
    a, log = 0.147, b.apply(Op.LOG, b.mul(b.sub(1, x), b.add(1, x)))
    centre = b.add(b.mul(log, 0.5), 2 / (math.pi * a))
    root = b.apply(Op.SQRT, b.sub(b.mul(centre, centre), b.div(log, a)))
    magnitude = b.apply(Op.SQRT, b.maximum(b.sub(root, centre), 0))
    return b.where(b.less(x, 0), b.apply(Op.NEG, magnitude), magnitude)


def best_label(b: Builder, node: Node, scores: Value) -> Value:
    labels = b.constant(listed(node, "classlabels"))
    return b.take(labels, b.squeeze(arg_extreme(b, Op.MAX, scores, 1), 1))


def _linear(b: Builder, node: Node, targets: int) -> Value:
    weights = b.constant(node.numbers("coefficients"), F32)
    if targets < 1:
        raise invalid("needs at least one target")
    weights = b.reshape(weights, (targets, weights.size // targets))
    y = b.matmul(rows_of(b, b.cast(node.input(0), F32)), b.transpose(weights, (1, 0)))
    return b.add(y, b.broadcast(b.constant(node.numbers("intercepts", [0]), F32), [targets]))


@operator("LinearRegressor", domain=ML)
def linear_regressor(b: Builder, node: Node) -> Value:
    return transformed(b, _linear(b, node, node.integer("targets")), node.text("post_transform"))


@operator("LinearClassifier", domain=ML)
def linear_classifier(b: Builder, node: Node) -> list[Value]:
    classes = len(listed(node, "classlabels"))
    scores = _linear(b, node, len(node.numbers("intercepts", ())) or classes)
    if scores.shape[1] == 1 and classes == 2:
        scores = b.concat([b.apply(Op.NEG, scores), scores], 1)
    return [best_label(b, node, scores), transformed(b, scores, node.text("post_transform"))]
