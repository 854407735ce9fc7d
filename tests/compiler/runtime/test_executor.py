"""Each kind of step, on the CPU and on a simulated GPU."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import compiler
from compiler.ir import primitives as p
from compiler.ir.dims import Symbol
from compiler.ir.graph import Graph, Node, Origin, Value
from compiler.ir.types import F16, F32, I32, I64, STRING, TensorType
from compiler.plan import STATUS, Block, Branch, Buffer, Host, HostLoop, LaunchSequence
from compiler.runtime import memory, steps
from tests.compiler.runtime.plans import Writer, alone, vector, weight

equal = np.testing.assert_array_equal


@pytest.fixture(params=["cpu", "sim:sm_80"])
def writer(request):
    return Writer(request.param)


def floats(*values):
    return np.array(values, F32)


def read(buffer, symbol):
    value = Value(TensorType(buffer.dtype, buffer.shape))
    graph = Graph((value,), (Node.of(p.Read((symbol,)), [value], [], None),), ())
    return Host(graph, (buffer,), ())


def test_one_program_runs_every_length_again_and_again(writer):
    program = writer.doubling(Symbol("n"), 4)
    for length in (5, 0, 1000, 5, 5, 5, 1000):
        x = np.random.default_rng(length).random(length, F32)
        equal(program.run({"x0": x})[0], 16 * x)
    assert program.compile_count == 1


def test_strided_and_misaligned_inputs_are_read_rightly(writer):
    program, x = writer.doubling(Symbol("n"), 1), np.arange(300, dtype=F32)
    for given in (x[::-2], x[1:], np.broadcast_to(x[7], (9,))):
        equal(program.run({"x0": given})[0], 2 * given)


@pytest.mark.parametrize("on_device", [False, True])
def test_outputs_share_memory_with_nothing(writer, on_device):
    x, y, w = vector(2), vector(2), weight(floats(10, 20))
    program = writer.program((x,), [alone(writer.add(y, x, w))], (y, y, x, w))
    given = floats(1, 2)
    feed = program.to_device({"x0": given}) if on_device else {"x0": given}
    first = program.run(feed)
    for array in map(np.asarray, program.run(feed)):
        array += 100
    for _ in range(3):
        program.run({"x0": floats(5, 5)})
    np.asarray(first[0])[:] = 0
    equal(given, [1, 2])
    equal(first[1:], [[11, 22], [1, 2], [10, 20]])
    equal(program.run(feed), [[11, 22], [11, 22], [1, 2], [10, 20]])


def test_a_size_that_a_kernel_computes_is_read_once(writer):
    count, x, size = Symbol("count"), vector(1), vector(1, I64)
    y = vector(count)
    plan = [
        alone(writer.launch("size[i] = x[i]", 1, size=size, x=x)),
        read(size, count),
        alone(writer.launch("y[i] = i", count, y=y)),
    ]
    program = writer.program((x,), plan, (y,))
    for length in (3, 0, 70):
        equal(program.run({"x0": floats(length)})[0], np.arange(length))
        assert program.host_reads == 1


def test_a_size_that_the_caller_gives_needs_no_read(writer):
    count, size = Symbol("count"), vector(1, I64)
    y = vector(count)
    plan = [read(size, count), alone(writer.launch("y[i] = i", count, y=y))]
    program = writer.program((size,), plan, (y,))
    equal(program.run({"x0": np.array([2])})[0], [0, 1])
    assert program.host_reads == 0


def test_checks_run_once_for_each_size_but_fail_every_time(writer, monkeypatch):
    n = Symbol("axis 0 of input 'x0'")
    check = Node.of(p.Require(n, p.Relation.AT_MOST, 3, "too long"), [], [], Origin("Add", "a"))
    sizes = Node.of(p.Sizes((n,), (1,), I64), [], [TensorType(I64, (1,))], None)
    x, y = vector(n), vector(1, I64)
    program = writer.program((x,), [Host(Graph((), (check, sizes), sizes.outputs), (), (y,))], (y,))
    calls, evaluate = [], steps.evaluate
    monkeypatch.setattr(steps, "evaluate", lambda *given: calls.append(1) or evaluate(*given))
    for length in (2, 3, 2, 3):
        (result,) = program.run({"x0": np.zeros(length, F32)})
        equal(result, [length])
        result += 1
    assert len(calls) == 2
    for _ in range(2):
        with pytest.raises(compiler.Error, match=r"Add node 'a'.*axis 0 of input 'x0' is 4"):
            program.run({"x0": np.zeros(4, F32)})


def test_branches_may_differ_in_shape(writer):
    n, length = Symbol("n"), Symbol("length")
    x, inner, doubled, y = vector(n), vector(n), vector(n), vector(length)
    then = Block((inner,), (alone(writer.add(doubled, inner, inner)),), (doubled,))
    otherwise = Block((vector(n),), (), (weight(floats(7)),))
    z = vector(length)
    plan = [Branch(n - 2, then, otherwise, (x,), (y,), (length,)), alone(writer.add(z, y, y))]
    program = writer.program((x,), plan, (z,))
    equal(program.run({"x0": floats(1, 2, 3)})[0], [4, 8, 12])
    equal(program.run({"x0": floats(1, 2)})[0], [14])


def test_a_loop_grows_what_it_carries_and_stacks_until_told_to_stop(writer):
    length, rows, at, more = Symbol("length"), Symbol("rows"), Symbol("at"), Symbol("more")
    x, limit = vector(1), vector(1)
    state, captured, longer = vector(length), vector(1), vector(length + 1)
    flag, row = vector(1, I32), vector(2)
    launches = (
        writer.launch(
            "y[i] = i + 1 < count ? x[i] : at", length + 1, {"at": at}, y=longer, x=state
        ),
        writer.launch("flag[0] = at + 1 < limit[0]", 1, {"at": at}, flag=flag, limit=captured),
        writer.launch("row[i] = at + i", 2, {"at": at}, row=row),
    )
    inside = (LaunchSequence(launches, (), (longer, flag, row)), read(flag, more))
    outputs = (vector(length), Buffer(F32, (rows, 2)))
    body = Block((state, captured), inside, (longer, row))
    loop = HostLoop(2**63 - 1, at, body, more, 1, (x, limit), outputs, (length, rows))
    program = writer.program((x, limit), [loop], outputs)
    for trips in (1, 70, 70, 5):
        carried, stack = program.run({"x0": floats(-1), "x1": floats(trips)})
        equal(carried, np.arange(-1, trips))
        equal(stack, np.arange(trips)[:, None] + [0, 1])
        assert program.host_reads == trips


def test_a_loop_without_iterations_stacks_nothing(writer):
    n, state, text = Symbol("n"), vector(2), weight(np.array(["a"], STRING))
    x, y = vector(n), vector(2)
    outputs = (vector(2), Buffer(F32, (n, 2)), Buffer(STRING, (n, 1)))
    body = Block((state,), (alone(writer.add(y, state, state)),), (y, state, text))
    loop = HostLoop(n, Symbol("at"), body, 1, 1, (weight(floats(1, 3)),), outputs, ())
    program = writer.program((x,), [loop], outputs)
    last, stack, texts = program.run({"x0": floats()})
    assert (last.tolist(), stack.shape, texts.shape) == ([1, 3], (0, 2), (0, 1))
    last, stack, texts = program.run({"x0": floats(0, 0)})
    assert (last.tolist(), stack.tolist()) == ([4, 12], [[1, 3], [2, 6]])
    assert (texts.tolist(), program.host_reads) == ([["a"], ["a"]], 0)


def test_a_fault_names_its_node_and_does_not_outlast_its_run(writer):
    x, y = vector(1), vector(1)
    launch = writer.launch("y[0] = x[0]; if (x[0] < 0) *status = 2", 1, y=y, x=x, status=STATUS)
    program = writer.program((x,), [alone(launch)], (y,), (None, Origin("Gather", "g")))
    with pytest.raises(compiler.Error, match="Gather node 'g': an index is out of range") as caught:
        program.run({"x0": floats(-1)})
    assert (caught.value.stage, caught.value.category) == ("run", "shape")
    equal(program.run({"x0": floats(1)})[0], [1])


def test_sizes_past_32_bit_indexing_are_refused_before_anything_is_allocated(writer):
    n = Symbol("n")
    x, y = vector(n), vector(n * n)
    sequence = LaunchSequence((writer.launch("y[i] = 0", n * n, y=y),), (), (y,), (n * n,))
    with pytest.raises(compiler.Error, match="4900000000 elements") as caught:
        writer.program((x,), [sequence], (y,)).run({"x0": np.zeros(70_000, F32)})
    assert caught.value.category == "limit"


def test_weights_are_converted_from_any_view(writer):
    source = np.random.default_rng(0).normal(size=(3, 700, 900)).astype(F32)
    views = [source.transpose(2, 0, 1), source[:, ::-1], np.broadcast_to(source[0, 0, 0], (5,))]
    views += [source[:0], source[0, 0, 0, ...]]
    results = writer.program((), [], tuple(weight(view, F16) for view in views)).run({})
    for result, view in zip(results, views, strict=True):
        equal(result, view.astype(F16), strict=True)


def test_equal_weights_are_stored_once_and_host_copies_are_let_go():
    first = np.zeros(1 << 20, F32)
    nearly = first.copy()
    nearly[12345] = -0.0
    program = Writer("sim:sm_80").program((), [], tuple(map(weight, (first, first.copy(), nearly))))
    assert 2 * first.nbytes < program.peak_device_bytes < 2.1 * first.nbytes
    alive = weakref.ref(first)
    del first
    gc.collect()
    assert alive() is None
    assert [np.signbit(result).sum() for result in program.run({})] == [0, 0, 1]


def test_threads_may_share_a_program(writer):
    program = writer.doubling(Symbol("n"), 3)

    def run(length):
        x = np.full(length, length, F32)
        return all((program.run({"x0": x})[0] == 8 * x).all() for _ in range(10))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(run, [10, 500, 77, 500]))


def test_a_thousand_shapes_leave_memory_bounded(monkeypatch):
    monkeypatch.setattr(memory, "IDLE_LIMIT_BYTES", 8 << 10)
    # A remembered shape holds a graph only if it came twice, so many would make the count vary.
    monkeypatch.setattr(steps, "_MOST_REMEMBERED", 8)
    program = Writer("sim:sm_80").doubling(Symbol("n"), 3)
    before = None
    for call, length in enumerate(np.random.default_rng(0).integers(1, 2048, 1000)):
        program.run({"x0": np.ones(length, F32)})
        if call == 500:
            gc.collect()
            before = len(gc.get_objects())
    gc.collect()
    assert len(gc.get_objects()) < before + 200
    assert program.peak_device_bytes < 12 * 2048 * 4


def test_profile_times_each_launch_and_benchmark_each_call(writer):
    program, feed = writer.doubling(100, 3), {"x0": np.ones(100, F32)}
    times = program.profile(feed)
    assert [(each.name, each.kind) for each in times] == [(program.kernels[0].name, "map")] * 3
    assert all(each.ms >= 0 for each in times)
    assert len(program.benchmark(feed, 4)) == 4
