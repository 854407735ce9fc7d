from dataclasses import replace

import pytest

from farm import verdicts
from tests.model_zoo.samples import fetched, own_environment, save, save_data

__all__ = ["own_environment"]


@pytest.fixture
def stored(tmp_path):
    """An expectation whose one case is stored data."""

    def make(graph, inputs, outputs, **constants):
        save_data(tmp_path / "test_data_set_0", inputs, outputs)
        expectation = verdicts.expect(fetched(save(tmp_path / "model.onnx", graph, **constants)))
        return replace(expectation, cases=expectation.cases[:1])

    return make
