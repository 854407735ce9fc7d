import csv
import io
import json
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from reports.formats import data, junit, markdown, terminal
from reports.formats.document import printable
from reports.formats.triage import triage_sections
from reports.formats.wording import report_sections
from tests.reports.simulation import AWKWARD, awkward_report, failure, report_on, row, verdicts


@pytest.fixture(scope="module")
def report():
    return awkward_report()


def sections(report):
    return report_sections(report, results=True) + triage_sections("here", report.failures, [])


def test_the_terminal_gets_no_control_characters_and_no_markup(report):
    text = terminal.render(sections(report)).plain
    assert "[bold]x[/bold]" in text
    assert r"\x1b[2J" in text
    assert all(character.isprintable() or character == "\n" for character in text)


def test_markdown_renders_names_as_the_text_that_they_are(report):
    tokens = MarkdownIt("gfm-like", {"linkify": False}).parse(markdown.render(sections(report)))
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.content for child in inline if child.type != "text"} == {"farm triage"}
    commands = [token.content.removesuffix("\n") for token in tokens if token.type == "fence"]
    assert commands == [printable(group.reproduce) for group in report.failures]
    assert not any(token.type == "html_block" for token in tokens)
    shown = {child.content.replace("\u200b", "") for child in inline}
    assert shown >= {name for name in AWKWARD if name.isprintable()}
    assert not any("@team" in child.content for child in inline)


def test_markdown_fits_a_comment_when_everything_breaks():
    rows = [row(0, f"m{n}") for n in range(500)]
    rows += [row(1, f"m{n}", **failure("<" * 500)) for n in range(500)]
    text = markdown.render(report_sections(report_on(rows), results=True))
    assert len(text.encode()) <= markdown.LIMIT
    assert "500 regressions" in text
    assert "more; `--format json`" in text


def test_markdown_fits_a_comment_when_there_are_many_causes():
    rows = [row(0, f"m{n}", **failure(category=f"c{n}")) for n in range(300)]
    text = markdown.render(triage_sections("here", report_on(rows, None).failures, []))
    assert len(text.encode()) <= markdown.LIMIT
    assert f"And {300 - text.count('### ')} more" in text


def test_no_csv_cell_is_a_formula(report):
    rows = list(csv.DictReader(io.StringIO(data.report_csv(report))))
    assert len(rows) == len(AWKWARD)
    assert "'=SUM(A1)" in {each["model"] for each in rows}
    assert not any(cell.startswith(tuple("=+-@\t\r")) for each in rows for cell in each.values())


def test_json_keeps_names_exactly(report):
    parsed = json.loads(json.dumps(data.report_json(report), allow_nan=False))
    assert {change["model"] for change in parsed["regressions"]} == set(AWKWARD)
    promised = {"model", "target", "precision", "kind", "before", "after", "first_run"}
    assert parsed["regressions"][0].keys() >= promised


def test_junit_is_well_formed_whatever_the_names(report):
    root = ElementTree.fromstring(junit.render(report))
    assert root.get("failures") == str(len(AWKWARD))


def test_junit_tells_regressions_from_old_failures_and_the_farms_troubles():
    histories = {"calm": "PP", "broken": "PF", "old": "FF", "lost": "PI"}
    rows = [each for model, letters in histories.items() for each in verdicts(letters, model)]
    root = ElementTree.fromstring(junit.render(report_on(rows)))
    outcomes = {case.get("name"): [each.tag for each in case] for case in root.iter("testcase")}
    assert outcomes == {"calm": [], "broken": ["failure"], "old": ["error"], "lost": ["skipped"]}


def test_self_checked_passes_are_counted_apart():
    report = report_on([row(0, "a", reference="self"), row(0, "b", reference="stored")], None)
    assert "2 of 2 jobs pass (1 self-checked)" in terminal.render(sections(report)).plain
