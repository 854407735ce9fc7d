"""Detectors, with their decoding, selection and suppression in the graph, as exporters leave it."""

import numpy as np

from tests.compiler.network import END, Network
from tests.families.classifiers import resnet_stages
from tests.families.segmenters import pyramid

CLASSES = 4
ANCHORS = np.float32([[2, 2], [3, 1.5], [1.5, 3]])
"""In cells of the feature map."""


def per_anchor(net, x, fields, bias=0.0):
    """A head's predictions, as [image, cell and anchor, field]."""
    x = net.conv(x, len(ANCHORS) * fields, bias=bias)
    return net.Reshape(net.Transpose(x, perm=[0, 2, 3, 1]), [0, -1, fields])


def grid(net, level, stride):
    """The centre and the size, in pixels, of each anchor of each cell."""
    shape = net.Concat(net.cut(net.Shape(level), 2, 4), [len(ANCHORS), 1], axis=0)
    axes = []
    for axis, form in ((3, [1, -1, 1, 1]), (2, [-1, 1, 1, 1])):
        steps = net.to_float(net.Range(0, net.size(level, axis), 1)) + 0.5
        axes.append(net.Expand(net.Reshape(steps, form), shape))
    pairs = net.join(*axes, axis=3), net.Expand(ANCHORS, shape)
    return [net.Reshape(each, [-1, 2]) * float(stride) for each in pairs]


def corners(net, centres, sizes):
    return net.join(centres - sizes * 0.5, centres + sizes * 0.5, axis=-1)


def decode(net, offsets, centres, sizes):
    moved = net.cut(offsets, 0, 2) * sizes * 0.1 + centres
    return corners(net, moved, net.Exp(net.cut(offsets, 2, 4) * 0.2) * sizes)


def where(net, mask):
    return net.Squeeze(net.NonZero(mask), [0])


def best(net, scores, most):
    """The `most` highest of a vector, or all of a shorter one."""
    return net.TopK(scores, net.Min(net.Shape(scores), [most]), outputs=2)


def suppress(net, boxes, scores, overlap=0.5):
    """The indices that are kept of one image's boxes, taken as one class."""
    lifted = net.Unsqueeze(boxes, [0]), net.Unsqueeze(scores, [0, 1])
    return net.Gather(net.NonMaxSuppression(*lifted, [END], [overlap]), 2, axis=1)


def mtcnn():
    """The proposal network, whose surviving windows are cropped for the refining one."""
    net = Network()

    def layer(x, width, size=3):
        slopes = net.weights(width, 1, 1, scale=0.05, mean=0.25)
        return net.PRelu(net.conv(x, width, size, pad=False), slopes)

    image = net.image(1)
    x = layer(layer(net.max_pool(layer(image, 10), ceil_mode=1), 16), 16)
    faces = net.Gather(net.Softmax(net.conv(x, 2, 1), axis=1), 1, axis=1)
    cells = net.Transpose(net.NonZero(net.Greater(faces, 0.6)))
    origins = net.to_float(net.Gather(cells, [2, 1, 2, 1], axis=1)) * 2.0
    shifts = net.GatherND(net.Transpose(net.conv(x, 4, 1), perm=[0, 2, 3, 1]), cells)
    boxes = origins + np.float32([0, 0, 12, 12]) + net.Tanh(shifts)
    boxes = net.Gather(boxes, suppress(net, boxes, net.GatherND(faces, cells), 0.4))
    images = net.Expand([0], net.cut(net.Shape(boxes), 0, 1))
    crops = net.RoiAlign(image, boxes, images, output_height=12, output_width=12, sampling_ratio=2)
    x = net.Flatten(layer(net.max_pool(layer(crops, 8), 3, 2, ceil_mode=1), 8, 2)).wide(8 * 4 * 4)
    return net.model(boxes, net.Softmax(net.linear(x, 2)))


