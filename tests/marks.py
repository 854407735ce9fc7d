"""Dividing a test's cases between `make test` and `make test-slow`."""

import pytest


def quick_then_slow(cases, quick):
    """Marks all cases but the first `quick` as slow. A tuple is several arguments."""
    spread = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [
        pytest.param(*arguments, marks=[pytest.mark.slow] * (number >= quick))
        for number, arguments in enumerate(spread)
    ]
