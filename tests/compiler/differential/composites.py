"""Rules for the operators that the compiler builds from many primitives, and for sizes."""

import numpy as np
from onnx import TensorProto

from tests.compiler.differential.draft import F32, I32, I64, fixed, is_fixed, require

U8 = np.dtype(np.uint8)


def _size(g, depth=2):
    """A vector of one integer, computed from shapes as exporters compute them."""
    if not depth or g.chance(0.2):
        x = g.pick(rank=range(1, 7))
        return g.add("Gather", g.add("Shape", x), g.integers([g.axis(x)]))
    n, k = _size(g, depth - 1), g.choice(1, 2, 3, 4, 7)
    match g.choice("constant", "constant", "sizes", "choice", "floats"):
        case "constant":
            return g.add(g.choice("Add", "Sub", "Div", "Mod", "Min"), n, g.integers([k]))
        case "sizes":
            return g.add(g.choice("Add", "Sub", "Min", "Max"), n, _size(g, depth - 1))
        case "choice":
            test = g.add(g.choice("Less", "Equal"), n, g.integers([k]))
            return g.add("Where", test, g.integers([g.choice(-1, 0, 2)]), _size(g, depth - 1))
    real = g.add("Div", g.add("Cast", n, to=TensorProto.FLOAT), g.constant(k, F32))
    return g.add("Cast", g.add(g.choice("Ceil", "Floor", "Identity"), real), to=TensorProto.INT64)


def computed_sizes(g):
    x = g.pick(F32, range(1, 5))
    axis, kind = g.integers([g.axis(x)]), g.choice("Slice", "Slice", "Pad", "Range", "Roll")
    if kind == "Slice":
        g.add("Slice", x, _size(g), _size(g), axis, g.integers([g.choice(1, 1, 2)]))
    elif kind == "Pad":
        pads = g.add("Abs", g.add("Concat", _size(g), _size(g), axis=0))
        g.add("Pad", x, pads, None, axis)
    elif kind == "Range":
        ends = (g.add("Squeeze", _size(g)) for _ in range(2))
        g.add("Range", *ends, g.integers(g.choice(1, -1, 3)))
    else:
        cut = _size(g)
        halves = ((cut, g.integers([2**63 - 1])), (g.integers([0]), cut))
        parts = [g.add("Slice", x, *ends, axis) for ends in halves]
        g.add("Concat", *parts, axis=int(axis.arrays[0][0]))


def by_position(g):
    x = g.pick(F32, range(2, 5))
    kind = g.choice("Trilu", "OneHot", "Compress", "ScatterND", "Einsum", "Space")
    if kind == "Trilu":
        g.add(kind, x, g.weight([], I64), upper=g.choice(0, 1))
    elif kind == "OneHot":
        indices = g.pick(I64, range(3))
        g.add(kind, indices, g.integers(g.length()), g.constant([-1, 2], F32), axis=g.choice(0, -1))
    elif kind == "Compress":
        axis = g.axis(x)
        mask = g.add("Greater", g.like([x.shape[axis]], I32), g.constant(0, I32))
        g.add(kind, x, mask, axis=axis)
    elif kind == "ScatterND":
        require(min(x.shape[0]))
        count = g.size()
        rows = g.add("Mod", g.like([count, fixed(1)], I64), g.integers(min(x.shape[0])))
        g.add(kind, x, rows, g.like([count, *x.shape[1:]]), reduction="add")
    elif kind == "Einsum":
        require(all(map(min, x.shape)))
        letters = "abcd"[: x.rank]
        shared = g.random.sample(range(x.rank), g.random.randint(1, x.rank))
        y = g.like([*(x.shape[axis] for axis in shared), fixed(g.length())])
        result = "".join(g.random.sample(letters + "z", g.random.randint(1, x.rank)))
        g.add(kind, x, y, equation=f"{letters},{''.join(letters[i] for i in shared)}z->{result}")
    else:
        g.add(g.choice("DepthToSpace", "SpaceToDepth"), g.pick(F32, 4), blocksize=2)


def recurrent(g):
    x = g.pick(F32, 3)
    require(all(map(min, x.shape)) and is_fixed(x.shape[2]) and max(x.shape[0]) < 10)
    kind, gates = g.choice(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    direction, count = g.choice(("forward", 1), ("reverse", 1), ("bidirectional", 2))
    hidden = g.choice(1, 3, 8, 17)
    front = [fixed(count), fixed(gates * hidden)]
    # The noise does not model error that grows from step to step, so the state must decay.
    fading = g.add("Mul", g.weight([*front, fixed(hidden)]), g.constant(1 / 16, F32))
    weights = g.weight([*front, x.shape[2]]), fading
    state = g.like([fixed(count), x.shape[1], fixed(hidden)]) if g.chance(0.5) else None
    attributes = {"hidden_size": hidden, "direction": direction}
    g.add(kind, x, *weights, None, None, state, outputs=2, exact=False, **attributes)


def quantized(g):
    x = g.pick(F32, (2, 3, 4, 4), exact=True)
    require(all(map(min, x.shape[1:])))
    scale, zero = g.constant(g.choice(0.125, 0.5), F32), g.constant(g.choice(0, 3, 128), U8)
    q, columns = g.add("QuantizeLinear", x, scale, zero), fixed(g.length())
    if x.rank > 2 and is_fixed(x.shape[1]) and g.chance(0.7):
        side, count = g.choice(1, 3), x.rank - 2
        groups = g.choice(1, x.shape[1][0])
        front = [columns, x.shape[1]] if groups == 1 else [x.shape[1], fixed(1)]
        w = g.weight([*front, *[fixed(side)] * count], U8)
        window = {"pads": [side // 2] * 2 * count, "strides": [g.choice(1, 2)] * count}
        y = g.add("ConvInteger", q, w, zero, g.constant(3, U8), group=groups, **window)
    else:
        y = g.add("MatMulInteger", q, g.weight([x.shape[-1], columns], U8), zero, g.constant(3, U8))
    g.add("DequantizeLinear", y, g.constant(0.0625, F32))


def images(g):
    x = g.pick(F32, 4)
    require(all(map(min, x.shape)))
    kind = g.choice("Resize", "Resize", "GridSample", "LRN", "Same")
    if kind == "Resize":
        sizes = g.add(
            "Add", g.add("Abs", g.add("Concat", _size(g), _size(g), axis=0)), g.integers(2)
        )
        transform = g.choice("half_pixel", "align_corners", "asymmetric")
        method = {"mode": "linear", "coordinate_transformation_mode": transform}
        sizes = g.add("Concat", g.add("Shape", x, end=2), sizes, axis=0)
        g.add(kind, x, None, None, sizes, exact=False, **method)
    elif kind == "GridSample":
        grid = g.like([x.shape[0], g.size(), g.size(), fixed(2)], exact=True)
        g.add(kind, x, grid, padding_mode=g.choice("zeros", "border"), exact=False)
    elif kind == "LRN":
        g.add(kind, x, size=3, alpha=0.1, exact=False)
    else:
        require(is_fixed(x.shape[1]))
        w = g.weight([fixed(g.length()), x.shape[1], *(fixed(g.choice(2, 3, 4)) for _ in "hw")])
        padding = g.choice("SAME_UPPER", "SAME_LOWER")
        g.add("Conv", x, w, auto_pad=padding, strides=[g.choice(1, 2), 2])


WEIGHTS = {computed_sizes: 4, by_position: 4, recurrent: 2, quantized: 3, images: 4}
