"""Builds a plan's GEMM, convolution and attention kernels for an AMD card, to look at them."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from compiler.plan import Kernel
from compiler.toolchains.hsaco import read_kernels
from compiler.toolchains.sources import KERNELS
from tests.compiler.gpus.machine_code import amd_listings
from tests.compiler.gpus.main_loops import MainLoop, main_loops
from tests.compiler.gpus.toolchains import real_toolchain
from tests.environment import need

CARDS = ("gfx90a", "gfx942", "gfx1100", "gfx1201")
TILED_KINDS = ("matmul", "conv", "attention")


@dataclass(frozen=True)
class BuiltKernel:
    kernel: Kernel
    registers: int
    scratch_bytes: int
    """Spilled registers are among them."""
    instructions: list[str]
    loops: list[MainLoop]
    """An attention with quantised weights has two."""

    @property
    def faults(self):
        faults = [f"{self.scratch_bytes} bytes of scratch memory"] * bool(self.scratch_bytes)
        covers = [loop.load_cover for loop in self.loops if not loop.hides_its_loads]
        return faults + [f"a wait for a load after {n} matrix instructions" for n in covers]


def tiled_kernels(launches):
    return list({each.kernel: None for each in launches if each.kernel.kind in TILED_KINDS})


def build_with_hiprtc(card, kernels):
    image = real_toolchain(card).build(kernels).image
    listings, used = amd_listings(card, image), {each.name: each for each in read_kernels(image)}
    return [
        _built(x, used[x.name].registers, used[x.name].scratch_bytes, listings[x.name])
        for x in kernels
    ]


def build_with_clang(card, kernels):
    """For a card that hipRTC 6.3 does not know. It has hipRTC's flags, and gives assembly."""
    folder = Path(os.environ.get("FARM_TEST_CLANG", "FARM_TEST_CLANG"))
    clang = folder / "bin/clang-22"
    need(clang.is_file(), "clang-22 and rocm-device-libs in the folder that FARM_TEST_CLANG names")
    flags = [x for x in real_toolchain("gfx942").flags if not re.match("--(offload|hiprtc)", x)]
    flags += ["-xhip", f"--offload-arch={card}", "--cuda-device-only", f"-I{KERNELS}"]
    flags += [f"--rocm-device-lib-path={folder}/lib/amdgcn/bitcode"]
    source = "\n".join(each.source for each in kernels)
    done = subprocess.run(
        [clang, *flags, "-S", "-o-", "-"], input=source, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return [_from_assembly(each, done.stdout) for each in kernels]


def _from_assembly(kernel, assembly):
    code, _, after = assembly.partition(f"\n{kernel.name}:")[2].partition(".section")
    listing, labels = {}, {}
    for line in code.splitlines():
        if (text := line.partition(";")[0].strip()).endswith(":"):
            labels[text[:-1]] = 4 * len(listing)
        elif text and not text.startswith("."):
            listing[4 * len(listing)] = text
    # A disassembly gives a branch's distance in words, where the assembly has a label.
    for at, text in listing.items():
        if (label := text.split()[-1]) in labels:
            listing[at] = text.replace(label, str((labels[label] - at - 4) // 4 & 0xFFFF))
    registers, scratch_bytes = (
        int(re.search(rf"; {name}: (\d+)", after)[1]) for name in ("TotalNumVgprs", "ScratchSize")
    )
    return _built(kernel, registers, scratch_bytes, listing)


def _built(kernel, registers, scratch_bytes, listing):
    return BuiltKernel(kernel, registers, scratch_bytes, [*listing.values()], main_loops(listing))
