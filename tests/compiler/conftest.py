import os

import pytest

from tests.compiler.kernel_reuse import reused_kernels

__all__ = ["reused_kernels"]

SIMULATED = ["sim:sm_90", pytest.param("sim:gfx942", marks=pytest.mark.slow)]
NAMED = os.environ.get("FARM_TEST_TARGET")


@pytest.fixture(params=[NAMED] if NAMED else ["cpu", *SIMULATED])
def target(request):
    return request.param
