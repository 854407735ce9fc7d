"""The simulator's device memory is host memory, so NumPy can play the other library."""

import ctypes
import gc
import weakref

import numpy as np
import pytest

import compiler
from compiler.ir.dims import Symbol
from compiler.runtime import dlpack
from compiler.runtime.device import view
from tests.compiler.network import Network
from tests.compiler.runtime.plans import Writer


@pytest.fixture(scope="module")
def program():
    return Writer("sim:sm_80").doubling(Symbol("n"), 2)


class Relabelled:
    """An array that claims to be on another device."""

    def __init__(self, array, device):
        self.array, self.device = array, device

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__()
        dlpack._contents(capsule).device_type = self.device[0]
        return capsule


def consume(array):
    return np.from_dlpack(Relabelled(array, (1, 0)))


def foreign(program, values, change=lambda array: array):
    placed = program.to_device({"x0": np.array(values, np.float32)})["x0"]
    return Relabelled(change(view(dlpack.tensor_of(placed))), placed.__dlpack_device__())


def test_device_inputs_give_device_outputs(program):
    (y,) = program.run({"x0": foreign(program, [1, 2, 3])})
    assert isinstance(y, compiler.DeviceArray)
    assert (y.shape, y.dtype) == ((3,), np.float32)
    assert consume(y).tolist() == y.numpy().tolist() == [4, 8, 12]
    assert program.run({"x0": y})[0].numpy().tolist() == [16, 32, 48]


def test_misaligned_and_empty_inputs_are_taken(program):
    (y,) = program.run({"x0": foreign(program, [1, 2, 3], lambda array: array[1:])})
    assert y.numpy().tolist() == [8, 12]
    assert consume(program.run({"x0": foreign(program, [])})[0]).shape == (0,)


def test_an_exported_result_outlives_later_runs_and_its_program():
    program = Writer("sim:sm_80").doubling(1, 2)
    kept = consume(program.run({"x0": foreign(program, [1])})[0])
    for _ in range(3):
        program.run({"x0": foreign(program, [5])})
    del program
    gc.collect()
    assert kept.tolist() == [4]


def test_an_input_is_let_go_after_the_run(program):
    given = foreign(program, [1])
    alive = weakref.ref(given.array)
    program.run({"x0": given})
    del given
    assert alive() is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda array: array[::2], "input 'x0' must be contiguous, and is not on axis 0"),
        (lambda array: array.view(np.int32), "input 'x0' must be float32, not int32"),
        (lambda array: array.reshape(2, 2), "input 'x0' must have 1 axes"),
    ],
)
def test_a_wrong_device_input_is_named(program, change, message):
    with pytest.raises(compiler.Error, match=message):
        program.run({"x0": foreign(program, [1, 2, 3, 4], change)})


def test_an_array_on_another_device_is_refused(program):
    elsewhere = Relabelled(np.ones(1, np.float32), (2, 1))
    for each in (program, Writer("cpu").doubling(1, 1)):
        with pytest.raises(compiler.Error, match="input 'x0' is on DLPack device 2, number 1"):
            each.run({"x0": elsewhere})


def test_a_library_with_the_c_exchange_api_is_waited_for_once(monkeypatch):
    def describe(given, described):
        given.capsule = given.array.__dlpack__()
        described[0] = dlpack._contents(given.capsule)
        described[0].device_type, described[0].device_id = given.device
        return 0

    def current_stream(device_type, device_id, stream):
        stream[0] = 77
        return 0

    api = dlpack._ExchangeApi(major=1)
    api.describe = dlpack._Describe(describe)
    api.current_stream = dlpack._CurrentStream(current_stream)
    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    name = b"dlpack_exchange_api"
    capsule = new_capsule(("PyCapsule_New", ctypes.pythonapi))(ctypes.addressof(api), name, None)

    class Exchanged(Relabelled):
        __dlpack_c_exchange_api__ = capsule
        __dlpack__ = None

    net = Network()
    program = compiler.compile(net.model(net.input("a", [2]) + net.input("b", [2])), "sim:sm_80")
    placed = program.to_device({"a": np.float32([1, 2]), "b": np.float32([30, 40])})
    feed = {
        key: Exchanged(view(dlpack.tensor_of(each)), each.__dlpack_device__())
        for key, each in placed.items()
    }
    awaited = []
    monkeypatch.setattr(program._engine.gpu.driver, "synchronize_stream", awaited.append)
    assert program.run(feed)[0].numpy().tolist() == [31, 42]
    assert awaited == [77]
