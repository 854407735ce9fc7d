"""A report and a triage, put into sections for people to read."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from reports.analysis import Report
from reports.findings import Change, Kind, Notice, Run
from reports.formats.document import Section, Tone, counted, error_figure, figure, one_line
from reports.rows import Row, Series, records
from reports.signatures import headline
from reports.triage import Group

Labeller = Callable[[Series], str]

_MOST_NOTICES = 20
_MOST_CAUSES = 10
_MOST_MODELS = 8
_WIDEST_DETAIL = 160
_UNITS = {Kind.COMPILE_TIME: " s", Kind.LATENCY: " ms", Kind.PROGRAM_SIZE: " B"}


def report_sections(report: Report, *, results: bool) -> list[Section]:
    """The summary, then what is worse, what is better, and the rest. `results` adds every job."""
    current = records(report.current)
    label = labeller([Series.of(row) for row in current])
    confirm = "One more run could show these to be noise: `farm rerun --regressed` tells."
    sections = [
        changes_section("Regressions", report.regressions, label, Tone.BAD),
        changes_section("Suspects", report.suspects, label, Tone.DOUBTFUL, [confirm]),
        changes_section("Known failures", report.known, label, Tone.PLAIN),
        changes_section("Fixes and improvements", report.improvements, label, Tone.GOOD),
        _notices("New", report.new, label),
        _notices("Missing", report.missing, label),
        _notices("Flaky", report.flaky, label),
        _causes(report.failures),
    ]
    if results:
        sections.append(_results(current, label))
    return [_summary(report, current), *(section for section in sections if section.rows)]


def labeller(jobs: Sequence[Series]) -> Labeller:
    """Names a job's set-up, with hardware and engine only where there is more than one."""
    usual = {(job.target, job.hardware, job.engine) for job in jobs}
    engines = len({engine for _, _, engine in usual}) > 1
    devices = len({each[:2] for each in usual}) > len({each[0] for each in usual})

    def label(job: Series) -> str:
        words = [job.target, job.precision, job.engine * engines, job.hardware * devices]
        return " ".join(filter(None, words))

    return label


def changes_section(
    title: str, changes: Sequence[Change], label: Labeller, tone: Tone, notes: Sequence[str] = ()
) -> Section:
    header = ["model", "job", "kind", "change", "first run", "commits", "confidence", "detail"]
    rows = [
        [
            change.series.model,
            label(change.series),
            change.kind,
            describe(change),
            change.first_changed.name,
            commit_range(change),
            change.confidence,
            one_line(headline(change.detail), _WIDEST_DETAIL),
        ]
        for change in changes
    ]
    return Section(f"{title} ({len(rows):,})", notes, header, rows, tone)


def describe(change: Change) -> str:
    before, after = change.before, change.after
    if isinstance(before, str) or isinstance(after, str):
        return f"{one_line(str(before), 60)} -> {one_line(str(after), 60)}"
    if change.kind is Kind.ACCURACY:
        return f"{error_figure(before)} -> {error_figure(after)}"
    text = f"{figure(before)} -> {figure(after, _UNITS.get(change.kind, ''))}"
    return text if change.ratio is None else f"{text} ({change.ratio - 1:+.0%})"


def commit_range(change: Change) -> str:
    old, new = change.last_unchanged.commit, change.first_changed.commit
    if not old or not new:
        return "unknown"
    return (
        f"both {short_commit(new)}" if old == new else f"{short_commit(old)}..{short_commit(new)}"
    )


def short_commit(commit: str | None) -> str:
    return (commit[:10] if len(commit) >= 40 else commit) if commit else "-"


def name_run(run: Run) -> str:
    commit = f", commit {short_commit(run.commit)}" if run.commit else ""
    return f"{run.name} ({run.started:%Y-%m-%d %H:%M} UTC{commit})"


def _summary(report: Report, current: Sequence[Row]) -> Section:
    window = report.window
    notes = list(_tally(current))
    if last := [*window.before, *window.inside][-1:]:
        earlier = f", the last of {len(window.inside)}" if len(window.inside) > 1 else ""
        notes.insert(0, f"Run {name_run(last[0])}{earlier}.")
    if not window.inside:
        return Section(f"No runs {window.label}", notes, tone=Tone.DOUBTFUL)
    if not current:
        return Section(f"No results {window.label}", notes, tone=Tone.DOUBTFUL)
    if not report.compared:
        return Section("First results: nothing earlier to compare them with", notes)
    if report.regressions:
        models = counted(len({change.series.model for change in report.regressions}), "model")
        title = f"{counted(len(report.regressions), 'regression')} in {models} {window.label}"
        return Section(title, notes, tone=Tone.BAD)
    suspects = f", but {counted(len(report.suspects), 'suspect')}" if report.suspects else ""
    tone = Tone.DOUBTFUL if suspects else Tone.GOOD
    return Section(f"No regressions {window.label}{suspects}", notes, tone=tone)


