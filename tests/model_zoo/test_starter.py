import numpy as np
import onnx
import pytest

import model_zoo
from farm import verdicts
from farm.verdicts.comparison import rms
from farm.verdicts.engines import intermediates
from model_zoo import Settings
from tests.model_zoo.samples import fetched

SMALL = 40 << 20
STARTERS = [
    pytest.param(ref, id=ref.name, marks=[pytest.mark.slow] * (ref.size > SMALL))
    for ref in model_zoo.resolve([], Settings())
]


def test_there_are_nine_and_they_are_labelled_as_seeded():
    refs = model_zoo.resolve(["starter"])
    assert len(refs) == 9
    assert all(ref.seeded and "seeded" in ref.name and not ref.download_size for ref in refs)


def test_every_node_makes_the_same_weights(tmp_path):
    first, second = (fetched("squeezenet", Settings(cache=tmp_path / name)) for name in "ab")
    assert first.path != second.path
    assert first.sha256 == second.sha256


@pytest.mark.parametrize("ref", STARTERS)
def test_activations_are_well_scaled_and_outputs_depend_on_the_input(ref):
    with model_zoo.fetch(ref) as model:
        onnx.checker.check_model(model.path)
        expectation = verdicts.expect(model)
        layers = [n.output[0] for n in model.skeleton.graph.node if n.op_type in {"Conv", "Gemm"}]
        values = intermediates(model, expectation.cases[0].feed, layers, threads=None)
    model_zoo.Cache(Settings(limit=0)).make_room()
    assert all(0.2 < rms(value) < 4 and np.abs(value).max() < 50 for value in values.values())
    assert expectation.spread > 5 * verdicts.TOLERANCES["fp16"]
    assert expectation.sensitivity < verdicts.TOLERANCES["fp16"] / 10
