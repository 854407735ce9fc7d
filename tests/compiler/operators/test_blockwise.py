import ml_dtypes
import numpy as np
import pytest

from tests.compiler.operators.nodes import MICROSOFT, OneNode, floats, integers, stored, symbolic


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


@pytest.mark.parametrize("groups", [np.arange(48) * 7 % 48 // 16, np.arange(48) ** 2 % 3])
def test_rows_are_assigned_to_blocks_in_any_order(groups, target):
    """GPTQ's activation order gives blocks of equal size. The operator allows any."""
    weights, scales, zeros = (
        stored(integers(5, 3, 8)),
        stored(floats(5, 3)),
        stored(floats(5, 3, high=15)),
    )
    operands = symbolic(floats(3, 48), 0), weights, scales, zeros, stored(groups, np.int32)
    OneNode("MatMulNBits", *operands, K=48, N=5, block_size=16, **MICROSOFT).matches_runtime(target)


def test_packed_zero_points_follow_their_blocks():
    """ONNX Runtime's CPU kernel ignores them beside g_idx, unless the farm unpacks them for it."""

    def node(zeros):
        operands = floats(3, 48), stored(integers(5, 3, 8)), stored(floats(5, 3)), stored(zeros)
        groups = stored(np.arange(48) % 3, np.int32)
        return OneNode("MatMulNBits", *operands, groups, K=48, N=5, block_size=16, **MICROSOFT)

    packed = integers(5, 2)
    unpacked = np.stack([packed[:, 0] & 15, packed[:, 0] >> 4, packed[:, 1] & 15], 1)
    node(packed).gives(*node(unpacked.astype(np.float32)).expected())
    node(packed).matches_runtime()


@pytest.mark.parametrize("quant_type", [0, 1])
@pytest.mark.parametrize("k", [32, 21])
def test_a_product_with_bitsandbytes_weights(k, quant_type, target):
    weights, scales = stored(integers(-(-5 * k // 2))), stored(floats(-(-5 * k // 16)))
    options = {"K": k, "N": 5, "block_size": 16, "quant_type": quant_type}
    node = OneNode("MatMulBnb4", symbolic(floats(3, k), 0), weights, scales, **options, **MICROSOFT)
    node.matches_runtime(target)
