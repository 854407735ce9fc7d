"""Detection post-processing."""

import numpy as np

from tests.compiler.cases.catalog import case
from tests.compiler.cases.graphs import (
    BOOL,
    F32,
    I64,
    INT64_MAX,
    tensor,
)
from tests.compiler.cases.integers import floor_divide
from tests.compiler.cases.oracles import ints, sigmoid

CLASSES, MAX_CANDIDATES, SCORE_THRESHOLD, IOU_THRESHOLD = 3, 14, 0.5, 0.45


def suppress(g, boxes, scores, labels, span):
    """Per-class NMS, done in one call by moving each class's boxes `span` apart."""
    moved = g.Add(boxes, g.Unsqueeze(g.Mul(g.cast(labels, F32), span), [1]))
    kept = g.NonMaxSuppression(
        g.Unsqueeze(moved, [0]), g.Unsqueeze(scores, [0, 1]), [INT64_MAX], [IOU_THRESHOLD]
    )
    return g.Squeeze(g.Gather(kept, [2], axis=1), [1])


def iou(a, b):
    overlap = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
    return overlap / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - overlap)


def detections(logits, anchors):
    scores = sigmoid(logits).ravel()
    order = [i for i in np.argsort(-scores) if scores[i] > SCORE_THRESHOLD][:MAX_CANDIDATES]
    kept = []
    for i in order:
        rivals = [anchors[j // CLASSES] for j in kept if j % CLASSES == i % CLASSES]
        if all(iou(anchors[i // CLASSES], rival) <= IOU_THRESHOLD for rival in rivals):
            kept.append(i)
    assert not order or len(kept) < len(order), "the data should make NMS drop something"
    kept = ints(*kept)
    return [anchors[kept // CLASSES], scores[kept], kept % CLASSES]


def detection_data(rng, count, passing):
    """Boxes in tight clusters far apart, and distinct logits of which `passing` are positive."""
    corners = rng.integers(0, 3, (count, 2)) * 30
    anchors = np.hstack([corners, corners + 20]) + rng.integers(0, 3, (count, 4))
    logits = np.append(
        np.linspace(0.3, 2.5, passing), np.linspace(-6, -0.3, count * CLASSES - passing)
    )
    return F32(rng.permutation(logits).reshape(count, CLASSES)), F32(anchors)


def postprocess(g, rng, select):
    logits, anchors = (
        g.input("logits", F32, ["count", CLASSES]),
        g.input("anchors", F32, ["count", 4]),
    )
    scores = g.Reshape(g.Sigmoid(logits), [-1])
    passing = g.Transpose(g.NonZero(g.Greater(scores, SCORE_THRESHOLD)), perm=[1, 0])
    scores = g.GatherND(scores, passing)
    k = g.ReduceMin(g.Concat([MAX_CANDIDATES], g.Shape(scores), axis=0))
    scores, order = g.TopK(scores, k, out=2)
    flat = g.Gather(g.Squeeze(passing, [1]), order)
    boxes, labels = g.Gather(anchors, floor_divide(g, flat, CLASSES)), g.Mod(flat, CLASSES)
    kept = select(boxes, scores, labels)
    g.output(g.Gather(boxes, kept), "boxes", F32, ["kept", 4])
    g.output(g.Gather(scores, kept), "scores", F32, ["kept"])
    g.output(g.Gather(labels, kept), "labels", I64, ["kept"])
    return [detection_data(rng, *size) for size in [(40, 25), (17, 12), (24, 0)]], detections


@case(opset=13)
def detection_postprocess(g, rng):
    """Thresholding, TopK with a runtime k and unbounded NMS, with one data set where nothing
    passes."""
    return postprocess(g, rng, lambda *candidates: suppress(g, *candidates, 100.0))


@case(opset=13)
def detection_postprocess_nms_inside_if(g, rng):
    """A detection post-process whose NMS sits in an If that yields an empty constant when nothing
    passes."""

    def select(boxes, scores, labels):
        empty, full = g.subgraph(), g.subgraph()
        empty.output(empty.Constant(value=tensor([], I64)), "none", I64, [0])
        span = full.Add(full.ReduceMax(boxes, keepdims=0), 1.0)
        full.output(suppress(full, boxes, scores, labels, span), "survivors", I64, ["kept"])
        nothing = g.cast(g.Equal(g.ReduceProd(g.Shape(boxes), keepdims=0), 0), BOOL)
        return g.If(nothing, then_branch=empty, else_branch=full)

    return postprocess(g, rng, select)
