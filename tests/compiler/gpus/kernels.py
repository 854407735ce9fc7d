"""Runs a kernel written in a test, on any driver."""

import ctypes

import numpy as np

from compiler.hardware.architectures import GPUS
from compiler.plan import Kernel
from compiler.runtime.driver import Call
from compiler.runtime.sim import SimDriver
from compiler.toolchains.simulator import Simulator

AMD = ("gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1201")


def kernels_of(architecture, source, names):
    """The first kernel carries the source of all."""
    text = f'#include "{GPUS[architecture].header}"\n{source}'
    return [Kernel(name, "test", "" if at else text) for at, name in enumerate(names)]


class Module:
    def __init__(self, driver, code):
        self.driver = driver
        with driver:
            self.handle = driver.load(code.image)

    def run(self, name, *arguments, threads, blocks=1, shared_bytes=0, tensor_maps=()):
        """Arrays go to the device, and are updated in place afterwards."""
        driver = self.driver
        arrays = {at: each for at, each in enumerate(arguments) if isinstance(each, np.ndarray)}
        with driver:
            addresses = {at: driver.allocate(each.nbytes) for at, each in arrays.items()}
            for at, each in arrays.items():
                driver.upload(addresses[at], each.ctypes.data, each.nbytes)
            words = [ctypes.c_int64(addresses.get(at, each)) for at, each in enumerate(arguments)]
            encoded = [
                driver.encode_tensor_map(m, addresses[m.buffer] + m.offset, m.sizes, m.strides)
                for m in tensor_maps
            ]
            words[:0] = map(ctypes.create_string_buffer, encoded)
            pointers = (ctypes.c_void_p * len(words))(*map(ctypes.addressof, words))
            function = driver.function(self.handle, name, shared_bytes)
            parameters = ctypes.addressof(pointers), len(words), len(tensor_maps)
            call = Call(function, threads, shared_bytes, *parameters)
            driver.launch(call, blocks)
            for at, each in arrays.items():
                driver.download(each.ctypes.data, addresses[at], each.nbytes)
            driver.synchronize()
            for address in addresses.values():
                driver.free(address)


def simulate(architecture, source, names):
    card = GPUS[architecture]
    return Module(SimDriver(card), Simulator(card).build(kernels_of(architecture, source, names)))
