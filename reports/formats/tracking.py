"""What a team pastes into its tracker: a table of all causes, and an issue for one."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from reports.figures import counted
from reports.findings import Run
from reports.formats.data import Json, group_json
from reports.formats.document import Prose, Section, one_line
from reports.formats.triage import tracked_at
from reports.formats.wording import labeller, name_run, some_of
from reports.rows import Row
from reports.triage import Group, command_for

_MOST_JOBS = 30


@dataclass(frozen=True, kw_only=True)
class Tracking:
    groups: Sequence[Group]
    rows: Sequence[Row]
    """Every job's `status`, `tags` and `exporter`."""
    previous: Run | None
    previous_groups: Sequence[Group]

    def causes(self) -> list[tuple[Group, int, int | None]]:
        """Each cause with its jobs now, and their change. Those that are gone come last."""
        before = {group.cause.signature: group for group in self.previous_groups}
        listed = []
        for group in self.groups:
            old = before.pop(group.cause.signature, None)
            # A failure that has gained its first wrong node since is not a new one.
            earlier = len(old.jobs) if old else len(group.jobs) - len(group.new_jobs)
            change = len(group.jobs) - earlier if self.previous else None
            listed.append((group, len(group.jobs), change))
        still_failing = {job for group in self.groups for job in {*group.jobs} - {*group.new_jobs}}
        gone = (group for group in before.values() if not _relocated(group, still_failing))
        return [*listed, *((group, 0, -len(group.jobs)) for group in gone)]


def _relocated(old: Group, still_failing: Iterable[object]) -> bool:
    """Whether a cause has only changed its signature, because its first wrong node was found."""
    wrong = old.cause.category in ("mismatch", "non_finite", "crash")
    return wrong and {*old.jobs} <= {*still_failing}


def tracking_sections(scope: str, tracking: Tracking) -> list[Section]:
    passed, judged = _passes(tracking.rows)
    notes = [f"{passed:,} of {counted(judged, 'job')} pass ({_percent(passed, judged)})."]
    if tracking.previous:
        notes.append(f"Changes are since run {name_run(tracking.previous)}.")
    rows = [
        [
            group.cause.title,
            group.cause.signature,
            f"{count:,}",
            _change(count, change),
            some_of(group.models) if count else "-",
            tracked_at(group),
        ]
        for group, count, change in tracking.causes()
    ]
    header = ["cause", "signature", "jobs", "change", "models", "link"]
    rates = [
        Section(
            f"Pass rate by {name}",
            header=[name, "pass", "jobs", "rate"],
            rows=[[key, f"{good:,}", f"{all_:,}", _percent(good, all_)] for key, good, all_ in by],
        )
        for name in ("tag", "exporter")
        if (by := _pass_rates(tracking.rows, name))
    ]
    return [Section(f"Failures {scope}", notes, header, rows), *rates]


def tracking_json(tracking: Tracking) -> Json:
    causes = [
        group_json(group) | {"count": count, "change": change}
        for group, count, change in tracking.causes()
    ]
    rates = {
        f"by_{name}": [
            {name: key, "pass": passed, "jobs": judged}
            for key, passed, judged in _pass_rates(tracking.rows, name)
        ]
        for name in ("tag", "exporter")
    }
    return {"previous_run": tracking.previous and tracking.previous.name, "causes": causes, **rates}


def issue_sections(group: Group, row: Row, reduced: str, is_reduced: bool) -> list[Section]:
    """`row` is the example's whole result. `reduced` is where its reduced model is, or will be."""
    cause, label = group.cause, labeller(group.jobs)
    notes = [
        f"{counted(len(group.jobs), 'job')} of {counted(len(group.models), 'model')} failed at the "
        f"stage {cause.stage}, with the signature {cause.signature}.",
        f"First seen in run {name_run(group.first_seen)}.",
        f"Last seen in run {name_run(group.last_seen)}.",
    ]
    if row["operator"] and row["node"]:
        notes.append(f"In {row['model']}, the node at fault is {row['operator']} {row['node']!r}.")
    if is_reduced:
        smaller = Section("Reduced model", [f"It is in {reduced}, with its input and output."])
        command = command_for({**row, "source": reduced, "series_batch": 1}, "verify")
    else:
        advice = Prose("There is none yet. This command writes one, with its input and output:")
        smaller = Section("Reduced model", [advice])
        command = command_for(row, "reduce", "--signature", cause.signature, "--output", reduced)
    versions = {
        "commit": row["commit"]
        and row["commit"] + " with uncommitted changes" * bool(row["dirty"]),
        **{name: row[name] for name in ("engine", "target", "hardware", "toolchain", "driver")},
        **(row["versions"] or {}),
        "model sha256": row["model_sha256"],
    }
    jobs = [[job.model, label(job)] for job in group.jobs[:_MOST_JOBS]]
    more = [f"These are the first {_MOST_JOBS}."] * (len(group.jobs) > _MOST_JOBS)
    return [
        Section(one_line(cause.title, 200), notes),
        Section("To reproduce", reproduce=group.reproduce),
        Section("Message", log=row["message"] or row["status"]),
        *([Section("Log", log=row["log"])] if row["log"] else []),
        Section(smaller.title, smaller.notes, reproduce=command),
        Section("Versions", (), ["what", "version"], [[k, v] for k, v in versions.items() if v]),
        Section("Failing jobs", more, ["model", "job"], jobs),
    ]


def _change(count: int, change: int | None) -> str:
    if change is None:
        return "-"
    remark = " (gone)" if not count else " (new)" * (change == count)
    return f"{change:+,}{remark}" if change else "0"


def _passes(rows: Sequence[Row]) -> tuple[int, int]:
    """The jobs that pass, and all but those that the farm lost."""
    counts = Counter(row["status"] for row in rows)
    return counts["pass"] + counts["compiled"], counts.total() - counts["infra"]


def _pass_rates(rows: Sequence[Row], name: str) -> list[tuple[str, int, int]]:
    members = defaultdict(list)
    for row in rows:
        for key in row["tags"] or () if name == "tag" else filter(None, [row["exporter"]]):
            members[key].append(row)
    return [(key, *_passes(members[key])) for key in sorted(members)]


def _percent(part: int, whole: int) -> str:
    return f"{part / whole:.1%}" if whole else "-"
