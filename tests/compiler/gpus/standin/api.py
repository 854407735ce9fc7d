"""The functions that the stand-in exports, with the C types of hip_runtime_api.h and hiprtc.h."""

import ctypes
import json
import os
import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass

from compiler.toolchains.hiprtc import find_hiprtc
from tests.compiler.gpus.standin.machine import (
    Event,
    Executable,
    Function,
    Graph,
    Module,
    Refusal,
    Status,
    Stream,
    image_at,
    machine,
    record_of,
    require,
)
from tests.compiler.gpus.standin.settings import settings

_C_TYPES = {"p": "void*", "z": "size_t", "i": "int", "u": "unsigned"}
_HOST_TO_DEVICE, _DEVICE_TO_HOST, _DEVICE_TO_DEVICE = 1, 2, 3
_VERSION = 6_03_42134
_KERNEL_NODE = struct.Struct("3IPP3IPI")  # hipKernelNodeParams
_EVENT_DISABLE_SYSTEM_FENCE = 0x2000_0000

FUNCTIONS = {}
_TEXTS = {
    status: ctypes.create_string_buffer(status.name.lower().replace("_", " ").encode())
    for status in Status
}
_errors = []
_sources = {}


@dataclass(frozen=True)
class Export:
    body: Callable
    types: str

    def definition(self):
        name = self.body.__name__
        parameters = ", ".join(f"{_C_TYPES[each]} a{at}" for at, each in enumerate(self.types))
        words = "".join(f"(long)a{at}, " for at in range(len(self.types)))
        return f'long {name}({parameters}) {{ return forward("{name}", (long[]){{{words}0}}); }}\n'


def export(types):
    return lambda body: FUNCTIONS.setdefault(body.__name__, Export(body, types))


def dispatch(name, arguments):
    function = FUNCTIONS[name]
    try:
        return function.body(*(ctypes.c_long * len(function.types)).from_address(arguments)) or 0
    except Refusal as refusal:
        if refusal.status is not Status.NO_DEVICE:
            print(f"stand-in: {name}: {refusal}", file=sys.stderr)
        _errors[:] = [refusal.status]
        return refusal.status


def _store(address, layout, value):
    require(address, Status.INVALID_ARGUMENT, "a null pointer for a result")
    data = struct.pack(layout, value)
    ctypes.memmove(address, data, len(data))


def _real(name, *arguments):
    function = ctypes.CDLL(str(find_hiprtc().library))[name]
    return function(*map(ctypes.c_long, arguments))


@export("pppipp")
def hiprtcCreateProgram(program, source, *rest):
    status = _real("hiprtcCreateProgram", program, source, *rest)
    _sources[ctypes.c_long.from_address(program).value] = ctypes.string_at(source).decode()
    return status


@export("pp")
def hiprtcGetCode(program, code):
    status = _real("hiprtcGetCode", program, code)
    record = record_of(image_at(code))
    record.parent.mkdir(exist_ok=True)
    draft = record.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps(_sources.pop(program)))
    draft.replace(record)
    return status


@export("p")
def hipRuntimeGetVersion(version):
    _store(version, "i", _VERSION)


@export("")
def hipGetLastError():
    return _errors.pop() if _errors else 0


@export("i")
def hipGetErrorString(status):
    return ctypes.addressof(_TEXTS.get(status, _TEXTS[Status.ILLEGAL_STATE]))


@export("p")
def hipGetDeviceCount(count):
    _store(count, "i", len(settings().cards))
    require(settings().cards, Status.NO_DEVICE, "there is no card")


@export("pi")
def hipGetDevicePropertiesR0600(properties, device):
    require(0 <= device < len(settings().cards), Status.INVALID_DEVICE, f"no device {device}")
    card = settings().cards[device]
    ctypes.memset(properties, 0, 1472)
    _store(properties, "256s", f"Stand-in {card.partition(':')[0]} (simulated)".encode())
    # multiProcessorCount. Each card has 8 compute units, which RDNA counts in pairs by default.
    in_pairs = card.startswith("gfx1") and os.environ.get("GPU_ENABLE_WGP_MODE") != "0"
    _store(properties + 388, "i", 4 if in_pairs else 8)
    _store(properties + 1160, "256s", card.encode())  # gcnArchName


@export("p")
def hipGetDevice(device):
    machine()
    _store(device, "i", 0)


@export("pz")
def hipMalloc(result, size):
    memory = machine().device_memory
    left = settings().memory_bytes - sum(memory.values())
    require(0 <= size <= left, Status.OUT_OF_MEMORY, f"{size} bytes wanted, {left} left")
    address = machine().simulator.allocate(size)
    memory[address] = size
    _store(result, "P", address)


@export("pzu")
def hipHostMalloc(result, size, flags):
    address = machine().simulator.allocate(size)
    machine().pinned_memory[address] = size
    _store(result, "P", address)


def _free(address, memory):
    require(address in memory, Status.INVALID_ARGUMENT, f"{address:#x} is no such allocation")
    machine().drain()
    del memory[address]
    machine().simulator.free(address)


