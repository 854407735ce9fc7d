"""Builds a GPU kernel that defines a few lambdas and passes them to one template."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from compiler.codegen.expressions.body import Body
from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.expressions.elements import Elements
from compiler.codegen.expressions.function import Function
from compiler.codegen.rendered import BufferRef, RenderedLaunch
from compiler.ir.dims import Dim
from compiler.ir.indexing import Index


@dataclass
class Hook:
    """A lambda through which a template reads or writes elements."""

    elements: Elements
    index: Index
    """Its parameters."""
    result: str = ""

    @property
    def body(self) -> Body:
        return self.elements.body


class TemplateCall:
    def __init__(self, context: KernelContext, has_flat_indices: bool = True) -> None:
        """A template that `has_flat_indices` holds offsets into whole tensors in 32 bits. Any
        other leaves those to its hooks, so its tensors may be of any size."""
        self._context, self._has_flat_indices = context, has_flat_indices
        self.function = Function(context.architecture)
        self._text = ""

    @contextmanager
    def hook(self, name: str, *extents: Dim, more: str = "") -> Iterator[Hook]:
        """Defines a hook that takes an index below each of `extents`, then those in `more`."""
        body = Body(self.function)
        index = tuple(body.parameter(f"p{i}", extent) for i, extent in enumerate(extents))
        hook = Hook(Elements(self._context, body), index)
        yield hook
        parameters = ", ".join(f"ix p{i}" for i in range(len(extents))) + more
        self.define(name, f"[=]({parameters}) {{\n{body.text()}  return {hook.result};\n  }}")

    def define(self, name: str, expression: str) -> None:
        self._text += f"  auto {name} = {expression};\n"

    def sizes(self, *sizes: Dim) -> str:
        """Passes sizes as arguments, so that one kernel serves all calls with the same hooks."""
        self.function.limit(*sizes)
        return ", ".join(f"(i32){self.function.argument(size)}" for size in sizes)

    def memory(self, buffer: BufferRef, element: str) -> str:
        """A pointer to scratch memory or to the result.

        Every launch that uses a scratch buffer counts as writing it. That gives the buffer a place
        in the arena even when the launch that fills it is not needed for the model's sizes.
        """
        return f"({element}*){self.function.buffer(buffer, written=True)}"

    def launch(
        self, kind: str, header: str, call: str, blocks: Dim, threads: int, shared_bytes: int = 0
    ) -> RenderedLaunch:
        if self._has_flat_indices:
            self.function.limit_buffers()
        return self.function.launch(
            kind,
            f"{self._text}  {call};\n",
            blocks,
            threads=threads,
            shared_bytes=shared_bytes,
            headers=[header],
            is_template=True,
        )
