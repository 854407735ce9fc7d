import pytest

from tests.compiler.operators.nodes import OneNode, floats, stored, symbolic

MICROSOFT = {"domain": "com.microsoft", "opset": 1}
X, ROW = symbolic(floats(2, 3, 8)), stored(floats(8))
IMAGE, FILTERS = symbolic(floats(1, 2, 5, 5)), stored(floats(8, 2, 3, 3))


@pytest.mark.parametrize(
    ("operator", "operands", "attributes"),
    [
        ("FusedMatMul", (X, floats(2, 5, 8)), {"transB": 1, "alpha": 0.5}),
        ("FusedMatMul", (X, floats(3, 2, 4)), {"transA": 1, "transBatchA": 1}),
        ("FusedConv", (IMAGE, FILTERS, ROW), {"activation": "Relu"}),
        ("FusedConv", (IMAGE, FILTERS, ROW, floats(1, 8, 3, 3)), {"activation": "Tanh"}),
        ("FusedConv", (IMAGE, FILTERS), {"activation": "Clip", "activation_params": [0.0, 0.5]}),
        ("FusedGemm", (floats(2, 3), floats(8, 3), ROW), {"activation": "Tanh", "transB": 1}),
        ("FusedGemm", (floats(2, 3), floats(3, 8)), {"activation": "Elu", "activation_alpha": 2.0}),
        ("Gelu", (X,), {}),
        ("BiasGelu", (X, ROW), {}),
        ("FastGelu", (X, ROW), {}),
        ("QuickGelu", (X,), {}),
        ("SkipLayerNormalization", (X, floats(2, 3, 8, high=2), ROW, floats(8, high=3), ROW), {}),
        ("SkipSimplifiedLayerNormalization", (X, X, ROW, floats(8, high=3)), {}),
    ],
)
def test_a_fused_operator_is_its_parts(operator, operands, attributes, target):
    OneNode(operator, *operands, **attributes, **MICROSOFT).matches_runtime(target)


def test_simplified_layer_normalization_is_in_the_standard_domain():
    OneNode("SimplifiedLayerNormalization", X, ROW).matches_runtime()