def ssd_vgg16():
    net = Network()
    x = net.image()
    for width in (8, 16):
        x = net.max_pool(net.Relu(net.conv(net.Relu(net.conv(x, width)), width)), ceil_mode=1)
    first = x / (net.ReduceL2(x, axes=[1]) + 1e-6) * net.weights(16, 1, 1, scale=0.1, mean=4)
    second = net.Relu(net.conv(net.max_pool(net.max_pool(x), 3, 1, 1), 16, dilation=2))
    levels = {4: first, 8: second, 16: net.Relu(net.conv(second, 16, 3, 2))}
    decoded = [decode(net, per_anchor(net, x, 4), *grid(net, x, n)) for n, x in levels.items()]
    boxes = net.join(*decoded)
    scores = net.Softmax(net.join(*(per_anchor(net, x, CLASSES) for x in levels.values())))
    objects = net.Transpose(net.cut(scores, 1, END), perm=[0, 2, 1])
    kept = net.NonMaxSuppression(boxes, objects, [20], [0.45], [0.3])
    found = net.GatherND(boxes, net.Gather(kept, [0, 2], axis=1))
    return net.model(kept, found, net.GatherND(objects, kept))


def retinanet():
    """A threshold and a TopK on each level, then suppression by class unless nothing is left."""
    net = Network()
    image, threshold = net.image(1), net.input("threshold", [])
    levels = pyramid(net, resnet_stages(net, image, (2, 2), groups=4))
    levels.append(net.conv(levels[-1], 16, 3, 2))
    found = []
    for stride, level in zip((8, 16, 32), levels, strict=True):
        tower = net.Relu(net.conv(level, 16))
        scores = net.Sigmoid(net.Reshape(per_anchor(net, tower, CLASSES, -2.0), [-1]))
        passing = where(net, net.Greater(scores, threshold))
        scores, ranks = best(net, net.Gather(scores, passing), 40)
        chosen = net.Gather(passing, ranks)
        rows = (net.Squeeze(per_anchor(net, tower, 4), [0]), *grid(net, level, stride))
        boxes = decode(net, *(net.Gather(each, chosen / CLASSES) for each in rows))
        found.append((boxes, scores, net.Mod(chosen, CLASSES)))
    boxes, scores, labels = (net.join(*parts, axis=0) for parts in zip(*found, strict=True))

    def by_class():
        apart = net.Unsqueeze(net.to_float(labels), [1]) * (net.ReduceMax(boxes, keepdims=0) + 1.0)
        return [suppress(net, boxes + apart, scores)]

    kept = net.If(
        net.Equal(net.Size(boxes), 0),
        then_branch=net.subgraph(lambda: [np.zeros(0, np.int64)]),
        else_branch=net.subgraph(by_class),
    )
    return net.model(*(net.Gather(x, net.cut(kept, 0, 50)) for x in (boxes, scores, labels)))


def retinaface():
    """A MobileNet, a pyramid, context modules, and five landmarks with each box."""
    net = Network()

    def leaky(x, *shape, **options):
        return net.unit(x, *shape, activation=lambda y: net.LeakyRelu(y, alpha=0.1), **options)

    def context(x):
        wider = leaky(x, 4)
        return net.Relu(net.join(net.conv(x, 8), net.conv(wider, 4), net.conv(leaky(wider, 4), 4)))

    x, stages = leaky(net.image(1), 16, 3, 2), []
    for _ in range(2):
        x = leaky(leaky(x, 16, 3, 2, groups=16), 16, 1)
        stages.append(x)
    levels = [context(level) for level in pyramid(net, stages)]
    grids = [grid(net, level, stride) for level, stride in zip(levels, (4, 8), strict=True)]
    centres, sizes = (net.join(*parts, axis=0) for parts in zip(*grids, strict=True))
    offsets, logits, marks = (
        net.Squeeze(net.join(*(per_anchor(net, x, fields) for x in levels)), [0])
        for fields in (4, 2, 10)
    )
    scores, chosen = best(net, net.Gather(net.Softmax(logits), 1, axis=1), 300)
    boxes = net.Gather(decode(net, offsets, centres, sizes), chosen)
    marks = net.Gather(marks * net.Tile(sizes, [1, 5]) * 0.1 + net.Tile(centres, [1, 5]), chosen)
    kept = suppress(net, boxes, scores, 0.4)
    return net.model(*(net.Gather(x, kept) for x in (boxes, scores, marks)))


