import pytest

from tests.compiler.operators.nodes import TARGETS


@pytest.fixture(params=TARGETS)
def target(request):
    return request.param
