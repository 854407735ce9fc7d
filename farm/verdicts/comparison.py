"""Compares two values as wholes: tensors, sequences, maps or absent optionals."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from model_zoo import Array

PEAK_FACTOR = 10
"""No single element may be further off than this many tolerances of the largest value."""

# Outputs reach hundreds of megabytes, so they are widened to doubles a block at a time.
_BLOCK = 1 << 14
_WORST = 1e30  # JSON has no infinity.


@dataclass(frozen=True)
class Difference:
    rel_error: float | None = None
    """rms(out - ref) / rms(ref), or None where the two cannot be subtracted."""

    max_error: float | None = None
    """max|out - ref| / max|ref|."""

    problem: str | None = None
    """None on a pass. It continues the sentence "output 'y' ...".

    Known failures are matched by this text without its numbers, so its wording must stay.
    """

    where: str | None = None
    """The slice or the detection that failed."""

    limit_used: float | None = None
    """The worst slice's error, as a share of that slice's limit."""

    non_finite: bool = False

    @property
    def severity(self) -> tuple[bool, float]:
        return self.problem is not None, self.limit_used or 0


def compare(actual: object, expected: object, tolerance: float) -> Difference:
    if _kind(actual) != _kind(expected):
        return Difference(problem=f"is {_kind(actual)}, but the reference is {_kind(expected)}")
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        if actual.keys() != expected.keys():
            return Difference(problem="has other keys than the reference")
        actual, expected = (np.array([m[key] for key in expected]) for m in (actual, expected))
    if isinstance(actual, list | tuple) and isinstance(expected, list | tuple):
        return _compare_sequences(actual, expected, tolerance)
    if expected is None:
        return Difference()
    return _compare_tensors(np.asarray(actual), np.asarray(expected), tolerance)


def tensors_by_name(values: Mapping[str, object]) -> dict[str, Array]:
    """A sequence's items become `NAME[0]`, `NAME[1]` and so on. An absent optional is left out."""
    tensors: dict[str, Array] = {}
    for name, value in values.items():
        if isinstance(value, list | tuple):
            tensors |= tensors_by_name({f"{name}[{at}]": item for at, item in enumerate(value)})
        elif isinstance(value, Mapping):
            tensors[name] = np.array([value[key] for key in sorted(value)])
        elif value is not None:
            tensors[name] = np.asarray(value)
    return tensors


def holds_whole_numbers(tensor: Array) -> bool:
    """Whether floats stand for integers, as in a mask or a map of labels. fp16 has all of those."""
    if tensor.dtype.kind != "f" or not tensor.size:
        return False
    return bool((tensor == np.rint(tensor)).all() and np.abs(tensor).max() <= 2048)


def is_exact(array: Array) -> bool:
    """Integers, booleans and strings. The name also covers the sub-byte types of ml_dtypes."""
    return array.dtype.kind in "biuOSU" or "int" in array.dtype.name


