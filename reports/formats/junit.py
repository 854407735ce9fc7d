"""A report as JUnit XML, with a test case for each job.

A regression is a `failure`, and a job that failed before the window too is an `error`. What is
known, flaky or no fault of the compiler's is `skipped`.
"""

from collections import defaultdict
from collections.abc import Sequence
from xml.etree import ElementTree

from reports.analysis import Report
from reports.findings import Change
from reports.formats.document import one_line, printable
from reports.formats.wording import batch_words, commit_range, describe
from reports.rows import PASSING, Series, records
from reports.signatures import headline

_COUNTS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def render(report: Report) -> str:
    regressions = defaultdict(list)
    for change in report.regressions:
        regressions[change.series].append(change)
    loud = {job for group in report.failures if not group.quiet for job in group.jobs}
    loud -= {notice.series for notice in report.flaky}

    root = ElementTree.Element("testsuites", name="farm")
    suites: dict[str, ElementTree.Element] = {}

    def add_case(job: Series, seconds: float) -> ElementTree.Element:
        batch = batch_words(job)
        name = one_line(" ".join([job.engine, job.target, job.precision, job.hardware, batch]))
        if name not in suites:
            suites[name] = ElementTree.SubElement(root, "testsuite", name=name)
        model, time = one_line(job.model), f"{seconds:.3f}"
        return ElementTree.SubElement(
            suites[name], "testcase", classname=name, name=model, time=time
        )

    for row in sorted(records(report.current), key=Series.of):
        job = Series.of(row)
        case = add_case(job, row["compile_s"] or 0)
        if changes := regressions.pop(job, None):
            _add_failure(case, changes)
        elif row["status"] not in PASSING:
            text = row["message"] or ""
            outcome = ElementTree.SubElement(
                case, "error" if job in loud and row["failed"] else "skipped"
            )
            _describe(outcome, f"{row['status']}: {headline(text)}", text)
        if log := row.get("log"):
            ElementTree.SubElement(case, "system-err").text = printable(log)
    # A regression of another branch, or of a run dated in the future, has no current result.
    for job, changes in regressions.items():
        _add_failure(add_case(job, 0), changes)

    for element in (root, *suites.values()):
        for attribute, tag in _COUNTS.items():
            element.set(attribute, str(sum(1 for _ in element.iter(tag))))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _add_failure(case: ElementTree.Element, changes: Sequence[Change]) -> None:
    message = "; ".join(f"{change.kind}: {describe(change)}" for change in changes)
    text = "\n".join(
        f"{c.kind} from run {c.first_changed.name}, commits {commit_range(c)}: {c.detail}"
        for c in changes
    )
    _describe(ElementTree.SubElement(case, "failure", type=changes[0].kind.value), message, text)


def _describe(outcome: ElementTree.Element, message: str, text: str) -> None:
    outcome.set("message", one_line(message, 300))
    outcome.text = printable(text)
