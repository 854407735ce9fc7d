"""The stand-in's GPU. Queued work waits until something synchronises, as late as a GPU may."""

import ctypes
import hashlib
import itertools
import json
import os
import re
import struct
import sys
import time
from collections import deque
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache

from compiler.errors import Error
from compiler.hardware.architectures import GPUS
from compiler.plan import Kernel
from compiler.runtime.driver import Call
from compiler.runtime.sim import SimDriver
from compiler.toolchains.build import build
from compiler.toolchains.hsaco import KernelMetadata, read_kernels
from compiler.toolchains.simulator import Simulator
from tests.compiler.gpus.standin.settings import settings


class Status(IntEnum):
    """Values of hipError_t."""

    NO_ERROR = 0
    INVALID_ARGUMENT = 1
    OUT_OF_MEMORY = 2
    INVALID_CONFIGURATION = 9
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    NO_BINARY_FOR_GPU = 209
    INVALID_HANDLE = 400
    ILLEGAL_STATE = 401
    NAME_NOT_FOUND = 500
    NOT_READY = 600
    ILLEGAL_MEMORY_ACCESS = 700


class Refusal(Exception):
    def __init__(self, status, reason):
        super().__init__(reason)
        self.status = status


def require(condition, status, reason):
    if not condition:
        raise Refusal(status, reason)


class Stream:
    """Stream capture is not offered: on a card, any thread that synchronises would break it."""


@dataclass(eq=False)
class Module:
    library: object
    kernels: dict[str, KernelMetadata]
    is_loaded: bool = True


@dataclass(eq=False)
class Function:
    module: Module
    metadata: KernelMetadata


@dataclass(eq=False)
class Graph:
    nodes: dict = field(default_factory=dict)
    """Each node's work, and the nodes that it depends on."""

    def schedule(self):
        """The work in the order furthest from that of insertion, so that a missing edge shows."""
        done = {}
        while len(done) < len(self.nodes):
            node = max(
                node
                for node, (_, before) in self.nodes.items()
                if node not in done and before <= done.keys()
            )
            done[node] = self.nodes[node][0]
        return list(done.values())


@dataclass(eq=False)
class Executable:
    work: list


@dataclass(eq=False)
class Event:
    has_system_fence: bool
    time: float | None = None

    def happen(self):
        self.time = time.perf_counter()


@dataclass
class Machine:
    architecture: object
    simulator: SimDriver
    handles: dict = field(default_factory=dict)
    device_memory: dict = field(default_factory=dict)
    pinned_memory: dict = field(default_factory=dict)
    queue: deque = field(default_factory=deque)
    fault: Refusal | None = None
    numbers: itertools.count = field(default_factory=lambda: itertools.count(0x1000, 0x10))

    def register(self, thing):
        handle = next(self.numbers)
        self.handles[handle] = thing
        return handle

    def find(self, handle, kind):
        thing = self.handles.get(handle)
        require(type(thing) is kind, Status.INVALID_HANDLE, f"{handle:#x} is no {kind.__name__}")
        return thing

    def release(self, handle, kind):
        self.find(handle, kind)
        return self.handles.pop(handle)

    def enqueue(self, stream, work):
        self.find(stream, Stream)
        self.queue.append(work)

    def drain(self):
        while self.queue and not self.fault:
            self.queue.popleft()()
        if self.fault:
            raise self.fault

    def on_device(self, address, size):
        return any(
            start <= address and address + size <= start + length
            for start, length in self.device_memory.items()
        )

    def load(self, image):
        record = record_of(image)
        require(record.exists(), Status.NO_BINARY_FOR_GPU, "hipRTC did not make this image here")
        target = re.search(rb"amdgcn-amd-amdhsa--(gfx[0-9a-f]+)", image)[1].decode()
        require(target == self.architecture.name, Status.NO_BINARY_FOR_GPU, f"built for {target}")
        kernels = {kernel.name: kernel for kernel in read_kernels(image)}
        first, *others = kernels
        unit = [Kernel(first, "", json.loads(record.read_text()))]
        unit += [Kernel(name, "", "") for name in others]
        (code,) = build(Simulator(self.architecture), unit, cores=1, use_cache=True)
        return Module(self.simulator.load(code.image), kernels)

    def launch(self, function, blocks, threads, shared_bytes, parameters):
        """Checks a launch against the real code object, and returns it as work."""
        kernel = function.metadata
        for holds, what in (
            (0 < threads <= kernel.max_threads, f"{threads} threads"),
            (0 < blocks * threads < 2**32, f"{blocks} blocks"),
            (shared_bytes + kernel.shared_bytes <= self.architecture.shared_bytes, "so much LDS"),
        ):
            require(holds, Status.INVALID_CONFIGURATION, f"{kernel.name} cannot have {what}")
        pointers = (ctypes.c_void_p * len(kernel.arguments)).from_address(parameters)
        values = []
        for at, (argument, pointer) in enumerate(zip(kernel.arguments, pointers, strict=True)):
            place = (argument.offset, argument.size)
            require(place == (8 * at, 8), Status.INVALID_ARGUMENT, f"argument {at} is at {place}")
            values.append(value := ctypes.c_int64.from_address(pointer).value)
            is_valid = not argument.is_address or not value or self.simulator.holds(value, 1)
            require(is_valid, Status.INVALID_ARGUMENT, f"argument {at} points at no GPU memory")
        if settings().faulty_kernels and settings().faulty_kernels in kernel.name:
            values[0] = 0
        return lambda: self._execute(function, blocks, threads, shared_bytes, values)

    def _execute(self, function, blocks, threads, shared_bytes, values):
        name = function.metadata.name
        require(
            function.module.is_loaded, Status.ILLEGAL_STATE, f"{name} was unloaded while queued"
        )
        words = [ctypes.c_int64(value) for value in values]
        pointers = (ctypes.c_void_p * len(words))(*map(ctypes.addressof, words))
        entry = self.simulator.function(function.module.library, name, shared_bytes)
        call = Call(entry, threads, shared_bytes, ctypes.addressof(pointers), len(words))
        try:
            self.simulator.launch(call, blocks)
        except Error as error:
            self.fault = Refusal(Status.ILLEGAL_MEMORY_ACCESS, str(error))
            if settings().abort_on_fault:
                print(
                    f"{error}\nMemory access fault by GPU node-2 (Agent handle: 0x5a0de8) on "
                    "address (nil). Reason: Page not present or supervisor privilege.",
                    file=sys.stderr,
                    flush=True,
                )
                os.abort()


@cache
def machine():
    require(settings().cards, Status.NO_DEVICE, "there is no card")
    architecture = GPUS[settings().cards[0].partition(":")[0]]
    return Machine(architecture, SimDriver(architecture))


def image_at(address):
    """HIP is given no length. The section headers are the last thing in a code object."""
    header = ctypes.string_at(address, 64)
    require(header.startswith(b"\x7fELF"), Status.NO_BINARY_FOR_GPU, "the image is not ELF")
    table, entry_size, entries = struct.unpack_from("<Q10xHH", header, 0x28)
    return ctypes.string_at(address, table + entry_size * entries)


def record_of(image):
    return settings().records / hashlib.sha256(image).hexdigest()
