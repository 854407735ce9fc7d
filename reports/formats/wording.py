"""A report, put into sections for people to read."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from reports.analysis import Report
from reports.commits import same_commit
from reports.figures import counted
from reports.findings import Change, CommonCause, Notice, Run
from reports.formats.document import Prose, Section, Tone, one_line
from reports.formats.kernels import kernel_sections
from reports.metrics import HEADLINE, METRICS
from reports.rows import Row, Series, records
from reports.signatures import headline
from reports.triage import Group

Labeller = Callable[[Series], str]

_MOST_NOTICES = 20
_MOST_CAUSES = 10
_MOST_MODELS = 8
_WIDEST_DETAIL = 160


def report_sections(report: Report, *, results: bool) -> list[Section]:
    """The summary, then what is worse, what is better, and the rest. `results` adds every job."""
    current = records(report.current)
    label = labeller([Series.of(row) for row in current])
    sections = [
        *change_sections(report, label),
        _notices("New", report.new, label),
        _notices("Missing", report.missing, label),
        _notices("Flaky", report.flaky, label),
        _causes(report.failures),
    ]
    if results:
        sections.append(_results(current, label))
    return [_summary(report, current), *(section for section in sections if section.rows)]


def change_sections(report: Report, label: Labeller) -> list[Section]:
    confirm = Prose("These may be noise. To settle them, run `farm rerun --regressed`.")
    rules = "The rules that give verdicts changed in the same run, so no commit is blamed."
    return [
        _common_causes(report.common_causes),
        changes_section("Regressions", report.regressions, label, Tone.BAD),
        changes_section("Suspects", report.suspects, label, Tone.DOUBTFUL, [confirm]),
        *kernel_sections([*report.regressions, *report.suspects], label),
        changes_section(
            "Changed with the rules", report.rule_changes, label, Tone.DOUBTFUL, [rules]
        ),
        changes_section("Known and accepted", report.known, label, Tone.PLAIN),
        changes_section("Fixes and improvements", report.improvements, label, Tone.GOOD),
    ]


def _common_causes(causes: Sequence[CommonCause]) -> Section:
    def cells(cause: CommonCause) -> list[str]:
        what = ", ".join(f"{e.name} {e.before} -> {e.after}" for e in cause.environment)
        worse = sum(change.worse for change in cause.changes)
        effects = {"worse": worse, "better": len(cause.changes) - worse}
        unchanged = sum(change.code_changed is False for change in cause.changes)
        effects["with unchanged code"] = unchanged
        return [
            what or "most jobs on one device shifted together",
            cause.run.name,
            ", ".join(f"{count:,} {effect}" for effect, count in effects.items() if count),
            some_of([change.series.model for change in cause.changes]),
        ]

    header = ["what changed", "first run", "changes", "models"]
    title = f"Common causes ({len(causes):,})"
    return Section(title, (), header, [*map(cells, causes)], Tone.DOUBTFUL)


def some_of(models: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(models))
    more = f" and {len(distinct) - _MOST_MODELS:,} more" if len(distinct) > _MOST_MODELS else ""
    return ", ".join(distinct[:_MOST_MODELS]) + more


def labeller(jobs: Sequence[Series]) -> Labeller:
    """Names a job's set-up, with hardware and engine only where there is more than one."""
    usual = {(job.target, job.hardware, job.engine) for job in jobs}
    engines = len({engine for _, _, engine in usual}) > 1
    devices = len({each[:2] for each in usual}) > len({each[0] for each in usual})

    def label(job: Series) -> str:
        words = [job.target, job.precision, job.engine * engines, job.hardware * devices]
        return " ".join(filter(None, [*words, batch_words(job)]))

    return label


def batch_words(job: Series) -> str:
    return f"batch {job.batch}" if job.batch != 1 else ""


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
    return Section(f"{title} ({len(rows):,})", notes, header, rows, tone, subjects=changes)


