"""The chain of references: stored data, ONNX Runtime, `onnx.reference`, our own `ref` target."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version

from farm.verdicts.engines import OUTSIDE, InvalidInput, Refused, Run, open_engine
from farm.verdicts.packing import pack, pack_study, unpack_study
from farm.verdicts.probes import Probe
from farm.verdicts.records import Case, Expectation, NoReference, Reference
from farm.verdicts.studies import Study, other_shapes, study_generated, study_stored
from farm.verdicts.traits import is_quantised, may_be_random
from model_zoo import (
    Cache,
    DataSet,
    FetchError,
    InputGenerator,
    InputHints,
    Model,
    Settings,
    data_sets,
)
from model_zoo.cache import key_of

RECIPE = 3
"""Part of the cache key: raise it with any change to how inputs or references are made."""

_NO_REFERENCE = (
    "no reference runs this model on the inputs that were tried; "
    "give it test data, or shapes and values in farm.toml"
)

Method = Callable[[Run], tuple[list[Probe], float | None]]


def expect(
    model: Model,
    settings: Settings | None = None,
    hints: InputHints | None = None,
    *,
    threads: int | None = None,
) -> Expectation:
    """The inputs to run a model on and the outputs that are due. Hints replace stored data."""
    blank = Expectation(
        model=model,
        settings=settings or Settings.from_environment(),
        cases=(),
        reference=Reference.STORED,
        threads=threads,
    )
    if not hints and (data := data_sets(model)):
        return _from_stored(blank, data)
    method = partial(study_generated, model=model, generator=InputGenerator(model, hints))
    given = [hints.shapes, hints.values, hints.ranges] if hints else None
    inputs = ["generated", given, model.shapes]
    study = _or_self_checked(blank, method, _outside_study(blank, method, inputs))
    return replace(_informed(blank, study), reference=study.reference)


def second_opinion(expectation: Expectation, data: Sequence[DataSet]) -> Study | str:
    """An outside engine's outputs for stored inputs, or why there are none."""
    method = partial(study_stored, model=expectation.model, data=data)
    inputs = [[data_set.feed, data_set.outputs] for data_set in data]
    return _outside_study(expectation, method, inputs)


def _from_stored(blank: Expectation, data: Sequence[DataSet]) -> Expectation:
    model = blank.model
    stored = tuple(Case(d.feed, d.outputs, d.name, stored=bool(d.outputs)) for d in data)
    complete = all(d.outputs.keys() >= set(model.output_names) for d in data)
    if complete and not (is_quantised(model) or may_be_random(model) or other_shapes(model, data)):
        return replace(blank, cases=stored)
    study = second_opinion(blank, data)
    if complete and isinstance(study, str):
        return replace(blank, cases=stored)
    study = _or_self_checked(blank, partial(study_stored, model=model, data=data), study)
    informed = _informed(blank, study)
    completed = [
        replace(case, expected={**computed.expected, **case.expected})
        for case, computed in zip(stored, informed.cases, strict=False)
    ]
    return replace(
        informed,
        cases=(*completed, *informed.cases[len(stored) :]),
        reference=Reference.STORED if any(case.stored for case in stored) else study.reference,
    )


def _informed(blank: Expectation, study: Study) -> Expectation:
    return replace(
        blank,
        cases=tuple(
            Case(probe.feed, probe.outputs, f"generated input {index} ({study.reference})")
            for index, probe in enumerate(study.probes)
        ),
        spread=study.spread,
        sensitivity=max(probe.sensitivity for probe in study.probes),
        random_outputs=frozenset().union(*(probe.random_outputs for probe in study.probes)),
    )


def _first_study(blank: Expectation, method: Method, chain: Sequence[Reference]) -> Study | str:
    reasons = []
    for reference in chain:
        try:
            return Study(reference, *method(open_engine(reference, blank.model, blank.threads)))
        except Refused as refusal:
            if isinstance(refusal, InvalidInput) and reference is Reference.ONNXRUNTIME:
                raise NoReference(f"{_NO_REFERENCE}\n{reference}: {refusal}") from None
            reasons.append(f"{reference}: {refusal}")
    return "\n".join(reasons)


def _outside_study(blank: Expectation, method: Method, inputs: object) -> Study | str:
    digest = hashlib.sha256(pack(inputs)).hexdigest()
    key = key_of("reference", RECIPE, blank.model.sha256, digest, _versions())
    compute = cache(partial(_first_study, blank, method, OUTSIDE))
    try:
        with Cache(blank.settings).entry(
            key,
            f"{blank.model.name} (reference)",
            lambda folder: (folder / "study").write_bytes(pack_study(compute())),
        ) as folder:
            return unpack_study((folder / "study").read_bytes())
    except FetchError as error:
        if not error.transient:
            raise
        return compute()  # A cache that cannot be written only costs time.


def _or_self_checked(blank: Expectation, method: Method, outside: Study | str) -> Study:
    """Our own outputs are never cached: they change with the compiler."""
    study = _first_study(blank, method, [Reference.SELF]) if isinstance(outside, str) else outside
    if isinstance(study, str):
        raise NoReference(f"{_NO_REFERENCE}\n{outside}\n{study}")
    return study


def _versions() -> list[str]:
    found = []
    for package in ("onnx", "onnxruntime", "onnxruntime-gpu", "onnxruntime-rocm"):
        try:
            found.append(version(package))
        except PackageNotFoundError:
            found.append("")
    return found
