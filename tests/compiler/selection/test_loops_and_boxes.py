"""What detectors do after suppression: pool over boxes, scatter rows, and loop over the boxes."""

import numpy as np
import pytest

import compiler
from tests.compiler.network import Network
from tests.compiler.references import open_session


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def compare(model, target, *feeds):
    program = compiler.compile(model, target, options=compiler.Options(verify=True))
    reference = open_session(model)
    for feed in feeds:
        for result, wanted in zip(program.run(feed), reference.run(None, feed), strict=True):
            np.testing.assert_allclose(result, wanted, atol=2e-5, strict=True)
    return program


def roi_align(**attributes):
    net = Network()
    operands = net.input("x", ["N", 8, "H", "W"]), net.input("boxes", ["R", 4])
    images = net.input("images", ["R"], np.int64)
    return net.model(net.RoiAlign(*operands, images, output_height=2, output_width=3, **attributes))


@pytest.mark.parametrize(("mode", "ratio"), [("avg", 2), ("avg", 0), ("max", 0)])
def test_roi_align_of_boxes_inside_across_and_outside_the_image(target, mode, ratio):
    boxes = np.float32(
        [[1, 2, 9, 6], [3, 3, 3, 3], [-90.3, -70.1, 120, 55], [-50, -50, -20, -20], [20, 1, 70, 5]]
    )
    feed = {"x": noise(2, 8, 7, 11), "boxes": boxes, "images": np.int64([0, 1, 1, 0, 1])}
    model = roi_align(mode=mode, sampling_ratio=ratio)
    for each in (target, "ref"):
        compare(model, each, feed)


def test_roi_align_ends_promptly_on_absurd_boxes_and_refuses_a_missing_image(target):
    program = compiler.compile(roi_align(), target)
    boxes = np.float32([[-1e9, -1e9, 1e9, 1e9], [0, 0, np.inf, np.nan]])
    feed = {"x": noise(1, 8, 4, 4), "boxes": boxes, "images": np.int64([0, 0])}
    np.testing.assert_allclose(program.run(feed)[0], 0, atol=1e-9)
    with pytest.raises(compiler.Error, match="out of range"):
        program.run(feed | {"images": np.int64([0, 1])})


@pytest.mark.parametrize(("reduction", "rows"), [("none", [4, 0, -2]), ("add", [1, 1, 3])])
def test_expanded_indices_scatter_whole_rows(target, reduction, rows):
    net = Network()
    x, updates = net.input("x", [2, "N", 8]), net.input("updates", [2, "M", 8])
    indices = net.Unsqueeze(net.input("rows", ["M"], np.int64), [1])
    indices = net.Expand(indices, net.Shape(updates))
    model = net.model(net.ScatterElements(x, indices, updates, axis=1, reduction=reduction))
    feed = {"x": noise(2, 5, 8), "updates": noise(2, 3, 8), "rows": np.int64(rows)}
    compare(model, target, feed)


def cropping_loop(stops_early):
    """Appends the sum of a crop for each box, as Mask R-CNN pastes its masks."""
    net = Network()
    x, boxes = net.input("x", ["H", "W"]), net.input("boxes", ["R", 2], np.int64)

    def body():
        number, going = net.input("number", [], np.int64), net.input("going", [], bool)
        so_far, box = net.input("so_far", [None, None]), net.Gather(boxes, number)
        start = net.Max(net.cut(box, 0, 1), [0])
        crop = net.Slice(x, start, start + net.cut(box, 1, 2), [1])
        grown = net.join(so_far, net.ReduceSum(crop, [1]))
        return net.Less(number, 1) if stops_early else going, grown

    initial = net.cut(x, 0, 2)
    return net.model(net.Loop(net.size(boxes, 0), True, initial, body=net.subgraph(body)))


@pytest.mark.parametrize("stops_early", [False, True])
def test_a_loop_over_boxes_waits_once_and_never_copies_what_it_has_appended(target, stops_early):
    boxes = np.int64([[0, 3], [-2, 4], [5, 9], [2, 0], [1, 1]])
    feeds = [{"x": noise(3, 8), "boxes": boxes[:count]} for count in (0, 1, 5)]
    program = compare(cropping_loop(stops_early), target, *feeds)
    program.run(program.to_device(feeds[-1]))
    assert program.host_reads <= 1
    origins = [origin for each in program.profile(feeds[-1]) for origin in each.origins]
    assert not any(origin.startswith("Concat") for origin in origins)


def test_a_while_loop_over_a_counter_does_not_wait_in_each_iteration(target):
    net = Network()
    x, start, end = net.input("x", ["N", 4]), *(net.input(n, [], np.int32) for n in ("from", "to"))

    def body():
        net.input("number", [], np.int64), net.input("going", [], bool)
        at, total = net.input("at", [], np.int32), net.input("total", [4])
        following = at + np.int32(2)
        return net.Less(following, end), following, total + net.Gather(x, at), at

    results = net.Loop(
        None, net.Less(start, end), start, noise(4), body=net.subgraph(body), outputs=3
    )
    feeds = [
        {"x": noise(20, 4), "from": np.array(first, "i4"), "to": np.array(last, "i4")}
        for first, last in ((5, 5), (-3, 0), (1, 20))
    ]
    program = compare(net.model(*results), target, *feeds)
    program.run(feeds[-1])
    assert program.host_reads <= 1


def test_an_lstm_never_waits_for_the_device(target):
    net = Network()
    y = net.LSTM(net.input("x", ["T", "N", 4]), noise(1, 32, 4), noise(1, 32, 8), hidden_size=8)
    assert compare(net.model(y), target, {"x": noise(9, 2, 4)}).host_reads == 0
