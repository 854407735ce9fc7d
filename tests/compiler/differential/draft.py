"""A random model that grows a node at a time, with ONNX Runtime computing each node as it comes.

The model runs on several feeds, whose symbolic dimensions differ. So a size here is a tuple with
an entry for each feed, and a tensor holds an array for each. Knowing the arrays is what keeps the
model valid and fair: a node is dropped if ONNX Runtime refuses it, if its result is too large or
not finite, or if it magnifies rounding errors.
"""

import math
import random
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

from tests.compiler.references import REFUSALS, open_session

FEEDS = 3
OPSET = 21
NOISE = 1e-5
"""The error, relative to a tensor's largest element, added at each inexact node."""

F32, I32, I64, BOOL = map(np.dtype, (np.float32, np.int32, np.int64, np.bool_))

RARE_TYPES = tuple(map(np.dtype, (np.float16, np.float64, np.int8, np.uint8, np.int16)))

_MOST_ELEMENTS = 40_000
_SMALL = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8)
_AROUND_TILES = (15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 96, 127, 130, 257, 1030, 9001)


class Rejected(Exception):
    """The node does not suit the tensors that were drawn. The draft is still valid."""


def require(condition):
    if not condition:
        raise Rejected


def fixed(size):
    return (size,) * FEEDS


def is_fixed(size):
    return len(set(size)) == 1


@dataclass(eq=False)
class Tensor:
    name: str
    arrays: list
    perturbed: list
    """The arrays computed with noise. Their distance from `arrays` bounds the rounding error."""
    exact: bool
    """Whether every order of evaluation gives the same bits, even in fp16. Only such tensors may
    be compared, rounded or sorted."""

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def shape(self):
        return list(zip(*(array.shape for array in self.arrays), strict=True))

    def scale(self, feed):
        return float(np.abs(self.arrays[feed]).max(initial=1))

    def drift(self, feed):
        return float(np.abs(self.perturbed[feed] - self.arrays[feed]).max(initial=0))


