"""Runs a plan on a device."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from compiler.errors import Category, Error
from compiler.ir.types import STRING, Array
from compiler.locks import ProcessLock
from compiler.plan import (
    STATUS,
    Branch,
    Buffer,
    HostLoop,
    Launch,
    LaunchSequence,
    Plan,
    Reservation,
)
from compiler.runtime.caches import InputGuard
from compiler.runtime.device import INPUT_ALIGNMENT, Device, Tensor
from compiler.runtime.dlpack import DeviceArray
from compiler.runtime.engine import Engine, Parameters
from compiler.runtime.gpu import Gpu
from compiler.runtime.memory import Memory
from compiler.runtime.steps import BlockRunner, Context, Frame, fetch


class Executor(Engine):
    """Runs take turns, since they share the arena. The plan's code is already on the device."""

    def __init__(self, plan: Plan, device: Device, weights: Mapping[Buffer, Tensor]) -> None:
        self.gpu = device if isinstance(device, Gpu) else None
        self._device = device
        self._faults = plan.faults
        self._weights = weights
        self._memory = Memory(device)
        self._lock = ProcessLock()
        self._parameters = Parameters([buffer.shape for buffer in plan.main.params])
        caches = {
            x for step in plan.main.steps if isinstance(step, Reservation) for x in step.inputs
        }
        self._is_ordinary = [buffer not in caches for buffer in plan.main.params]
        self._guard = InputGuard(self._memory, self._is_ordinary) if caches else None
        addresses = {buffer: each.address for buffer, each in weights.items() if each.address}
        addresses[STATUS] = device.status.ctypes.data
        self._main = BlockRunner(plan.main, Context(device, self._memory, addresses))
        # Launches have the weights' addresses already; other steps look them up like any buffer.
        passed = _passed_on(plan)
        self._passed = {each: weights[each] for each in passed if each in weights}
        self._passed |= {b: Tensor.on_host(b.contents) for b in passed if b.contents is not None}

    def run(self, arguments: Sequence[Any], on_device: Sequence[bool] | None = None) -> list[Any]:
        with self._lock.current, self._device.current:
            results = self._execute(arguments, None)
            ordinary = itertools.compress(arguments, self._is_ordinary)
            has_device_input = self.gpu and Tensor in map(type, ordinary)
            outputs = self._hand_over(results, on_device if has_device_input else None)
            self._finish()
            return outputs

    def profile(self, arguments: Sequence[Any]) -> list[tuple[Launch, float]]:
        times: list[tuple[Launch, float]] = []
        with self._lock.current, self._device.current:
            self._execute(arguments, times)
            self._finish()
        return times

    def to_device(self, array: Array) -> Any:
        if self.gpu is None or array.dtype == STRING:
            return array
        with self._lock.current, self._device.current:
            self._start()
            tensor = Tensor.on_host(array)
            self._memory.address_of(tensor)
            self._device.synchronize()
        return DeviceArray(self.gpu, tensor.alias())

    def weights(self) -> Sequence[Buffer]:
        return list(self._weights)

    def contents(self, weight: Buffer) -> Array:
        with self._device.current:
            return self._device.read([self._weights[weight]])[0]

    def _start(self) -> None:
        if self.gpu and self.gpu.is_shared:
            # A consumer may drop an earlier result while its own kernels still read it.
            self.gpu.driver.synchronize_device()
        self._memory.start_run()

    def _execute(
        self, arguments: Sequence[Any], times: list[tuple[Launch, float]] | None
    ) -> list[Tensor]:
        frame = Frame(self._passed.copy(), self._parameters.bind(arguments), times)
        self._start()
        self._device.status[0] = 0
        # The caller's memory must outlast the kernels that read it, whatever goes wrong.
        try:
            inputs = [
                x if not is_ordinary and type(x) is Tensor else self._tensor(x)
                for x, is_ordinary in zip(arguments, self._is_ordinary, strict=True)
            ]
            if self._guard:
                self._guard.copy_exposed(inputs)
            return self._main.run(frame, inputs)
        except BaseException:
            self._finish()
            raise
        finally:
            self.host_reads = frame.host_reads

    def _finish(self) -> None:
        """Waits for the device. A kernel's fault replaces any later error, which it may cause."""
        self._device.synchronize()
        if fault := self._device.status[0]:
            origin = self._faults[fault - 1]
            operator, node = (origin.operator, origin.name) if origin else (None, None)
            raise Error(Category.SHAPE, "an index is out of range", operator=operator, node=node)

    def _tensor(self, argument: Tensor | Array) -> Tensor:
        if not isinstance(argument, Tensor):
            return Tensor.on_host(argument)
        address, shape = argument.address, argument.shape
        if argument.buffer_shape not in (None, shape):
            return Tensor.on_host(self._device.read([argument])[0])
        if not address or address % INPUT_ALIGNMENT:
            return self._memory.duplicate(argument)
        # The tensor may belong to a `DeviceArray`, and a run changes those of ordinary inputs.
        return Tensor(argument.dtype, shape, address, argument.owner)

    def _hand_over(self, results: Sequence[Tensor], on_device: Sequence[bool] | None) -> list[Any]:
        """A tensor that this run created is given away once, and a cache stays where it is.

        Any other is copied. Those that stay on a GPU come first, as they need not wait for it.
        """
        outputs: list[Any] = [None] * len(results)
        leaving = []
        for i, tensor in enumerate(results):
            if tensor.buffer_shape:
                outputs[i] = DeviceArray(self.gpu, tensor) if self.gpu else tensor.array
            elif self.gpu and on_device and on_device[i]:
                own = tensor if tensor.is_fresh else self._memory.duplicate(tensor)
                own.is_fresh = False
                outputs[i] = DeviceArray(self.gpu, own.alias())
            else:
                leaving.append(i)
        fetch(self._device, [results[i] for i in leaving])
        for i in leaving:
            tensor = results[i]
            outputs[i] = tensor.array if tensor.is_fresh else np.array(tensor.array, order="C")
            tensor.is_fresh = False
        return outputs


def _passed_on(plan: Plan) -> list[Buffer]:
    """The buffers that are a block's results, or the inputs of a step that launches nothing."""
    buffers = list(plan.main.results)
    for step in plan.main.walk():
        if not isinstance(step, LaunchSequence):
            buffers += step.inputs
        if isinstance(step, Branch):
            buffers += (*step.then.results, *step.otherwise.results)
        elif isinstance(step, HostLoop):
            buffers += step.body.results
    return buffers
