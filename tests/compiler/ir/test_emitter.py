import gc
import weakref
from unittest import mock

import numpy as np

from compiler.ir import emitter
from compiler.ir import primitives as p
from compiler.ir.builder import Builder
from compiler.ir.folding import array_of
from compiler.ir.types import F32


def test_repeated_shape_arithmetic_is_folded_once():
    b, negate = Builder(), p.Elementwise(p.Op.NEG)
    x, y = b.sizes([2, 3]), b.sizes([2, 4])
    first = b.emit(negate, x)
    with mock.patch.object(emitter, "fold", side_effect=AssertionError("folded again")):
        assert b.emit(negate, x) is first
    assert array_of(first).tolist() == [-2, -3]
    assert array_of(b.emit(negate, y)).tolist() == [-2, -4]


def test_a_weight_that_was_folded_away_is_freed():
    b, weight = Builder(), np.ones(4096, F32)
    alive = weakref.ref(weight)
    doubled = b.mul(b.constant(weight), 2)
    del weight
    gc.collect()
    assert alive() is None
    assert (array_of(doubled) == 2).all()


def test_a_node_can_stay_unfolded_after_its_twin_was_folded():
    b = Builder()
    x = b.constant([1, 2], np.dtype(np.int8))
    assert isinstance(b.emit(p.Cast(F32), x).op, p.Constant)
    assert b.emit_unfolded(p.Cast(F32), x).op == p.Cast(F32)
