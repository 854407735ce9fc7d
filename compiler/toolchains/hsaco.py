"""The metadata of an AMD code object, as LLVM's AMDGPU guide lays it out."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

import msgpack

_SECTION_NOTE = 7
_NOTE_METADATA = (b"AMDGPU\0", 32)


@dataclass(frozen=True)
class Argument:
    offset: int
    size: int
    is_address: bool


@dataclass(frozen=True)
class KernelMetadata:
    name: str
    wave: int
    max_threads: int
    registers: int
    """Vector registers of a lane, accumulators included."""
    spills: int
    """Vector registers kept in scratch memory. Scalar ones spill to lanes of a vector register."""
    scratch_bytes: int
    shared_bytes: int
    arguments: tuple[Argument, ...]
    """Without the hidden ones, which the runtime fills in."""


def read_kernels(image: bytes) -> list[KernelMetadata]:
    metadata = next((body for kind, body in _notes(image) if kind == _NOTE_METADATA), None)
    if metadata is None:
        raise ValueError("not an AMD code object: it has no metadata note")
    return [
        KernelMetadata(
            name=kernel[".name"],
            wave=kernel[".wavefront_size"],
            max_threads=kernel[".max_flat_workgroup_size"],
            registers=kernel[".vgpr_count"],
            spills=kernel.get(".vgpr_spill_count", 0),
            scratch_bytes=kernel[".private_segment_fixed_size"],
            shared_bytes=kernel[".group_segment_fixed_size"],
            arguments=tuple(
                Argument(each[".offset"], each[".size"], each[".value_kind"] == "global_buffer")
                for each in kernel.get(".args", ())
                if not each[".value_kind"].startswith("hidden_")
            ),
        )
        for kernel in msgpack.unpackb(metadata)["amdhsa.kernels"]
    ]


def _notes(image: bytes) -> Iterator[tuple[tuple[bytes, int], bytes]]:
    """The owner and type, and the body, of each note in a little-endian ELF64 file."""
    (table,) = struct.unpack_from("<Q", image, 0x28)
    entry_size, entries = struct.unpack_from("<HH", image, 0x3A)
    for entry in range(table, table + entries * entry_size, entry_size):
        kind, at, size = struct.unpack_from("<4xI16xQQ", image, entry)
        end = at + size
        while kind == _SECTION_NOTE and at < end:
            owner_size, body_size, note_type = struct.unpack_from("<III", image, at)
            owner = at + 12
            body = owner + _padded(owner_size)
            yield (image[owner : owner + owner_size], note_type), image[body : body + body_size]
            at = body + _padded(body_size)


def _padded(size: int) -> int:
    return (size + 3) & ~3
