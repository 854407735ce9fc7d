"""The schedule is data, and code generation reads nothing else."""

import dataclasses

import numpy as np

import compiler
from compiler import pipeline
from compiler.codegen.family import by_cost
from compiler.hardware.architectures import GPUS
from compiler.ir import primitives as p
from compiler.ir.text import format_graph
from compiler.schedule import schedule_graph
from compiler.schedule.spec import Output
from tests.compiler.checks import assert_right, noise, optimized, plan_of
from tests.compiler.network import Network


def layers(count):
    net = Network()
    x = net.input("x", [1, 16, 9, 9], width=16)
    for _ in range(count):
        x = net.Relu(net.conv(x, 16))
    return net.model(x)


def rendered_specs(model):
    def record(family, spec, architecture):
        specs.append(spec)
        return by_cost(family, spec, architecture)

    specs = []
    plan = plan_of(optimized(model), choose=record)
    return specs, list(plan.main.launches())


def test_like_layers_are_rendered_once():
    (few, _), (many, launches) = rendered_specs(layers(3)), rendered_specs(layers(12))
    assert many == few
    assert len(launches) >= 12


def test_scheduling_and_lowering_leave_the_graph_as_it_was():
    graph = optimized(layers(3))
    before = format_graph(graph)
    first, second = ([x.kernel for x in plan_of(graph).main.launches()] for _ in range(2))
    assert format_graph(graph) == before
    assert first == second


def test_a_spec_prints_its_nodes_and_its_stores():
    *_, call = schedule_graph(optimized(layers(1)), GPUS["sm_90"]).calls()
    lines = str(call.spec).splitlines()
    assert any("Conv" in line and line.endswith("# anchor") for line in lines)
    assert lines[-1] == f"store %{len(call.spec.nodes) - 1}"


def compile_with_outputs(monkeypatch, model, target, outputs_of):
    """Replaces the outputs of each spec for which `outputs_of` has others."""

    def edited(call):
        outputs = outputs_of(call.spec) or call.spec.outputs
        return dataclasses.replace(call, spec=dataclasses.replace(call.spec, outputs=outputs))

    def schedule(graph, architecture):
        whole = schedule_graph(graph, architecture)
        phases = [
            dataclasses.replace(phase, kernels=tuple(map(edited, phase.kernels)))
            for phase in whole.phases
        ]
        return dataclasses.replace(whole, phases=tuple(phases))

    monkeypatch.setattr(pipeline, "schedule_graph", schedule)
    return compiler.compile(model, target)


def test_a_scatter_may_update_its_data_in_place(monkeypatch, target):
    def in_place(spec):
        root = spec.outputs[0].node
        if isinstance(spec.nodes[root].op, p.Scatter):
            return (Output(root, alias=spec.nodes[root].inputs[0]),)
        return None

    net = Network()
    sums = net.CumSum(net.input("x", [9, 8]), 1)
    model = net.model(net.ScatterND(sums, [[2], [7]], net.input("rows", [2, 8])))
    program = compile_with_outputs(monkeypatch, model, target, in_place)
    x, rows = noise(9, 8), noise(2, 8)
    expected = x.cumsum(1)
    expected[[2, 7]] = rows
    np.testing.assert_allclose(program.run({"x": x, "rows": rows})[0], expected, atol=1e-5)
    launches = list(program._compiled.body.main.launches())
    (scatter,) = (each for each in launches if each.kernel.kind == "scatter")
    assert any(scatter.written[0] in each.written for each in launches if each is not scatter)


def test_a_value_and_what_is_computed_from_it_share_a_kernel(target):
    net = Network()
    state = net.Tanh(net.input("x", [5, 12]))
    model = net.model(state, net.Exp(state))
    program = assert_right(model, target, "fp32", {"x": noise(5, 12)})
    assert len(program.profile({"x": noise(5, 12)})) == 1


def test_a_kernel_that_reads_other_elements_of_a_value_waits_for_it(target):
    net = Network()
    state = net.Tanh(net.input("x", [12, 12]))
    model = net.model(state, net.Exp(state + net.Slice(state, [-1], [-99], [0], [-1])))
    program = assert_right(model, target, "fp32", {"x": noise(12, 12)})
    assert len(program.profile({"x": noise(12, 12)})) == 2
