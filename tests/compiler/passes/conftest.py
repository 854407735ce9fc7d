import pytest

from tests.compiler.conftest import NAMED
from tests.marks import quick_then_slow


@pytest.fixture(params=[NAMED] if NAMED else quick_then_slow(["cpu", "sim:sm_90", "sim:gfx942"], 1))
def target(request):
    """Most passes do the same for every target, so the quick tests run their results on one."""
    return request.param
