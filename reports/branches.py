"""Which branch each run belongs to. A branch's runs never enter another's baseline."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime

from reports.findings import Run
from reports.when import Window

_USUAL_MAIN = ("main", "master", "trunk")


class Branches:
    def __init__(self, runs: Sequence[Run]) -> None:
        counts = Counter(run.branch for run in runs if run.branch)
        self.names = sorted(counts)
        others = sorted(counts, key=lambda name: (name != "develop", -counts[name]))
        self._of_main = _names_of_main(runs) or others[:1]
        self.main = self._of_main[-1] if self._of_main else None
        """The one with a usual name, or else with the most runs. None if no run has a branch."""
        # One run under a new name may be of a fork's pull request, and must end no regression.
        self._watched = self._of_main[-2:] if counts[self.main or ""] == 1 else self._of_main[-1:]

    def always_listed(self, beside: str | None) -> list[str]:
        """The branches whose regressions a report on the branch `beside` lists too."""
        return [name for name in self._watched if name != beside]

    def of(self, run: Run) -> str | None:
        """The main branch has the runs of its former names, and those that recorded no branch."""
        return self.main if not run.branch or run.branch in self._of_main else run.branch

    def has(self, branch: str | None, run: Run) -> bool:
        """A former name of the main branch still stands for the runs that recorded it."""
        return self.of(run) == branch or (branch is not None and run.branch == branch)

    def select(self, window: Window, branch: str | None) -> Window:
        def kept(runs: Sequence[Run]) -> list[Run]:
            return [run for run in runs if self.has(branch, run)]

        return Window(kept(window.inside), kept(window.before), window.label)


def _names_of_main(runs: Sequence[Run]) -> list[str]:
    """The usual names that the main branch has had, oldest first.

    Two names are of one branch if all runs of one came before any of the other.
    """
    spans: dict[str, tuple[datetime, datetime]] = {}
    for name in _USUAL_MAIN:
        if times := [run.started for run in runs if run.branch == name]:
            first, last = min(times), max(times)
            if all(last < start or end < first for start, end in spans.values()):
                spans[name] = first, last
    return sorted(spans, key=spans.__getitem__)
