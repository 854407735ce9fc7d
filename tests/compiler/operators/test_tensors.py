import numpy as np
import pytest

import compiler
from tests.compiler.operators.nodes import OneNode, floats, stored, symbolic


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("ij,kl,jk", [(2, 3), (4, 5), (3, 4)]),
        ("...ij,...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("iji->j", [(3, 2, 3)]),
        ("iii,i->", [(3, 3, 3), (3,)]),
        ("a...b,B->b...B", [(2, 3, 4), (5,)]),
        ("bA", [(2, 3)]),
        ("i,,j->ji", [(2,), (), (3,)]),
        ("ij,jk->ik", [(2, 0), (0, 3)]),
        ("ij,ij->i", [(2, 1), (2, 3)]),
    ],
)
def test_einsum_on_symbolic_shapes(equation, shapes, target):
    arrays = [floats(*shape) for shape in shapes]
    node = OneNode("Einsum", *map(symbolic, arrays), equation=equation)
    node.gives(np.asarray(np.einsum(equation, *arrays)), target=target)


@pytest.mark.parametrize("equation", ["ij,jk", "i", "ij->ii", "ij->k", "i.j", "...i...", "i1"])
def test_a_wrong_equation_is_refused(equation):
    OneNode("Einsum", floats(2, 2), equation=equation).is_refused("'")


def test_one_program_accumulates_along_any_axis(target):
    x = floats(2, 3, 4)
    program = compiler.compile(OneNode("CumSum", symbolic(x), np.int64(0)).model, target)
    for axis in range(-3, 3):
        (y,) = program.run({"x0": x, "x1": np.array(axis)})
        np.testing.assert_allclose(y, x.cumsum(axis), atol=1e-6)


@pytest.mark.parametrize("k", [0, 3, 40])
def test_top_k_breaks_ties_by_position(k, target):
    node = OneNode("TopK", symbolic(floats(2, 40, 3).round(1)), np.array([k]), axis=1, outputs=2)
    node.matches_runtime(target)


def test_top_k_beyond_the_axis_is_refused():
    OneNode("TopK", floats(3), np.array([4]), outputs=2).is_refused("k is more than there are")


def test_the_first_top_k_has_an_attribute():
    node = OneNode("TopK", np.float32([1, 3, 2]), k=2, opset=1, outputs=2)
    node.gives(np.float32([3, 2]), np.array([1, 2]))


@pytest.mark.parametrize("attributes", [{}, {"axis": 1}, {"axis": -2, "sorted": 0}], ids=str)
def test_unique(attributes, target):
    x = symbolic(floats(2, 30, 2, low=0).round())
    OneNode("Unique", x, outputs=4, **attributes).matches_runtime(target)


def test_unique_of_nothing(target):
    none = np.zeros(0, np.int64)
    OneNode("Unique", symbolic(floats(0)), outputs=4).gives(
        floats(0), none, none, none, target=target
    )


def test_det_pivots_and_survives_singular_matrices(target):
    x = floats(4, 6, 6)
    x[0, :, 0], x[1, 0, 0], x[2] = 0, 0, np.eye(6)[::-1]
    OneNode("Det", symbolic(x)).gives(np.linalg.det(x), target=target)


def test_reverse_sequence_of_symbolic_shape(target):
    node = OneNode(
        "ReverseSequence", symbolic(floats(3, 4, 2)), np.array([1, 4, 3]), batch_axis=0, time_axis=1
    )
    node.matches_runtime(target)


@pytest.mark.parametrize("length", [7, 1030, 2048])
def test_long_transforms_are_factored(length, target):
    x = floats(2, length, 2)
    spectrum = np.fft.fft(x[..., 0] + 1j * x[..., 1].astype(np.float64))
    expected = np.stack([spectrum.real, spectrum.imag], -1).astype(np.float32)
    OneNode("DFT", x).gives(expected, target=target, tolerance=1e-7)


@pytest.mark.parametrize("length", [8, 9])
def test_the_inverse_of_a_real_signal(length):
    x = floats(1, length, 1)
    (spectrum,) = OneNode("DFT", symbolic(x), onesided=1).run()
    OneNode("DFT", symbolic(spectrum), np.int64(length), inverse=1, onesided=1).gives(x)


def test_stft_of_a_signal_of_any_length(target):
    OneNode(
        "STFT", symbolic(floats(2, 50, 1), 0, 1), stored(6), stored(floats(16))
    ).matches_runtime(target)


def test_group_normalization_changed_what_a_scale_is_for(target):
    x = floats(2, 6, 3, 4)
    groups = x.reshape(2, 3, -1)
    y = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    for opset, count in (18, 3), (21, 6):
        scale, bias = floats(count), floats(count, high=2)
        expected = (y.reshape(2, count, -1) * scale[:, None] + bias[:, None]).reshape(x.shape)
        node = OneNode("GroupNormalization", symbolic(x), scale, bias, num_groups=3, opset=opset)
        node.gives(expected, target=target)


@pytest.mark.parametrize("past", [0, 3])
def test_attention_with_a_cache_that_may_be_empty(past, target):
    q, k, v = floats(2, 4, 5, 8), floats(2, 2, 5, 8), floats(2, 2, 5, 6)
    arrays = q, k, v, floats(5, 5 + past), floats(2, 2, past, 8), floats(2, 2, past, 6)
    operands = [symbolic(x, 0, 2 if x.ndim == 4 else 1) for x in arrays]
    OneNode("Attention", *operands, opset=23, is_causal=1, outputs=3).matches_standard(target)
