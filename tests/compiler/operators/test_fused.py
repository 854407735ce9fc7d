import numpy as np
import pytest

from tests.compiler.operators.nodes import MICROSOFT, OneNode, floats, integers, stored, symbolic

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
    OneNode("SimplifiedLayerNormalization", X, ROW, outputs=2).matches_runtime()


@pytest.mark.parametrize(
    ("operator", "operands", "outputs"),
    [
        ("SkipLayerNormalization", (X, floats(3, 8), ROW, None, ROW), 4),
        ("SkipSimplifiedLayerNormalization", (X, floats(1, 3, 8), ROW, ROW), 4),
    ],
)
def test_skip_norms_give_their_statistics_and_their_sum(operator, operands, outputs):
    OneNode(operator, *operands, outputs=outputs, **MICROSOFT).matches_runtime()


IDS = symbolic(np.array([[4, 0, 2], [1, 1, 3]], np.int32))
MASK = np.array([[1, 1, 0], [1, 1, 1]], np.int32)


@pytest.mark.parametrize(
    ("segments", "mask", "positions"),
    [(None, None, None), (MASK, MASK, None), (None, MASK, np.array([[3, 1, 0]], np.int32))],
)
def test_embed_layer_normalization(segments, mask, positions, target):
    tables = stored(floats(5, 8)), stored(floats(4, 8)), None if segments is None else floats(2, 8)
    operands = IDS, segments, *tables, ROW, floats(8, high=2), mask, positions
    OneNode("EmbedLayerNormalization", *operands, outputs=3, **MICROSOFT).matches_runtime(target)


def test_quantised_embed_layer_normalization():
    parts = [stored(integers(*shape)) for shape in [(5, 8), (4, 8), (2, 8), (8,), (8,)]]
    scales = [stored(0.01 * n, np.float32) for n in range(1, 6)]
    zeros = [stored(120 + n, np.uint8) for n in range(5)]
    operands = IDS, MASK, *parts, MASK, *scales, *zeros
    OneNode("QEmbedLayerNormalization", *operands, outputs=2, **MICROSOFT).matches_runtime()


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_grid_sample_from_before_the_standard(mode):
    options = {"mode": mode, "padding_mode": "border"}
    OneNode("GridSample", IMAGE, floats(1, 3, 4, 2), **options, **MICROSOFT).matches_runtime()


# ONNX Runtime has no CPU kernels for the operators of diffusion models. It runs their parts.


@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize("skip_shape", [None, (2, 8), (2, 8, 1, 1), (2, 8, 3, 4)])
def test_group_norm_with_a_skip_and_silu(skip_shape, channels_last, target):
    def laid_out(x):
        return np.moveaxis(x, 1, 3) if channels_last and x.ndim == 4 else x

    x, gamma, beta, bias = floats(2, 8, 3, 4), floats(8), floats(8, high=2), floats(8, high=3)
    operands, total = [symbolic(laid_out(x), 0), stored(gamma), stored(beta)], x
    if skip_shape:
        skip = floats(*skip_shape, high=2)
        operands += [laid_out(skip), stored(bias)]
        total = x + skip.reshape((*skip_shape, 1, 1)[:4]) + bias[:, None, None]
    (y,) = OneNode("GroupNormalization", total, gamma, beta, num_groups=2).expected()
    expected = [laid_out(y / (1 + np.exp(-y))), laid_out(total)][: 1 + bool(skip_shape)]
    options = {"groups": 2, "activation": 1, "channels_last": channels_last}
    operator = "SkipGroupNorm" if skip_shape else "GroupNorm"
    node = OneNode(operator, *operands, outputs=len(expected), **options, **MICROSOFT)
    node.gives(*expected, target=target)


def test_a_convolution_with_channels_last(target):
    x, w = floats(1, 4, 6, 5), floats(8, 2, 3, 2)
    options = {"group": 2, "strides": [2, 1], "pads": [1, 0, 1, 1]}
    (y,) = OneNode("Conv", x, w, ROW, **options).expected()
    x, w, y = (np.moveaxis(each, 1, 3) for each in (x, w, y))
    OneNode("NhwcConv", x, stored(w), ROW, **options, **MICROSOFT).gives(y, target=target)


def test_biases_of_a_diffusion_block():
    x, skip = X.array + ROW.array, floats(2, 3, 8, high=2)
    (gate,) = OneNode("Gelu", x[..., 4:]).expected()
    OneNode("BiasSplitGelu", X, ROW, **MICROSOFT).gives(x[..., :4] * gate)
    OneNode("BiasAdd", X, ROW, skip, **MICROSOFT).gives(x + skip)


@pytest.mark.parametrize(
    ("operator", "operands", "attributes", "cause"),
    [
        ("GroupNorm", (floats(1, 2, 2, 8), ROW, ROW), {"groups": 3, "activation": 0}, "3 groups"),
        ("GroupNorm", (floats(1, 2, 2, 8), ROW, ROW), {"groups": 2, "activation": 2}, "SiLU"),
        (
            "SkipLayerNormalization",
            (floats(2, 7), floats(2, 7), ROW),
            {},
            "gamma has the wrong size",
        ),
        ("BiasGelu", (X,), {}, "at least 2"),
        ("QuickGelu", (IDS,), {}, "cannot be a tensor.int32"),
        ("QLinearAdd", (X,) * 8, {}, "'A' of QLinearAdd"),
    ],
)
def test_a_malformed_node_is_invalid(operator, operands, attributes, cause):
    OneNode(operator, *operands, **attributes, **MICROSOFT).is_invalid(cause)


def test_quantised_images_with_channels_last():
    x, scale = integers(1, 6, 5, 4), stored(0.02, np.float32)
    zero, w = stored(128, np.uint8), stored(integers(8, 4, 3, 3))
    operands = x, scale, zero, w, scale, zero, stored(0.3, np.float32), zero
    OneNode("QLinearConv", *operands, channels_last=1, pads=[1] * 4, **MICROSOFT).matches_runtime()
    OneNode("NhwcMaxPool", x, kernel_shape=[2, 2], strides=[2, 1], **MICROSOFT).matches_runtime()


def test_trilu_from_before_the_standard():
    OneNode("Trilu", X, np.int64(1), upper=0, **MICROSOFT).matches_runtime()
