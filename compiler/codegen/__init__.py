"""Turns a schedule into kernel source and the plan that launches it.

`expressions/` writes the code for single elements. The kernel families in `common/`, `cpu/` and
`gpu/` put loops or templates around that code. `lowering` chooses a configuration for each kernel,
renders it, and binds it to the program's buffers.
"""

from compiler.codegen.lowering import lower, note_missed_fast_paths

__all__ = ["lower", "note_missed_fast_paths"]
