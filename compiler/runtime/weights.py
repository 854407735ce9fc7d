"""Takes the weights out of a plan, and puts them on a device once."""

import dataclasses
import gc
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from compiler.files.memory_map import files_of, release
from compiler.ir.graph import Graph, Node, Value
from compiler.ir.primitives import Constant
from compiler.ir.types import STRING, Array, DType
from compiler.plan import (
    ALIGNMENT,
    Block,
    Branch,
    Buffer,
    Host,
    LaunchSequence,
    Plan,
    Reservation,
    Step,
)
from compiler.runtime.device import Device, Tensor, aligned

# A piece fits in a core's cache, which is what makes a transposing copy fast.
_PIECE_ELEMENTS = 1 << 18
_MOST_THREADS = 8
"""More only wait for one another, at the interpreter's lock and in the driver."""
_WORTH_COLLECTING_BYTES = 32 << 20
_RESIDENT_BYTES = 16 << 20
_FAR_BYTES = 1024
_SAMPLES = 64
_MOST_LOOKALIKES = 4


def detach(plan: Plan) -> tuple[Plan, dict[Buffer, Array]]:
    """The plan with empty buffers for its weights, and their contents.

    Equal weights become one. Strings stay in the plan, since they never go to a device.
    """
    contents: dict[Buffer, Array] = {}
    lookalikes: dict[object, list[Buffer]] = {}

    @cache
    def emptied(buffer: Buffer) -> Buffer:
        array = buffer.contents
        if array is None or buffer.dtype == STRING:
            return buffer
        candidates = lookalikes.setdefault((buffer.dtype, *_outline(array)), [])
        for candidate in candidates[:_MOST_LOOKALIKES]:
            if _are_identical(contents[candidate], array):
                return candidate
        empty = Buffer(buffer.dtype, buffer.shape)
        candidates.append(empty)
        contents[empty] = array
        return empty

    return dataclasses.replace(plan, main=_replace_in_block(plan.main, emptied)), contents


def _outline(array: Array) -> tuple[object, ...]:
    """Cheap to find, and nearly always different for different weights."""
    samples = array.flat[:: max(1, array.size // _SAMPLES) | 1]
    return array.dtype, array.shape, samples.tobytes()


def _are_identical(one: Array, other: Array) -> bool:
    if one is other or one.__array_interface__ == other.__array_interface__:
        return True
    pairs = zip(_pieces(one), _pieces(other), strict=True)
    return all(left.tobytes() == right.tobytes() for left, right in pairs)


def _replace_in_block(block: Block, new: Callable[[Buffer], Buffer]) -> Block:
    steps = tuple(_replace_in_step(step, new) for step in block.steps)
    return dataclasses.replace(block, steps=steps, results=tuple(map(new, block.results)))


def _replace_in_step(step: Step, new: Callable[[Buffer], Buffer]) -> Step:
    if isinstance(step, LaunchSequence):
        launches = tuple(
            dataclasses.replace(launch, buffers=tuple(map(new, launch.buffers)))
            for launch in step.launches
        )
        return dataclasses.replace(step, launches=launches)
    if isinstance(step, Reservation):
        return step
    inputs = tuple(map(new, step.inputs))
    if isinstance(step, Host):
        return dataclasses.replace(step, inputs=inputs, graph=_isolated(step.graph))
    if isinstance(step, Branch):
        then, otherwise = _replace_in_block(step.then, new), _replace_in_block(step.otherwise, new)
        return dataclasses.replace(step, inputs=inputs, then=then, otherwise=otherwise)
    return dataclasses.replace(step, inputs=inputs, body=_replace_in_block(step.body, new))


def _isolated(graph: Graph) -> Graph:
    """A copy whose parameters do not lead back, through their producers, to every weight, and
    whose constants are not views of the model's file."""
    copies = {value: Value(value.type) for value in graph.params}
    nodes = []
    for node in graph.nodes:
        inputs, types = [copies[each] for each in node.inputs], [v.type for v in node.outputs]
        op = node.op
        op = Constant(op.array.copy(), op.wider) if isinstance(op, Constant) else op
        nodes.append(Node.of(op, inputs, types, node.origin))
        copies.update(zip(node.outputs, nodes[-1].outputs, strict=True))
    params, results = (
        tuple(map(copies.__getitem__, each)) for each in (graph.params, graph.results)
    )
    return Graph(params, tuple(nodes), results)


def upload(device: Device, contents: dict[Buffer, Array], cores: int) -> dict[Buffer, Tensor]:
    """Empties `contents`, so that each host copy can go as soon as it has been converted."""
    sizes = {b: a.size * b.dtype.itemsize for b, a in contents.items()}
    with device.current:
        memory = device.allocate(sum(map(aligned, sizes.values())) + ALIGNMENT)
    files = files_of(contents.values())
    # Saving host memory costs time: a collection scans the caller's whole heap, and each release
    # makes every thread fault its pages in again. It pays only where the copy lies there too.
    is_thrifty = device.uses_host_memory
    if is_thrifty and memory.size >= _WORTH_COLLECTING_BYTES:
        # Nodes and values form cycles, so dead graphs hold the host copies until a collection.
        gc.collect()
        release(files)
    tensors: dict[Buffer, Tensor] = {}
    pending: deque[tuple[int, Array, DType] | None] = deque()
    address = memory.address
    for buffer in list(contents):
        array = contents.pop(buffer)
        tensors[buffer] = Tensor(buffer.dtype, array.shape, address, memory)
        pending.extend(_placed(_pieces(array), address, buffer.dtype))
        address += aligned(sizes[buffer])

    def convert() -> None:
        with device.current, np.errstate(all="ignore"):
            converted = 0
            while piece := pending.popleft():
                place, array, dtype = piece
                device.write(place, _gathered(array), dtype)
                converted += array.nbytes
                if is_thrifty and converted >= _RESIDENT_BYTES:
                    converted = 0
                    release(files)

    helpers = min(cores - 1, _MOST_THREADS - 1, memory.size // _PIECE_ELEMENTS // 4)
    pending.extend([None] * (helpers + 1))
    with ThreadPoolExecutor(max(helpers, 1)) as threads:
        started = [threads.submit(convert) for _ in range(helpers)]
        convert()
        for each in started:
            each.result()
    with device.current:
        device.synchronize()
    release(files)
    return tensors


def _gathered(piece: Array) -> Array:
    """Elements far apart evict each other from the cache, so they are first copied as they lie."""
    is_scattered = piece.ndim > 1 and abs(piece.strides[-1]) >= _FAR_BYTES
    return piece.copy(order="K") if is_scattered else piece


def _pieces(array: Array) -> Iterator[Array]:
    """Small parts that follow one another in row-major order."""
    if array.size <= _PIECE_ELEMENTS:
        yield array
    elif rows := _PIECE_ELEMENTS // (array.size // len(array)):
        yield from (array[first : first + rows] for first in range(0, len(array), rows))
    else:
        for row in array:
            yield from _pieces(row)


def _placed(
    pieces: Iterable[Array], address: int, dtype: DType
) -> Iterator[tuple[int, Array, DType]]:
    for piece in pieces:
        yield address, piece, dtype
        address += piece.size * dtype.itemsize
