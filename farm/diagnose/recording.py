"""Records the value of each tensor in a model, as the reference computes it."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np
import onnx
from google.protobuf.message import DecodeError

import model_zoo
from farm import verdicts
from farm.diagnose.cutting import ModelGraph, Submodel, Values
from farm.diagnose.trials import Trials
from farm.errors import UsageError
from farm.jobs import machine
from farm.jobs.steps import expectation_of
from farm.jobs.watch import Ending, Limits, Report, watch
from farm.verdicts.engines import Refused, open_engine

_LEAST_SECONDS = 120.0
"""The job's own deadline may be short, so that an engine's hang shows quickly."""

_REFERENCES = [each for each in verdicts.Reference if each is not verdicts.Reference.STORED]


def load_graph(trials: Trials) -> ModelGraph:
    try:
        with model_zoo.fetch(trials.job.model, trials.settings) as model:
            return ModelGraph(onnx.load(model.path, format="protobuf"), model.skeleton)
    except (model_zoo.FetchError, DecodeError, onnx.checker.ValidationError) as error:
        raise UsageError(f"{trials.job.model.name} has no graph to cut: {error}") from None


def recordings(trials: Trials, graph: ModelGraph) -> Iterator[Values]:
    """The recorded values for each input that the job is checked on."""
    return (record(trials, graph, feed) for feed in _feeds(trials))


def record(trials: Trials, graph: ModelGraph, feed: Values) -> Values:
    """Every value that a reference can compute."""
    values = dict(feed)
    for nodes in _attempts(graph):
        shown = [name for node in nodes for name in graph.writes[node]]
        if found := evaluate(trials, graph.cut(nodes, feed, shown=shown)):
            values |= found
            break
    if lacking := sum(name not in values for names in graph.writes for name in names):
        trials.tell(f"no reference computes {lacking} of the values; ones stand in for them")
    return values


def evaluate(trials: Trials, submodel: Submodel) -> Values:
    """A submodel's outputs by the first reference that takes it; none if none does."""
    folder = trials.scratch / "reference"
    shutil.rmtree(folder, ignore_errors=True)
    ref = model_zoo.resolve_one(str(Submodel(submodel.model, {}, {}).save(folder)))

    for reference in _REFERENCES:

        def work(report: Report, reference: verdicts.Reference = reference) -> None:
            with suppress(Refused), model_zoo.fetch(ref, trials.settings) as model:
                outputs = open_engine(reference, model)(dict(submodel.feed))
                report(values={name: each for name, each in outputs.items() if _storable(each)})

        if values := _in_subprocess(trials, work).get("values"):
            assert isinstance(values, dict)
            return values
    return {}


def _feeds(trials: Trials) -> Sequence[Values]:
    def work(report: Report) -> None:
        with model_zoo.fetch(trials.job.model, trials.settings) as model:
            hints = trials.job.hints
            # Sent first, in case the reference refuses the model or dies of it.
            with suppress(Exception):
                stored = [] if hints else [data.feed for data in model_zoo.data_sets(model)]
                report(feeds=stored or [model_zoo.sample_feed(model, hints)])
            cases = expectation_of(trials.job, model, trials.settings).cases
            report(feeds=[case.feed for case in cases])

    feeds = _in_subprocess(trials, work).get("feeds", [{}])
    assert isinstance(feeds, list)
    return feeds


def _in_subprocess(trials: Trials, work: Callable[[Report], None]) -> dict[str, object]:
    """In a process of its own: what breaks the engine may break the reference too."""
    seconds = max(trials.job.timeout_s, _LEAST_SECONDS)
    limits = Limits(seconds=seconds, memory_bytes=machine.memory_share(1))
    outcome = watch(work, limits, lambda _: None)
    if outcome.ending is not Ending.RETURNED:
        last_words = outcome.log.rpartition("\n")[2]
        trials.tell(f"the reference did not finish ({outcome.ending.name.lower()}): {last_words}")
    return outcome.fields


def _attempts(graph: ModelGraph) -> Iterator[list[int]]:
    """The whole model; failing that, what does not depend on an operator outside the standard."""
    yield list(range(len(graph.nodes)))
    lost: set[str] = set()
    standard = []
    for number, node in enumerate(graph.nodes):
        if onnx.defs.has(node.op_type, node.domain) and lost.isdisjoint(graph.reads[number]):
            standard.append(number)
        else:
            lost.update(node.output)
    if lost and standard:
        yield standard


def _storable(value: object) -> bool:
    return all(map(_storable, value)) if isinstance(value, list) else isinstance(value, np.ndarray)
