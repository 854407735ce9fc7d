"""Reads the main loops of GEMM, convolution and attention kernels from AMD machine code.

    python -m benchmarks.amd_main_loops [MODEL.onnx...] [--architectures gfx942,gfx1100]

It needs hipRTC and no card. It times nothing: these are counts of instructions, for one wave and
one trip of the loop. Without models it takes the layers of `farm/doctor/layers.py`. It exits with 1
if a kernel spills, or waits for a load in the step that issued it.

    matrix       MFMA or WMMA instructions
    other        other vector ALU instructions for each of those, on all branches together
    least        the same on the shortest way round the loop, without masking or rescaling
    LDS, global  bytes moved for each 1,000 FLOPs
    waits        waits for global loads
    cover        the fewest matrix instructions between a global load and the wait for it
    scratch      bytes of scratch memory, which holds spilled registers
    waves        waves on a SIMD, as far as the kernel's registers and LDS allow
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx

from compiler.hardware.architectures import GPUS, Architecture
from farm.doctor.layers import LAYERS
from tests.compiler.checks import launches
from tests.compiler.gpus.amd_kernels import CARDS, BuiltKernel, build_with_hiprtc, tiled_kernels
from tests.compiler.gpus.main_loops import MainLoop

COLUMNS = "matrix other least LDS global waits barriers cover registers scratch LDS-KiB waves"


def models(
    paths: Sequence[Path], precision: str
) -> Iterator[tuple[str, onnx.ModelProto | Path, str]]:
    """Each with its name and its precision."""
    if paths:
        return ((path.stem, path, precision) for path in paths)
    return ((each.name, each.workload().case.model, each.precision) for each in LAYERS)


def waves_on_a_simd(built: BuiltKernel, architecture: Architecture) -> float:
    kernel = built.kernel
    blocks = min(
        architecture.shared_bytes // max(kernel.shared_bytes, 1),
        architecture.registers // (kernel.threads * built.registers),
        architecture.resident_threads // kernel.threads,
    )
    simds = 4 if architecture.warp_size == 64 else 2
    return max(blocks, 1) * kernel.threads / architecture.warp_size / simds


def figures(built: BuiltKernel, loop: MainLoop, architecture: Architecture) -> list[float]:
    per_kiloflop = 1000 * architecture.warp_size / loop.flops
    return [
        loop.matrix_instructions,
        loop.other_vector_instructions / loop.matrix_instructions,
        loop.on_shortest_trip / loop.matrix_instructions,
        loop.lds_bytes * per_kiloflop,
        loop.global_bytes * per_kiloflop,
        loop.global_waits,
        loop.barriers,
        loop.load_cover,
        built.registers,
        built.scratch_bytes,
        built.kernel.shared_bytes / 1024,
        waves_on_a_simd(built, architecture),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--architectures", default=",".join(CARDS))
    parser.add_argument("--precision", default="fp16", choices=["fp16", "bf16", "fp32"])
    args = parser.parse_args()
    print(" " * 30 + "".join(f"{name:>10}" for name in COLUMNS.split()))
    faulty = 0
    for card in args.architectures.split(","):
        for name, model, precision in models(args.models, args.precision):
            label = f"{card:8}{name:17} {precision}"
            kernels = tiled_kernels(launches(model, precision, card))
            for built in build_with_hiprtc(card, kernels) if kernels else ():
                for loop in built.loops:
                    print(label + "".join(f"{x:10.3g}" for x in figures(built, loop, GPUS[card])))
                for fault in built.faults:
                    print(f"{label}  {built.kernel.name} has {fault}")
                faulty += bool(built.faults)
    if faulty:
        raise SystemExit(f"{faulty} kernels spill or wait")


if __name__ == "__main__":
    main()
