"""The ways in which a draft grows. Each rule adds a node, or a pattern that the passes look for."""

import contextlib
import math

from onnx import TensorProto, helper

from tests.compiler.differential import composites
from tests.compiler.differential.comparison import ROUNDING, Case, Expected
from tests.compiler.differential.disguises import disguise
from tests.compiler.differential.draft import (
    BOOL,
    F32,
    FEEDS,
    I64,
    NOISE,
    RARE_TYPES,
    Draft,
    Rejected,
    fixed,
    is_fixed,
    require,
)

_RULES = [function for function, weight in composites.WEIGHTS.items() for _ in range(weight)]


def rule(weight):
    def register(function):
        _RULES.extend([function] * weight)
        return function

    return register


def generate(seed, most_steps):
    """The model for a seed, with its input and output tensors. Odd seeds are disguised."""
    g = Draft(seed)
    steps = g.random.randint(2, most_steps)
    while steps:
        with contextlib.suppress(Rejected):
            g.random.choice(_RULES)(g)
            steps -= 1
    outputs = g.choose_outputs()
    if seed % 2:
        disguise(g, outputs)
    return g.finish(outputs)


def random_case(seed, precision, most_steps=12):
    model, inputs, outputs = generate(seed, most_steps)

    def expected(x, feed):
        magnitude = x.scale(feed) + 2 * x.drift(feed) / NOISE if x.dtype == F32 else 0
        name = f"{x.name} in feed {feed}"
        return Expected(name, x.dtype, x.arrays[feed], ROUNDING[precision] * magnitude)

    feeds = [{x.name: x.arrays[feed] for x in inputs} for feed in range(FEEDS)]
    return Case(model, feeds, [[expected(x, feed) for x in outputs] for feed in range(FEEDS)])


def _numeric(g, **traits):
    return g.pick(g.dtype(), **traits)


def _some_axes(g, x):
    require(x.rank)
    axes = g.random.sample(range(x.rank), g.choice(1, g.random.randint(1, x.rank)))
    return [axis - g.choice(0, x.rank) for axis in axes]


def _filled(x, axes):
    """Requires that no feed leaves one of the axes empty."""
    require(all(min(x.shape[axis]) for axis in axes))


# Elementwise.


@rule(5)
def unary(g):
    x = g.pick(F32)
    if g.chance(0.5):
        g.add(g.choice("Relu", "Relu", "Neg", "Abs", "Identity"), x)
    elif g.chance(0.2):
        g.add("Clip", x, g.constant(-0.5, F32), g.constant(g.choice(0.75, 6), F32))
    elif g.chance(0.2):
        positive = g.add("Add", g.add("Abs", x), g.constant(0.5, F32))
        g.add(g.choice("Sqrt", "Log", "Reciprocal"), positive, exact=False)
    else:
        smooth = "Sigmoid Tanh Exp Erf Gelu Softplus HardSwish LeakyRelu Elu Sin Cos Softsign"
        g.add(g.choice(*smooth.split()), x, exact=False)


@rule(8)
def binary(g):
    x = _numeric(g)
    operands = [x, g.partner(x)]
    g.random.shuffle(operands)
    g.add(g.choice("Add", "Add", "Sub", "Mul", "Mul", "Min", "Max"), *operands)


@rule(2)
def division(g):
    x = _numeric(g)
    divisor = g.add("Add", g.add("Abs", g.partner(x)), g.constant(1, x.dtype))
    divisor = g.add("Neg", divisor) if g.chance(0.3) else divisor
    if x.dtype.kind == "f" or g.chance(0.5):
        g.add("Div", x, divisor, exact=False)
    else:
        g.add("Mod", x, divisor, fmod=g.choice(0, 1))


@rule(3)
def selection(g):
    x = _numeric(g, exact=True)
    comparison = g.choice("Less", "Greater", "Equal", "LessOrEqual")
    condition = g.add(comparison, x, g.partner(x, exact=True))
    if g.chance(0.3):
        condition = g.add(
            g.choice("And", "Or", "Xor"), g.add("Not", condition), g.partner(condition)
        )
    g.add("Where", condition, g.partner(condition, F32), g.partner(condition, F32))


