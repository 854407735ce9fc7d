"""The little that the runtime needs of a GPU. CUDA, HIP and the simulator each provide it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from compiler.errors import Category, Error
from compiler.plan import TensorMap

TENSOR_MAP_BYTES = 128

Handle: TypeAlias = Any
"""A module, function, graph or event. Only the driver that made it looks inside."""


@dataclass(frozen=True)
class Card:
    """The first visible GPU, as a driver's `find_card` sees it without making a context."""

    name: str
    architecture: str
    """Without feature suffixes: `sm_90`, `gfx942`."""
    multiprocessors: int
    driver_version: str


@dataclass(frozen=True, slots=True)
class Call:
    """All of a launch but its number of blocks."""

    function: Handle
    threads: int
    shared_bytes: int
    parameters: int
    """The host address of `count` pointers, each to an argument: `kernelParams`. The arguments
    change once `launch` or `record` has returned."""
    count: int
    tensor_maps: int = 0
    """So many of the first arguments are tensor maps. Each of the others is 8 bytes."""
    stages_weights: bool = False
    """See `Kernel.stages_weights`."""


class Driver(ABC):
    """One stream on the first visible GPU. Each program has a driver of its own.

    Copies, launches, replays and events are queued, and take effect in order. Addresses are plain
    integers and sizes are never zero. A failure is an `Error` of category OOM or DEVICE.

    Every method is called inside `with driver:`, which may nest. Those that release something may
    be called by the garbage collector: on any thread, and in the middle of another method.
    """

    dlpack_device: tuple[int, int]
    """DLPack's device type and number for the memory that `allocate` returns."""
    can_update_graphs = False
    stream: int | None
    """What a producer's `__dlpack__` is given, so that its work comes before ours."""

    @abstractmethod
    def __enter__(self) -> None:
        """Makes the GPU current on this thread."""

    @abstractmethod
    def __exit__(self, *exception: object) -> None:
        """Restores what was current."""

    @abstractmethod
    def close(self) -> None:
        """Releases the stream. It is the last call, and is made outside `with`."""

    @abstractmethod
    def allocate(self, size: int) -> int:
        """Device memory, aligned to 256 bytes."""

    @abstractmethod
    def free(self, address: int) -> None:
        """No queued work uses it."""

    @abstractmethod
    def allocate_pinned(self, size: int) -> int:
        """Host memory that kernels can write at the same address."""

    @abstractmethod
    def free_pinned(self, address: int) -> None: ...

    @abstractmethod
    def upload(self, address: int, host: int, size: int) -> None:
        """From ordinary host memory, which may be reused as soon as this returns."""

    @abstractmethod
    def download(self, host: int, address: int, size: int) -> None:
        """To ordinary or pinned host memory. The bytes are there after `synchronize`."""

    @abstractmethod
    def copy(self, destination: int, source: int, size: int) -> None: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for this stream."""

    @abstractmethod
    def synchronize_stream(self, stream: int) -> None:
        """Waits for a stream of another library."""

    @abstractmethod
    def synchronize_device(self) -> None:
        """Waits for every stream, those of other libraries included."""

    @abstractmethod
    def load(self, image: bytes) -> Handle:
        """The module of a `CodeObject.image`."""

    @abstractmethod
    def unload(self, module: Handle) -> None: ...

    @abstractmethod
    def function(self, module: Handle, name: str, shared_bytes: int) -> Handle:
        """A kernel, made ready to launch with that much dynamic shared memory."""

    def encode_tensor_map(
        self, tensor_map: TensorMap, address: int, sizes: Sequence[int], strides: Sequence[int]
    ) -> bytes:
        """The kernel argument for `tensor_map`, given the values of its dimensions."""
        raise Error(Category.DEVICE, "this GPU has no tensor memory accelerator")

    @abstractmethod
    def launch(self, call: Call, blocks: int) -> None: ...

    @abstractmethod
    def record(self, launches: Iterable[tuple[Call, int]]) -> Handle:
        """A graph of the launches, in order, with the arguments that they have now. None runs."""

    def update(self, graph: Handle, index: int, call: Call, blocks: int) -> None:
        """Gives one of a graph's launches new arguments, for the replays that are yet to be queued.

        Its blocks and its shared memory may change too, but not the rest of `call`. Only a driver
        that `can_update_graphs` has this.
        """
        raise NotImplementedError

    @abstractmethod
    def replay(self, graph: Handle) -> None: ...

    @abstractmethod
    def destroy_graph(self, graph: Handle) -> None:
        """No replay of it is queued."""

    @abstractmethod
    def mark(self) -> Handle:
        """Queues a new event."""

    @abstractmethod
    def elapsed_ms(self, start: Handle, end: Handle) -> float:
        """Between two events that have happened."""

    @abstractmethod
    def destroy_event(self, event: Handle) -> None: ...
