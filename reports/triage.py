"""Failures grouped by cause, in the order in which fixing them frees the most models."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

import pandas as pd

from reports.findings import RUN_COLUMNS, Run
from reports.known import Known, KnownFailures
from reports.rows import FAMILY, Row, Series, causes_of, latest, records, signatures_of
from reports.signatures import LOCATED, Cause


@dataclass(frozen=True, kw_only=True)
class Group:
    cause: Cause
    jobs: Sequence[Series]
    new_jobs: Sequence[Series]
    """Those that began to fail this way inside the window."""
    unblocks: int
    """Models that have no other blocker."""
    unblocks_in_turn: int
    """Models that it frees once the groups ranked above it are fixed too."""
    first_seen: Run
    last_seen: Run
    example: tuple[str, Series]
    """The run and the job that the cause's example, `reproduce` and `log` are of."""
    operator: str | None
    """That of the first wrong node, for a wrong answer or a crash."""
    log: str | None = None
    reproduce: str
    known: Known | None
    expected: Mapping[str, str]
    """The models whose refusal is expected, each with the reason."""
    quiet: bool
    """Every job's failure is known or expected, and none has worked since."""

    @property
    def models(self) -> list[str]:
        return sorted({job.model for job in self.jobs})


@dataclass(frozen=True)
class Past:
    """What triage needs to know from beyond the rows that it is given."""

    first_seen: Mapping[str, Run] = field(default_factory=dict)
    last_worked: Mapping[Series, datetime] = field(default_factory=dict)


def group_failures(
    frame: pd.DataFrame, current: pd.DataFrame, known: KnownFailures, past: Past
) -> list[Group]:
    """Group the failures among `current`, which are rows of the prepared history `frame`.

    Its column `inside` marks the window.
    """
    failing = current[
        ~current["lost"] & (current["failed"] | (current["status"] == "bad_reference"))
    ]
    history = frame[frame["series"].isin(failing["series"]) & ~frame["lost"]]
    history = history[~history["experiment"]]
    standing = _standing(history.drop(failing.index), frame["order"].min())
    worked = last_worked(history[history["signature"].isna()], past)
    first_seen = {**first_sightings(frame), **past.first_seen}

    members: dict[str, list[tuple[Cause, Row]]] = defaultdict(list)
    blockers: dict[str, set[str]] = defaultdict(set)
    for row in records(failing):
        for cause in causes_of(row):
            members[cause.signature].append((cause, row))
            blockers[row["model"]].add(cause.signature)
    alone = Counter(next(iter(each)) for each in blockers.values() if len(each) == 1)

    groups = []
    for signature, freed in _rank(list(blockers.values())):
        rows = [row for _, row in members[signature]]
        new = [
            each
            for each in members[signature]
            if signature not in standing.get(each[1]["series"], ())
        ]
        # The simplest example: the fewest other blockers, then the quickest to run again.
        cause, example = min(
            new or members[signature],
            key=lambda each: (len(blockers[each[1]["model"]]), each[1]["compile_s"] or 0),
        )
        jobs = sorted(map(Series.of, rows))
        last_seen = Run.of(max(rows, key=lambda row: row["order"]))
        groups.append(
            Group(
                cause=cause,
                jobs=jobs,
                new_jobs=sorted(Series.of(row) for _, row in new),
                unblocks=alone[signature],
                unblocks_in_turn=freed,
                first_seen=first_seen.get(signature, last_seen),
                last_seen=last_seen,
                example=(example["run"], Series.of(example)),
                operator=example["operator"] if example["status"] in LOCATED else None,
                reproduce=reproduce_command(example),
                known=known.get(signature),
                expected={
                    job.model: entry.reason
                    for job in jobs
                    if (entry := known.expectation(signature, job))
                },
                quiet=all(known.excuses(signature, job, worked.get(job)) for job in jobs),
            )
        )
    return groups


def _standing(earlier: pd.DataFrame, first_run: int) -> dict[int, frozenset[str]]:
    """For each series that is older than the window, the signatures that it has had throughout.

    If the window holds the very first run, that run is the baseline.
    """
    inside = earlier["inside"] & (earlier["order"] > first_run)
    standing = {
        row["series"]: signatures_of(row)
        for row in records(latest(earlier.loc[~inside, ["series", "signature"]]))
    }
    for row in records(earlier.loc[inside, ["series", "signature"]].drop_duplicates()):
        if row["series"] in standing:
            standing[row["series"]] &= signatures_of(row)
    return standing


def last_worked(working: pd.DataFrame, past: Past) -> dict[Series, datetime]:
    """When each job last worked, given its rows that did."""
    times = {
        Series.of(row): row["started"] for row in records(latest(working)[[*FAMILY, "started"]])
    }
    return {**times, **past.last_worked}


def reproduce_command(row: Row) -> str:
    own = row["engine"] in (None, "compiler")
    early = row["stage"] in ("parse", "optimize", "codegen")
    return command_for(row, "compile" if own and early else "verify")


def command_for(row: Row, verb: str, *flags: str) -> str:
    """A command of the farm on the row's job."""
    model = row["source"] or row["model"]
    options = ["--target", row["target"], "--precision", row["precision"], *flags]
    if row["engine"] not in (None, "compiler"):
        options += ["--engine", row["engine"]]
    if verb != "compile" and (batch := Series.of(row).batch) != 1:
        options += ["--batch", str(batch)]
    words = [*options, "--", model] if model.startswith("-") else [model, *options]
    return shlex.join(["farm", verb, *words])


def first_sightings(frame: pd.DataFrame) -> dict[str, Run]:
    rows = frame.loc[frame["signature"].notna(), ["signature", "order", *RUN_COLUMNS]]
    first: dict[str, Run] = {}
    for row in records(rows.sort_values("order").drop_duplicates("signature")):
        for signature in row["signature"].split():
            first.setdefault(signature, Run.of(row))
    return first


def _rank(blockers: list[set[str]]) -> list[tuple[str, int]]:
    """Signatures in a greedy order, each with the models that it frees after those before it."""
    waiting: dict[str, list[set[str]]] = defaultdict(list)
    for remaining in map(set, blockers):
        for signature in remaining:
            waiting[signature].append(remaining)

    def worth(signature: str) -> tuple[int, float]:
        """The models freed; between equals, the share of the remaining work that is done."""
        sizes = [len(remaining) for remaining in waiting[signature]]
        return sizes.count(1), sum(1 / size for size in sizes)

    scores = {signature: worth(signature) for signature in sorted(waiting)}
    ranked = []
    while scores:
        best = max(scores, key=scores.__getitem__)
        ranked.append((best, scores.pop(best)[0]))
        for remaining in waiting[best]:
            remaining.discard(best)
        for touched in set().union(*waiting[best]):
            scores[touched] = worth(touched)
    return ranked
