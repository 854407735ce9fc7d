import ml_dtypes
import numpy as np
import pytest

from tests.compiler.operators.nodes import OneNode, floats, integers, stored, symbolic

MICROSOFT = {"domain": "com.microsoft", "opset": 1}


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_a_product_with_packed_weights(bits, has_zero_points, target):
    weights, scales = stored(integers(5, 3, 2 * bits)), stored(floats(5, 3))
    zeros = stored(integers(5, -(-3 * bits // 8))) if has_zero_points else None
    operands = symbolic(floats(2, 3, 40), 0, 1), weights, scales, zeros, None, stored(floats(5))
    sizes = {"K": 40, "N": 5, "bits": bits, "block_size": 16}
    OneNode("MatMulNBits", *operands, **sizes, **MICROSOFT).matches_runtime(target)


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize(
    ("dtype", "width"), [(np.uint8, 16), (ml_dtypes.uint4, 32), (ml_dtypes.int4, 32)]
)
def test_rows_of_a_packed_table(dtype, width, has_zero_points, target):
    table, scales = stored(integers(6, width).astype(dtype)), stored(floats(6, 2))
    zeros = [stored(integers(6, width // 16).astype(dtype))] * has_zero_points
    operands = table, symbolic(np.array([[5, 0, -2]])), scales, *zeros
    OneNode("GatherBlockQuantized", *operands, block_size=16, **MICROSOFT).matches_runtime(target)
