"""The metadata of an AMD code object, as LLVM's AMDGPU guide lays it out."""

import io
from dataclasses import dataclass

import msgpack
from elftools.elf.elffile import ELFFile
from elftools.elf.sections import NoteSection

_NT_AMDGPU_METADATA = "32"
"""pyelftools has no name for this type of note, and gives its number."""


@dataclass(frozen=True)
class Argument:
    offset: int
    size: int
    is_address: bool


@dataclass(frozen=True)
class KernelMetadata:
    name: str
    warp_size: int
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
    return [
        KernelMetadata(
            name=kernel[".name"],
            warp_size=kernel[".wavefront_size"],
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
        for kernel in msgpack.unpackb(_metadata_note(image))["amdhsa.kernels"]
    ]


def _metadata_note(image: bytes) -> bytes:
    for section in ELFFile(io.BytesIO(image)).iter_sections():
        for note in section.iter_notes() if isinstance(section, NoteSection) else ():
            if note["n_name"] == "AMDGPU" and str(note["n_type"]) == _NT_AMDGPU_METADATA:
                return bytes(note["n_descdata"])
    raise ValueError("not an AMD code object: it has no metadata note")
