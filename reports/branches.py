"""Which branch each run belongs to. A branch's runs never enter another's baseline."""

from collections import Counter
from collections.abc import Sequence

from reports.findings import Run
from reports.when import Window

_USUAL_MAIN = ("main", "master", "trunk", "develop")


class Branches:
    def __init__(self, runs: Sequence[Run]) -> None:
        counts = Counter(run.branch for run in runs if run.branch)
        self.names = sorted(counts)
        by_use = (name for name, _ in counts.most_common())
        self.main = next((name for name in (*_USUAL_MAIN, *by_use) if name in counts), None)
        """The one with a usual name, or else with the most runs. None if no run has a branch."""

    def of(self, run: Run) -> str | None:
        """A run that recorded no branch, as those of earlier releases, is of the main branch."""
        return run.branch or self.main

    def select(self, window: Window, branch: str | None) -> Window:
        def kept(runs: Sequence[Run]) -> list[Run]:
            return [run for run in runs if self.of(run) == branch]

        return Window(kept(window.inside), kept(window.before), window.label)
