"""Runs a seed's model on a target, and holds the results against ONNX Runtime's."""

import numpy as np

import compiler
from tests.compiler.differential.draft import F32, FEEDS, NOISE

_ROUNDING = {"fp32": 1e-5, "fp16": 2e-3}
"""The error that one node may add, relative to its result's largest element."""


def check(model, inputs, outputs, target, precision="fp32"):
    """One program serves all feeds."""
    options = compiler.Options(cache=False, threads=2, verify=True)
    program = compiler.compile(model, target, precision, options=options)
    for feed in range(FEEDS):
        results = program.run({x.name: x.arrays[feed] for x in inputs})
        for x, result in zip(outputs, results, strict=True):
            expected, place = x.arrays[feed], f"{x.name} in feed {feed}"
            assert (result.dtype, result.shape) == (expected.dtype, expected.shape), (
                f"{place} is {result.dtype}{result.shape}, not {expected.dtype}{expected.shape}"
            )
            allowed = 0
            if x.dtype == F32:
                allowed = _ROUNDING[precision] * (x.scale(feed) + 2 * x.drift(feed) / NOISE)
            error = np.abs(result.astype(np.float64) - expected).max(initial=0)
            assert error <= allowed, f"{place} is off by {error:.3g}, over {allowed:.3g}"
