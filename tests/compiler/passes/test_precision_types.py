"""Precision is part of the graph's types: passes keep it, and the verifier checks that they do."""

from pathlib import Path

import numpy as np
import pytest

import compiler
from compiler import frontend, passes
from compiler.ir import primitives as p
from compiler.ir.builder import Builder
from compiler.ir.graph import Graph, Node, Value
from compiler.ir.precision import FP16
from compiler.ir.text import format_graph
from compiler.ir.types import F16, F32, F64, I16, TensorType
from compiler.ir.verify import verify
from compiler.passes.precision import choose_precision
from compiler.passes.rewriting import PassContext, is_op, rewrite
from compiler.saved import file
from tests.compiler.checks import VERIFY, optimized
from tests.compiler.network import Network


def two_layers():
    net = Network()
    return net.model(net.linear(net.Relu(net.linear(net.input("x", [4, 16], width=16), 16)), 16))


def precision_of(graph):
    contractions = [node.op for node in graph.walk() if isinstance(node.op, p.Contraction)]
    computed = [node.outputs[0] for node in graph.walk() if node.inputs]
    return [op.operand_type for op in contractions], [value.storage for value in computed]


def rebuilt(graph, change_op=lambda op: op):
    """A careless pass: it emits every node again, and so loses the storage types."""
    b, new = Builder(), {value: value for value in graph.params}
    for node in graph.nodes:
        b.origin = node.origin
        outputs = b.emit_all(change_op(node.op), *(new[value] for value in node.inputs))
        new.update(zip(node.outputs, outputs, strict=True))
    return b.finish(graph.params, [new[value] for value in graph.results])


def test_choosing_precision_leaves_the_given_graph_alone():
    graph = frontend.import_model(two_layers(), None).graph
    text = format_graph(graph)
    chosen = choose_precision(graph, PassContext(FP16, None))
    assert format_graph(graph) == text
    assert precision_of(chosen) == ([F16, F16], [F16, F16, F16, F32, F32])


def test_a_rule_that_knows_nothing_of_precision_keeps_it():
    def replace(b, op, inputs):
        if isinstance(op, p.MatMul):
            return b.matmul(*inputs)
        return b.add(*reversed(inputs)) if is_op(op, p.Op.ADD) else None

    graph = optimized(two_layers())
    rewritten = rewrite(graph, replace)
    assert format_graph(rewritten) != format_graph(graph)
    assert precision_of(rewritten) == precision_of(graph)
    verify(rewritten, before=graph)


def test_the_verifier_rejects_a_dropped_storage_type():
    graph = optimized(two_layers())
    with pytest.raises(compiler.Error, match=r"MatMul .* has lost its storage type float16"):
        verify(rebuilt(graph), before=graph)


def test_the_verifier_rejects_a_dropped_operand_type():
    net = Network()
    graph = optimized(net.model(net.linear(net.input("x", [4, 16], width=16), 16)))
    untyped = rebuilt(graph, lambda op: p.MatMul() if isinstance(op, p.MatMul) else op)
    with pytest.raises(compiler.Error, match="has lost its operand type float16"):
        verify(untyped, before=graph)


def test_the_pipeline_names_the_pass_that_drops_precision(monkeypatch):
    def careless(graph, context):
        return rebuilt(graph)

    monkeypatch.setattr(passes, "_PIPELINE", (*passes._PIPELINE, careless))
    with pytest.raises(compiler.Error, match="has lost its storage type") as raised:
        compiler.compile(two_layers(), "ref", "fp16", options=VERIFY)
    assert raised.value.pass_name == "careless"


@pytest.mark.parametrize(
    ("op", "storage", "message"),
    [
        (p.MatMul(), F64, "cannot store"),
        (p.MatMul(), I16, "cannot store"),
        (p.MatMul(operand_type=I16), F32, "cannot multiply float32 as int16"),
        (p.MatMul(accumulator_type=F16), F16, "cannot accumulate float32 in float16"),
    ],
)
def test_the_verifier_rejects_types_that_cannot_stand_for_the_values(op, storage, message):
    x = Value(TensorType(F32, (2, 2)))
    (result,) = op.infer([x.type, x.type])
    node = Node.of(op, [x, x], [result.stored_as(storage)], None)
    with pytest.raises(compiler.Error, match=message):
        verify(Graph((x,), (node,), node.outputs))


def test_an_fp16_program_of_format_1_keeps_its_precision(tmp_path):
    """It computes `relu(x @ 2I) @ 4I`. Only rounded operands turn 1 + 2**-12 into exactly 8."""
    released = Path(__file__).parent / "released" / "version-1-ref-fp16.farm"
    compiler.load(released).save(tmp_path / "again")
    for path in (released, tmp_path / "again"):
        (y,) = compiler.load(path).run({"x": np.full((2, 8), 1 + 2**-12, np.float32)})
        np.testing.assert_array_equal(y, np.full((2, 8), 8))
        compiled, _ = file.read(path)
        assert precision_of(compiled.body) == ([F16, F16], [F16, F16, F32])
