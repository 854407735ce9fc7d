"""Random models against ONNX Runtime, for as long as you like.

    python -m tests.compiler.differential 0 5000 --target ref --target cpu --target sim:gfx942

Each seed runs in a process of its own, so a crash or a hang is one more line of the report.
"""

import argparse
import multiprocessing
import sys
import traceback

import onnx

import compiler
from tests.compiler.differential.comparison import check
from tests.compiler.differential.rules import generate

_DEADLINE_SECONDS = 300


def try_seed(seed, arguments):
    model, inputs, outputs = generate(seed, arguments.steps)
    if arguments.show:
        print(onnx.printer.to_text(model), flush=True)
    failed = False
    for target in arguments.target:
        try:
            check(model, inputs, outputs, target, arguments.precision)
        except Exception as error:
            failed = True
            first_line = str(error).partition("\n")[0]
            print(f"seed {seed} on {target}: {first_line}", flush=True)
            if arguments.show:
                traceback.print_exc()
    sys.exit(failed)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", default=1, help="how many seeds")
    parser.add_argument("--target", action="append", help="default: ref, cpu and sim:gfx942")
    parser.add_argument("--precision", choices=["fp32", "fp16"], default="fp32")
    parser.add_argument("--steps", type=int, default=12, help="the most rules applied to a model")
    parser.add_argument("--show", action="store_true", help="print models and tracebacks")
    arguments = parser.parse_args()
    arguments.target = arguments.target or ["ref", "cpu", "sim:gfx942"]
    # What the first compile loads is then loaded once, not in every child.
    for target in arguments.target:
        compiler.compile(generate(0)[0], target)
    failures = 0
    for done, seed in enumerate(range(arguments.first, arguments.first + arguments.count), 1):
        child = multiprocessing.get_context("fork").Process(target=try_seed, args=(seed, arguments))
        child.start()
        child.join(_DEADLINE_SECONDS)
        if child.exitcode not in (0, 1):
            fate = "hung" if child.is_alive() else f"died of signal {-child.exitcode}"
            print(f"seed {seed} {fate}", flush=True)
            child.kill()
            child.join()
        failures += child.exitcode != 0
        if done % 100 == 0 or done == arguments.count:
            print(f"{failures} of {done} seeds failed", flush=True)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
