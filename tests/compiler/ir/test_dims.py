import itertools
import operator
import random

import pytest

from compiler.ir import dims
from compiler.ir.dims import Bindings, Symbol

OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (dims.minimum, min),
    (dims.maximum, max),
    (dims.if_less, lambda a, b: int(a < b)),
    (dims.if_equal, lambda a, b: int(a == b)),
]
DIVISIONS = [operator.floordiv, operator.mod]


def random_expression(rng, leaves, divisors, depth):
    """A dimension, and the same thing as a plain function of the symbols' values."""
    if depth == 0:
        leaf = rng.choice([*leaves, rng.randint(-3, 9)])
        return leaf, lambda sizes: sizes(leaf)
    left, of_left = random_expression(rng, leaves, divisors, depth - 1)
    if rng.random() < 0.4:
        divide, by = rng.choice(DIVISIONS), rng.choice(divisors)
        return divide(left, by), lambda sizes: divide(of_left(sizes), sizes(by))
    right, of_right = random_expression(rng, leaves, divisors, rng.randrange(depth))
    symbolic, plain = rng.choice(OPERATIONS)
    return symbolic(left, right), lambda sizes: plain(of_left(sizes), of_right(sizes))


@pytest.mark.parametrize("seed", range(4))
def test_simplifying_keeps_values_and_proofs_are_sound(seed):
    rng = random.Random(seed)
    for _ in range(250):
        n, m = Symbol("n", 1), Symbol("m", 1)
        i, j, lane = Symbol.below("i", n * m), Symbol.below("j", m), Symbol.below("lane", 4)
        divisors = [2, 3, 4, 8, -2, n, m, m + 2, 2 * m, n * m]
        dim, plain = random_expression(rng, [n, m, i, j, lane], divisors, 4)
        nonnegative, (low, high) = dims.is_at_most(0, dim), dims.bounds(dim)
        for _ in range(12):
            sizes = Bindings()
            for symbol in (n, m):
                sizes.bind(symbol, rng.randint(1, 7))
            for symbol in (i, j, lane):
                sizes.bind(symbol, rng.randrange(sizes(symbol.extent)))
            value = plain(sizes)
            assert sizes(dim) == value, dim
            assert low <= value <= high, dim
            assert nonnegative in (None, value >= 0), dim


def test_an_index_that_was_split_collapses_in_an_address():
    batch, length = Symbol("batch"), Symbol("length")
    row = Symbol.below("row", batch * length)
    assert (row // length * length + row % length) * 768 == row * 768


def test_an_index_that_was_joined_splits_exactly():
    width = Symbol("width")
    y, x = Symbol.below("y", 9), Symbol.below("x", width - 2)
    flat = y * (width - 2) + x
    assert (flat // (width - 2), flat % (width - 2)) == (y, x)


def test_lanes_drop_out_of_a_division_by_a_multiple_of_their_count():
    run, lane = Symbol.below("run", 96), Symbol.below("lane", 8)
    assert (run * 8 + lane) // 64 == run // 8


def test_strided_sizes_have_one_form():
    size = Symbol("size")
    assert ((size - 1) // 2 + 1 - 1) // 2 + 1 == (size + 3) // 4


def test_a_reshape_s_missing_size_is_found_by_exact_division():
    batch, length = Symbol("batch"), Symbol("length")
    assert dims.exact_div(batch * (length + 1) * 768, batch * (length + 1) * 64) == 12
    assert dims.exact_div(batch * 3, 2) is None


def test_comparisons_admit_what_they_do_not_know():
    size = Symbol("size")
    assert [dims.is_at_most(size // 2, size), dims.is_less(size, 0)] == [True, False]
    assert dims.is_equal(size, 1) is None
    with pytest.raises(TypeError, match="not known"):
        bool(size)


def test_either_side_of_a_broadcast_may_be_one():
    a, b = Symbol("a"), Symbol("b")
    both = dims.broadcast(a, b)
    assert dims.broadcast(both, a, 1) is both
    for x, y in [(1, 5), (5, 1), (0, 1), (1, 1), (3, 3)]:
        sizes = Bindings()
        sizes.bind(a, x)
        sizes.bind(b, y)
        assert sizes(both) == (y if x == 1 else x)


def test_truncated_division_rounds_towards_zero():
    a, b = Symbol("a", -9, 9), Symbol("b", -9, 9)
    quotient, sizes = dims.truncated_div(a, b), Bindings()
    for x, y in itertools.product(range(-7, 8), (-3, -1, 2)):
        sizes.bind(a, x)
        sizes.bind(b, y)
        assert sizes(quotient) == int(x / y)
