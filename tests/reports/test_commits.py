"""A commit that was recorded both in full and abbreviated."""

import pytest

from reports.commits import longest_names, same_commit
from reports.findings import Run
from reports.formats.wording import commit_range
from reports.when import find_runs
from tests.reports.simulation import night, report_on, row

FULL = "1a2b3c4d" * 5


@pytest.mark.parametrize(
    ("names", "changed"),
    [
        ([FULL[:7], FULL, None, FULL[:12]], {FULL[:7]: FULL, FULL[:12]: FULL}),
        (["1234567", "1234567abc"], {"1234567": "1234567abc"}),
        ([FULL[:7], FULL, FULL[:7] + "0"], {}),
        ([FULL[:6], FULL], {}),
        (["1234567", "12345678"], {}),
        (["v1.2.10-rc", "v1.2.10-rc2"], {}),
    ],
)
def test_only_an_unambiguous_abbreviation_of_a_hash_stands_for_it(names, changed):
    assert longest_names(names) == {name: name for name in names if name} | changed


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        (FULL[:7], FULL, True),
        ("v1.2", "v1.2", True),
        (None, None, True),
        (None, FULL, False),
        ("f" * 7, FULL, False),
        ("1234567", "12345678", False),
    ],
)
def test_two_names_are_compared_as_commits_in_either_order(first, second, same):
    assert same_commit(first, second) == same_commit(second, first) == same


@pytest.mark.parametrize("typed", [FULL, FULL[:7], FULL[:5], FULL[:10].upper()])
def test_any_spelling_of_a_commit_finds_all_of_its_runs(typed):
    commits = [FULL[:7], "f" * 40, None, FULL]
    runs = [Run(f"n{n}", night(n), commit) for n, commit in enumerate(commits)]
    assert find_runs(runs, typed) == [0, 3]


def test_a_longer_hash_of_the_same_commit_is_not_blamed_for_a_slower_time():
    rows = [row(n, commit=FULL[:7]) for n in range(8)]
    report = report_on([*rows, row(8, commit=FULL, latency_ms=14.0)])
    assert not report.regressions
    (suspect,) = report.suspects
    assert suspect.detail.startswith("the commit is the same")
    assert commit_range(suspect) == f"both {FULL[:10]}"
