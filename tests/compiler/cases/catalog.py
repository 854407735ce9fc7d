"""A case is a function `f(g, rng)` that fills the `Graph` and returns data sets and an oracle.

A data set is a tuple of arrays in the order of the inputs. The oracle is a NumPy function of
those, or None to use `onnx.reference`.
"""

import importlib
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from onnx import helper
from onnx.reference import ReferenceEvaluator

from tests.compiler.cases.graphs import Graph

_FAMILIES = (
    "control_flow",
    "corners",
    "detection",
    "dynamic_shapes",
    "integers",
    "old_models",
    "views",
)
_CASES = []


@dataclass(frozen=True)
class Case:
    function: Callable
    opset: int
    ir: int | None
    numpy_only: bool
    """Whether ONNX Runtime cannot load it."""

    @property
    def name(self):
        return self.function.__name__.replace("_", "-")

    @cached_property
    def _built(self):
        g = Graph()
        return g, *self.function(g, np.random.default_rng(zlib.crc32(self.name.encode())))

    @cached_property
    def model(self):
        return self._built[0].model(self.opset, self.ir)

    def data_sets(self):
        """Pairs of a feed and its expected outputs."""
        g, data_sets, oracle = self._built
        dtypes = [helper.tensor_dtype_to_np_dtype(y.type.tensor_type.elem_type) for y in g.outputs]
        for arrays in data_sets:
            feed = {x.name: np.asarray(array) for x, array in zip(g.inputs, arrays, strict=False)}
            results = (
                oracle(*feed.values()) if oracle else ReferenceEvaluator(self.model).run(None, feed)
            )
            yield (
                feed,
                [np.asarray(y).astype(dtype) for y, dtype in zip(results, dtypes, strict=True)],
            )


def case(opset=17, ir=None, numpy_only=False):
    def register(function):
        _CASES.append(Case(function, opset, ir, numpy_only))
        return function

    return register


def all_cases():
    for family in _FAMILIES:
        importlib.import_module(f"{__package__}.{family}")
    return sorted(_CASES, key=lambda each: each.name)