def yolov3():
    """As the zoo's export, it counts its grid's cells with Loops and ends in suppression."""
    net = Network()

    def leaky(x, *shape):
        return net.unit(x, *shape, activation=lambda y: net.LeakyRelu(y, alpha=0.1))

    def count_to(limit):
        def body():
            net.input("trip", [], np.int64)
            going, number = net.input("going", [], bool), net.input("number", [])
            return going, number + 1.0, number

        return net.Loop(limit, True, 0.0, body=net.subgraph(body), outputs=2)[1]

    image, original = net.image(1), net.input("original", [1, 2])
    x, stages = leaky(leaky(image, 8), 16, 3, 2), []
    for _ in range(2):
        x = leaky(x, 16, 3, 2)
        x = x + leaky(leaky(x, 8, 1), 16)
        stages.append(x)
    finer = leaky(net.join(net.resize_like(leaky(x, 8, 1), stages[0]), stages[0]), 16, 1)
    boxes, scores = [], []
    for level in (x, finer):
        y = net.Transpose(net.conv(level, len(ANCHORS) * (5 + CLASSES), 1), perm=[0, 2, 3, 1])
        y = net.Reshape(y, [0, 0, 0, len(ANCHORS), 5 + CLASSES])
        down = net.Reshape(count_to(net.size(level, 2)), [-1, 1, 1, 1]) * [1.0, 0.0]
        across = net.Reshape(count_to(net.size(level, 3)), [-1, 1, 1]) * [0.0, 1.0]
        cell = original / net.to_float(net.cut(net.Shape(level), 2, 4))
        centres = (net.Sigmoid(net.cut(y, 0, 2)) + down + across) * cell
        sizes = net.Exp(net.Tanh(net.cut(y, 2, 4))) * ANCHORS * cell
        boxes.append(net.Reshape(corners(net, centres, sizes), [1, -1, 4]))
        chances = net.Sigmoid(net.cut(y, 4, 5)) * net.Sigmoid(net.cut(y, 5, END))
        scores.append(net.Reshape(chances, [1, -1, CLASSES]))
    boxes, scores = net.join(*boxes), net.Transpose(net.join(*scores), perm=[0, 2, 1])
    return net.model(boxes, scores, net.NonMaxSuppression(boxes, scores, [20], [0.5], [0.3]))


def yolov5():
    """Cross-stage blocks, fast spatial pyramid pooling, and a neck that goes up and down."""
    net = Network()

    def silu(x, *shape):
        return net.unit(x, *shape, activation=lambda y: y * net.Sigmoid(y))

    def cross_stage(x):
        y = silu(x, 8, 1)
        return silu(net.join(y + silu(silu(y, 8, 1), 8), silu(x, 8, 1)), 16, 1)

    fine = cross_stage(silu(silu(net.image(), 16, 3, 2), 16, 3, 2))
    pools = [silu(silu(fine, 16, 3, 2), 8, 1)]
    for _ in range(3):
        pools.append(net.max_pool(pools[-1], 5, 1, 2))
    coarse = silu(net.join(*pools), 16, 1)
    fine = cross_stage(net.join(net.Resize(coarse, None, [1.0, 1.0, 2.0, 2.0]), fine))
    coarse = cross_stage(net.join(silu(fine, 16, 3, 2), coarse))
    rows = []
    for stride, level in ((4, fine), (8, coarse)):
        y = net.Sigmoid(per_anchor(net, level, 5 + CLASSES))
        centres, sizes = grid(net, level, stride)
        centres = (net.cut(y, 0, 2) * 2.0 - 1.0) * float(stride) + centres
        sizes = net.Pow(net.cut(y, 2, 4) * 2.0, 2.0) * sizes
        rows.append(net.join(centres, sizes, net.cut(y, 4, END), axis=2))
    return net.model(net.join(*rows))
