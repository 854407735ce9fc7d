"""NVIDIA's driver, through cuda-bindings."""

import ctypes
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from compiler.errors import Category, Error
from compiler.plan import TensorMap
from compiler.runtime.driver import TENSOR_MAP_BYTES, Call, Card, Driver, Handle

_DLPACK_CUDA = 2
_ORDINAL = 0
_NAME_BYTES = 256
_ALL_IN_PERCENT = 100
_FIRST_WITH_OVERLAP = 9
"""From this generation on, a kernel may start before the previous one ends (programmatic dependent
launch). It waits in `grid_dependency_sync`."""


@cache
def _api() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        message = "cuda-bindings is missing: install onnx-zoo-farm with its `cuda` extra"
        raise Error(Category.DEVICE, message) from error
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:
        raise Error(Category.DEVICE, "found no NVIDIA driver (libcuda.so.1)") from error
    if status:
        raise Error(Category.DEVICE, f"found no usable NVIDIA GPU: {status.name}")
    return driver


def _check(returned: tuple[Any, ...], doing: str) -> Any:
    """Every function returns its status and then its results. This gives the last of those."""
    status = returned[0]
    if status:
        full = status == _api().CUresult.CUDA_ERROR_OUT_OF_MEMORY
        text = (_api().cuGetErrorString(status)[1] or b"unknown").decode()
        message = f"CUDA failed {doing}: {text} ({status.name})"
        raise Error(Category.OOM if full else Category.DEVICE, message)
    return returned[-1]


@cache
def _device() -> Handle:
    return _check(_api().cuDeviceGet(_ORDINAL), "to find a GPU")


@cache
def _context() -> Handle:
    """The primary context, which other libraries share. It is slow to make, so it is kept."""
    return _check(_api().cuDevicePrimaryCtxRetain(_device()), "to make a context")