@export("p")
def hipFree(address):
    _free(address, machine().device_memory)


@export("p")
def hipHostFree(address):
    _free(address, machine().pinned_memory)


def _queue_copy(destination, source, size, kind, stream):
    ends = (machine().on_device(source, size), machine().on_device(destination, size))
    expected = {
        _HOST_TO_DEVICE: (False, True),
        _DEVICE_TO_HOST: (True, False),
        _DEVICE_TO_DEVICE: (True, True),
    }
    require(ends == expected.get(kind), Status.INVALID_ARGUMENT, "out of bounds, or the wrong kind")
    machine().enqueue(stream, lambda: ctypes.memmove(destination, source, size))


def _synchronize(stream):
    machine().find(stream, Stream)
    machine().drain()


@export("ppzip")
def hipMemcpyAsync(*copy):
    _queue_copy(*copy)


@export("ppzip")
def hipMemcpyWithStream(*copy):
    _queue_copy(*copy)
    _synchronize(copy[-1])


@export("pu")
def hipStreamCreateWithFlags(result, flags):
    require(flags in (0, 1), Status.INVALID_ARGUMENT, f"flags {flags}")
    _store(result, "P", machine().register(Stream()))


@export("p")
def hipStreamDestroy(stream):
    machine().release(stream, Stream)


@export("p")
def hipStreamSynchronize(stream):
    _synchronize(stream)


@export("")
def hipDeviceSynchronize():
    machine().drain()


@export("pp")
def hipModuleLoadData(result, image):
    _store(result, "P", machine().register(machine().load(image_at(image))))


@export("p")
def hipModuleUnload(module):
    machine().release(module, Module).is_loaded = False


@export("ppp")
def hipModuleGetFunction(result, handle, name):
    module, name = machine().find(handle, Module), ctypes.string_at(name).decode()
    require(name in module.kernels, Status.NAME_NOT_FOUND, f"no kernel {name}")
    _store(result, "P", machine().register(Function(module, module.kernels[name])))


def _kernel_work(function, grid, block, shared_bytes, parameters, extra):
    require(grid[1:] == block[1:] == (1, 1), Status.INVALID_CONFIGURATION, "only x is simulated")
    require(parameters and not extra, Status.INVALID_ARGUMENT, "only kernelParams is simulated")
    kernel = machine().find(function, Function)
    return machine().launch(kernel, grid[0], block[0], shared_bytes, parameters)


@export("puuuuuuuppp")
def hipModuleLaunchKernel(function, x, y, z, tx, ty, tz, shared_bytes, stream, parameters, extra):
    work = _kernel_work(function, (x, y, z), (tx, ty, tz), shared_bytes, parameters, extra)
    machine().enqueue(stream, work)


@export("pu")
def hipGraphCreate(result, flags):
    require(not flags, Status.INVALID_ARGUMENT, f"flags {flags}")
    _store(result, "P", machine().register(Graph()))


@export("pppzp")
def hipGraphAddKernelNode(result, handle, dependencies, count, parameters):
    graph = machine().find(handle, Graph)
    before = set(struct.unpack(f"{count}P", ctypes.string_at(dependencies, 8 * count)))
    require(before <= graph.nodes.keys(), Status.INVALID_ARGUMENT, "a dependency is no node")
    fields = _KERNEL_NODE.unpack(ctypes.string_at(parameters, _KERNEL_NODE.size))
    tx, ty, tz, extra, function, x, y, z, arguments, shared_bytes = fields
    work = _kernel_work(function, (x, y, z), (tx, ty, tz), shared_bytes, arguments, extra)
    node = next(machine().numbers)
    graph.nodes[node] = (work, before)
    _store(result, "P", node)


@export("ppz")
def hipGraphInstantiateWithFlags(result, graph, flags):
    _store(result, "P", machine().register(Executable(machine().find(graph, Graph).schedule())))


@export("p")
def hipGraphDestroy(graph):
    machine().release(graph, Graph)


@export("pp")
def hipGraphLaunch(graph, stream):
    for work in machine().find(graph, Executable).work:
        machine().enqueue(stream, work)


@export("p")
def hipGraphExecDestroy(graph):
    work = machine().find(graph, Executable).work
    is_queued = not machine().fault and any(each in machine().queue for each in work)
    require(not is_queued, Status.ILLEGAL_STATE, "a launch of the graph is queued")
    machine().release(graph, Executable)


@export("pu")
def hipEventCreateWithFlags(result, flags):
    require(flags in (0, _EVENT_DISABLE_SYSTEM_FENCE), Status.INVALID_ARGUMENT, f"flags {flags}")
    _store(result, "P", machine().register(Event(has_system_fence=not flags)))


@export("pp")
def hipEventRecord(event, stream):
    machine().enqueue(stream, machine().find(event, Event).happen)


@export("ppp")
def hipEventElapsedTime(result, *events):
    start, end = (machine().find(each, Event).time for each in events)
    require(start and end, Status.NOT_READY, "an event has not happened yet")
    _store(result, "f", (end - start) * 1000)


@export("p")
def hipEventDestroy(event):
    machine().release(event, Event)
