"""One kernel's arguments, and the text around its body."""

import hashlib
from collections.abc import Sequence

import numpy as np

from compiler.codegen.expressions.index_range import INT32_MAX, IndexRange
from compiler.codegen.expressions.scalars import stored_as
from compiler.codegen.rendered import BufferRef, FaultSite, RenderedLaunch, TensorRef
from compiler.hardware.architectures import Architecture
from compiler.ir import dims
from compiler.ir.dims import Dim
from compiler.plan import Kernel, TensorMap, WideVariant

NAME = "@"
"""Stands for the kernel's name in its source, since the name is a hash of that source."""

_SMALL_SIZE = 4
_WIDE_INDICES = "  typedef i64 ix;\n  typedef u64 ux;\n"

_PREFETCHED_BYTES = 128 << 10
"""The largest weight that a loop nest prefetches. A larger one is likely a sparsely read table."""
_PREFETCHED_GEMM_BYTES = 8 << 20


class Function:
    """Arguments are numbered as they are first used, so that equal kernels have equal text."""

    def __init__(self, architecture: Architecture, any_size: bool = False) -> None:
        """With `any_size`, known sizes are arguments too, so that more launches share a kernel."""
        self.architecture = architecture
        self.any_size = any_size
        self.indices = IndexRange()
        self._requirements: dict[str, None] = {}
        self._headers: dict[str, None] = {}
        self._limited: dict[Dim, None] = {}
        self._trailing: tuple[Dim, ...] = ()
        self._buffers: dict[BufferRef, str] = {}
        self._locals: dict[BufferRef, str] = {}
        self._tensor_maps: list[TensorMap] = []
        self._written: dict[BufferRef, None] = {}
        self._sizes: dict[object, tuple[str, Dim | FaultSite]] = {}

    def buffer(self, buffer: BufferRef, written: bool = False) -> str:
        """The name of the pointer to `buffer`."""
        if buffer in self._locals:
            return self._locals[buffer]
        if written:
            self._written[buffer] = None
        return self._buffers.setdefault(buffer, f"b{len(self._buffers)}")

    def keep_local(self, buffer: BufferRef, name: str) -> None:
        """Says that `buffer` is no argument, because the body declares a pointer of that name."""
        self._locals[buffer] = name

    def buffer_number(self, buffer: BufferRef) -> int:
        """The place of `buffer` among the launch's buffers, by which a tensor map names it."""
        self.buffer(buffer)
        return list(self._buffers).index(buffer)

    def tensor_map(self, tensor_map: TensorMap) -> str:
        """The name of a parameter that holds `tensor_map`."""
        for dim in tensor_map.open:
            self.argument(dim)
        self.limit(*tensor_map.sizes)
        self._tensor_maps.append(tensor_map)
        return f"m{len(self._tensor_maps) - 1}"

    def size(self, dim: Dim) -> str:
        """`dim` as an index: a literal, or an argument."""
        if isinstance(dim, int) and (self._is_small(dim) if self.any_size else abs(dim) < 2**31):
            return str(dim) if dim >= 0 else f"({dim})"
        return f"(ix){self.argument(dim)}"

    def _is_small(self, size: int) -> bool:
        """Such a size stays a literal, since it decides which instructions a loop is made of."""
        return abs(size) <= _SMALL_SIZE or size == self.architecture.lanes

    def argument(self, value: Dim | FaultSite) -> str:
        """The name of an int64 argument, even where `value` is a constant."""
        return self._sizes.setdefault(value, (f"s{len(self._sizes)}", value))[0]

    def distinct(self, dim: Dim) -> str:
        """An argument of its own, whatever other size it happens to equal."""
        return self._sizes.setdefault(object(), (f"s{len(self._sizes)}", dim))[0]

    def float_argument(self, number: float) -> str:
        """An expression for an fp32 number that is passed as an argument of its own."""
        return f"bits_f32((u32){self.distinct(int(np.float32(number).view(np.uint32)))})"

    def trailing(self, *words: Dim) -> str:
        """On a CPU, the address of `words`. They follow the arguments, which must be complete."""
        self._trailing = words
        return f"arguments + {len(self._buffers) + len(self._sizes)}"

    def require(self, condition: str) -> None:
        """Has the toolchain check something that the generator assumes of the headers."""
        self._requirements[condition] = None

    def include(self, header: str) -> None:
        self._headers[header] = None

    def limit(self, *sizes: Dim) -> None:
        """Records sizes that a template holds in 32 bits, whatever the kernel's index type."""
        self._limited.update({size: None for size in sizes if dims.bounds(size)[1] > INT32_MAX})

    def limit_buffers(self) -> None:
        self.limit(*(dims.product(buffer.shape) for buffer in self._buffers))

    def unpacked(self) -> str:
        """The statements with which a CPU function takes its parameters from `arguments`."""
        return "".join(
            f"  {parameter} = {'(void*)' * (i < len(self._buffers))}arguments[{i}];\n"
            for i, parameter in enumerate(self._parameters())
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
        syncs_itself: bool = False,
        effort: int = 1,
        is_template: bool = False,
        cluster: int | None = None,
        resident: int | None = None,
        spreading: tuple[tuple[int, int], ...] = (),
        stages_weights: bool = False,
    ) -> RenderedLaunch:
        """Completes the kernel. Every body that uses this function must be written by now.

        `syncs_itself` says that a GPU kernel's template calls `grid_dependency_sync`. With
        `cluster`, its blocks are launched in clusters of that many, and each has a multiprocessor
        to itself. With `resident`, it keeps to few enough registers for that many to share one.

        Where open sizes decide whether 32-bit indices are enough, a kernel is built with both
        widths. One that `is_template` is slow to build and has its index arithmetic outside its
        inner loops, so it is built only with 64 bits.
        """
        if self.architecture.is_gpu:
            headers = [*(headers or ["gpu/gpu.h"]), *self._headers]
            declaration = f"KERNEL({threads}) {NAME}"
            if cluster:
                declaration = f"CLUSTER_KERNEL({threads}, {cluster}, {NAME})"
            elif resident:
                declaration = f"RESIDENT_KERNEL({threads}, {resident}) {NAME}"
            head = f"{declaration}({', '.join(self._parameters())}) {{\n"
            head += self._prologue(threads, syncs_itself, stages_weights)
        else:
            head = f"void {NAME}(const i64* arguments, i64 first, i64 end, void* workspace) {{\n"
            head += self.unpacked()
        includes = "".join(f'#include "{name}"\n' for name in (self.architecture.header, *headers))
        keyword = "static_assert" if self.architecture.is_gpu else "_Static_assert"
        preamble += "".join(f'{keyword}({each}, "see kernels/");\n' for each in self._requirements)

        def kernel(is_wide: bool) -> Kernel:
            source = f"{includes}{preamble}{head}{_WIDE_INDICES * is_wide}{body}}}\n"
            digest = hashlib.sha256(f"{shared_bytes}{source}".encode()).hexdigest()
            name = f"{kind}_{digest[:16]}"
            text = source.replace(NAME, name)
            return Kernel(
                name, kind, text, threads, shared_bytes, effort, spreading, stages_weights
            )

        bound = self.indices.bound
        may_overflow = dims.bounds(bound)[1] > INT32_MAX
        has_both = may_overflow and not is_template and not isinstance(bound, int)
        return RenderedLaunch(
            kernel(may_overflow and not has_both),
            tuple(self._buffers),
            tuple(self._written),
            (*(value for _, value in self._sizes.values()), *self._trailing),
            blocks,
            WideVariant(kernel(True), bound) if has_both else None,
            tuple(self._limited),
            tuple(self._tensor_maps),
        )

    def _parameters(self) -> list[str]:
        buffers = [f"{self._pointer_to(buffer)} {name}" for buffer, name in self._buffers.items()]
        maps = [f"TENSOR_MAP m{i}" for i in range(len(self._tensor_maps))]
        return [*maps, *buffers, *(f"i64 {name}" for name, _ in self._sizes.values())]

    def _pointer_to(self, buffer: BufferRef) -> str:
        if buffer in self._written:
            return f"{stored_as(buffer.dtype)}* RESTRICT"
        # A GPU's compiler may move a restricted load to before the previous kernel has ended.
        is_ready = _is_weight(buffer) or not self.architecture.is_gpu
        return f"const {stored_as(buffer.dtype)}*{' RESTRICT' * is_ready}"

    def _prologue(self, threads: int, syncs_itself: bool, stages_weights: bool) -> str:
        """A GPU kernel prefetches its weights while it waits for the kernel before it.

        One that stages its weights is loading its matrices by then.
        """
        most = _PREFETCHED_GEMM_BYTES if syncs_itself and not stages_weights else _PREFETCHED_BYTES
        lines = []
        for buffer, name in self._buffers.items():
            if _is_weight(buffer):
                size = dims.product(buffer.shape) * buffer.dtype.itemsize
                if dims.is_at_most(size, most):
                    lines.append(f"  prefetch_weight({name}, {size}, {threads});\n")
        return "".join(lines) + ("" if syncs_itself else "  grid_dependency_sync();\n")


def _is_weight(buffer: BufferRef) -> bool:
    return isinstance(buffer, TensorRef) and buffer.is_weight
