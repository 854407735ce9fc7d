"""Finding the compiler pass that brings a failure."""

from collections.abc import Sequence
from dataclasses import dataclass

from farm.diagnose.search import shortest
from farm.diagnose.trials import Trials, shows, works
from farm.results import Result, Stage
from reports.signatures import Cause


@dataclass(frozen=True)
class GuiltyPass:
    name: str | None
    evidence: str


def bisect_passes(
    trials: Trials, order: Sequence[str], required: Sequence[str], cause: Cause
) -> GuiltyPass:
    """`order` has all passes, and `required` some of them, in the order in which they run.

    Skipping a required pass ends the pipeline there, and NumPy evaluates the graph as it stands.
    """
    if cause.stage in (Stage.FETCH, Stage.PARSE):
        return GuiltyPass(None, "It fails in the importer, before any pass.")
    optional = [name for name in order if name not in required]
    if shows(_without(trials, optional), cause):
        return _among_required(trials, optional, required, cause)

    count = shortest(len(optional), lambda n: shows(_without(trials, optional[n:]), cause))
    name = optional[count - 1]
    alone = _without(trials, [name])
    outcome = "passes" if works(alone) else "still fails"
    evidence = f"The failure appears with this pass. With all the others, the job {outcome}."
    # Skipping all that follow it includes a required pass, so NumPy evaluates this pass's result.
    following = order[order.index(name) + 1 :]
    if set(following) & set(required) and works(_without(trials, following)):
        evidence += " Its graph is right in NumPy, so it may only expose a fault of a later stage."
    return GuiltyPass(name, evidence)


def _among_required(
    trials: Trials, optional: Sequence[str], required: Sequence[str], cause: Cause
) -> GuiltyPass:
    bare = frozenset(optional)
    verified = trials.run(skip_passes=bare, verify_passes=True)
    if verified.pass_name:
        return GuiltyPass(verified.pass_name, f"The error is raised there: {verified.message}")
    previous = None
    for name in (*required, None):
        # There is no pass to stop at after the last, but the ref target has no code generation.
        result = (
            trials.run(skip_passes=bare | {name})
            if name
            else trials.run(skip_passes=bare, target="ref")
        )
        trials.tell(f"in NumPy, after {previous or 'the import'}: {result.status}")
        if shows(result, cause):
            if previous is None:
                return GuiltyPass(None, "The graph is wrong as it is imported.")
            return GuiltyPass(
                previous, "In NumPy, the graph is right before it and fails after it."
            )
        previous = name
    place = f"the code generation, kernels and runtime of {verified.target}"
    return GuiltyPass(None, f"In NumPy, no pass brings the failure. Look at {place}.")


def _without(trials: Trials, passes: Sequence[str]) -> Result:
    result = trials.run(skip_passes=frozenset(passes))
    trials.tell(f"without {', '.join(passes)}: {result.status}")
    return result
