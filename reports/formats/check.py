"""The outcome of `farm check`, for people and for programs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

from reports.check import Check, Pair
from reports.figures import counted, figure
from reports.findings import Change
from reports.formats.data import Json, change_json, notice_json, run_json
from reports.formats.document import Prose, Section, Tone, last_lines, one_line
from reports.formats.kernels import kernel_sections
from reports.formats.wording import Labeller, describe, labeller, short_commit
from reports.metrics import METRICS
from reports.paired import Speed
from reports.rows import WORKING, Row
from reports.signatures import LOCATED, headline
from reports.triage import reproduce_command

_MOST_FAILURES = 3
_OF_A_SIDE = ["status", "stage", "category", "message", "operator", "node", "log", "code_hash"]
_OF_A_SIDE += ["toolchain", "kernel_times", *(metric.column for metric in METRICS.values())]


def check_json(check: Check) -> Json:
    return {
        "base": run_json(check.base),
        "candidate": run_json(check.candidate),
        "summary": {
            "jobs": len(check.pairs),
            "timed": sum(pair.timing is not None for pair in check.pairs),
            "same_code": sum(pair.code_changed is False for pair in check.pairs),
        },
        "regressions": [*map(change_json, check.regressions)],
        "suspects": [*map(change_json, check.suspects)],
        "improvements": [*map(change_json, check.improvements)],
        "missing": [*map(notice_json, check.missing)],
        "remarks": list(check.remarks),
        "jobs": [*map(_pair_json, check.pairs)],
    }


def _pair_json(pair: Pair) -> Json:
    def side(row: Row) -> Json:
        return {name: row[name] for name in _OF_A_SIDE} | {"throughput": _rate(row)}

    return vars(pair.series) | {
        "batch": pair.candidate["batch"] or pair.base["batch"],
        "result": summary_of(pair),
        "code_changed": pair.code_changed,
        "timing": pair.timing and asdict(pair.timing),
        "kernels": [vars(each) for each in pair.kernels],
        "base": side(pair.base),
        "candidate": side(pair.candidate),
    }


def check_sections(check: Check) -> list[Section]:
    label = labeller([pair.series for pair in check.pairs])
    unsettled = Prose("The time ran out before these were settled. Give a larger `--budget`.")
    missing = [
        [each.series.model, label(each.series), each.status, headline(each.detail)]
        for each in check.missing
    ]
    tables = [
        _changes("Regressions", check.regressions, label, Tone.BAD),
        _changes("Suspects", check.suspects, label, Tone.DOUBTFUL, [unsettled]),
        Section("No verdict", (), ["model", "job", "status", "detail"], missing, Tone.DOUBTFUL),
        _changes("Fixes and improvements", check.improvements, label, Tone.GOOD),
        _rates(check, label),
        *kernel_sections(_by_importance(check), label),
    ]
    broken = {change.series for change in check.regressions if change.signatures}
    by_cause = {
        (row["status"], row["operator"] or headline(row["message"] or "")): pair
        for pair in reversed(check.pairs)
        if pair.series in broken and (row := pair.candidate)
    }
    failures = [_failure(pair, label) for pair in by_cause.values()][:_MOST_FAILURES]
    return [_summary(check), *(table for table in tables if table.rows), *failures]


def summary_of(pair: Pair) -> str:
    """What became of one job, in a few words."""
    old, new = pair.base["status"], pair.candidate["status"]
    if pair.no_verdict:
        return "no verdict"
    if old != new:
        return f"{old} -> {new}"
    if new not in WORKING:
        return f"{new} on both sides"
    if new == "bad_reference":
        return "not checked: no reference"
    if pair.timing is None:
        return "same code" if pair.code_changed is False else "not timed"
    if pair.timing.speed is Speed.UNSETTLED:
        return f"unsettled: latency {pair.timing.low - 1:+.0%} to {pair.timing.high - 1:+.0%}"
    return "same speed" if pair.timing.speed is Speed.SAME else str(pair.timing.speed)


def _summary(check: Check) -> Section:
    commit, name = short_commit(check.base.commit), check.base.name
    against = f"against {name}" + f" ({commit})" * (not name.startswith(commit[:7]))
    devices = sorted({f"{pair.series.target} ({pair.series.hardware})" for pair in check.pairs})
    counts = Counter(summary_of(pair).partition(":")[0] for pair in check.pairs)
    tally = ", ".join(f"{count:,} {words}" for words, count in counts.most_common())
    notes = [
        f"The working tree at {short_commit(check.candidate.commit)}, on {' and '.join(devices)}.",
        f"{counted(len(check.pairs), 'job')}: {tally}.",
        *check.remarks,
    ]
    if check.regressions:
        models = counted(len({change.series.model for change in check.regressions}), "model")
        title = f"{counted(len(check.regressions), 'regression')} in {models} {against}"
        return Section(title, notes, tone=Tone.BAD)
    if not check.any_works:
        return Section(f"Nothing could be compared {against}", notes, tone=Tone.DOUBTFUL)
    doubts = [f"{counted(counts['unsettled'], 'timing')} unsettled"] * bool(counts["unsettled"])
    doubts += [f"{counted(len(check.missing), 'job')} with no verdict"] * bool(check.missing)
    if all(pair.base["status"] not in WORKING for pair in check.pairs):
        doubts.append("every job fails at the base")
    if doubts:
        title = f"No regressions {against}, but {' and '.join(doubts)}"
        return Section(title, notes, tone=Tone.DOUBTFUL)
    return Section(f"No regressions {against}", notes, tone=Tone.GOOD)


def _changes(
    title: str, changes: Sequence[Change], label: Labeller, tone: Tone, notes: Sequence[str] = ()
) -> Section:
    rows = [
        [c.series.model, label(c.series), c.kind, describe(c), one_line(headline(c.detail), 160)]
        for c in changes
    ]
    header = ["model", "job", "kind", "change", "detail"]
    return Section(f"{title} ({len(rows):,})", notes, header, rows, tone)


def _by_importance(check: Check) -> list[Pair]:
    changes = [*check.regressions, *check.suspects, *check.improvements]
    ranks = {change.series: rank for rank, change in reversed([*enumerate(changes)])}
    return sorted(check.pairs, key=lambda p: (ranks.get(p.series, len(changes)), not p.timing))


def _rate(row: Row) -> float | None:
    return (row["batch"] or 1) * 1e3 / row["latency_ms"] if row["latency_ms"] else None


def _rates(check: Check, label: Labeller) -> Section:
    def cells(pair: Pair) -> list[str]:
        new, old = _rate(pair.candidate), _rate(pair.base)
        return [
            pair.series.model,
            label(pair.series).removesuffix(f" batch {pair.series.batch}"),
            str(pair.candidate["batch"] or pair.base["batch"] or "-"),
            figure(new),
            figure(old),
            f"{new / old - 1:+.1%}" if new and old else "-",
            summary_of(pair),
        ]

    header = ["model", "job", "batch", "new rate", "old rate", "difference", "result"]
    return Section("Rates, in items a second", (), header, [*map(cells, _by_importance(check))])


def _failure(pair: Pair, label: Labeller) -> Section:
    row = pair.candidate
    notes = [one_line(line, 400) for line in (row["message"] or "").splitlines()[:4]]
    if row["operator"] and row["status"] in LOCATED:
        notes.insert(0, f"The first wrong node is {row['operator']} {row['node']!r}.")
    title = f"{pair.series.model}, {label(pair.series)}: {row['status']}"
    return Section(title, notes, reproduce=reproduce_command(row), log=last_lines(row["log"]))
