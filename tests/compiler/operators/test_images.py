import numpy as np
import pytest

from tests.compiler.operators.nodes import OneNode, floats, stored, symbolic


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"strides": [2, 2], "pads": [1, 1, 1, 1], "output_padding": [1, 0]},
        {"strides": [4, 5], "group": 2},
        {"strides": [2, 1], "dilations": [3, 2], "pads": [5, 0, 0, 3]},
        {"strides": [2, 2], "pads": [6, 3, 1, 0], "group": 4},
        {"strides": [2, 3], "auto_pad": "SAME_UPPER"},
        {"strides": [2, 3], "auto_pad": "SAME_LOWER"},
        {"strides": [2, 2], "output_shape": [10, 13]},
    ],
    ids=str,
)
def test_conv_transpose_on_a_symbolic_image(attributes, target):
    weights, bias = stored(floats(4, 3, 3, 4)), stored(floats(3 * attributes.get("group", 1)))
    node = OneNode("ConvTranspose", symbolic(floats(2, 4, 5, 6)), weights, bias, **attributes)
    node.matches_runtime(target)


@pytest.mark.parametrize("rank", [1, 3])
def test_conv_transpose_of_other_ranks(rank, target):
    x, w = floats(1, 2, *[4] * rank), floats(2, 3, *[3] * rank)
    OneNode("ConvTranspose", x, w, strides=[2] * rank, opset=7).matches_runtime(target)


def test_col2im_sums_overlapping_blocks(target):
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
    node = OneNode(
        "Col2Im", floats(2, 12, 12), symbolic(np.array([6, 5])), stored([3, 2]), **window
    )
    node.matches_runtime(target)


@pytest.mark.parametrize("ratio", [0, 2])
@pytest.mark.parametrize("opset", [10, 16])
def test_roi_align_with_boxes_that_are_tiny_or_leave_the_image(ratio, opset, target):
    boxes = np.float32([[0, 0, 17, 9], [3, 4, 3.5, 4.25], [-9, -7, 40, 30], [5, 5, 5, 5]])
    operands = symbolic(floats(2, 3, 8, 11)), symbolic(boxes, 0), symbolic(np.array([1, 0, 1, 0]))
    shape = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5, "sampling_ratio": ratio}
    OneNode("RoiAlign", *operands, opset=opset, **shape).matches_runtime(target)


@pytest.mark.parametrize("ratio", [0, 2])
def test_roi_align_without_boxes(ratio, target):
    operands = floats(1, 3, 8, 8), symbolic(floats(0, 4), 0), symbolic(np.zeros(0, np.int64))
    node = OneNode("RoiAlign", *operands, sampling_ratio=ratio)
    node.gives(floats(0, 3, 1, 1), target=target)


def test_max_roi_pool(target):
    rois = np.float32([[1, 0, 0, 17, 9], [0, 3, 5, 3, 5], [1, -9, -7, 60, 30]])
    node = OneNode("MaxRoiPool", floats(2, 3, 8, 11), rois, pooled_shape=[2, 3], spatial_scale=0.5)
    node.matches_runtime(target)


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("count", [0, 60])
def test_suppression_of_any_number_of_boxes(centred, count, target):
    boxes, scores = floats(2, count, 4, low=1, high=9), floats(2, 3, count)
    limits = stored([2**63 - 1]), np.float32([0.3]), stored([-0.5], np.float32)
    operands = symbolic(boxes), symbolic(scores), *limits
    OneNode("NonMaxSuppression", *operands, center_point_box=centred).matches_runtime(target)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("corners", [0, 1])
def test_grid_sample_far_outside_the_image(mode, padding, corners):
    operands = symbolic(floats(2, 3, 4, 5)), symbolic(floats(2, 6, 7, 2, low=-4, high=4))
    node = OneNode("GridSample", *operands, mode=mode, padding_mode=padding, align_corners=corners)
    node.matches_runtime()


def test_grid_sample_of_a_scalar_is_refused():
    OneNode("GridSample", floats(), floats(1, 1, 1, 2)).is_refused("spatial axis")


def test_deform_conv_with_groups_and_a_mask(target):
    x, w, bias = floats(2, 4, 6, 5), floats(6, 2, 3, 2), floats(6)
    offsets, mask = floats(2, 24, 3, 4, low=-2, high=2), floats(2, 12, 3, 4)
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
    node = OneNode(
        "DeformConv",
        symbolic(x, 0, 2, 3),
        w,
        offsets,
        bias,
        mask,
        group=2,
        offset_group=2,
        **window,
    )
    node.matches_runtime(target)


@pytest.mark.parametrize(
    ("operator", "attributes", "meaning"),
    [
        ("ImageScaler", {"scale": 2.0, "bias": [1.0, 3.0]}, lambda x: 2 * x + [[[1]], [[3]]]),
        ("Affine", {"alpha": 2.0, "beta": 0.5}, lambda x: 2 * x + 0.5),
        ("Scale", {"scale": 3.0}, lambda x: 3 * x),
        ("ScaledTanh", {"alpha": 2.0, "beta": 0.5}, lambda x: 2 * np.tanh(x / 2)),
        ("ParametricSoftplus", {"alpha": 2.0, "beta": 3.0}, lambda x: 2 * np.logaddexp(0, 3 * x)),
        ("Crop", {"border": [1, 2, 3, 0]}, lambda x: x[:, :, 2:, 1:-3]),
        ("Crop", {"border": [1, 2, 0, 0], "scale": [2, 3]}, lambda x: x[:, :, 2:4, 1:4]),
        ("ConstantFill", {"value": 2.0, "extra_shape": [2]}, lambda x: np.full((*x.shape, 2), 2)),
    ],
)
def test_operators_that_the_standard_dropped(operator, attributes, meaning):
    x = floats(1, 2, 5, 6)
    OneNode(operator, symbolic(x), opset=1, **attributes).gives(meaning(x).astype(np.float32))


@pytest.mark.parametrize("attributes", [{}, {"across_channels": 1}, {"normalize_variance": 0}])
def test_the_experimental_mean_variance_normalization(attributes):
    OneNode(
        "MeanVarianceNormalization", floats(2, 3, 4, 5), opset=7, **attributes
    ).matches_runtime()


def test_the_nearest_element_is_found_before_it_is_reflected():
    grid = np.float32([[[[x, 0] for x in np.arange(-3, 3, 0.25)]]])
    modes = {"mode": "nearest", "padding_mode": "reflection"}
    OneNode("GridSample", floats(1, 1, 1, 4), grid, **modes).matches_runtime()


def test_a_centred_box_of_negative_size_suppresses_nothing():
    boxes, scores = np.float32([[[0, 0, -2, 2], [0, 0, 2, 2]]]), np.float32([[[2, 1]]])
    OneNode("NonMaxSuppression", boxes, scores, stored([5]), center_point_box=1).matches_runtime()