def _tally(current: Sequence[Row]) -> Iterator[str]:
    def place(row: Row) -> tuple[str, ...]:
        return tuple(row[name] or "" for name in ("engine", "target", "hardware"))

    for (engine, target, hardware), group in groupby(sorted(current, key=place), place):
        rows = list(group)
        counts = Counter(row["status"] for row in rows)
        passes = [row for row in rows if row["status"] == "pass"]
        good = "compiled" if counts["compiled"] and not passes else "pass"
        parts = [f"{counts.pop(good, 0):,} of {counted(len(rows), 'job')} {good}"]
        if own := sum(row["reference"] == "self" for row in passes):
            parts[0] += f" ({own:,} self-checked)"
        if weak := sum(bool(row["weak_reference"]) for row in passes):
            parts[0] += f" ({weak:,} on weak inputs)"
        parts += [f"{count:,} {status}" for status, count in counts.most_common()]
        who = f"Engine {engine}, target" if engine not in ("", "compiler") else "Target"
        yield f"{who} {target}{f' on {hardware}' if hardware else ''}: {', '.join(parts)}."


def _notices(title: str, notices: Sequence[Notice], label: Labeller) -> Section:
    rows = [
        [each.series.model, label(each.series), each.status, one_line(each.detail, _WIDEST_DETAIL)]
        for each in notices[:_MOST_NOTICES]
    ]
    notes = [f"The first {len(rows)}; `--format csv` has them all."] * (len(notices) > len(rows))
    return Section(f"{title} ({len(notices):,})", notes, ["model", "job", "status", "detail"], rows)


def _causes(groups: Sequence[Group]) -> Section:
    rows = [
        [
            group.cause.signature,
            f"{len(group.models):,}",
            group.cause.stage,
            group.cause.category,
            "(known) " * group.quiet + group.cause.pattern,
        ]
        for group in groups[:_MOST_CAUSES]
    ]
    notes = ["`farm triage` has each one's models, and a command that reproduces it."]
    header = ["signature", "models", "stage", "category", "cause"]
    return Section(f"Causes of failure ({len(groups):,})", notes, header, rows)


RESULT_HEADER = ["status", "compile s", "latency ms", "error"]


def result_cells(row: Row) -> list[str]:
    figures = [figure(row["compile_s"]), figure(row["latency_ms"]), error_figure(row["rel_error"])]
    return [row["status"], *figures]


def _results(current: Sequence[Row], label: Labeller) -> Section:
    ordered = sorted(current, key=lambda row: row["precision"], reverse=True)
    rows = [
        [row["model"], label(Series.of(row)), *result_cells(row), row["reference"] or "-"]
        for row in sorted(ordered, key=lambda row: row["model"])
    ]
    return Section("Results", (), ["model", "job", *RESULT_HEADER, "reference"], rows)


def triage_sections(scope: str, groups: Sequence[Group], quiet: Sequence[Group]) -> list[Section]:
    """`scope` says which failures these are, as in "in run 12"."""
    if groups:
        jobs = {job for group in groups for job in group.jobs}
        title = f"{counted(len(jobs), 'failed job')} with {counted(len(groups), 'cause')} {scope}"
        by_category: dict[str, set[Series]] = {}
        for group in groups:
            by_category.setdefault(group.cause.category, set()).update(group.jobs)
        counts = Counter({category: len(each) for category, each in by_category.items()})
        tally = ", ".join(f"{count:,} {category}" for category, count in counts.most_common())
        sections = [Section(title, [f"By category: {tally}."], tone=Tone.BAD)]
    else:
        sections = [Section(f"No failures {scope}" + ", but for known ones" * bool(quiet))]
    sections += [group_section(rank, group) for rank, group in enumerate(groups, 1)]
    if quiet:
        rows = [
            [g.cause.signature, f"{len(g.models):,}", g.cause.category, g.known.url or "-"]
            for g in quiet
            if g.known
        ]
        header = ["signature", "models", "category", "tracked at"]
        sections.append(Section(f"Known ({len(rows)})", ["`--all` shows them."], header, rows))
    return sections


def no_failures_section(scope: str, statuses: Counter[str]) -> Section:
    if not statuses:
        return Section(f"No results {scope}", tone=Tone.DOUBTFUL)
    tally = ", ".join(f"{count:,} {status}" for status, count in statuses.most_common())
    tone = Tone.DOUBTFUL if statuses["infra"] else Tone.GOOD
    return Section(f"No failures {scope}", [f"Results: {tally}."], tone=tone)


def group_section(rank: int, group: Group) -> Section:
    cause = group.cause
    models = list(dict.fromkeys(job.model for job in (*group.new_jobs, *group.jobs)))
    more = f" and {len(models) - _MOST_MODELS:,} more" if len(models) > _MOST_MODELS else ""
    frees = counted(group.unblocks, "model")
    if group.unblocks_in_turn > group.unblocks:
        frees += f" alone, {group.unblocks_in_turn:,} with the fixes above"
    new = f", {len(group.new_jobs):,} new" if group.new_jobs else ""
    facts = {
        "signature": cause.signature,
        "fails": f"{counted(len(group.jobs), 'job')}{new}; a fix unblocks {frees}",
        "models": ", ".join(models[:_MOST_MODELS]) + more,
        "first seen": name_run(group.first_seen),
        "last seen": name_run(group.last_seen),
        "example": one_line(headline(cause.example), 500) or "-",
        "reproduce": group.reproduce,
    }
    if group.known:
        back = "" if group.quiet else "; but some of these jobs have worked since"
        facts["known"] = f"{group.known.url or group.known.note or 'yes'}{back}"
    notes = [f"{name + ':':<12}{value}" for name, value in facts.items()]
    return Section(f"{rank}. {cause.stage} / {cause.category}: {cause.pattern}", notes)
