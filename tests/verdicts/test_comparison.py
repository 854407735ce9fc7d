import ml_dtypes
import numpy as np
import pytest

from farm.verdicts import compare
from farm.verdicts.caching import pack, unpack
from farm.verdicts.probes import Probe
from farm.verdicts.records import Reference
from farm.verdicts.reference_runs import ReferenceRun

T = 1e-3
ONES = np.ones(10_000, np.float32)
NAN, INF = float("nan"), float("inf")


def floats(*values):
    return np.array(values, np.float32)


def with_first(value):
    return np.concatenate([floats(value), ONES[1:]])


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (ONES * 1.0009, ONES),
        (with_first(1.009), ONES),
        (floats(NAN, INF, -INF, 1.0005), floats(NAN, INF, -INF, 1)),
        (floats(0, -0.0), floats(0, 0)),
        (np.zeros((0, 4)), np.zeros((0, 4))),
        (np.array([1.0005e300]), np.array([1e300])),
        (np.array(["é"]), np.array(["é".encode()], object)),
        (np.array("a", object), np.array("a", object)),
        (np.float32(2), np.array(2, np.float32)),
        ([ONES, floats()], [ONES, floats()]),
        ([{"a": 0.5}], [{"a": 0.5001}]),
        (None, None),
    ],
)
def test_what_passes(actual, expected):
    assert compare(actual, expected, T).problem is None


@pytest.mark.parametrize(
    ("actual", "expected", "cause"),
    [
        (ONES * 1.0011, ONES, "relative RMS error 0.0011"),
        (with_first(1.011), ONES, "largest error 0.011"),
        (floats(1e-30), floats(0), "differs"),
        (np.array([2e-300]), np.array([1e-300]), "differs"),
        (floats(INF, 2), floats(INF, 1), "differs"),
        (ONES[None], ONES, "shape"),
        (np.zeros((0, 3)), np.zeros((0, 4)), "shape"),
        (ONES.astype(np.float16), ONES, "type float16"),
        (np.array([2**62 + 1]), np.array([2**62]), "1 of 1 exact"),
        (np.array([True]), np.array([False]), "exact"),
        (np.array(["a", "b"], object), np.array(["a", "c"], object), "1 of 2 exact"),
        (np.array([1j], np.complex64), np.array([-1j], np.complex64), "differs"),
        (np.array([1], ml_dtypes.int4), np.array([2], ml_dtypes.int4), "exact"),
        (np.array([1], ml_dtypes.bfloat16), np.array([2], ml_dtypes.bfloat16), "RMS"),
        ([ONES], [ONES, ONES], "1 items"),
        ([ONES, 2 * ONES], [ONES, ONES], "differs"),
        (ONES[None], [ONES], "is a tensor"),
        (None, ONES, "is absent"),
    ],
)
def test_what_fails(actual, expected, cause):
    difference = compare(actual, expected, T)
    assert cause in difference.problem
    assert not difference.non_finite
    assert difference.rel_error is None or np.isfinite(difference.rel_error)


@pytest.mark.parametrize(("actual", "expected"), [(NAN, 1), (1, NAN), (INF, -INF), (NAN, INF)])
def test_nans_and_infinities_must_coincide(actual, expected):
    assert compare(floats(actual, 1), floats(expected, 1), T).non_finite


def test_a_cached_reference_keeps_every_kind_of_value():
    values = {
        "scalar": np.array(3),
        "text": np.array([["é", ""]], object),
        "bf16": np.array([1.5], ml_dtypes.bfloat16),
        "sequence": [np.zeros((0, 2), bool), ONES[::2]],
        "maps": [{1: 0.5}],
        "absent": None,
    }
    run = ReferenceRun(Reference.ONNXRUNTIME, [Probe(values, values, 0.25, frozenset("y"))], 0.5)
    back = ReferenceRun.from_data(unpack(pack(run.to_data())))
    assert compare(list(back.probes[0].outputs.values()), list(values.values()), 0).problem is None
    assert (back.spread, back.probes[0].random_outputs) == (0.5, {"y"})