@rule(2)
def rounding(g):
    x = g.pick(exact=True)
    if x.dtype == F32 and g.chance(0.4):
        g.add(g.choice("Floor", "Ceil", "Round", "Sign"), x)
    else:
        dtype = g.choice(g.dtype(), g.dtype(), BOOL, g.random.choice(RARE_TYPES))
        # A float that is outside an integer type's range has no defined result.
        require(x.dtype.kind != "f" or dtype.kind == "f" or dtype.itemsize > 1 or dtype == BOOL)
        g.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))


# Views.


@rule(5)
def transpose(g):
    x = g.pick(rank=range(2, 7))
    g.add("Transpose", x, perm=g.random.sample(range(x.rank), x.rank))


@rule(5)
def reshape(g):
    """Merges neighbouring axes or splits one, with the shape computed as exporters do."""
    x = g.pick(rank=range(1, 6))
    at = g.random.randrange(x.rank)
    end = g.random.randint(at + 1, x.rank)
    merged = tuple(map(math.prod, zip(*x.shape[at:end], strict=True)))
    factor = g.choice(*(n for n in range(1, 9) if not any(size % n for size in merged)))
    middle = g.choice([-1], [factor, -1], [-1, factor])
    _filled(x, [*range(at), *range(end, x.rank)])
    if all(map(is_fixed, x.shape[end:])) and g.chance(0.6):
        g.add("Reshape", x, g.integers([0] * at + middle + [size[0] for size in x.shape[end:]]))
    else:
        parts = [g.add("Shape", x, end=at), g.integers(middle), g.add("Shape", x, start=end)]
        g.add("Reshape", x, g.add("Concat", *parts, axis=0))


@rule(2)
def change_rank(g):
    x = g.pick(rank=range(6))
    ones = [axis for axis, size in enumerate(x.shape) if size == fixed(1)]
    if ones and g.chance(0.7):
        g.add("Squeeze", x, g.integers([g.random.choice(ones)]))
    elif g.chance(0.3):
        g.add("Flatten", x, axis=g.random.randint(0, x.rank))
    else:
        g.add("Unsqueeze", x, g.integers([g.random.randint(-x.rank - 1, x.rank)]))


@rule(4)
def slices(g):
    x = g.pick()
    axes, ranges = _some_axes(g, x), []
    for _ in axes:
        if g.chance(0.25):
            ranges.append(
                (g.choice(-1, -2, 3, 999), g.choice(-(2**63), -9999, 0), g.choice(-1, -2))
            )
        else:
            ranges.append(
                (g.choice(0, 0, 1, 2, -3), g.choice(2**63 - 1, -1, 4), g.choice(1, 1, 2, 3))
            )
    starts, ends, steps = map(g.integers, zip(*ranges, strict=True))
    g.add("Slice", x, starts, ends, g.integers(axes), steps)


@rule(3)
def concat(g):
    x = g.pick()
    axis, parts = g.axis(x), [x]
    for _ in range(g.choice(1, 1, 2, 3)):
        shape = x.shape
        shape[axis] = g.choice(shape[axis], g.size())
        parts.insert(g.choice(0, len(parts)), g.like(shape, x.dtype))
    g.add("Concat", *parts, axis=axis)


@rule(1)
def split(g):
    x = g.pick()
    axis, count = g.axis(x), g.choice(2, 3)
    require(min(x.shape[axis]) > count + 1)
    g.add("Split", x, axis=axis, num_outputs=count, outputs=count)


