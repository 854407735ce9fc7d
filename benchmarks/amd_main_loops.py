"""Reads the main loops of GEMM, convolution and attention kernels from AMD machine code.

    python -m benchmarks.amd_main_loops [MODEL.onnx...] [--architectures gfx942,gfx1100]

It needs hipRTC and no card. It times nothing: these are counts of instructions, for one wave and
one trip of the loop. Without models it takes a large GEMM, a convolution and an attention.

    matrix       MFMA or WMMA instructions
    other        other vector ALU instructions for each of those
    LDS, global  bytes moved for each 1,000 FLOPs
    waits        waits for global loads
    cover        the fewest matrix instructions between a global load and the wait for it
    waves        waves on a SIMD, as far as the kernel's registers and LDS allow
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import TensorProto, helper

import compiler
from benchmarks import gemm_shapes
from compiler import codegen, frontend, passes, targets
from compiler.hardware.architectures import Architecture
from compiler.plan import Kernel
from compiler.schedule import schedule_graph
from compiler.toolchains.toolchain import Resources
from tests.compiler.gpus.machine_code import amd_listings
from tests.compiler.gpus.main_loops import main_loop

COLUMNS = "matrix other LDS global waits barriers cover registers spills LDS-KiB waves"


def attention(shape: tuple[int, ...]) -> onnx.ModelProto:
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT16, shape) for name in "qkv"]
    node = helper.make_node("Attention", list("qkv"), ["y"])
    graph = helper.make_graph([node], "layer", inputs, [helper.make_empty_tensor_value_info("y")])
    return helper.make_model(graph, ir_version=11, opset_imports=[helper.make_opsetid("", 23)])


def built_in_models(precision: str) -> dict[str, onnx.ModelProto | Path]:
    return {
        "GEMM 4096": gemm_shapes.linear(4096, 4096, 4096, "none", precision),
        "conv 3x3": gemm_shapes.convolution((2, 640, 64, 64), 640, 3, 1, "bias", precision),
        "attention 128": attention((2, 16, 4096, 128)),
    }


def waves_on_a_simd(kernel: Kernel, used: Resources, architecture: Architecture) -> float:
    blocks = min(
        architecture.shared_bytes // max(kernel.shared_bytes, 1),
        architecture.registers // (kernel.threads * used.registers),
        architecture.resident_threads // kernel.threads,
    )
    simds = 4 if architecture.warp_size == 64 else 2
    return max(blocks, 1) * kernel.threads / architecture.warp_size / simds


def rows(model: onnx.ModelProto | Path, card: str, precision: str) -> Iterator[list[float]]:
    """One for each kernel that has a loop of matrix instructions."""
    target = targets.resolve(f"hip:{card}")
    architecture = target.architecture
    assert architecture is not None
    graph = frontend.import_model(model, None).graph
    graph = passes.optimize(graph, precision, architecture, compiler.Options())
    launches = codegen.lower(schedule_graph(graph, architecture), architecture).main.launches()
    for kernel in dict.fromkeys(each.kernel for each in launches):
        if kernel.kind not in ("matmul", "conv", "attention"):
            continue
        code = target.toolchain().build([kernel])
        used, loop = (
            code.kernels[kernel.name],
            main_loop(amd_listings(card, code.image)[kernel.name]),
        )
        if used and loop:
            per_kiloflop = 1000 * architecture.warp_size / loop.flops
            yield [
                loop.matrix_instructions,
                loop.other_vector_instructions / loop.matrix_instructions,
                loop.lds_bytes * per_kiloflop,
                loop.global_bytes * per_kiloflop,
                loop.global_waits,
                loop.barriers,
                loop.load_cover,
                used.registers,
                used.spills,
                kernel.shared_bytes / 1024,
                waves_on_a_simd(kernel, used, architecture),
            ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--architectures", default="gfx90a,gfx942,gfx1100,gfx1201")
    parser.add_argument("--precision", default="fp16", choices=["fp16", "fp32"])
    args = parser.parse_args()
    models = {path.stem: path for path in args.models} or built_in_models(args.precision)
    print(" " * 28 + "".join(f"{name:>10}" for name in COLUMNS.split()))
    for card in args.architectures.split(","):
        for name, model in models.items():
            for row in rows(model, card, args.precision):
                print(f"{card:8}{name:20}" + "".join(f"{value:10.3g}" for value in row))


if __name__ == "__main__":
    main()
