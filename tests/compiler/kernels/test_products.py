import numpy as np
import pytest

import compiler
from tests.compiler import blocks
from tests.compiler.checks import assert_right, noise
from tests.compiler.network import Network
from tests.marks import quick_then_slow

PRECISIONS = pytest.mark.parametrize("precision", ["fp32", "fp16"])


@PRECISIONS
def test_convolutions_of_every_kind_at_any_size(target, precision):
    net = Network()
    x = net.unit(net.image(), 24, 7, 2)
    grouped = net.conv(x, 12, 3, groups=6, dilation=2)
    depthwise = net.conv(x, 48, (3, 1), groups=24)
    odd = net.conv(net.join(grouped, depthwise), 5, 3, (2, 1), pad=False)
    feeds = [{"image": noise(*shape)} for shape in [(1, 3, 9, 11), (2, 3, 14, 6)]]
    assert_right(net.model(odd), target, precision, *feeds)


@PRECISIONS
def test_a_product_of_two_inputs_with_every_size_open(target, precision):
    net = Network()
    a, b = net.input("a", [2, "m", "k"]), net.input("b", [2, "n", "j"])
    model = net.model(net.Transpose(net.Tanh(net.MatMul(a, net.Transpose(b, perm=[0, 2, 1])))))
    sizes = [(1, 1, 1), (33, 70, 300), (0, 4, 4)]
    feeds = [{"a": noise(2, m, k) / 8, "b": noise(2, n, k, seed=1)} for m, n, k in sizes]
    assert_right(model, target, precision, *feeds)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float64])
def test_products_of_other_types_are_exact(target, dtype):
    net = Network()
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3000, 3000, shape).astype(dtype) for shape in [(19, 37), (37, 21)])
    model = net.model(net.MatMul(net.input("a", a.shape, dtype), b))
    np.testing.assert_array_equal(compiler.compile(model, target).run({"a": a})[0], a @ b)


@pytest.mark.parametrize(
    ("spelling", "width"),
    quick_then_slow(zip(blocks.ATTENTIONS, [128, 48, 16, 192], strict=True), 2),
)
def test_attention_over_several_tiles_of_keys(target, spelling, width):
    net = Network()
    x = net.input("x", [2, "length", width], width=width)
    keep = net.Transpose(net.Unsqueeze(net.Greater(net.cut(x, 0, 1), 0.0), [1]), perm=[0, 1, 3, 2])
    long, all_masked = noise(2, 133, width), -np.abs(noise(2, 3, width))
    long[0, :70, 0] = -1
    model = net.model(blocks.self_attention(net, x, keep, spelling))
    assert_right(model, target, "fp16", {"x": long}, {"x": all_masked})
