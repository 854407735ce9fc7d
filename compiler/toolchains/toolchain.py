"""What turns kernel source into machine code."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from compiler.errors import Category, Error
from compiler.hardware.architectures import Architecture
from compiler.plan import Kernel

_LOG_LINES = 20


@dataclass(frozen=True)
class Resources:
    """What a GPU kernel takes, as its toolchain reports it."""

    registers: int
    spills: int
    """Registers that went to memory."""
    shared_bytes: int
    """Static shared memory only."""


@dataclass(frozen=True)
class CodeObject:
    image: bytes
    """A shared library, a cubin or an AMD code object."""
    kernels: Mapping[str, Resources | None]
    """Every kernel in it, by name. None where the code is for a CPU."""


class Toolchain(ABC):
    """Making one raises `Error(TOOLCHAIN)` if it is absent or cannot build for the architecture.

    The cache key is made of `description`, `flags`, the architecture's name, `source` and the
    files of `kernels/` that it includes. Nothing else may change what `build` returns.
    """

    architecture: Architecture
    description: str
    """Name and version."""
    flags: tuple[str, ...]
    """Without paths, so that the key is the same wherever the package lies."""
    source_suffix: str
    image_suffix: str

    def source(self, kernels: Sequence[Kernel]) -> str:
        """The translation unit that holds `kernels`."""
        return "\n".join(kernel.source for kernel in kernels)

    @abstractmethod
    def build(self, kernels: Sequence[Kernel]) -> CodeObject:
        """Compiles `self.source(kernels)`. Several threads call this at once."""

    def failure(self, log: str) -> Error:
        """The error for a failed build, from the first complaint in its log."""
        lines = log.strip().splitlines()
        first = next((at for at, line in enumerate(lines) if "error" in line), 0)
        excerpt = "\n".join(lines[first : first + _LOG_LINES])
        return Error(Category.TOOLCHAIN, f"{self.description} failed: {excerpt}")
