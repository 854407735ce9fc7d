import numpy as np
import pytest

import compiler
from tests.compiler.operators.nodes import OneNode, floats, integers, stored, symbolic

F32 = np.float32
IMAGE = floats(2, 3, 5, 7)
TRANSFORMS = [
    "half_pixel",
    "pytorch_half_pixel",
    "half_pixel_symmetric",
    "align_corners",
    "asymmetric",
]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
@pytest.mark.parametrize("scales", [(2, 3), (0.5, 1.25)])
def test_nearest_takes_the_neighbour_that_the_mode_names(transform, rounding, scales):
    modes = {"coordinate_transformation_mode": transform, "nearest_mode": rounding}
    OneNode(
        "Resize", symbolic(IMAGE), None, stored([1, 1, *scales], F32), **modes
    ).matches_standard()


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_interpolation_to_sizes_given_at_run_time(transform, mode, target):
    modes = {"coordinate_transformation_mode": transform, "mode": mode, "axes": [2, 3]}
    OneNode("Resize", symbolic(IMAGE), None, None, np.array([9, 1]), **modes).matches_standard(
        target
    )


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_antialiasing_keeps_the_aspect_of_a_symbolic_image(policy, target):
    modes = {"mode": "linear", "antialias": 1, "axes": [0, 1], "keep_aspect_ratio_policy": policy}
    image = symbolic(floats(31, 17, 3), 0, 1)
    OneNode("Resize", image, None, None, stored([6, 6]), **modes).matches_standard(target)


@pytest.mark.parametrize("scale", [0.7, 1 / 3, 0.1, 1.1, 0.709**3])
@pytest.mark.parametrize("size", [10, 30, 90])
def test_a_symbolic_axis_scales_to_the_same_size_as_a_known_one(scale, size):
    for x in (floats(1, size), symbolic(floats(1, size))):
        (y,) = OneNode("Resize", x, None, stored([1, scale], F32)).run()
        assert y.shape == (1, int(F32(size) * F32(scale)))


def test_a_whole_factor_needs_no_index_and_no_read():
    model = OneNode("Resize", symbolic(IMAGE), None, stored([1, 1, 2, 2], F32)).model
    text = compiler.read(model).text
    assert "Broadcast" in text
    assert "Take" not in text
    assert "Read" not in text


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_versions(mode, target):
    scales = [1.0, 1.0, 2.0, 1.5]
    OneNode("Upsample", IMAGE, opset=7, mode=mode, scales=scales).matches_runtime(target)
    OneNode("Upsample", IMAGE, F32(scales), opset=9, mode=mode).matches_runtime(target)
    OneNode("Resize", IMAGE, stored([1, 1, 0.6, 2.5], F32), opset=10, mode=mode).matches_runtime(
        target
    )


def test_the_first_upsample_has_a_scale_for_height_and_width():
    node = OneNode("Upsample", IMAGE, opset=1, height_scale=2.0, width_scale=3.0)
    node.gives(IMAGE.repeat(2, 2).repeat(3, 3))


def test_integers_are_interpolated_in_floats_and_saturate():
    node = OneNode("Resize", integers(1, 1, 6, 5), None, stored([1, 1, 2, 2], F32), mode="cubic")
    node.matches_standard()


def test_every_pixel_of_a_large_image_rounds_as_the_standard_does(target):
    modes = {"mode": "linear", "antialias": 1, "axes": [0, 1]}
    image = symbolic(integers(301, 419, 3), 0, 1)
    OneNode("Resize", image, None, None, stored([257, 353]), **modes).matches_standard(target)


def test_an_empty_batch_stays_empty(target):
    node = OneNode("Resize", symbolic(IMAGE[:0]), None, stored([1, 1, 2, 2], F32), mode="linear")
    node.gives(np.zeros((0, 3, 10, 14), F32), target=target)


@pytest.mark.parametrize(
    ("operands", "cause"),
    [
        ((), "needs scales or sizes"),
        ((None, stored([1, 2], F32)), "one scale for each axis"),
        ((None, stored([1, 1, -2, np.nan], F32)), "must be positive"),
    ],
)
def test_bad_operands_are_named(operands, cause):
    OneNode("Resize", IMAGE, *operands).is_refused(cause)


@pytest.mark.parametrize(
    ("rounding", "size", "length"), [("round_prefer_floor", 14, 19), ("round_prefer_ceil", 20, 6)]
)
def test_a_tie_that_rounding_has_moved_is_still_a_tie(rounding, size, length, target):
    node = OneNode(
        "Resize", symbolic(floats(size)), None, None, stored([length]), nearest_mode=rounding
    )
    node.matches_standard(target)
