"""Cutting a failing model down to the fewest nodes that fail in the same way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from farm.diagnose.cutting import ModelGraph, Submodel, Values
from farm.diagnose.inlining import inlinings
from farm.diagnose.recording import load_graph, record, recordings
from farm.diagnose.search import minimize
from farm.diagnose.trials import Trials, shows
from farm.errors import GateFailed
from farm.results import Result
from reports.figures import counted
from reports.signatures import Cause


@dataclass(frozen=True)
class Reduced:
    submodel: Submodel
    result: Result
    original_nodes: int


@dataclass
class _Search:
    trials: Trials
    graph: ModelGraph
    values: Values
    cause: Cause
    on_progress: Callable[[Submodel, Result], None]
    _symbolic: bool = False
    _seen: dict[tuple[bool, tuple[int, ...]], bool] = field(default_factory=dict)

    def shrink(self, guesses: Sequence[Sequence[int]] = ()) -> bool:
        """From the first guess that fails, else from all nodes. False if not even they fail."""
        nodes = next(filter(self._fails, [*guesses, range(len(self.graph.nodes))]), None)
        if nodes is None:
            return False
        nodes = minimize(nodes, self._fails)
        if self.graph.is_dynamic:
            # Some nodes may be needed only because they pass a symbolic size to the faulty one.
            self._symbolic = True
            minimize(nodes, self._fails)
        return True

    def _fails(self, nodes: Sequence[int]) -> bool:
        key = (self._symbolic, tuple(nodes))
        if nodes and key not in self._seen:
            submodel = self.graph.cut(nodes, self.values, symbolic=self._symbolic)
            result = self.trials.run_submodel(submodel)
            self._seen[key] = same = shows(result, self.cause)
            outcome = "fails the same way" if same else result.status
            self.trials.tell(f"{counted(len(nodes), 'node')}: {outcome}")
            if same:
                self.on_progress(submodel, result)
        return self._seen.get(key, False)


def reduce_model(
    trials: Trials, failure: Result, cause: Cause, on_progress: Callable[[Reduced], None]
) -> Reduced:
    """`on_progress` gets each smaller model that has `cause`, so an interruption loses nothing."""
    graph = load_graph(trials)
    everything = range(len(graph.nodes))
    blamed = {failure.node, *(blocker.node for blocker in failure.blockers)} - {None, ""}
    guesses = [[node] for node in everything if graph.nodes[node].name in blamed][:8]
    guesses.append([node for node in everything if not graph.is_constant(node)])
    best: Reduced | None = None

    def improve(submodel: Submodel, result: Result) -> None:
        nonlocal best
        best = Reduced(submodel, result, len(everything))
        on_progress(best)

    def shrink_inside(submodel: Submodel) -> bool:
        for model in inlinings(submodel.model):
            flat = ModelGraph(model, model)
            if _Search(trials, flat, record(trials, flat, submodel.feed), cause, improve).shrink():
                return True
        return False

    for values in recordings(trials, graph):
        _Search(trials, graph, values, cause, improve).shrink(guesses)
        if best:
            while shrink_inside(best.submodel):
                pass
            return best
    raise GateFailed(
        "the failure does not repeat on the model's nodes with one recorded input: it may be "
        "flaky, need several calls, or lie in the file outside its nodes"
    )
