"""Runs a random model on a target, with each rewrite on and off, and checks its results."""

import itertools
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

import compiler

ROUNDING = {"fp32": 1e-5, "fp16": 2e-3, "bf16": 1.6e-2}
"""The error that one node may add, relative to its result's largest element."""

OPTIONS = compiler.Options(cache=False, threads=2, verify=True)


@dataclass(frozen=True)
class Expected:
    name: str
    dtype: np.dtype
    array: np.ndarray
    allowed: float
    """The largest absolute error of a correct result."""

    def check(self, result):
        assert (result.dtype, result.shape) == (self.dtype, self.array.shape), (
            f"{self.name} is {result.dtype}{result.shape}, not {self.dtype}{self.array.shape}"
        )
        error = np.abs(result.astype(np.float64) - self.array).max(initial=0)
        assert error <= self.allowed, f"{self.name} is off by {error:.3g}, over {self.allowed:.3g}"


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    feeds: list
    outputs: list
    """For each feed, an `Expected` for each output."""
    needed_passes: tuple[str, ...] = ()
    """Optional passes without which the model is not expected to be right."""

    def check(self, target, precision, options=OPTIONS):
        """One program runs all the feeds."""
        program = compiler.compile(self.model, target, precision, options=options)
        for feed, outputs in zip(self.feeds, self.outputs, strict=True):
            for expected, result in zip(outputs, program.run(feed), strict=True):
                expected.check(result)


def check_with_each_pass_off(case, target, precision):
    """Checks the case with every pass, and then without each pass that changed its graph.

    Returns the names of those passes.
    """
    with tempfile.TemporaryDirectory() as folder:
        case.check(target, precision, replace(OPTIONS, dump=Path(folder)))
        active = _passes_that_changed_the_graph(Path(folder))
    active = [name for name in active if name not in case.needed_passes]
    for name in active:
        try:
            case.check(target, precision, replace(OPTIONS, skip_passes=frozenset([name])))
        except (AssertionError, compiler.Error) as error:
            raise AssertionError(f"without {name}: {error}") from error
    return active


def _passes_that_changed_the_graph(dump):
    stages = sorted(dump.glob("[0-9][0-9]-*.txt"))
    changed = [
        b.stem[3:] for a, b in itertools.pairwise(stages) if a.read_bytes() != b.read_bytes()
    ]
    return [name for name in changed if name in compiler.PASSES]