def describe(change: Change) -> str:
    before, after = change.before, change.after
    if isinstance(before, str) or isinstance(after, str):
        return f"{one_line(str(before), 60)} -> {one_line(str(after), 60)}"
    metric = METRICS[change.kind]
    text = f"{metric.format(before)} -> {metric.format(after)} {metric.unit}".rstrip()
    if metric.scientific or metric.share or change.ratio is None:
        return text
    return f"{text} ({change.ratio - 1:+.0%})"


def commit_range(change: Change) -> str:
    if change.rules:
        return "none: rules {} -> {}".format(*change.rules)
    if change.environment and change.code_changed is False:
        return f"none: {change.environment[0].name} changed"
    old, new = change.last_unchanged.commit, change.first_changed.commit
    if not old or not new:
        return "unknown"
    if same_commit(old, new):
        return f"both {short_commit(new)}"
    return f"{short_commit(old)}..{short_commit(new)}"


def short_commit(commit: str | None) -> str:
    return (commit[:10] if len(commit) >= 40 else commit) if commit else "-"


def name_run(run: Run) -> str:
    commit = f", commit {short_commit(run.commit)}" if run.commit else ""
    branch = f", branch {run.branch}" if run.branch else ""
    return f"{run.name} ({run.started:%Y-%m-%d %H:%M} UTC{commit}{branch})"


def _summary(report: Report, current: Sequence[Row]) -> Section:
    window = report.window
    notes = [*_tally(current), *report.remarks]
    if last := [*window.before, *window.inside][-1:]:
        earlier = f", the last of {len(window.inside)}" if len(window.inside) > 1 else ""
        notes.insert(0, f"Run {name_run(last[0])}{earlier}.")
    if report.regressions:
        models = counted(len({change.series.model for change in report.regressions}), "model")
        title = f"{counted(len(report.regressions), 'regression')} in {models} {window.label}"
        return Section(title, notes, tone=Tone.BAD)
    if not window.inside:
        return Section(f"No runs {window.label}", notes, tone=Tone.DOUBTFUL)
    if not current:
        return Section(f"No results {window.label}", notes, tone=Tone.DOUBTFUL)
    if not (report.compared or report.missing):
        return Section("First results: nothing earlier to compare them with", notes)
    doubts = [
        (report.suspects, "suspect", "suspects"),
        (report.without_verdict, "job with no verdict", "jobs with no verdict"),
        (report.rule_changes, "verdict changed with the rules", "verdicts changed with the rules"),
    ]
    caveats = " and ".join(counted(len(found), *nouns) for found, *nouns in doubts if found)
    if caveats:
        return Section(f"No regressions {window.label}, but {caveats}", notes, tone=Tone.DOUBTFUL)
    return Section(f"No regressions {window.label}", notes, tone=Tone.GOOD)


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
    notes = [Prose(f"These are the first {len(rows)}; `--format csv` has them all.")]
    notes *= len(notices) > len(rows)
    header = ["model", "job", "status", "detail"]
    return Section(f"{title} ({len(notices):,})", notes, header, rows, subjects=notices)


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
    notes = [Prose("`farm triage` lists each one's models, and a command that reproduces it.")]
    header = ["signature", "models", "stage", "category", "cause"]
    return Section(f"Causes of failure ({len(groups):,})", notes, header, rows, subjects=groups)


RESULT_HEADER = ["status", *(f"{metric.label} {metric.unit}".rstrip() for metric in HEADLINE)]


def result_cells(row: Row) -> list[str]:
    return [row["status"], *(metric.format(row[metric.column]) for metric in HEADLINE)]


def _results(current: Sequence[Row], label: Labeller) -> Section:
    ordered = sorted(current, key=lambda row: row["precision"], reverse=True)
    rows = [
        [row["model"], label(Series.of(row)), *result_cells(row), row["reference"] or "-"]
        for row in sorted(ordered, key=lambda row: row["model"])
    ]
    return Section("Results", (), ["model", "job", *RESULT_HEADER, "reference"], rows)