def widened(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def rms(array: Array) -> float:
    """Root mean square, without overflow or underflow in the squares."""
    peak = float(np.abs(array).max(initial=0))
    return peak * float(np.sqrt(np.mean(np.abs(array / peak) ** 2))) if peak else 0.0


def _kind(value: object) -> str:
    if value is None:
        return "absent"
    if isinstance(value, Mapping):
        return "a map"
    return "a sequence" if isinstance(value, list | tuple) else "a tensor"


def _compare_sequences(
    actual: Sequence[object], expected: Sequence[object], tolerance: float
) -> Difference:
    if len(actual) != len(expected):
        return Difference(problem=f"has {len(actual)} items, but the reference {len(expected)}")
    items = [compare(a, e, tolerance) for a, e in zip(actual, expected, strict=True)]
    if incomparable := [item for item in items if item.problem and not item.rel_error]:
        return incomparable[0]
    return replace(
        next((item for item in items if item.problem), Difference()),
        rel_error=max((i.rel_error for i in items if i.rel_error is not None), default=None),
        max_error=max((i.max_error for i in items if i.max_error is not None), default=None),
    )


def _compare_tensors(actual: Array, expected: Array, tolerance: float) -> Difference:
    if actual.shape != expected.shape:
        return Difference(problem=f"has shape {actual.shape}, but the reference {expected.shape}")
    if _type_name(actual) != _type_name(expected):
        types = f"{_type_name(actual)}, but the reference {_type_name(expected)}"
        return Difference(problem=f"has type {types}")
    if _type_name(expected) == "string":
        return _exactly(np.array(_texts(actual) != _texts(expected)), Difference(0.0, 0.0))
    errors, unlike, reference_is_zero = _measure(actual.ravel(), expected.ravel())
    if is_exact(expected):
        return _exactly(actual != expected, errors)
    if unlike:
        count = f"{unlike} of {expected.size} values"
        problem = f"and the reference differ in NaNs or infinities: {count}"
        out, ref = widened(actual), widened(expected)
        element = np.argwhere(_unlike(out, ref))[0]
        at = tuple(element)
        where = (
            f"element {element.tolist()}, which is {out[at]:.7g}; the reference has {ref[at]:.7g}"
        )
        return Difference(problem=problem, where=where, non_finite=True)
    assert errors.rel_error is not None and errors.max_error is not None
    limit = 0 if reference_is_zero else tolerance
    if errors.rel_error <= limit and errors.max_error <= PEAK_FACTOR * limit:
        return errors
    return replace(
        errors,
        problem=f"differs from the reference: relative RMS error {errors.rel_error:.3g} (limit "
        f"{limit:.3g}), largest error {errors.max_error:.3g} (limit {PEAK_FACTOR * limit:.3g})",
    )


@dataclass
class _Magnitude:
    peak: float = 0.0
    norm: float = 0.0

    def add(self, block: Array) -> None:
        self.peak = max(self.peak, float(np.abs(block).max(initial=0)))
        self.norm = math.hypot(self.norm, rms(block) * math.sqrt(block.size / _BLOCK))


def _measure(actual: Array, expected: Array) -> tuple[Difference, int, bool]:
    """The finite values' errors, how many others don't coincide, and whether the reference is 0.

    Errors are relative to the reference or, where that is all zeros, to themselves.
    """
    error, reference, unlike = _Magnitude(), _Magnitude(), 0
    for start in range(0, expected.size, _BLOCK):
        out, ref = (widened(tensor[start : start + _BLOCK]) for tensor in (actual, expected))
        finite = np.isfinite(ref) & np.isfinite(out)
        if not finite.all():
            unlike += int(_unlike(out, ref).sum())
            out, ref = out[finite], ref[finite]
        # Halved, so that the difference of two huge doubles is finite.
        error.add(out / 2 - ref / 2)
        reference.add(ref / 2)
    scale = reference if reference.peak else error
    ratios = ((error.norm, scale.norm), (error.peak, scale.peak))
    rel_error, max_error = (min(a / b, _WORST) if b else 0.0 for a, b in ratios)
    return Difference(rel_error, max_error), unlike, not reference.peak


def _unlike(out: Array, ref: Array) -> Array:
    """Where a NaN or an infinity stands on one side only."""
    finite = np.isfinite(out) & np.isfinite(ref)
    return np.asarray(~finite & (out != ref) & ~(np.isnan(out) & np.isnan(ref)))


def _exactly(unequal: Array, errors: Difference) -> Difference:
    if not (count := np.count_nonzero(unequal)):
        return errors
    problem = f"differs from the reference in {count} of {np.size(unequal)} exact values"
    return replace(errors, problem=problem) if errors.max_error else Difference(problem=problem)


def _type_name(array: Array) -> str:
    return "string" if array.dtype.kind in "OSU" else array.dtype.name


def _texts(array: Array) -> Array:
    texts = [x.decode("utf-8", "replace") if isinstance(x, bytes) else x for x in array.flat]
    return np.array(texts, object)