class Draft:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.nodes, self.inputs, self.constants, self.pool = [], [], [], []
        self._symbols = [self._symbol() for _ in range(self.random.choice((0, 1, 2, 3)))]
        self._names = 0

    # Random choices.

    def choice(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def length(self):
        return self.random.choice(_AROUND_TILES if self.chance(0.2) else _SMALL)

    def _symbol(self):
        return self.length() + 1, self.choice(1, self.length()), self.choice(0, 0, 1, self.length())

    def size(self):
        if self._symbols and self.chance(0.4):
            return self.random.choice(self._symbols)
        return fixed(0 if self.chance(0.01) else self.length())

    def dtype(self):
        return self.choice(F32, F32, F32, F32, F32, F32, I32, I64, self.random.choice(RARE_TYPES))

    def axis(self, x):
        require(x.rank)
        return self.random.randrange(-x.rank, x.rank)

    def pick(self, dtype=None, rank=range(7), exact=False):
        """An existing tensor, most often a recent one so that chains form, or else a new input."""
        ranks = [rank] if isinstance(rank, int) else list(rank)
        fitting = [
            x
            for x in self.pool
            if x.rank in ranks and (dtype is None or x.dtype == dtype) and (x.exact or not exact)
        ]
        if fitting and not self.chance(0.03):
            return fitting[-1] if self.chance(0.65) else self.random.choice(fitting)
        shape = [self.size() for _ in range(self.random.choice([r for r in ranks if r < 6]))]
        return self.input(shape, dtype or self.dtype())

    def like(self, shape, dtype=F32, exact=False):
        """Any tensor of that type: an existing one, a constant or an input."""
        fitting = [x for x in self.pool if (x.shape, x.dtype) == (shape, dtype)]
        fitting = [x for x in fitting if x.exact or not exact]
        return (
            self.random.choice(fitting)
            if fitting and self.chance(0.6)
            else self.weight(shape, dtype)
        )

    def weight(self, shape, dtype=F32):
        if all(map(is_fixed, shape)) and self.chance(0.8):
            return self.constant(self._contents([size[0] for size in shape], dtype))
        return self.input(shape, dtype)

    def partner(self, x, dtype=None, exact=False):
        """A tensor that broadcasts with `x`, at times through a size that is 1 in one feed only."""
        shape = x.shape[self.choice(0, 0, self.random.randint(0, x.rank)) :]
        if self.chance(0.5):
            shape = [self._broadcastable(size) for size in shape]
        return self.like(shape, dtype or x.dtype, exact)

    def _broadcastable(self, size):
        if size == fixed(1) and self.chance(0.3):
            return self.size()
        return self.choice(size, size, fixed(1), fixed(1), (size[0], 1, size[2]))

    def _contents(self, shape, dtype):
        require(math.prod(shape) <= _MOST_ELEMENTS)
        whole = self.numbers.integers(0 if dtype.kind == "u" else -6, 7, shape)
        return np.asarray({"b": whole > 0, "f": whole / 4}.get(dtype.kind, whole), dtype)

    # Growing the model.

    def name(self):
        self._names += 1
        return f"t{self._names}"

    def input(self, shape, dtype):
        arrays = [self._contents([size[feed] for size in shape], dtype) for feed in range(FEEDS)]
        self.inputs.append(Tensor(self.name(), arrays, arrays, True))
        self.pool.insert(0, self.inputs[-1])
        return self.inputs[-1]

    def constant(self, contents, dtype=None):
        arrays = [np.asarray(contents, dtype)] * FEEDS
        self.constants.append(Tensor(self.name(), arrays, arrays, _has_few_bits(arrays[0])))
        return self.constants[-1]

    def integers(self, values):
        return self.constant(values, I64)

    def add(self, operator, *inputs, exact=True, outputs=1, captures=(), **attributes):
        """The node's result, or a list of several. `exact` says that the operator adds no error of
        its own while its numbers are short."""
        names = [self.name() for _ in range(outputs)]
        node = helper.make_node(
            operator, [x.name if x else "" for x in inputs], names, **attributes
        )
        operands = list({x.name: x for x in (*inputs, *captures) if x}.values())
        arrays, perturbed = _evaluate(node, operands)
        exact = exact and all(x.exact for x in operands)
        results = [
            self._result(*each, exact) for each in zip(names, arrays, perturbed, strict=True)
        ]
        self.nodes.append(node)
        self.pool += results
        return results[0] if outputs == 1 else results

    def _result(self, name, arrays, perturbed, exact):
        for array, noisy in zip(arrays, perturbed, strict=True):
            require(array.size <= _MOST_ELEMENTS and array.shape == noisy.shape)
            require(array.ndim == arrays[0].ndim <= 6)
            require((np.abs(array.astype(np.float64)) < 1000).all())
        exact = arrays[0].dtype.kind != "f" or (exact and all(map(_has_few_bits, arrays)))
        x = Tensor(name, arrays, perturbed, exact)
        require(x.exact or x.dtype == F32)
        if not x.exact:
            for feed, noisy in enumerate(perturbed):
                noise = self.numbers.choice([-NOISE, NOISE], noisy.shape) * x.scale(feed)
                x.perturbed[feed] = np.asarray(noisy + noise, F32)
                require(x.drift(feed) <= 50 * NOISE * x.scale(feed))
        return x

    def choose_outputs(self):
        """What nothing uses, and a few others."""
        used = {name for node in self.nodes for name in names_used(node)}
        computed = [x for x in self.pool if x not in self.inputs]
        return [x for x in computed if x.name not in used or self.chance(0.1)]

    def finish(self, outputs):
        """The model, its inputs and its outputs."""
        used = {name for node in self.nodes for name in names_used(node)}
        inputs = [x for x in self.inputs if x.name in used]
        # Some models leave every size open, even those that are the same in all feeds.
        is_given = is_fixed if self.chance(0.85) else lambda size: False
        graph = helper.make_graph(
            self.nodes,
            "random",
            [declared(x, [n[0] if is_given(n) else str(n) for n in x.shape]) for x in inputs],
            [declared(x, [None] * x.rank) for x in outputs],
            [
                numpy_helper.from_array(x.arrays[0], x.name)
                for x in self.constants
                if x.name in used
            ],
        )
        return _model(graph), inputs, outputs


def declared(x, shape):
    return helper.make_tensor_value_info(x.name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)


def _has_few_bits(array):
    return array.dtype.kind != "f" or bool(((array * 16 % 1 == 0) & (np.abs(array) < 64)).all())


def names_used(node):
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from names_used(inner)


def _model(graph):
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", OPSET)])


def _evaluate(node, operands):
    """For each output its arrays, and then the same from the perturbed operands."""
    inputs = [declared(x, [None] * x.rank) for x in operands]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
    try:
        session = open_session(_model(helper.make_graph([node], "one", inputs, outputs)))
        runs = [
            session.run(None, {x.name: (x.arrays + x.perturbed)[run] for x in operands})
            for run in range(2 * FEEDS)
        ]
    except REFUSALS:
        raise Rejected from None
    return [
        [list(each) for each in zip(*half, strict=True)] for half in (runs[:FEEDS], runs[FEEDS:])
    ]
