import json
import sys

import onnx
import pytest

from farm.cli import main

CHAIN = """
<ir_version: 8, opset_import: ["" : 17]>
chain (float[N, 4] x) => (float[N, 4] y) <float[4] w = {0.5, -1, 2, 3}> {
    twice = Add(w, w)
    a = Mul(x, twice)
    b = Sin(a)
    c = Add(b, x)
    d = Abs(c)
    [negate] e = Neg(d)
    [squash] f = Tanh(e)
    g = Mul(f, w)
    y = Add(g, b)
}
"""


@pytest.fixture
def farm(tmp_path, monkeypatch, capfd):
    """Runs a command in a folder that holds chain.onnx, and returns its JSON or its complaint."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FARM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    onnx.save(onnx.parser.parse_model(CHAIN), "chain.onnx")

    def run(command, code=0):
        exit_code = main([*command.split(), "--format", "json"])
        out, err = capfd.readouterr()
        assert exit_code == code, err
        return json.loads(out) if out else err.splitlines()[-1]

    return run
