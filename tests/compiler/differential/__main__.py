"""Checks random models against a reference, for as long as you like.

    python -m tests.compiler.differential 0 5000 --suite operators --target cpu

Each model runs in a process of its own, so a crash or a hang is one more line of the report.
"""

import argparse
import itertools
import multiprocessing
import sys
import time
import traceback
from collections import Counter

import onnx

import compiler
from tests.compiler.differential.comparison import ROUNDING, check_with_each_pass_off
from tests.compiler.differential.suites import SUITES

_DEADLINE_SECONDS = 300


def settings(suite, arguments):
    """The pairs of target and precision at which a suite runs."""
    targets = arguments.target or suite.targets
    targets = [each for each in targets if each.startswith("sim:") or not suite.needs_simulator]
    return list(itertools.product(targets, arguments.precision or suite.precisions))


def try_seed(name, seed, arguments):
    suite, failed = SUITES[name], False
    pairs = settings(suite, arguments)
    for target, precision in [pairs[seed % len(pairs)]] if arguments.rotate else pairs:
        size = {"most_steps": arguments.steps} if name == "operators" else {}
        case = suite.generate(seed, precision, **size)
        if arguments.show:
            print(onnx.printer.to_text(case.model), flush=True)
        try:
            check_with_each_pass_off(case, target, precision)
        except Exception as error:
            failed = True
            first_line = str(error).strip().partition("\n")[0]
            print(f"{name} seed {seed} on {target} at {precision}: {first_line}", flush=True)
            if arguments.show:
                traceback.print_exc()
    sys.exit(failed)


def passes_in_a_child(name, seed, arguments):
    context = multiprocessing.get_context("fork")
    child = context.Process(target=try_seed, args=(name, seed, arguments))
    child.start()
    child.join(_DEADLINE_SECONDS)
    if child.exitcode not in (0, 1):
        fate = "hung" if child.is_alive() else f"died of signal {-child.exitcode}"
        print(f"{name} seed {seed} {fate}", flush=True)
        child.kill()
        child.join()
    return child.exitcode == 0


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("first", type=int, help="the first seed")
    add("count", type=int, nargs="?", default=1, help="how many seeds")
    add("--suite", action="append", choices=SUITES, help="default: all of them")
    add("--target", action="append", help="default: the suite's own")
    add("--precision", action="append", choices=ROUNDING, help="default: the suite's own")
    add("--rotate", action="store_true", help="give each seed one target and precision, in turn")
    add("--steps", type=int, default=12, help="the most rules applied to a model of operators")
    add("--minutes", type=float, help="start no new model after this long")
    add("--exit-first", action="store_true", help="stop at the first failure")
    add("--show", action="store_true", help="print models and tracebacks")
    arguments = parser.parse_args()
    arguments.suite = [x for x in arguments.suite or SUITES if settings(SUITES[x], arguments)]
    if not arguments.suite:
        parser.error("that suite runs only on a simulated GPU")
    return arguments


def main():
    arguments = parse_arguments()
    # What the first compile loads is then loaded once, not in every child.
    for target in {t for name in arguments.suite for t, _ in settings(SUITES[name], arguments)}:
        compiler.compile(SUITES["operators"].generate(0, "fp32").model, target)
    SUITES["masks"].generate(0, "fp32")
    started, tried, failed = time.monotonic(), Counter(), Counter()

    def report():
        counts = ", ".join(f"{name} {failed[name]} of {tried[name]}" for name in tried)
        print(f"failed after {time.monotonic() - started:.0f} s: {counts}", flush=True)

    seeds = range(arguments.first, arguments.first + arguments.count)
    for seed, name in ((seed, name) for seed in seeds for name in arguments.suite):
        if tried and tried.total() % 100 == 0:
            report()
        tried[name] += 1
        failed[name] += not passes_in_a_child(name, seed, arguments)
        is_late = arguments.minutes and time.monotonic() - started > 60 * arguments.minutes
        if is_late or (arguments.exit_first and failed.total()):
            break
    report()
    return bool(failed.total())


if __name__ == "__main__":
    sys.exit(main())
