"""Finding the commit that made a job worse, with git bisect in a scratch clone.

Only the engine comes from the commit under test. The farm that judges it stays the same.
"""

import math
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path

import model_zoo
from farm.diagnose.git import Answer, environment, git, resolve
from farm.diagnose.trials import Tell, causes_of, checked, shows, works
from farm.errors import FarmError, GateFailed, UsageError
from farm.jobs import Job, Supervisor
from farm.jobs.messages import Share
from farm.jobs.trees import USUAL_IMPORT_ROOTS
from farm.results import OWN_ENGINE, Result
from reports.metrics import METRICS, Kind, Metric

_FARM_PACKAGES = {"farm", "model_zoo", "reports"}
_ONLY_SKIPPED = 2
"""The exit code of git bisect when all the commits that are left were skipped."""

_TIMINGS = 3
"""A time is the least of this many: a busy machine makes a job slower, never quicker."""


# Without `--kind`, the first of these in which the two commits differ is bisected.
_BY_SEVERITY = list(dict.fromkeys([Kind.STATUS, Kind.ACCURACY, *METRICS]))

Run = Callable[[bool], Result]
"""Runs the job at the commit that is checked out; timed, or not."""


@dataclass(frozen=True)
class Commit:
    sha: str
    subject: str


@dataclass(frozen=True)
class GuiltyCommit:
    kind: Kind
    precision: str
    symptom: str
    candidates: Sequence[Commit]
    """One; or several, where some of them could not be tested."""


@dataclass(frozen=True, kw_only=True)
class Code:
    """Where the engine's commits are, and how one of them is made ready to import."""

    repository: Path
    engine_location: Path
    """Of the top-level module or package, as it is now."""
    build: str | None


def bisect_commits(
    jobs: Sequence[Job],
    settings: model_zoo.Settings,
    ends: tuple[str, str],
    kind: Kind | None,
    code: Code,
    tell: Tell,
) -> GuiltyCommit:
    """Bisect the first of `jobs` that is worse at the second of `ends` than at the first.

    Without `kind`, the most severe difference counts.
    """
    repository = code.repository
    good, bad = (resolve(repository, revision) for revision in ends)
    if good == bad or git(repository, "merge-base", "--is-ancestor", bad, good).returncode == 0:
        raise UsageError(f"--bad {ends[1]} is not later than --good {ends[0]}")
    with tempfile.TemporaryDirectory(prefix="farm-bisect-") as scratch:
        tree = _Tree(code, Path(scratch), settings)
        job, test = _choose_test(tree, jobs, (good, bad), kind, tell)
        outcome = tree.git("bisect", "start", bad, good, "--", may_fail=True)
        while not outcome.returncode and len(tree.suspects()) > 1:
            commit = tree.commit("HEAD")
            try:
                with tree.runner(job) as run:
                    verdict = test.judge(run)
            except _Untestable:
                verdict = "skip"
            tell(f"{commit.sha[:10]} {commit.subject}: {verdict}")
            outcome = tree.git("bisect", verdict, may_fail=True)
        if outcome.returncode not in (0, _ONLY_SKIPPED):
            raise GateFailed(f"git bisect gave up: {outcome.stderr or outcome.stdout}")
        return GuiltyCommit(
            test.kind, job.precision, test.symptom, [*map(tree.commit, tree.suspects())]
        )


class _Untestable(Exception):
    pass


class _Tree:
    """A clone that borrows the repository's objects, and leaves no trace in it."""

    def __init__(self, code: Code, scratch: Path, settings: model_zoo.Settings) -> None:
        self._scratch, self._path = scratch, scratch / "tree"
        self._settings, self._build = settings, code.build
        origin = code.repository
        top = Path(git(origin, "rev-parse", "--show-toplevel").stdout.strip()).resolve()
        folder = code.engine_location.parent.resolve()
        self._import_roots: list[Path | str] = [*USUAL_IMPORT_ROOTS]
        if folder.is_relative_to(top):
            self._import_roots.insert(0, folder.relative_to(top))
        source = (origin / git(origin, "rev-parse", "--git-common-dir").stdout.strip()).resolve()
        _succeeded(git(scratch, "clone", "--shared", "--no-checkout", str(source), "tree"))

    def git(self, *arguments: str, may_fail: bool = False) -> Answer:
        done = git(self._path, *arguments)
        return done if may_fail else _succeeded(done)

    def commit(self, revision: str) -> Commit:
        line = self.git("show", "--no-patch", "--format=%H %s", revision, "--").stdout
        sha, _, subject = line.strip().partition(" ")
        return Commit(sha, subject)

    def suspects(self) -> list[str]:
        return self.git("rev-list", "bisect/bad", "--not", "--glob=bisect/good-*").stdout.split()

    @contextmanager
    def runner(self, job: Job, commit: str | None = None) -> Iterator[Run]:
        if commit:
            self.git("checkout", "--force", "--detach", commit)
        # Python may take bytecode for fresh if its source changed within the second.
        self.git("clean", "-fxq", "--", "*.pyc")
        try:
            if self._build:
                built = subprocess.run(
                    self._build, shell=True, cwd=self._path, stdout=2, env=environment()
                )
                if built.returncode:
                    raise _Untestable(f"--build ended with code {built.returncode}")
            with self._supervisor(job.engine) as supervisor:
                yield lambda timed: checked(supervisor.run(replace(job, timed=timed, locate_s=0)))
        finally:
            self.git("checkout", "--force", "HEAD")  # A build may have changed tracked files.

    def _supervisor(self, engine: str) -> Supervisor:
        package = "compiler" if engine == OWN_ENGINE else engine.split(":")[0].split(".")[0]
        roots = [self._path / root for root in self._import_roots]
        root = next((r for r in roots if any([*r.glob(package), *r.glob(f"{package}.*")])), None)
        if root is None and not self._build:
            raise _Untestable(f"it has no module {package}; see --repo and --build")
        overlay = Path(tempfile.mkdtemp(dir=self._scratch))
        for entry in root.iterdir() if root else ():
            if entry.name not in _FARM_PACKAGES:
                (overlay / entry.name).symlink_to(entry)
        sys.path.insert(0, str(overlay))  # A supervisor imports from where its parent does.
        try:
            return Supervisor(Share(zoo=self._settings))
        finally:
            sys.path.remove(str(overlay))


