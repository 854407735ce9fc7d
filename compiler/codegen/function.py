"""One kernel's arguments, and the text around its body."""

import hashlib
from collections.abc import Sequence

from compiler.architectures import Architecture
from compiler.codegen.scalars import stored_as
from compiler.ir import dims
from compiler.ir.dims import Dim
from compiler.ir.graph import Origin
from compiler.plan import Buffer, Kernel, Launch

NAME = "@"
"""Stands for the kernel's name in its source, from which the name is derived."""

_SMALL_SIZE = 4

_PREFETCHED_BYTES = 128 << 10
"""A larger weight is likely a table, of which little is read."""
_PREFETCHED_TILES = 8 << 20


class Function:
    """Arguments are numbered as they are first used, so that equal kernels have equal text."""

    def __init__(
        self, architecture: Architecture, origins: Sequence[Origin], any_size: bool = False
    ) -> None:
        """With `any_size`, known sizes are arguments too, so that more launches share a kernel."""
        self.architecture = architecture
        self.any_size = any_size
        self._trailing: tuple[Dim, ...] = ()
        self._origins = tuple(origins)
        self._buffers: dict[Buffer, str] = {}
        self._written: dict[Buffer, None] = {}
        self._sizes: dict[object, tuple[str, Dim]] = {}

    def buffer(self, buffer: Buffer, written: bool = False) -> str:
        if written:
            self._written[buffer] = None
        return self._buffers.setdefault(buffer, f"b{len(self._buffers)}")

    def size(self, dim: Dim) -> str:
        """`dim` as an index: a literal, or an argument."""
        if isinstance(dim, int) and (self._is_small(dim) if self.any_size else abs(dim) < 2**31):
            return str(dim) if dim >= 0 else f"({dim})"
        return f"(ix){self.argument(dim)}"

    def _is_small(self, size: int) -> bool:
        """These decide which instructions a loop is made of."""
        return abs(size) <= _SMALL_SIZE or size == self.architecture.lanes

    def distinct(self, dim: Dim) -> str:
        """An argument of its own, whatever other size it happens to equal."""
        return self._sizes.setdefault(object(), (f"s{len(self._sizes)}", dim))[0]

    def trailing(self, *words: Dim) -> str:
        """On a CPU, the address of `words`. They follow the arguments, which must be complete."""
        self._trailing = words
        return f"arguments + {len(self._buffers) + len(self._sizes)}"

    def argument(self, dim: Dim) -> str:
        """An int64 argument, even where `dim` is a constant."""
        return self._sizes.setdefault(dim, (f"s{len(self._sizes)}", dim))[0]

    def parameters(self) -> list[str]:
        """Complete only once every body is written."""
        buffers = [f"{self._pointer_to(buffer)} {name}" for buffer, name in self._buffers.items()]
        return [*buffers, *(f"i64 {name}" for name, _ in self._sizes.values())]

    def _pointer_to(self, buffer: Buffer) -> str:
        if buffer in self._written:
            return f"{stored_as(buffer.dtype)}* RESTRICT"
        # A GPU's compiler may move a restricted load anywhere, even before `take_turn`.
        settled = buffer.contents is not None or not self.architecture.is_gpu
        return f"const {stored_as(buffer.dtype)}*{' RESTRICT' * settled}"

    def _prologue(self, threads: int, takes_turn: bool) -> str:
        """While a GPU kernel waits for the one before it, its weights are on their way."""
        most = _PREFETCHED_TILES if takes_turn else _PREFETCHED_BYTES
        lines = [
            f"  prefetch_weight({name}, {buffer.bytes}, {threads});\n"
            for buffer, name in self._buffers.items()
            if buffer.contents is not None and dims.is_at_most(buffer.bytes, most)
        ]
        return "".join(lines) + ("" if takes_turn else "  take_turn();\n")

    def unpacked(self) -> str:
        """The start of a CPU function that has `arguments`."""
        return "".join(
            f"  {parameter} = {'(void*)' * (i < len(self._buffers))}arguments[{i}];\n"
            for i, parameter in enumerate(self.parameters())
        )

    def launch(
        self,
        kind: str,
        body: str,
        blocks: Dim,
        *,
        threads: int = 1,
        shared_bytes: int = 0,
        headers: Sequence[str] = (),
        preamble: str = "",
        takes_turn: bool = False,
        effort: int = 1,
    ) -> Launch:
        """`takes_turn` says that a GPU kernel's template calls `take_turn` itself."""
        if self.architecture.is_gpu:
            headers = headers or ["gpu/gpu.h"]
            head = f"KERNEL({threads}) {NAME}({', '.join(self.parameters())}) {{\n"
            head += self._prologue(threads, takes_turn)
        else:
            head = f"void {NAME}(const i64* arguments, i64 first, i64 end, void* workspace) {{\n"
            head += self.unpacked()
        includes = "".join(f'#include "{name}"\n' for name in (self.architecture.header, *headers))
        source = f"{includes}{preamble}{head}{body}}}\n"
        digest = hashlib.sha256(f"{shared_bytes}{source}".encode()).hexdigest()
        name = f"{kind}_{digest[:16]}"
        return Launch(
            Kernel(name, kind, source.replace(NAME, name), threads, shared_bytes, effort),
            tuple(self._buffers),
            tuple(self._written),
            (*(dim for _, dim in self._sizes.values()), *self._trailing),
            blocks,
            self._origins,
        )