@rule(2)
def pad(g):
    x = g.pick(F32, range(1, 6))
    mode = g.choice("constant", "constant", "constant", "edge", "reflect", "wrap")
    amounts = [g.choice(0, 0, 0, 1, 2, -1 if mode == "constant" else 1) for _ in range(2 * x.rank)]
    for size, *ends in zip(x.shape, amounts, amounts[x.rank :], strict=False):
        require(min(size) > max(ends) or mode == "constant")
        require(min(size) > -sum(min(end, 0) for end in ends) or min(ends) >= 0)
    g.add("Pad", x, g.integers(amounts), g.constant(g.choice(0, 0, 1.5), F32), mode=mode)


@rule(2)
def spread(g):
    x = g.pick(rank=range(1, 5))
    if g.chance(0.4):
        g.add("Tile", x, g.integers([g.choice(1, 1, 2, 3) for _ in x.shape]))
    elif g.chance(0.5):
        g.add("Expand", x, g.add("Shape", g.partner(x)))
    else:
        g.add("Expand", x, g.integers([2, *(3 if n == fixed(1) else 1 for n in x.shape)]))


@rule(1)
def positions(g):
    x = g.pick(F32)
    length = g.add("Gather", g.add("Shape", x), g.integers(g.axis(x)))
    counted = g.add("Range", g.integers(g.choice(0, 1)), length, g.integers(g.choice(1, 2)))
    g.add("Cast", counted, to=TensorProto.FLOAT)


# Indexing.


def _indices(g, shape, size):
    """Indices that every feed's axis has."""
    require(min(size))
    whole = g.add("Mod", g.like(shape, I64), g.integers(min(size)))
    return g.add("Sub", whole, g.integers(min(size))) if g.chance(0.3) else whole


@rule(3)
def gather(g):
    x = g.pick(rank=range(1, 5))
    axis = g.axis(x)
    if g.chance(0.6):
        shape = [g.size() for _ in range(g.choice(0, 1, 1, 2))]
        g.add("Gather", x, _indices(g, shape, x.shape[axis]), axis=axis)
    else:
        shape = x.shape
        shape[axis] = g.size()
        g.add("GatherElements", x, _indices(g, shape, x.shape[axis]), axis=axis)


@rule(1)
def scatter(g):
    x = g.pick(F32, range(1, 4))
    axis, shape = g.axis(x), x.shape
    shape[axis] = g.size()
    indices, reduction = _indices(g, shape, x.shape[axis]), g.choice("add", "max", "min")
    g.add("ScatterElements", x, indices, g.like(shape), axis=axis, reduction=reduction)


@rule(1)
def filtered(g):
    x = g.pick(F32, range(1, 4), exact=True)
    found = g.add("NonZero", g.add("Greater", x, g.constant(g.choice(0, 1), F32)))
    g.add("GatherND", x, g.add("Transpose", found))


@rule(2)
def ordering(g):
    x = _numeric(g, exact=True)
    axis = g.axis(x)
    _filled(x, range(x.rank))
    if g.chance(0.5):
        k = g.integers([g.random.randint(1, min(x.shape[axis]))])
        g.add("TopK", x, k, axis=axis, largest=g.choice(0, 1), outputs=2)
    else:
        flags = {"keepdims": g.choice(0, 1), "select_last_index": g.choice(0, 1)}
        g.add(g.choice("ArgMax", "ArgMin"), x, axis=axis, **flags)


# Reductions.


@rule(6)
def reduce(g):
    x = _numeric(g)
    require(x.dtype.kind == "f" or x.dtype.itemsize > 2)
    axes, kind = _some_axes(g, x), g.choice("Sum", "Sum", "Max", "Min", "Mean", "L1", "SumSquare")
    if kind in ("Max", "Min", "Mean"):
        _filled(x, axes)
    if not all(map(min, x.shape)):
        # On an empty input ONNX Runtime ignores negative axes.
        axes = [axis % x.rank for axis in axes]
    keep = g.choice(0, 1, 1)
    y = g.add(f"Reduce{kind}", x, g.integers(axes), keepdims=keep, exact=kind != "Mean")
    if keep and g.chance(0.5):
        g.add(g.choice("Sub", "Mul", "Max"), x, y)


