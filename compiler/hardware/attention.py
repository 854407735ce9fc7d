"""The tiles of the fused attention kernel, and whether they fit a card."""

from compiler.hardware.architectures import Architecture

ATTENTION_ROWS = 64
"""The queries of one block."""


def attention_keys(architecture: Architecture) -> int:
    """The keys in a tile. Cards with little shared memory are short of registers too."""
    return 64 if architecture.shared_bytes > 64 << 10 else 32


def attention_tile(architecture: Architecture, depth: object, width: object) -> int | None:
    """The shared memory that `kernels/gpu/attention.h` needs, if it takes heads of these sizes."""
    if not all(n in range(8, 129, 8) for n in (depth, width)):
        return None
    row_bytes = 128 if all(n in range(65) for n in (depth, width)) else 256
    keys = attention_keys(architecture)
    needed = (ATTENTION_ROWS + 4 * keys) * row_bytes + ATTENTION_ROWS * (keys + 4) * 4
    return needed if needed <= architecture.shared_bytes else None
