"""Compiles models for cards that are not there, and checks the machine code.

    python -m tests.compiler.gpus.matrix [SOURCE...] [--architecture A,B] [--precision P,Q]

Every model must compile. No matmul, convolution or attention kernel may keep anything in scratch
memory, and each must use the matrix cores where the card has them for its operands' type. On AMD,
no main loop may wait for a load in the step that issued it.
"""

import argparse
import itertools
import sys
import time
from dataclasses import dataclass, field

import compiler
import model_zoo
from compiler.codegen.family import by_cost
from compiler.hardware.architectures import GPUS, Vendor
from compiler.pipeline import compile_with
from compiler.toolchains.hsaco import read_kernels
from tests.compiler.gpus.amd_kernels import TILED_KINDS
from tests.compiler.gpus.kernels import AMD
from tests.compiler.gpus.machine_code import amd_listings, disassemble, uses_matrix_cores
from tests.compiler.gpus.main_loops import main_loops

PRECISIONS = ("fp32", "fp16")


@dataclass
class Inspection:
    kernels: int = 0
    tiled: int = 0
    on_matrix_cores: int = 0
    most_registers: int = 0
    problems: list[str] = field(default_factory=list)


def has_matrix_cores(card, dtype):
    return any(each.operands == dtype for each in card.matrix_instructions)


def inspect(model, architecture, precision, shapes=None, choose=by_cost):
    card = GPUS[architecture]
    target = f"{'hip' if card.vendor is Vendor.AMD else 'cuda'}:{architecture}"
    try:
        program = compile_with(choose, model, target, precision, shapes, compiler.Options())
    except compiler.Error as error:
        return Inspection(problems=[f"{error.category}: {error}"])
    compiled = program._compiled
    launches = {each.kernel.name: each for each in compiled.body.main.launches()}
    instructions, scratch_bytes, listings = {}, {}, {}
    for code in compiled.code:
        if not any(launches[name].kernel.kind in TILED_KINDS for name in code.kernels):
            continue
        if card.vendor is Vendor.AMD:
            listings |= amd_listings(architecture, code.image)
            instructions |= {name: listings[name].values() for name in code.kernels}
            scratch_bytes |= {each.name: each.scratch_bytes for each in read_kernels(code.image)}
        else:
            instructions |= disassemble(architecture, code.image)

    found = Inspection(kernels=len(program.kernels))
    for kernel in program.kernels:
        if kernel.shared_bytes > card.shared_bytes:
            found.problems.append(f"{kernel.name} needs {kernel.shared_bytes} bytes of LDS")
        if kernel.kind not in TILED_KINDS:
            continue
        found.tiled += 1
        found.most_registers = max(found.most_registers, kernel.registers)
        if kernel.spills or scratch_bytes.get(kernel.name):
            found.problems.append(
                f"{kernel.name} spills {kernel.spills} registers "
                f"({scratch_bytes.get(kernel.name, 4 * kernel.spills)} bytes of scratch): "
                + launches[kernel.name].kernel.source.splitlines()[-2].strip()
            )
        if not all(loop.hides_its_loads for loop in main_loops(listings.get(kernel.name, {}))):
            found.problems.append(f"{kernel.name} waits for a load in the step that issued it")
        is_gemv = "GemvTile<" in launches[kernel.name].kernel.source
        left_operand = launches[kernel.name].buffers[0]
        if uses_matrix_cores(instructions[kernel.name]):
            found.on_matrix_cores += 1
        elif has_matrix_cores(card, left_operand.dtype.name) and not is_gemv:
            found.problems.append(f"{kernel.name} has no matrix instruction")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sources", nargs="*", metavar="SOURCE", help="as for `farm sweep`")
    parser.add_argument("--architecture", default=",".join((*AMD, "sm_80", "sm_90")))
    parser.add_argument("--precision", default=",".join(PRECISIONS))
    arguments = parser.parse_args()
    cells = list(
        itertools.product(arguments.architecture.split(","), arguments.precision.split(","))
    )
    settings = model_zoo.Settings.from_environment()
    references, failures = model_zoo.resolve(arguments.sources, settings), 0
    for reference in references:
        with model_zoo.fetch(reference, settings) as model:
            shapes = model_zoo.pinned_shapes(model, model_zoo.InputHints())
            for architecture, precision in cells:
                started = time.perf_counter()
                found = inspect(model.path, architecture, precision, shapes)
                failures += bool(found.problems)
                print(
                    f"{'FAIL' if found.problems else 'ok  '} {model.name} {architecture} "
                    f"{precision}: {found.kernels} kernels, {found.tiled} tiled "
                    f"({found.on_matrix_cores} on matrix cores, at most {found.most_registers} "
                    f"registers), {time.perf_counter() - started:.1f} s",
                    *(f"       {problem}" for problem in found.problems),
                    sep="\n",
                    flush=True,
                )
    print(f"{len(references) * len(cells) - failures} of {len(references) * len(cells)} hold")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
