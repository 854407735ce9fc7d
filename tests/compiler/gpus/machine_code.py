"""The instructions of each kernel in a code object, from the vendor's own disassembler."""

import ctypes
import io
import re
import subprocess
import tempfile
from importlib import metadata

from elftools.elf.elffile import ELFFile

from compiler.hardware.architectures import GPUS, Vendor
from compiler.toolchains.hiprtc import find_hiprtc

_MATRIX_INSTRUCTION = re.compile(r"v_mfma_|v_wmma_|[HI]G?MMA")
_U64, _POINTER = ctypes.c_uint64, ctypes.c_void_p


def disassemble(architecture, image):
    """Each kernel's instructions as text, by its name."""
    if GPUS[architecture].vendor is Vendor.AMD:
        listings = amd_listings(architecture, image)
        return {name: list(listing.values()) for name, listing in listings.items()}
    return _nvidia(image)


def uses_matrix_cores(instructions):
    return any(_MATRIX_INSTRUCTION.search(each) for each in instructions)


def amd_listings(architecture, image):
    """Each kernel's instructions by their addresses."""
    comgr = ctypes.CDLL(str(min(find_hiprtc().library.parent.glob("libamd_comgr.so*"))))
    elf = ELFFile(io.BytesIO(image))
    text = elf.get_section_by_name(".text")
    code, base, lines = text.data(), text["sh_addr"], []

    @ctypes.CFUNCTYPE(_U64, _U64, _POINTER, _U64, _POINTER)
    def read(address, to, size, _):
        chunk = code[address - base : address - base + size]
        ctypes.memmove(to, chunk, len(chunk))
        return len(chunk)

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p, _POINTER)
    def write(line, _):
        lines.append(line.decode().strip())

    annotate = ctypes.CFUNCTYPE(None, _U64, _POINTER)(lambda *_: None)
    isa, handle, size = f"amdgcn-amd-amdhsa--{architecture}".encode(), _U64(), _U64()
    failed = comgr.amd_comgr_create_disassembly_info(
        isa, read, write, annotate, ctypes.byref(handle)
    )
    assert not failed, f"comgr cannot disassemble for {architecture}"
    kernels = {}
    for symbol in elf.get_section_by_name(".dynsym").iter_symbols():
        if symbol["st_info"]["type"] != "STT_FUNC":
            continue
        address, end = symbol["st_value"], symbol["st_value"] + symbol["st_size"]
        listing = kernels[symbol.name] = {}
        while address < end:
            failed = comgr.amd_comgr_disassemble_instruction(
                handle, _U64(address), None, ctypes.byref(size)
            )
            assert not failed, f"{symbol.name} has no instruction at {address:#x}"
            listing[address] = lines.pop()
            address += size.value
    comgr.amd_comgr_destroy_disassembly_info(handle)
    return kernels


def _nvidia(image):
    files = metadata.files("nvidia-cuda-nvdisasm")
    program = next(each for each in files if each.name == "nvdisasm").locate()
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(image)
        file.flush()
        command = [program, "--print-code", "--no-dataflow", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    parts = re.split(r"^\.text\.(\w+):$", listing, flags=re.MULTILINE)
    return {
        name: re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", body)
        for name, body in zip(parts[1::2], parts[2::2], strict=True)
    }
