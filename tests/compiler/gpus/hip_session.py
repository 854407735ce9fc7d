"""Checks that run in a process whose HIP is the stand-in. test_hip.py calls each by its name."""

import ctypes
import gc
import multiprocessing
import sys
import threading

import numpy as np
import pytest

import compiler
from compiler.errors import Category, Error
from compiler.hardware.architectures import GPUS
from compiler.runtime.driver import Call
from compiler.runtime.hip import HipDriver, find_card
from compiler.toolchains.hiprtc import Hiprtc
from farm.doctor.cases import elementwise
from tests.compiler.gpus.kernels import Module, kernels_of
from tests.compiler.gpus.standin.machine import Event, machine

_ADD = "KERNEL(64) add(i64* x, i64 amount) { x[thread_index()] += amount; }"


def _code(architecture="gfx942"):
    return Hiprtc(GPUS[architecture]).build(kernels_of(architecture, _ADD, ["add"]))


def the_card_is_named_without_its_features():
    card = find_card()
    assert (card.architecture, card.multiprocessors, card.driver_version) == (
        "gfx942",
        8,
        "HIP 6.3.42134",
    )
    assert compiler.describe_target("auto").name in ("hip", "cuda")


def arguments_keep_all_64_bits():
    x = np.arange(64)
    Module(HipDriver(), _code()).run("add", x, -(2**62) - 1, threads=64)
    np.testing.assert_array_equal(x, np.arange(64) - 2**62 - 1)


def a_graph_keeps_its_arguments_and_survives_a_failed_recording():
    driver, x = HipDriver(), np.zeros(64, np.int64)
    function = driver.function(driver.load(_code().image), "add", 0)
    address = driver.allocate(x.nbytes)
    driver.upload(address, x.ctypes.data, x.nbytes)
    words = (ctypes.c_int64 * 2)(address, 5)
    pointers = (ctypes.c_void_p * 2)(ctypes.addressof(words), ctypes.addressof(words) + 8)
    call, too_wide = (Call(function, n, 0, ctypes.addressof(pointers), 2) for n in (64, 128))
    with pytest.raises(Error, match="hipErrorInvalidConfiguration"):
        driver.record([(call, 1), (too_wide, 1)])

    def launches():
        yield call, 1
        waiting = threading.Thread(target=HipDriver().synchronize_device)
        waiting.start()
        waiting.join()
        yield call, 1

    graph = driver.record(launches())
    words[1] = 1000
    start = driver.mark()
    driver.replay(graph)
    driver.replay(graph)
    end = driver.mark()
    driver.download(x.ctypes.data, address, x.nbytes)
    assert not x.any()
    driver.synchronize()
    assert (x == 20).all()
    assert driver.elapsed_ms(start, end) > 0
    assert not machine().find(int(end), Event).has_system_fence
    with pytest.raises(Error, match=r"over HIP's 2\^32 threads") as raised:
        driver.record([(call, 2**26)])
    assert raised.value.category is Category.LIMIT


def misuse_is_an_error():
    driver, host = HipDriver(), np.zeros(512, np.uint8)
    module = Module(driver, _code())
    for category, status, misuse in (
        ("oom", "OutOfMemory", lambda: driver.allocate(1 << 40)),
        ("device", "NoBinaryForGpu", lambda: driver.load(_code("gfx90a").image)),
        ("device", "NotFound", lambda: driver.function(module.handle, "absent", 0)),
        ("device", "InvalidValue", lambda: module.run("add", host.ctypes.data, 1, threads=1)),
        ("device", "InvalidValue", lambda: driver.free(host.ctypes.data)),
        ("device", "InvalidValue", lambda: driver.upload(driver.allocate(8), host.ctypes.data, 9)),
        (
            "device",
            "Configuration",
            lambda: module.run("add", host, 1, threads=1, shared_bytes=65537),
        ),
    ):
        with pytest.raises(Error, match=status) as raised:
            misuse()
        assert raised.value.category == category


def a_program_runs_profiles_and_gives_everything_back():
    case = elementwise()
    expected = compiler.compile(case.model, "ref").run(case.feed)
    gc.collect()
    handles, allocations = set(machine().handles), set(machine().device_memory)
    program = compiler.compile(case.model, "hip")
    for _ in range(3):
        for actual, wanted in zip(program.run(case.feed), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-5)
    assert all(each.ms > 0 for each in program.profile(case.feed))
    assert all(each.registers for each in program.kernels)
    assert program.to_device(case.feed)["x"].__dlpack_device__() == (10, 0)
    del program
    gc.collect()
    left = {type(machine().handles[each]).__name__ for each in set(machine().handles) - handles}
    assert left <= {"Function"}  # These go with their module.
    assert set(machine().device_memory) == allocations


if __name__ == "__main__":
    failed = []
    for name in sys.argv[1:]:  # A fork gives each a fresh HIP, without importing everything again.
        check = multiprocessing.get_context("fork").Process(target=globals()[name], name=name)
        check.start()
        check.join()
        failed += [name] * bool(check.exitcode)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
