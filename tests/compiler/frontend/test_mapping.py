import os
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from compiler import frontend
from tests.compiler.network import Network


def resident_kilobytes(path):
    entry = rf"{re.escape(str(path))}\n(?:.*\n)*?Rss: +(\d+)"
    return int(re.search(entry, Path("/proc/self/smaps").read_text())[1])


@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.int4])
def test_a_large_file_gives_back_the_pages_of_weights_that_were_copied(dtype, tmp_path):
    net = Network()
    copied = net.DequantizeLinear(np.ones((1024, 1024), dtype), 0.5, np.array(3, dtype))
    kept = np.ones((1024, 8), np.float32)
    model = net.model(net.MatMul(net.MatMul(net.input("x", [1, 1024]), copied), kept), opset=21)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="data")
    os.truncate(tmp_path / "data", 1 << 30)
    imported = frontend.import_model(tmp_path / "model.onnx", None, mapped=True)
    assert resident_kilobytes(tmp_path / "data") == 0
    del imported
