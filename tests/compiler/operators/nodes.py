"""Models of one node, and how their results are compared."""

import zlib
from dataclasses import dataclass

import numpy as np
import onnx.reference
import pytest
from onnx import helper, numpy_helper

import compiler
from tests.compiler.references import open_session

MICROSOFT = {"domain": "com.microsoft", "opset": 1}
TARGETS = ["ref", pytest.param("cpu", marks=pytest.mark.slow)]


def floats(*shape, low=-1.0, high=1.0):
    """The same numbers whichever tests ran before."""
    numbers = np.random.default_rng(zlib.crc32(repr((shape, low, high)).encode()))
    return numbers.uniform(low, high, shape).astype(np.float32)


def integers(*shape, dtype=np.uint8):
    limits = np.iinfo(dtype)
    return floats(*shape, low=limits.min, high=limits.max).astype(dtype)


@dataclass(frozen=True)
class Stored:
    array: np.ndarray


def stored(contents, dtype=None):
    """An operand that is an initializer. Plain arrays are inputs."""
    return Stored(np.asarray(contents, dtype))


@dataclass(frozen=True)
class Symbolic:
    array: np.ndarray
    axes: tuple[int, ...]


def symbolic(array, *axes):
    """An input that leaves the sizes of some axes, by default all, to the run."""
    return Symbolic(array, axes or tuple(range(array.ndim)))


class OneNode:
    def __init__(self, operator, *operands, opset=21, domain="", outputs=1, **attributes):
        self.feed, inputs, initializers, names = {}, [], [], []
        for index, operand in enumerate(operands):
            name = "" if operand is None else f"x{index}"
            names.append(name)
            if isinstance(operand, Stored):
                initializers.append(numpy_helper.from_array(operand.array, name))
            elif operand is not None:
                given = operand if isinstance(operand, Symbolic) else Symbolic(operand, ())
                array = self.feed[name] = np.asarray(given.array)
                shape = [None if i in given.axes else n for i, n in enumerate(array.shape)]
                code = helper.np_dtype_to_tensor_dtype(array.dtype)
                inputs.append(helper.make_tensor_value_info(name, code, shape))
        results = [helper.make_empty_tensor_value_info(f"y{index}") for index in range(outputs)]
        node = helper.make_node(
            operator, names, [y.name for y in results], domain=domain, **attributes
        )
        opsets = {"": 21, domain: opset}
        self.model = helper.make_model(
            helper.make_graph([node], operator, inputs, results, initializers),
            ir_version=10,
            opset_imports=[helper.make_opsetid(*each) for each in opsets.items()],
        )

    def run(self, target="ref"):
        options = compiler.Options(verify=True)
        return compiler.compile(self.model, target, options=options).run(self.feed)

    def gives(self, *expected, target="ref", tolerance=1e-5):
        for result, wanted in zip(self.run(target), expected, strict=True):
            assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
            if wanted.dtype.kind in "fiu":
                scale = (
                    np.abs(np.nan_to_num(wanted)).max(initial=1) if wanted.dtype.kind == "f" else 1
                )
                np.testing.assert_allclose(result.astype(float), wanted, 0, tolerance * scale)
            else:
                np.testing.assert_array_equal(result, wanted)

    def expected(self):
        return open_session(self.model).run(None, self.feed)

    def matches_runtime(self, target="ref", tolerance=1e-5):
        self.gives(*self.expected(), target=target, tolerance=tolerance)

    def matches_standard(self, target="ref", tolerance=1e-5):
        """Against ONNX's own NumPy implementation, where ONNX Runtime has none or strays."""
        expected = onnx.reference.ReferenceEvaluator(self.model).run(None, self.feed)
        self.gives(*expected, target=target, tolerance=tolerance)

    def is_invalid(self, cause):
        with pytest.raises(compiler.Error, match=cause) as refusal:
            self.run()
        assert refusal.value.category == compiler.Category.INVALID_MODEL

    def is_refused(self, cause):
        with pytest.raises(compiler.Error, match=cause) as refusal:
            self.run()
        assert refusal.value.category != compiler.Category.INTERNAL