def _attribute(name: str) -> int:
    which = getattr(_api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(_check(_api().cuDeviceGetAttribute(which, _device()), "to describe the GPU"))


def find_card() -> Card:
    api = _api()
    name = _check(api.cuDeviceGetName(_NAME_BYTES, _device()), "to name the GPU")
    version = _check(api.cuDriverGetVersion(), "to give its version")
    major, minor = _attribute("COMPUTE_CAPABILITY_MAJOR"), _attribute("COMPUTE_CAPABILITY_MINOR")
    return Card(
        name=name.partition(b"\0")[0].decode().strip(),
        architecture=f"sm_{major}{minor}",
        multiprocessors=_attribute("MULTIPROCESSOR_COUNT"),
        driver_version=f"CUDA {version // 1000}.{version % 1000 // 10}",
    )


@dataclass(frozen=True)
class _Graph:
    executable: Handle
    source: Handle
    """It is kept for its nodes, by which an update names a launch."""
    nodes: list[Handle]
    parameters: list[Handle]
    """Of each node. An update changes few of their fields, and they are slow to make."""


class CudaDriver(Driver):
    can_update_graphs = True
    dlpack_device = (_DLPACK_CUDA, _ORDINAL)

    def __init__(self) -> None:
        self._api = api = _api()
        self._context = _context()
        with self:
            flags = int(api.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self._stream = _check(api.cuStreamCreate(flags), "to make a stream")
        self.stream = int(self._stream)
        self._edge = api.CUgraphEdgeData()
        if _attribute("COMPUTE_CAPABILITY_MAJOR") >= _FIRST_WITH_OVERLAP:
            self._edge.from_port = api.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
            self._edge.type = int(api.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)

    def __enter__(self) -> None:
        _check(self._api.cuCtxPushCurrent(self._context), "to enter its context")

    def __exit__(self, *exception: object) -> None:
        self._api.cuCtxPopCurrent()

    def close(self) -> None:
        with self:
            _check(self._api.cuStreamDestroy(self._stream), "to destroy a stream")

    def allocate(self, size: int) -> int:
        return int(_check(self._api.cuMemAlloc(size), f"to allocate {size} bytes"))

    def free(self, address: int) -> None:
        _check(self._api.cuMemFree(address), "to free memory")

    def allocate_pinned(self, size: int) -> int:
        # With unified addressing, which every 64-bit system has, the GPU sees the same address.
        flags = self._api.CU_MEMHOSTALLOC_DEVICEMAP
        return int(_check(self._api.cuMemHostAlloc(size, flags), "to pin host memory"))

    def free_pinned(self, address: int) -> None:
        _check(self._api.cuMemFreeHost(address), "to free pinned memory")

    def upload(self, address: int, host: int, size: int) -> None:
        _check(self._api.cuMemcpyHtoDAsync(address, host, size, self._stream), "to upload")

    def download(self, host: int, address: int, size: int) -> None:
        _check(self._api.cuMemcpyDtoHAsync(host, address, size, self._stream), "to download")

    def copy(self, destination: int, source: int, size: int) -> None:
        _check(self._api.cuMemcpyDtoDAsync(destination, source, size, self._stream), "to copy")

    def synchronize(self) -> None:
        _check(self._api.cuStreamSynchronize(self._stream), "while kernels ran")

    def synchronize_stream(self, stream: int) -> None:
        _check(self._api.cuStreamSynchronize(stream), "to wait for an input")

    def synchronize_device(self) -> None:
        _check(self._api.cuCtxSynchronize(), "while kernels ran")

    def load(self, image: bytes) -> Handle:
        return _check(self._api.cuModuleLoadData(image), "to load kernels")

    def unload(self, module: Handle) -> None:
        _check(self._api.cuModuleUnload(module), "to unload kernels")

    def function(self, module: Handle, name: str, shared_bytes: int) -> Handle:
        api = self._api
        function = _check(api.cuModuleGetFunction(module, name.encode()), f"to find {name}")
        if shared_bytes:
            limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            doing = f"to give {name} {shared_bytes} bytes of shared memory"
            _check(api.cuFuncSetAttribute(function, limit, shared_bytes), doing)
        return function

    def encode_tensor_map(
        self, tensor_map: TensorMap, address: int, sizes: Sequence[int], strides: Sequence[int]
    ) -> bytes:
        api, rank = self._api, len(sizes)
        tensor = (
            api.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
            rank,
            address,
            [api.cuuint64_t(size) for size in sizes],
            [api.cuuint64_t(stride) for stride in strides],
        )
        modes = (
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{2 * tensor_map.box[0]}B"),
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        if windows := tensor_map.im2col:
            corners = windows.lower_corner, windows.upper_corner
            steps = [api.cuuint32_t(step) for step in (1, *windows.strides, 1)]
            encoded = api.cuTensorMapEncodeIm2col(*tensor, *corners, *tensor_map.box, steps, *modes)
        else:
            box = [api.cuuint32_t(size) for size in tensor_map.box]
            encoded = api.cuTensorMapEncodeTiled(*tensor, box, [api.cuuint32_t(1)] * rank, *modes)
        return ctypes.string_at(
            _check(encoded, "to encode a tensor map").getPtr(), TENSOR_MAP_BYTES
        )

    def launch(self, call: Call, blocks: int) -> None:
        returned = self._api.cuLaunchKernel(
            call.function,
            blocks,
            1,
            1,
            call.threads,
            1,
            1,
            call.shared_bytes,
            self._stream,
            call.parameters,
            0,
        )
        _check(returned, "to launch a kernel")

    def record(self, launches: Iterable[tuple[Call, int]]) -> Handle:
        """Node by node: any thread that waits for the GPU would break a stream capture."""
        api = self._api
        graph = _check(api.cuGraphCreate(0), "to make a graph")
        try:
            nodes: list[Handle] = []
            parameters, stages_weights = [], False
            for call, blocks in launches:
                stages_weights |= call.stages_weights
                parameters.append(self._node(call, blocks))
                added = api.cuGraphAddKernelNode(graph, [], 0, parameters[-1])
                nodes.append(_check(added, "to add a kernel to a graph"))
            if stages_weights:
                self._prefer_shared_memory(nodes)
            if count := len(nodes) - 1:
                edges = [self._edge] * count
                chained = api.cuGraphAddDependencies(graph, nodes[:-1], nodes[1:], edges, count)
                _check(chained, "to order a graph's kernels")
            executable = _check(api.cuGraphInstantiate(graph, 0), "to instantiate a graph")
        except BaseException:
            api.cuGraphDestroy(graph)
            raise
        return _Graph(executable, graph, nodes, parameters)

    def _prefer_shared_memory(self, nodes: Sequence[Handle]) -> None:
        """Kernels can share a multiprocessor only if they divide its memory alike between L1 cache
        and shared memory. So all of these take the least cache."""
        api = self._api
        which = api.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        value = api.CUkernelNodeAttrValue()
        value.sharedMemCarveout = _ALL_IN_PERCENT
        for node in nodes:
            _check(api.cuGraphKernelNodeSetAttribute(node, which, value), "to set a carveout")

    def _node(self, call: Call, blocks: int) -> Handle:
        node = self._api.CUDA_KERNEL_NODE_PARAMS()
        node.func = call.function
        node.gridDimX, node.blockDimX = blocks, call.threads
        node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
        node.sharedMemBytes = call.shared_bytes
        node.kernelParams = call.parameters
        return node

    def update(self, graph: Handle, index: int, call: Call, blocks: int) -> None:
        node, parameters = graph.nodes[index], graph.parameters[index]
        parameters.gridDimX, parameters.sharedMemBytes = blocks, call.shared_bytes
        updated = self._api.cuGraphExecKernelNodeSetParams(graph.executable, node, parameters)
        _check(updated, "to update a graph")

    def replay(self, graph: Handle) -> None:
        _check(self._api.cuGraphLaunch(graph.executable, self._stream), "to launch a graph")

    def destroy_graph(self, graph: Handle) -> None:
        self._api.cuGraphDestroy(graph.source)
        _check(self._api.cuGraphExecDestroy(graph.executable), "to destroy a graph")

    def mark(self) -> Handle:
        event = _check(self._api.cuEventCreate(0), "to make an event")
        _check(self._api.cuEventRecord(event, self._stream), "to record an event")
        return event

    def elapsed_ms(self, start: Handle, end: Handle) -> float:
        return float(_check(self._api.cuEventElapsedTime(start, end), "to time events"))

    def destroy_event(self, event: Handle) -> None:
        _check(self._api.cuEventDestroy(event), "to destroy an event")
