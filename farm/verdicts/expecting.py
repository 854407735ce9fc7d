"""The chain of references: stored data, ONNX Runtime, `onnx.reference`, our own `ref` target."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from farm.verdicts.caching import cached
from farm.verdicts.engines import OUTSIDE, InvalidInput, Refused, Run, open_engine
from farm.verdicts.old_opsets import is_old
from farm.verdicts.probes import Probe
from farm.verdicts.records import Case, Expectation, NoReference, Reference
from farm.verdicts.reference_runs import ReferenceRun, run_generated, run_stored
from model_zoo import DataSet, InputGenerator, InputHints, Model, Settings, data_sets

_NO_REFERENCE = (
    "no reference runs this model on the inputs that were tried; "
    "give it test data, or shapes and values in farm.toml"
)

# `onnx.reference` takes minutes on a large network, so it runs one only where it is needed.
_SMALL_MODEL_BYTES = 1 << 20

Method = Callable[[Run], tuple[list[Probe], float | None]]
"""Chooses inputs and runs an engine on them. It gives the probes and their spread."""


def expect(
    model: Model,
    settings: Settings | None = None,
    hints: InputHints | None = None,
    *,
    threads: int | None = None,
    minimal: bool = False,
) -> Expectation:
    """The inputs to run a model on, and the outputs that are due. Hints replace stored data.

    `minimal` asks the reference for no more than a verdict needs: no noise floor, and nothing at
    all if every output is stored. It is for a model that crashes or exhausts the reference.
    """
    blank = Expectation(
        model=model,
        settings=settings or Settings.from_environment(),
        cases=(),
        reference=Reference.STORED,
        threads=threads,
    )
    if not hints and (data := data_sets(model)):
        expectation = _from_stored(blank, data, minimal)
    else:
        expectation = _from_generated(blank, hints or InputHints())
    return replace(expectation, noise_reference=None) if minimal else expectation


def second_opinion(
    expectation: Expectation, data: Sequence[DataSet], chain: Sequence[Reference] = OUTSIDE
) -> ReferenceRun | str:
    """An outside engine's outputs for stored inputs, or why there are none."""
    method = partial(run_stored, model=expectation.model, data=data)
    inputs = [[data_set.feed, data_set.outputs] for data_set in data]
    return _cached_run(expectation, method, inputs, chain)


def _from_generated(blank: Expectation, hints: InputHints) -> Expectation:
    model = blank.model
    generator = InputGenerator(model, hints)
    method = partial(run_generated, model=model, generator=generator)
    inputs = [hints.shapes, hints.values, hints.ranges, model.shapes]
    run = _or_self_checked(blank, method, _cached_run(blank, method, inputs, OUTSIDE))
    origin = "generated input"
    if hints.values:
        origin = "partly given input" if generator.has_choices else "given input"
    return _filled(blank, run, origin)


def _from_stored(blank: Expectation, data: Sequence[DataSet], minimal: bool) -> Expectation:
    model = blank.model
    stored = tuple(Case(d.feed, d.outputs, d.name, stored=bool(d.outputs)) for d in data)
    complete = all(d.outputs.keys() >= set(model.output_names) for d in data)
    if complete and minimal:
        return replace(blank, cases=stored)
    large = complete and model.size > _SMALL_MODEL_BYTES
    outside = second_opinion(blank, data, [Reference.ONNXRUNTIME] if large else OUTSIDE)
    if complete and isinstance(outside, str):
        return replace(blank, cases=stored)
    run = _or_self_checked(blank, partial(run_stored, model=model, data=data), outside)
    filled = _filled(blank, run, "derived input")
    completed = [
        replace(case, expected={**computed.expected, **case.expected}, computed=computed.expected)
        for case, computed in zip(stored, filled.cases, strict=False)
    ]
    return replace(
        filled,
        cases=(*completed, *filled.cases[len(stored) :]),
        reference=Reference.STORED if any(case.stored for case in stored) else run.reference,
    )


def _filled(blank: Expectation, run: ReferenceRun, origin: str) -> Expectation:
    return replace(
        blank,
        cases=tuple(
            Case(probe.feed, probe.outputs, f"{origin} {index} ({run.reference})")
            for index, probe in enumerate(run.probes)
        ),
        reference=run.reference,
        noise_reference=run.reference if run.reference in OUTSIDE else None,
        spread=run.spread,
        sensitivity=max(probe.sensitivity for probe in run.probes),
        random_outputs=frozenset().union(*(probe.random_outputs for probe in run.probes)),
    )


def _first_run(
    blank: Expectation, method: Method, chain: Sequence[Reference]
) -> ReferenceRun | str:
    """The run of the first engine that takes the model, or each one's reason for refusing."""
    reasons = []
    for reference in chain:
        try:
            engine = open_engine(reference, blank.model, blank.threads)
            return ReferenceRun(reference, *method(engine))
        except Refused as refusal:
            # An old model may use a form that the rewrite to opset 7 does not know.
            strict = reference is Reference.ONNXRUNTIME and not is_old(blank.model.skeleton)
            if strict and isinstance(refusal, InvalidInput):
                raise NoReference(f"{_NO_REFERENCE}\n{reference}: {refusal}") from None
            reasons.append(f"{reference}: {refusal}")
    return "\n".join(reasons)


def _cached_run(
    blank: Expectation, method: Method, inputs: object, chain: Sequence[Reference]
) -> ReferenceRun | str:
    def compute() -> object:
        run = _first_run(blank, method, chain)
        return run if isinstance(run, str) else run.to_data()

    data = cached(blank.model, blank.settings, "reference", [inputs, chain], compute)
    return data if isinstance(data, str) else ReferenceRun.from_data(data)


def _or_self_checked(
    blank: Expectation, method: Method, outside: ReferenceRun | str
) -> ReferenceRun:
    """Our own outputs are never cached: they change with the compiler."""
    run = _first_run(blank, method, [Reference.SELF]) if isinstance(outside, str) else outside
    if isinstance(run, str):
        raise NoReference(f"{_NO_REFERENCE}\n{outside}\n{run}")
    return run
