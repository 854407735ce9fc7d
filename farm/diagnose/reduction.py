"""Cutting a failing model down to the fewest nodes that fail in the same way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from farm.diagnose.cutting import Anatomy, Piece, Values
from farm.diagnose.recording import dissect, recordings
from farm.diagnose.search import minimize
from farm.diagnose.trials import Trials, shows
from farm.errors import GateFailed
from farm.results import Result
from reports.formats.document import counted
from reports.signatures import Cause


@dataclass(frozen=True)
class Reduced:
    piece: Piece
    result: Result
    original_nodes: int


@dataclass
class _Search:
    trials: Trials
    anatomy: Anatomy
    values: Values
    cause: Cause
    on_progress: Callable[[Reduced], None]
    symbolic: bool = False
    best: Reduced | None = None
    _seen: dict[tuple[bool, tuple[int, ...]], bool] = field(default_factory=dict)

    def fails(self, nodes: Sequence[int]) -> bool:
        key = (self.symbolic, tuple(nodes))
        if nodes and key not in self._seen:
            piece = self.anatomy.cut(nodes, self.values, symbolic=self.symbolic)
            result = self.trials.run_piece(piece)
            self._seen[key] = same = shows(result, self.cause)
            outcome = "fails the same way" if same else result.status
            self.trials.tell(f"{counted(len(nodes), 'node')}: {outcome}")
            if same:
                self.best = Reduced(piece, result, len(self.anatomy.nodes))
                self.on_progress(self.best)
        return self._seen.get(key, False)


def reduce_model(
    trials: Trials, failure: Result, cause: Cause, on_progress: Callable[[Reduced], None]
) -> Reduced:
    """`on_progress` gets each smaller model that has `cause`, so an interruption loses nothing."""
    anatomy = dissect(trials)
    everything = range(len(anatomy.nodes))
    blamed = {failure.node, *(blocker.node for blocker in failure.blockers)} - {None, ""}
    guesses = [[node] for node in everything if anatomy.nodes[node].name in blamed][:8]
    guesses.append([node for node in everything if not anatomy.is_constant(node)])

    for values in recordings(trials, anatomy):
        search = _Search(trials, anatomy, values, cause, on_progress)
        if nodes := next(filter(search.fails, [*guesses, everything]), None):
            nodes = minimize(nodes, search.fails)
            if anatomy.is_dynamic:
                # Some nodes may be there only to hand an open axis on to the one at fault.
                search.symbolic = True
                minimize(nodes, search.fails)
            assert search.best
            return search.best
    raise GateFailed(
        "the failure does not repeat on the model's nodes with one recorded input: it may be "
        "flaky, need several calls, or lie in the file outside its nodes"
    )
