"""Runs ONNX's operator tests on one target, and prints those that do not pass."""

import argparse
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from functools import partial
from multiprocessing import get_context

from tests.compiler.conformance.suite import Verdict, judge, operator_tests


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", help="ref, cpu, cuda, sim:gfx942, hip:gfx942, ...")
    parser.add_argument("patterns", nargs="*", default=["*"], help="names, such as 'test_conv*'")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    arguments = parser.parse_args()
    cases = [c for c in operator_tests() if any(fnmatch(c.name, p) for p in arguments.patterns)]
    counts = Counter()
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
        for outcome in pool.map(partial(judge, target=arguments.target), cases, chunksize=8):
            counts[outcome.verdict] += 1
            if outcome.verdict not in (Verdict.PASS, Verdict.COMPILED):
                print(f"{outcome.name}: {outcome.verdict} {outcome.detail[:400]}", flush=True)
    print(f"{len(cases)} tests:", ", ".join(f"{n} {verdict}" for verdict, n in counts.items()))
    return int(Verdict.FAIL in counts)


if __name__ == "__main__":
    raise SystemExit(main())
