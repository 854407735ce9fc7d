"""A triage, put into sections for people to read."""

from collections import Counter
from collections.abc import Sequence

from reports.figures import counted
from reports.formats.document import Link, Prose, Section, Tone, last_lines, one_line
from reports.formats.wording import name_run, some_of
from reports.rows import Series
from reports.signatures import headline
from reports.triage import Group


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
            [g.cause.signature, f"{len(g.models):,}", g.cause.category, tracked_at(g)]
            for g in quiet
        ]
        header = ["signature", "models", "category", "tracked at"]
        notes = [Prose("`--all` shows them in full.")]
        sections.append(Section(f"Known ({len(rows)})", notes, header, rows))
    return sections


def tracked_at(group: Group) -> str:
    if group.known:
        return Link(group.known.url) if group.known.url else group.known.note or "-"
    return f"expected: {some_of(list(group.expected.values()))}" if group.expected else "-"


def no_failures_section(scope: str, statuses: Counter[str]) -> Section:
    if not statuses:
        return Section(f"No results {scope}", tone=Tone.DOUBTFUL)
    tally = ", ".join(f"{count:,} {status}" for status, count in statuses.most_common())
    tone = Tone.DOUBTFUL if statuses["infra"] else Tone.GOOD
    return Section(f"No failures {scope}", [f"Results: {tally}."], tone=tone)


def group_section(rank: int, group: Group) -> Section:
    cause = group.cause
    frees = counted(group.unblocks, "model")
    if group.unblocks_in_turn > group.unblocks:
        frees += f" alone, {group.unblocks_in_turn:,} with the fixes above"
    new = f", {len(group.new_jobs):,} new" if group.new_jobs else ""
    facts = {
        "signature": cause.signature,
        "fails": f"{counted(len(group.jobs), 'job')}{new}; a fix unblocks {frees}",
        "models": some_of([job.model for job in (*group.new_jobs, *group.jobs)]),
        "first seen": name_run(group.first_seen),
        "last seen": name_run(group.last_seen),
        "example": one_line(headline(cause.example), 500) or "-",
    }
    if group.expected:
        facts["expected"] = some_of([f"{model} ({why})" for model, why in group.expected.items()])
    if group.known:
        back = "" if group.quiet else "; but some of these jobs have worked since"
        facts["known"] = f"{group.known.url or group.known.note or 'yes'}{back}"
    notes = [f"{name + ':':<12}{value}" for name, value in facts.items()]
    title = f"{rank}. {cause.stage} / {cause.title}"
    return Section(title, notes, reproduce=group.reproduce, log=last_lines(group.log))
