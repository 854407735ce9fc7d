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
    trials: Trials, passes: Sequence[str], failure: Result, cause: Cause
) -> GuiltyPass:
    """`passes` are those that may be left out, in the order in which they run."""

    def run(kept: Sequence[str]) -> Result:
        skipped = [name for name in passes if name not in kept]
        result = trials.run(skip_passes=frozenset(skipped))
        trials.tell(f"without {', '.join(skipped)}: {result.status}")
        return result

    bare = run([])
    if shows(bare, cause):
        return _beyond_the_optional(trials, bare, cause)
    name = passes[shortest(len(passes), lambda count: shows(run(passes[:count]), cause)) - 1]
    without = run([each for each in passes if each != name])
    evidence = "the failure appears when it joins the passes before it; without it alone, the job "
    if works(without):
        evidence += "passes"
    else:
        evidence += (
            "still fails" if shows(without, cause) else f"fails otherwise: {without.message}"
        )
    if failure.pass_name not in (None, name):
        evidence += f". The error itself is raised later, in {failure.pass_name}"
    return GuiltyPass(name, evidence)


def _beyond_the_optional(trials: Trials, bare: Result, cause: Cause) -> GuiltyPass:
    if bare.stage in (Stage.FETCH, Stage.PARSE):
        return GuiltyPass(None, "it fails in the importer, before any pass")
    verified = trials.run(skip_passes=trials.job.skip_passes, verify_passes=True)
    if verified.pass_name:
        return GuiltyPass(verified.pass_name, f"with the graph checked, {verified.message}")
    evidence = "it fails without every optional pass"
    if trials.job.target == "ref":
        return GuiltyPass(None, evidence)
    on_ref = trials.run(target="ref")
    trials.tell(f"on target ref: {on_ref.status}")
    if shows(on_ref, cause):
        return GuiltyPass(None, f"{evidence}, and on ref too: look at the importer")
    if works(on_ref):
        evidence += f", and passes on ref: look at {bare.target}'s lowering, kernels and runtime"
    return GuiltyPass(None, evidence)
