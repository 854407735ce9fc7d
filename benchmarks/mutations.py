"""Measures the verdicts as a detector: the faults that they miss, and whom they wrongly blame.

    python benchmarks/mutations.py [--engines E,E] [--precisions P,P] [--seed N] SOURCE ...

Each engine is a target of our compiler, `onnxruntime` with all its optimisations, or `openvino`.
Every engine is run on every model, and must not be `inaccurate`. The outputs of the first engine
are then given seeded faults and judged again. A fault counts if, in the slice that it changes, its
RMS is at least ten times the error of each correct engine. Every miss is listed. A model with large
outputs gets a seeded sample of the faults, since each takes long to judge.
"""

import argparse
import itertools
import math
import multiprocessing
import tempfile
import textwrap
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import model_zoo
from farm import verdicts
from farm.engines import ONNXRUNTIME, OPENVINO, Refusal, Request, load_engine
from farm.jobs.calls import Calls, make_calls
from farm.results import OWN_ENGINE
from farm.verdicts.comparison import is_exact, rms, widened
from farm.verdicts.engines import Refused, open_engine
from farm.verdicts.graph_analysis import is_quantised
from model_zoo import Array, Feed, Model

COUNTS_FROM = 10
SIZES = (0.3, 0.03, 0.003)
"""Of the faults that scale, shift or add noise, as shares of the slice's own RMS."""
SMALL_SLICE = 8
"""In fewer elements, a correct engine's error is often near zero by chance. The summary says so."""
ELEMENTS_FOR_ALL_FAULTS = 300_000
LEAST_SHARE_OF_FAULTS = 0.1
SLOW_CALL_S = 20
"""As in a job, a slow call is repeated only once. A simulated card takes minutes for some."""

Index = tuple[slice, ...]


@dataclass(frozen=True)
class Fault:
    kind: str
    description: str
    case: int
    output: int
    index: Index
    values: Array
    """What the slice holds in place of the correct engine's values."""

    later: bool = False


@dataclass
class Outcome:
    lines: list[str] = field(default_factory=list)
    verdicts: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    """How many counted, under each heading of the summary."""

    caught: Counter[str] = field(default_factory=Counter)


