"""The compiler, with one pass made to return wrong answers."""

import onnx
import pytest

import compiler

# Python runs this as it starts, in the processes of the jobs too.
FAULT = """
import compiler.passes as passes
from compiler.ir.primitives import Op
from compiler.passes.rewriting import is_op, rewrite

def planted(sound):
    def wrong(graph, goal):
        def rule(b, op, inputs):
            return b.add(*inputs) if is_op(op, Op.MUL) else None
        return rewrite(sound(graph, goal), rule)
    wrong.__name__ = sound.__name__
    return wrong if sound.__name__ == {name!r} else sound

passes._PIPELINE = tuple(map(planted, passes._PIPELINE))
"""

MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
g (float[8] a, float[8] b) => (float[8] y) { y = Mul(a, b) }
"""


@pytest.mark.parametrize(
    "name",
    [
        compiler.PASSES[1],
        pytest.param(compiler.PASSES[-1], marks=pytest.mark.slow),
        pytest.param(compiler.REQUIRED_PASSES[0], marks=pytest.mark.slow),
        pytest.param(compiler.REQUIRED_PASSES[-1], marks=pytest.mark.slow),
    ],
)
def test_the_pass_that_spoils_the_answer_is_named(farm, tmp_path, monkeypatch, name):
    (tmp_path / "sitecustomize.py").write_text(FAULT.format(name=name))
    monkeypatch.syspath_prepend(tmp_path)
    onnx.save(onnx.parser.parse_model(MODEL), "product.onnx")
    found = farm("bisect product.onnx --passes --target ref")
    assert found["pass"] == name
    assert "Its graph is right" not in found["evidence"]
