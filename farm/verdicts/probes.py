"""A probe is one input, the reference's outputs for it, and how good a test they make."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from farm.verdicts.comparison import compare, is_exact, rms, widened
from farm.verdicts.engines import Refused, Run
from farm.verdicts.records import TOLERANCES, Outputs
from model_zoo import Array, Feed, Value

# An fp16 program rounds at every layer. An input on which the first rounding alone takes more than
# this share of the tolerance would test the model's conditioning, not the compiler.
_STEADY = TOLERANCES["fp16"] / 10


@dataclass(frozen=True)
class Probe:
    feed: Feed
    outputs: Outputs
    sensitivity: float
    random_outputs: frozenset[str]

    @property
    def repeatable(self) -> Outputs:
        return {n: value for n, value in self.outputs.items() if n not in self.random_outputs}

    @property
    def steady(self) -> bool:
        return self.sensitivity <= _STEADY

    @property
    def finite(self) -> bool:
        floats = (t for t in tensors_in(list(self.outputs.values())) if not is_exact(t))
        return all(np.isfinite(widened(tensor)).all() for tensor in floats)

    @property
    def nonzero(self) -> bool:
        """Whether anything but zeros and empty tensors came out."""
        return any(t.astype(bool).any() for t in tensors_in(list(self.outputs.values())))


def probe(run: Run, feed: Feed, may_be_random: bool) -> Probe:
    outputs = run(feed)
    again = run(feed) if may_be_random else {}
    random = frozenset(n for n, value in again.items() if compare(value, outputs[n], 0).problem)
    changes = [0.0]
    if any(_is_wide_float(tensor) for tensor in tensors_in(list(feed.values()))):
        with suppress(Refused):
            moved = run({name: _rounded(value) for name, value in feed.items()})
            changes += [_change(moved[name], outputs[name]) for name in outputs.keys() - random]
    return Probe(feed, outputs, max(changes), random)


def spread(first: Probe, second: Probe) -> float:
    """The largest relative RMS distance between their outputs."""
    names = first.repeatable.keys() & second.repeatable.keys()
    return max((_distance(first.outputs[n], second.outputs[n]) for n in names), default=0.0)


def tensors_in(value: Value) -> Iterator[Array]:
    if isinstance(value, list):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, dict):
        yield np.array(list(value.values()))
    elif value is not None:
        yield value


def _is_wide_float(tensor: Array) -> bool:
    return tensor.dtype in (np.float32, np.float64)


def _rounded(value: Value) -> Value:
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    if value is None or not _is_wide_float(value):
        return value
    with np.errstate(over="ignore"):
        rounded = value.astype(np.float16).astype(value.dtype)
    return np.where(np.isfinite(rounded), rounded, value)


def _change(moved: Value, original: Value) -> float:
    """The largest relative change among the float tensors that kept their shape."""
    pairs = zip(tensors_in(moved), tensors_in(original), strict=False)
    return max((compare(a, b, 0).rel_error or 0 for a, b in pairs if not is_exact(b)), default=0.0)


def _distance(first: Value, second: Value) -> float:
    ours, theirs = list(tensors_in(first)), list(tensors_in(second))
    if [tensor.shape for tensor in ours] != [tensor.shape for tensor in theirs]:
        return 1.0
    distance = 0.0
    for a, b in zip(ours, theirs, strict=True):
        if is_exact(a):
            distance = max(distance, float(not np.array_equal(a, b)))
            continue
        x, y = widened(a), widened(b)
        finite = np.isfinite(x) & np.isfinite(y)
        x, y = x[finite], y[finite]
        distance = max(distance, rms(x - y) / (max(rms(x), rms(y)) or 1))
    return distance
