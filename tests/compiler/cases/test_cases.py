import numpy as np
import pytest

import compiler
from tests.compiler.cases.catalog import all_cases
from tests.compiler.conftest import NAMED
from tests.compiler.references import open_session

pytestmark = pytest.mark.usefixtures("reused_kernels")

CASES = all_cases()
TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2}
TARGETS = [
    "ref",
    "cpu",
    pytest.param("sim:gfx942", marks=pytest.mark.slow),
]


def assert_close(outputs, expected, tolerance):
    """The farm's rule for a pass."""
    for output, wanted in zip(outputs, expected, strict=True):
        assert (output.dtype, output.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind != "f" or wanted.size == 0:
            np.testing.assert_array_equal(output, wanted)
            continue
        wanted = wanted.astype(np.float64)
        assert np.linalg.norm(output - wanted) <= tolerance * np.linalg.norm(wanted)
        assert np.abs(output - wanted).max() <= 10 * tolerance * np.abs(wanted).max()


@pytest.fixture(scope="module", params=[NAMED] if NAMED else TARGETS)
def target(request):
    return request.param


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_one_program_gives_every_data_sets_outputs(case, target, precision):
    program = compiler.compile(case.model, target, precision, options=compiler.Options(verify=True))
    compiles = program.compile_count
    for feed, expected in case.data_sets():
        assert_close(program.run(feed), expected, TOLERANCES[precision])
    assert program.compile_count == compiles


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_pinned_shapes_give_the_same_outputs(case):
    for feed, expected in case.data_sets():
        shapes = {name: array.shape for name, array in feed.items()}
        assert_close(compiler.compile(case.model, "ref", shapes=shapes).run(feed), expected, 1e-4)


@pytest.mark.parametrize("case", [c for c in CASES if not c.numpy_only], ids=lambda case: case.name)
def test_the_oracle_agrees_with_onnx_runtime(case):
    session = open_session(case.model)
    for feed, expected in case.data_sets():
        assert_close(session.run(None, feed), expected, 1e-4)
