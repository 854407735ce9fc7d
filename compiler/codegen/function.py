"""One kernel's arguments, and the text around its body."""

import hashlib
from collections.abc import Sequence

from compiler.codegen.index_range import INT32_MAX, IndexRange
from compiler.codegen.scalars import stored_as
from compiler.hardware.architectures import Architecture
from compiler.ir import dims
from compiler.ir.dims import Dim
from compiler.ir.graph import Origin
from compiler.plan import Buffer, Kernel, Launch, WideVariant

NAME = "@"
"""Stands for the kernel's name in its source, from which the name is derived."""

_SMALL_SIZE = 4
_WIDE_INDICES = "  typedef i64 ix;\n  typedef u64 ux;\n"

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
        self.indices = IndexRange()
        self._limited: dict[Dim, None] = {}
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

    def limit(self, *sizes: Dim) -> None:
        """Records sizes that a template holds in 32 bits, whatever the kernel's index type."""
        self._limited.update({size: None for size in sizes if dims.bounds(size)[1] > INT32_MAX})

    def limit_buffers(self) -> None:
        self.limit(*(dims.product(buffer.shape) for buffer in self._buffers))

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
        is_template: bool = False,
    ) -> Launch:
        """`takes_turn` says that a GPU kernel's template calls `take_turn` itself.

        Where open sizes decide whether 32-bit indices are enough, a kernel is built with both
        widths. One that `is_template` is slow to build and has its index arithmetic outside its
        inner loops, so it is built only with 64 bits.
        """
        if self.architecture.is_gpu:
            headers = headers or ["gpu/gpu.h"]
            head = f"KERNEL({threads}) {NAME}({', '.join(self.parameters())}) {{\n"
            head += self._prologue(threads, takes_turn)
        else:
            head = f"void {NAME}(const i64* arguments, i64 first, i64 end, void* workspace) {{\n"
            head += self.unpacked()
        includes = "".join(f'#include "{name}"\n' for name in (self.architecture.header, *headers))

        def kernel(is_wide: bool) -> Kernel:
            source = f"{includes}{preamble}{head}{_WIDE_INDICES * is_wide}{body}}}\n"
            digest = hashlib.sha256(f"{shared_bytes}{source}".encode()).hexdigest()
            name = f"{kind}_{digest[:16]}"
            return Kernel(name, kind, source.replace(NAME, name), threads, shared_bytes, effort)

        bound = self.indices.bound
        may_overflow = dims.bounds(bound)[1] > INT32_MAX
        has_both = may_overflow and not is_template and not isinstance(bound, int)
        return Launch(
            kernel(may_overflow and not has_both),
            tuple(self._buffers),
            tuple(self._written),
            (*(dim for _, dim in self._sizes.values()), *self._trailing),
            blocks,
            self._origins,
            WideVariant(kernel(True), bound) if has_both else None,
            tuple(self._limited),
        )