@rule(1)
def running_sum(g):
    x = _numeric(g)
    g.add("CumSum", x, g.integers(g.axis(x)), exclusive=g.choice(0, 1), reverse=g.choice(0, 1))


@rule(4)
def normalize(g):
    x = g.pick(F32, range(1, 6))
    kind = g.choice("Softmax", "LogSoftmax", "Layer", "Batch", "Instance")
    if kind.endswith("max"):
        g.add(kind, x, axis=g.choice(-1, g.axis(x)), exact=False)
        return
    require(kind == "Layer" or x.rank > 2)
    axis = g.choice(-1, g.axis(x))
    shape = x.shape[axis:] if kind == "Layer" else x.shape[1:2]
    operands = [g.weight(shape) for _ in range(3 if kind == "Batch" else 2)]
    if kind == "Batch":
        operands.append(g.add("Abs", g.weight(shape)))
    attributes = {"axis": axis} if kind == "Layer" else {}
    g.add(f"{kind}Normalization", x, *operands, epsilon=0.1, exact=False, **attributes)


# Contractions and windows.


@rule(6)
def matmul(g):
    x = g.pick(g.dtype(), range(1, 5))
    batch = [g.choice(size, size, fixed(1)) for size in x.shape[:-2]] if g.chance(0.4) else []
    for _ in range(g.choice(1, 1, 1, 2, 3)):
        if x.rank > 1 and g.chance(0.2):
            y = g.add("MatMul", g.like([*batch, g.size(), x.shape[-2]], x.dtype), x)
        else:
            y = g.add("MatMul", x, g.like([*batch, x.shape[-1], g.size()], x.dtype))
        if g.chance(0.5):
            g.add("Add", y, g.weight(y.shape[-1:], x.dtype))


@rule(1)
def gemm(g):
    x, columns, flips = g.pick(F32, 2), g.size(), (g.choice(0, 1), g.choice(0, 1))
    shape = [x.shape[1 - flips[0]], columns]
    w = g.like(shape[::-1] if flips[1] else shape)
    factors = {"alpha": g.choice(1.0, 0.5), "beta": g.choice(1.0, -2.0)}
    _filled(x, [1 - flips[0]])
    g.add("Gemm", x, w, g.weight([columns]), transA=flips[0], transB=flips[1], **factors)


@rule(2)
def attention(g):
    q = g.pick(F32, (3, 4))
    *batch, queries, depth = q.shape
    keys, order = g.choice(queries, g.size()), [*range(q.rank - 2), q.rank - 1, q.rank - 2]
    scores = g.add("MatMul", q, g.add("Transpose", g.like([*batch, keys, depth]), perm=order))
    scores = g.add("Mul", scores, g.constant(0.125, F32))
    if g.chance(0.6):
        scores = g.add("Add", scores, g.partner(scores))
    weights = g.add("Softmax", scores, exact=False)
    g.add("MatMul", weights, g.like([*batch, keys, g.choice(depth, g.size())]))