def regions(shape: Sequence[int], rng: np.random.Generator) -> Iterator[tuple[str, Index]]:
    def with_parts(parts: dict[int, slice]) -> Index:
        return tuple(parts.get(axis, slice(0, size)) for axis, size in enumerate(shape))

    def one(axis: int, length: int = 1) -> slice:
        start = int(rng.integers(-(-shape[axis] // length))) * length
        return slice(start, min(start + length, shape[axis]))

    yield "whole", with_parts({})
    if not (axes := [axis for axis, size in enumerate(shape) if size > 1]):
        return
    last = axes[-1]
    for axis in axes:
        yield "channel", with_parts({axis: one(axis)})
    if len(axes) > 1:
        yield "row", with_parts({axis: slice(shape[axis] - 1, shape[axis]) for axis in axes[:-1]})
    yield "tile", with_parts({a: one(a, 16 if a in axes[-2:] else 1) for a in axes})
    yield "tail", with_parts({last: slice(shape[last] - (shape[last] % 8 or 4) // 2 - 1, None)})


def slice_faults(
    case: int, output: int, tensor: Array, rng: np.random.Generator
) -> Iterator[Fault]:
    for region, index in regions(tensor.shape, rng) if tensor.size else ():
        part = widened(tensor[index])
        changes = {"zeroed": part * 0, "swapped": np.roll(widened(tensor), 1, None)[index]}
        for size in SIZES:
            changes[f"scaled by {size}"] = part * (1 + size)
            changes[f"shifted by {size}"] = part + size * rms(part)
            changes[f"wrong by {size}"] = part + size * rms(part) * rng.standard_normal(part.shape)
        for change, values in changes.items():
            place = ", ".join(f"{part.start}:{part.stop or ''}" for part in index)
            kind = change.split()[0]
            yield Fault(kind, f"{region} [{place}] {change}", case, output, index, values)


def output_faults(expectation: verdicts.Expectation, calls: Calls, seed: int) -> Iterator[Fault]:
    """Faults at the first shape, in a later call and at a later shape, and stale outputs."""
    rng, cases = np.random.default_rng(seed), expectation.cases
    same_shape = [n for n, case in enumerate(cases) if case.shapes == cases[0].shapes]
    later_shape = [n for n in range(len(cases)) if n not in same_shape]
    for output, first in enumerate(calls.first[0]):
        if not isinstance(first, np.ndarray) or first.dtype.kind in "OSU":
            continue
        tensors = [outputs[output] for outputs in calls.first]
        main = next((n for n in same_shape if tensors[n].any()), 0)
        yield from slice_faults(main, output, tensors[main], rng)
        for fault in list(slice_faults(main, output, tensors[main], rng))[::7]:
            yield replace(fault, kind="later call", later=True)
        for case in later_shape[:1]:
            for fault in list(slice_faults(case, output, tensors[case], rng))[::7]:
                yield replace(fault, kind="later shape")
        for case in same_shape[1:2]:
            if tensors[case].shape == first.shape:
                yield Fault("stale", "the previous call's output", case, output, (), first, True)


def model_faults(expectation: verdicts.Expectation, calls: Calls) -> Iterator[Fault]:
    """A bias or a mask is dropped, and what that does to the reference is added to the engine."""
    model, cases = expectation.model, expectation.cases

    def effect(kind: str, name: str, mutant: Model, number: int, feed: Feed) -> Iterator[Fault]:
        try:
            outputs = open_engine(verdicts.Reference.ONNXRUNTIME, mutant, expectation.threads)(feed)
        except Refused:
            return
        due = cases[number].computed or cases[number].expected
        for output, (key, wrong) in enumerate(outputs.items()):
            ours, right = calls.first[number][output], np.asarray(due[key])
            if isinstance(wrong, np.ndarray) and wrong.shape == right.shape == ours.shape:
                values = widened(ours) + widened(wrong) - widened(right)
                yield Fault(kind, name, number, output, (), values)

    for number, case in enumerate(cases):
        for name in (name for name in case.feed if "mask" in name.lower()):
            unmasked = case.feed | {name: np.ones_like(case.feed[name])}
            yield from effect("dropped mask", name, model, number, unmasked)
    for name in _biases(model.skeleton):
        proto = onnx.load(model.path)
        bias = dict(_constants(proto))[name]
        bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) * 0, bias.name))
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(proto, path := Path(folder, "model.onnx"))
            yield from effect("dropped bias", name, replace(model, path=path), 0, cases[0].feed)


def _constants(model: onnx.ModelProto) -> list[tuple[str, onnx.TensorProto]]:
    nodes = [node for node in model.graph.node if node.op_type == "Constant"]
    from_nodes = [(node.output[0], node.attribute[0].t) for node in nodes]
    return [(tensor.name, tensor) for tensor in model.graph.initializer] + from_nodes


def _biases(skeleton: onnx.ModelProto) -> list[str]:
    """The middle one and the last."""
    vectors = {
        name for name, t in _constants(skeleton) if max(t.dims, default=0) == np.prod(t.dims) > 1
    }
    places = {"Conv": slice(2, 3), "Gemm": slice(2, 3), "QLinearConv": slice(8, 9), "Add": slice(2)}
    names = [
        name
        for node in skeleton.graph.node
        for name in node.input[places.get(node.op_type, slice(0))]
        if name in vectors
    ]
    return list(dict.fromkeys([names[len(names) // 2], names[-1]])) if names else []


def run_engine(engine: str, precision: str, expectation: verdicts.Expectation) -> Calls:
    foreign = engine in (ONNXRUNTIME, OPENVINO)
    request = Request(
        path=expectation.model.path,
        target="cpu" if foreign else engine,
        precision=precision,
        shapes=model_zoo.pinned_shapes(expectation.model),
        threads=expectation.threads or 1,
        cold=False,
        skip_passes=frozenset(),
        verify_passes=False,
        on_stage=lambda _: None,
    )
    compiled = load_engine(engine if foreign else OWN_ENGINE).compile(request)
    return make_calls(compiled, expectation.cases, timed=False, slow_s=SLOW_CALL_S)


def times_the_error(fault: Fault, wrong: Array, due: object, correct: Sequence[Array]) -> float:
    """The fault's RMS over the largest RMS error of a correct engine, in the fault's slice."""
    if not isinstance(due, np.ndarray) or any(each.shape != due.shape for each in correct):
        return 0.0
    size = rms(widened(wrong[fault.index]) - widened(correct[0][fault.index]))
    error = max(rms(widened(each[fault.index]) - widened(due[fault.index])) for each in correct)
    return size / error if error else math.inf if size else 0.0


def judge_faults(
    expectation: verdicts.Expectation, precision: str, correct: Sequence[Calls], seed: int
) -> Iterator[tuple[Fault, float, bool]]:
    """Each fault that counts, its ratio to the engines' error, and whether it was caught."""
    floors = [
        floor(expectation, precision) for floor in (verdicts.quick_floor, verdicts.noise_floor)
    ]
    calls = correct[0]
    elements = sum(output.size for output in calls.first[0] if isinstance(output, np.ndarray))
    share = max(ELEMENTS_FOR_ALL_FAULTS / max(elements, 1), LEAST_SHARE_OF_FAULTS)
    rng = np.random.default_rng(seed)
    sample = (fault for fault in output_faults(expectation, calls, seed) if rng.random() < share)
    for fault in itertools.chain(sample, model_faults(expectation, calls)):
        case, outputs = expectation.cases[fault.case], list(calls.first[fault.case])
        outputs[fault.output] = wrong = outputs[fault.output].copy()
        wrong[fault.index] = np.rint(fault.values) if is_exact(wrong) else fault.values
        due = case.expected[expectation.model.output_names[fault.output]]
        right = [each.first[fault.case][fault.output] for each in correct]
        if (ratio := times_the_error(fault, wrong, due, right)) < COUNTS_FROM:
            continue
        # The other cases passed, so only this one needs to be judged again.
        alone = replace(expectation, cases=(replace(case, stored=False),), noise_reference=None)
        first, later = [outputs], []
        if fault.later:
            first, later = [calls.first[fault.case]], [verdicts.Call(0, outputs, "a later call")]
        # As in a job, a fault that passes with the quick floor never meets the full one.
        quick, full = (floor[fault.case] for floor in floors)
        noises = [replace(quick, is_partial=False), full] if quick.is_partial else [full]
        judged = (verdicts.judge(alone, first, precision, None, later, [each]) for each in noises)
        yield fault, ratio, all(verdict.status != "pass" for verdict in judged)


def examine(ref: model_zoo.ModelRef, precision: str, options: argparse.Namespace) -> Outcome:
    outcome = Outcome()
    if options.all_noise_runs:
        verdicts.noise.SECONDS_FOR_A_CASE = math.inf
    with model_zoo.fetch(ref) as model:
        expectation = verdicts.expect(model, threads=options.threads)
        correct, weak = check_engines(expectation, precision, options.engines, outcome)
        if correct and options.faults:
            kind = "quantised" if is_quantised(model) else "weak" if weak else "float"
            check_faults(expectation, precision, correct, options.seed, f"{kind} models", outcome)
    return outcome


def check_engines(
    expectation: verdicts.Expectation, precision: str, engines: Sequence[str], outcome: Outcome
) -> tuple[list[Calls], bool]:
    """The calls of the engines that pass, and whether the reference is weak."""
    correct, weak = [], False
    for engine in engines:
        title = f"{expectation.model.name} {precision} {engine}"
        try:
            calls = run_engine(engine, precision, expectation)
        except Refusal as refusal:
            outcome.lines.append(f"{title}: refused ({str(refusal)[:80]})")
            outcome.verdicts[f"{precision} {engine}: refused"] += 1
            continue
        verdict = verdicts.judge(expectation, calls.first, precision, None, calls.later)
        status, weak = verdict.status + ", weak" * verdict.weak, weak or verdict.weak
        used = max((check.difference.limit_used or 0 for check in verdict.outputs), default=0)
        outcome.verdicts[f"{precision} {engine}: {status}"] += 1
        outcome.lines.append(
            f"{title}: {status} by {verdict.rule}, error {verdict.rel_error or 0:.1e}, "
            f"{used:.2f} of its limit"
        )
        if verdict.message:
            outcome.lines.append(textwrap.indent(verdict.message, "    "))
        else:
            correct.append(calls)
    return correct, weak


def check_faults(
    expectation: verdicts.Expectation,
    precision: str,
    correct: Sequence[Calls],
    seed: int,
    group: str,
    outcome: Outcome,
) -> None:
    model, judged = expectation.model, []
    for fault, ratio, caught in judge_faults(expectation, precision, correct, seed):
        judged.append(caught)
        size = "small" if fault.values.size < SMALL_SLICE else "large"
        headings = ["all", f"{group}, {precision}, {size} slices", f"kind {fault.kind}"]
        outcome.faults.update(headings)
        outcome.caught.update(headings * caught)
        if not caught:
            outcome.lines.append(
                f"  missed: {fault.kind} in {model.output_names[fault.output]!r}, "
                f"{fault.description}, {ratio:.3g} times the error"
            )
    outcome.lines.append(
        f"{model.name} {precision} ({group}): {sum(judged)} of {len(judged)} caught"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    listed = partial(str.split, sep=",")
    parser.add_argument("sources", nargs="+", metavar="SOURCE")
    parser.add_argument("--engines", type=listed, default=["cpu", ONNXRUNTIME])
    parser.add_argument("--precisions", type=listed, default=["fp32", "fp16"])
    parser.add_argument("--no-faults", dest="faults", action="store_false")
    parser.add_argument("--seed", type=int, default=0, help="places the faults")
    parser.add_argument("--all-noise-runs", action="store_true", help="however long they take")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--threads", type=int, default=1, help="for each model")
    options = parser.parse_args()

    total = Outcome()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        refs = sorted(model_zoo.resolve(options.sources), key=lambda ref: ref.size)
        futures = {
            pool.submit(examine, ref, precision, options): f"{ref.name} {precision}"
            for ref, precision in itertools.product(refs, options.precisions)
        }
        for future in as_completed(futures):
            if error := future.exception():
                print(f"{futures[future]}: not examined", *traceback.format_exception(error))
                continue
            outcome = future.result()
            print(*outcome.lines, sep="\n", flush=True)
            total.verdicts += outcome.verdicts
            total.faults += outcome.faults
            total.caught += outcome.caught
    for heading, count in sorted(total.verdicts.items()):
        print(f"{count:6} {heading}")
    for heading, count in sorted(total.faults.items()):
        caught = total.caught[heading]
        print(f"{caught:6} of {count:6} caught, {caught / count:7.2%}: {heading}")


if __name__ == "__main__":
    main()