@dataclass(frozen=True)
class _Test:
    kind: Kind
    symptom: str
    judge: Callable[[Run], str]
    """Gives git's word for the commit: good, bad or skip."""


def _choose_test(
    tree: _Tree, jobs: Sequence[Job], ends: tuple[str, str], kind: Kind | None, tell: Tell
) -> tuple[Job, _Test]:
    @cache
    def results(number: int, commit: str, timed: bool) -> list[Result]:
        try:
            with tree.runner(jobs[number], commit) as run:
                found = [run(timed) for _ in range(_TIMINGS if timed else 1)]
        except _Untestable as error:
            raise UsageError(f"cannot test commit {commit[:10]}: {error}") from None
        tell(
            f"{commit[:10]} {tree.commit(commit).subject}: {found[0].status}, {found[0].precision}"
        )
        return found

    for each, number in product([kind] if kind else _BY_SEVERITY, range(len(jobs))):
        metric = METRICS.get(each)
        before, after = (results(number, end, bool(metric and _is_timing(metric))) for end in ends)
        test = _metric_test(metric, before, after) if metric else _status_test(before[0], after[0])
        if test:
            return jobs[number], test
    statuses = f"{before[0].status} at the good commit and {after[0].status} at the bad"
    raise GateFailed(f"nothing to bisect: {statuses}, and {kind or 'all else'} is no worse")


def _status_test(before: Result, after: Result) -> _Test | None:
    cause = next((each for each in causes_of(after) if not shows(before, each)), None)
    if works(after) or cause is None:
        return None

    def judge(run: Run) -> str:
        result = run(False)
        if shows(result, cause):
            return "bad"
        # Some other failure may hide the one that is looked for.
        as_before = works(result) or any(shows(result, each) for each in causes_of(before))
        return "good" if as_before else "skip"

    kind = Kind.STATUS if works(before) else Kind.CAUSE
    return _Test(kind, f"{before.status} -> {after.status}: {cause.pattern}", judge)


def _metric_test(metric: Metric, before: Sequence[Result], after: Sequence[Result]) -> _Test | None:
    """None unless the metric is worse by more than its threshold and, for a time, its noise."""
    noise, timed = metric.noise, _is_timing(metric)
    # Added to each value, so that ratios of tiny values and of zeros mean something.
    offset = metric.negligible.get(after[0].precision) or (2 * noise.absolute if noise else 1)
    if metric.share:  # Its cost is never near zero.
        offset = 0

    def least(results: Sequence[Result]) -> float:
        values = [value for each in results if (value := getattr(each, metric.column)) is not None]
        return metric.cost(float(min(values, default=math.nan))) + offset

    old, new = least(before), least(after)
    margin = 1 + 2 * noise.relative if noise and timed else 1
    if not new > old * metric.threshold * margin:
        return None

    def judge(run: Run) -> str:
        for _ in range(_TIMINGS if timed else 1):
            if math.isnan(value := least([run(timed)])):
                return "skip"
            if value < math.sqrt(old * new):
                return "good"
        return "bad"

    ends = (-math.log(end) if metric.share else end - offset for end in (old, new))
    return _Test(metric.kind, "{} {:.3g} -> {:.3g}".format(metric.column, *ends), judge)


def _is_timing(metric: Metric) -> bool:
    return metric.noise is not None and metric.noise.timing


def _succeeded(done: Answer) -> Answer:
    if done.returncode:
        raise FarmError(f"git {done.args[3]} failed: {done.stderr}")
    return done