def _window(g, x, dilated=True):
    """Attributes of a window that fits in every feed."""
    _filled(x, range(1, x.rank))
    kernel = [g.choice(1, 2, 3, 3, 5) for _ in x.shape[2:]]
    if g.chance(0.5):
        kernel = kernel[:1] * len(kernel)
    dilations = [g.choice(1, 1, 1, 2) if dilated else 1 for _ in kernel]
    pads = [g.choice(0, size // 2, size // 2, size - 1) for size in kernel * 2]
    for i, size in enumerate(x.shape[2:]):
        require(min(size) + pads[i] + pads[len(kernel) + i] > (kernel[i] - 1) * dilations[i])
    strides = [g.choice(1, 1, 1, 2, 2, 3) for _ in kernel]
    return {"kernel_shape": kernel, "dilations": dilations, "pads": pads, "strides": strides}


def _image(g):
    if g.chance(0.3):
        shape = [g.size(), fixed(g.length()), *(g.size() for _ in range(g.choice(1, 2, 2, 2, 3)))]
        return g.input(shape, F32)
    return g.pick(F32, (3, 4, 4, 4, 5))


@rule(10)
def convolution(g):
    x = _image(g)
    window, channels = _window(g, x), x.shape[1][0]
    require(is_fixed(x.shape[1]))
    groups = g.choice(1, 1, channels, g.choice(*(n for n in range(1, 5) if channels % n == 0)))
    filters = groups * (g.length() if groups < 5 else g.choice(1, 1, 2))
    transposed = g.chance(0.15)
    front = (channels, filters // groups) if transposed else (filters, channels // groups)
    w = g.weight([fixed(size) for size in (*front, *window["kernel_shape"])])
    bias = g.weight([fixed(filters)]) if g.chance(0.6) else None
    y = g.add("ConvTranspose" if transposed else "Conv", x, w, bias, group=groups, **window)
    if g.chance(0.3):
        vectors = [g.constant(g.numbers.integers(1, 8, filters) / 4, F32) for _ in range(4)]
        g.add("BatchNormalization", y, *vectors, exact=False)


@rule(4)
def pooling(g):
    x, kind = _image(g), g.choice("Max", "Max", "Average", "Average", "GlobalAverage", "GlobalMax")
    attributes = _window(g, x, dilated=False) | {"ceil_mode": g.choice(0, 0, 1)}
    if kind == "Average":
        attributes["count_include_pad"] = g.choice(0, 1)
    g.add(f"{kind}Pool", x, exact="Max" in kind, **({} if "Global" in kind else attributes))


@rule(1)
def resize(g):
    x, mode = g.pick(F32, 4), g.choice("nearest", "linear")
    _filled(x, (1, 2, 3))
    scales = g.constant([1, 1, g.choice(1, 2, 2, 4), g.choice(1, 2, 2, 4)], F32)
    transform = g.choice("asymmetric", "half_pixel")
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": transform,
        "nearest_mode": "floor",
    }
    g.add("Resize", x, None, scales, exact=mode == "nearest", **attributes)


# Control flow.


def _region(g, x, operator, operands, parameters=(), leading=()):
    node = helper.make_node(operator, operands, [g.name()])
    code = helper.np_dtype_to_tensor_dtype(x.dtype)
    result = helper.make_tensor_value_info(node.output[0], code, [None] * x.rank)
    return helper.make_graph([node], g.name(), parameters, [*leading, result])


@rule(1)
def branch(g):
    x = g.pick(F32, range(1, 5))
    y = g.like(x.shape)
    then = _region(g, x, "Mul", [x.name, y.name])
    otherwise = _region(g, x, "Sub", [y.name, x.name])
    if g.chance(0.5):
        otherwise.node[0].op_type = "Concat"
        otherwise.node[0].attribute.append(helper.make_attribute("axis", 0))
    condition = (
        g.input([], BOOL) if g.chance(0.5) else g.add("Less", g.add("Size", x), g.integers(9))
    )
    g.add("If", condition, then_branch=then, else_branch=otherwise, captures=(x, y))


@rule(1)
def loop(g):
    x = g.pick(F32, range(1, 4))
    y, (count, proceed, carried) = g.like(x.shape), (g.name() for _ in range(3))
    parameters = [
        helper.make_tensor_value_info(count, TensorProto.INT64, []),
        helper.make_tensor_value_info(proceed, TensorProto.BOOL, []),
        helper.make_tensor_value_info(carried, TensorProto.FLOAT, [None] * x.rank),
    ]
    body = _region(g, x, g.choice("Add", "Max"), [carried, y.name], parameters, parameters[1:2])
    body.node.append(helper.make_node("Neg", [carried], [g.name()]))
    body.output.append(
        helper.make_tensor_value_info(body.node[1].output[0], TensorProto.FLOAT, None)
    )
    trips = g.add("Add", g.add("Mod", g.weight([], I64), g.integers(3)), g.integers(1))
    g.add("Loop", trips, g.constant(True), x, body=body, captures=[y], outputs=2)
