import numpy as np
import onnx.parser
import pytest

from farm.verdicts.saturation import may_saturate, with_unsigned_weights
from tests.compiler.references import open_session

DEPTH = 8
WEIGHTS = f"int8[{DEPTH}, 2] w = {{{', '.join(['127, -128'] * DEPTH)}}}"
PRODUCT = "y = MatMulInteger(x, w)"
BRANCH = f"branch () => (int32[1, 2] inner) {{ {PRODUCT.replace('y', 'inner')} }}"


def model_of(body, data="uint8", constants=""):
    return onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 13]>
        graph ({data}[1, {DEPTH}] x) => (int32[1, 2] y) <{WEIGHTS}{constants}> {{ {body} }}"""
    )


@pytest.mark.parametrize(
    ("body", "constants", "zero"),
    [
        (PRODUCT, "", 0),
        ('y = MatMulInteger(x, w, "", zero)', ", int8 zero = {-3}", -3),
        (f"y = If<then_branch = {BRANCH}, else_branch = {BRANCH}>(c)", ", bool c = {1}", 0),
    ],
    ids=["no zero point", "zero point", "in a branch"],
)
def test_the_largest_products_are_exact(body, constants, zero):
    model = model_of(body, constants=constants)
    rewritten = with_unsigned_weights(model)
    assert may_saturate(model)
    assert not may_saturate(rewritten)
    (y,) = open_session(rewritten).run(None, {"x": np.full((1, DEPTH), 255, np.uint8)})
    assert y.tolist() == [[255 * DEPTH * (127 - zero), 255 * DEPTH * (-128 - zero)]]


def test_two_signed_operands_are_left_alone():
    model = model_of(PRODUCT, data="int8")
    assert not may_saturate(model)
    assert with_unsigned_weights(model) == model
