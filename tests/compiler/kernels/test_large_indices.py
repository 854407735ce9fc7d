"""Index arithmetic whose terms, or whose tensors, pass 2**31."""

import numpy as np
import pytest

import compiler
from compiler import Category, Error
from compiler.ir.dims import Symbol
from tests.compiler.checks import assert_right, launches, noise
from tests.compiler.differential.sparse import run_sparsely
from tests.compiler.network import Network

WIDE = "typedef i64 ix"


def group_norm_of_joined_channels(shape, channels):
    net = Network()
    x = net.input("x", shape, width=8)
    joined = net.join(net.conv(x, channels // 2, 1), net.conv(x, channels // 2, 1))
    groups = net.Reshape(joined, [0, 32, -1])
    normal = net.InstanceNormalization(groups, net.weights(32, mean=1), net.weights(32))
    return net.model(net.conv(net.Reshape(normal, net.Shape(joined)).wide(channels), 8, 1))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [[1, 8, 40, 40], ["N", 8, "H", "W"]], ids=["known", "open"])
def test_an_index_is_right_when_its_terms_overflow(target, shape):
    model = group_norm_of_joined_channels(shape, 1280)
    assert_right(model, target, "fp32", {"x": noise(1, 8, 40, 40)})


def test_merged_remainders_are_divided_exactly():
    unit, lane = Symbol.below("unit", 655360), Symbol.below("lane", 8)
    channel, pixel = (unit * 8 + lane) % 2560, unit // 320 % 1024
    assert (channel * 1024 + pixel) // 81920 == channel // 80
    assert (channel * 1024 + pixel) // 1024 == channel


def test_a_transpose_keeps_32_bit_indices_although_its_terms_do_not_fit():
    net = Network()
    y = net.Transpose(net.input("x", [64, 63, 225, 225]), perm=[0, 2, 3, 1])
    (launch,) = launches(net.model(y))
    assert WIDE not in launch.kernel.source
    assert "(ux)" in launch.kernel.source
    assert launch.wide is None


def test_only_the_kernels_of_large_tensors_have_64_bit_indices():
    net = Network()
    large, small = net.input("large", [3, 2**30]), net.input("small", [3, 2**20])
    first, second = launches(net.model(net.Relu(large), net.Relu(small)))
    assert (WIDE in first.kernel.source, WIDE in second.kernel.source) == (True, False)


def test_open_sizes_get_a_kernel_of_each_width():
    net = Network()
    (launch,) = launches(net.model(net.Relu(net.input("x", ["N", "M"]))))
    assert WIDE not in launch.kernel.source
    assert WIDE in launch.wide.kernel.source


def test_a_view_of_more_than_2_to_the_31_elements_is_read_at_its_end(target):
    net = Network()
    rows = net.Expand(net.input("x", ["N", 7]), [2**30, 1, 1])
    start = net.input("start", [1], np.int64)
    tail = net.Slice(net.Reshape(rows, [-1, 1024]), start, net.Add(start, [3]), [0])
    program = compiler.compile(net.model(net.Relu(tail)), target)
    x = noise(5, 7)
    for first in (0, 35 * 2**20 - 3):
        (y,) = program.run({"x": x, "start": np.array([first])})
        places = (first * 1024 + np.arange(3 * 1024)) % 35
        np.testing.assert_array_equal(y.ravel(), np.maximum(x.ravel()[places], 0))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [2**21 + 5, "N"])
def test_a_tensor_of_more_than_2_to_the_31_elements_is_read_at_its_end(target, rows):
    net = Network()
    x = net.input("x", [rows, 1024], np.uint8)
    program = compiler.compile(net.model(net.Gather(x, net.input("at", [2], np.int64))), target)
    table = np.zeros((2**21 + 5, 1024), np.uint8)
    table[-2] = np.arange(1024) % 251
    (y,) = program.run({"x": table, "at": np.array([-2, 1])})
    np.testing.assert_array_equal(y, table[[-2, 1]])


def test_a_sort_of_2_to_the_31_elements_is_refused_on_a_gpu():
    net = Network()
    rows = net.Expand(net.input("x", [1, 4]), net.input("shape", [2], np.int64))
    program = compiler.compile(net.model(net.TopK(rows, [4], outputs=2)[1]), "sim:sm_90")
    with pytest.raises(Error, match="limit is 2147483647") as raised:
        program.run({"x": noise(1, 4), "shape": np.array([2**30, 4])})
    assert raised.value.category is Category.LIMIT


def test_a_grid_of_over_two_billion_threads_prefetches_its_weight():
    net, shape = Network(), (2**29, 7)
    model = net.model(net.input("x", shape) * net.weights(7))
    result = run_sparsely(model, "sim:gfx942", "fp32", compiler.Options(), {"x": shape}, np.float32)
    assert np.isfinite(result[-1]).all()
