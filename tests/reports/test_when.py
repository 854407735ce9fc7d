import time
from datetime import UTC, datetime, timedelta

import pytest

from reports.findings import Run
from reports.when import WhenError, choose_window, parse_expiry

NOW = datetime(2026, 3, 20, 9, tzinfo=UTC)  # A Friday.
RUNS = [
    Run(f"march-{day}", datetime(2026, 3, day, 2, tzinfo=UTC), f"abc{day:02}" + "f" * 35)
    for day in range(1, 21)
]


@pytest.fixture(autouse=True)
def zone(monkeypatch):
    def move(name):
        monkeypatch.setenv("TZ", name)
        time.tzset()

    move("UTC")
    yield move
    monkeypatch.undo()
    time.tzset()


def days(since, until=None):
    inside = choose_window(RUNS, since, until, NOW).inside
    return inside[0].started.day, inside[-1].started.day


@pytest.mark.parametrize(
    ("since", "first"),
    [
        (None, 20),
        ("today", 20),
        ("yesterday", 19),
        (" Yesterday ", 19),
        ("7d", 14),
        ("7 days", 14),
        ("36h", 19),
        ("1.5d", 19),
        ("2 weeks ago", 7),
        ("2.weeks.ago", 7),
        ("a week ago", 14),
        ("two weeks ago", 7),
        ("yesterday 18:00", 20),
        ("monday at 1:30", 16),
        ("5 March 2026 02:01 UTC", 6),
        ("last week", 14),
        ("monday", 16),
        ("friday", 13),
        ("2026-03-05", 5),
        ("2026/3/5", 5),
        ("20260305", 5),
        ("2026-03-05 02:01", 6),
        ("2026-03-05T03:00:00+02:00", 5),
        ("2026-03-05T02:00:00Z", 5),
        ("2026-03-05 02:01 UTC", 6),
        ("5 March 2026", 5),
        ("Mar 5, 2026", 5),
        ("15/03/2026", 15),
        ("03/15/2026", 15),
        ("03/03/2026", 3),
        ("march-5", 6),
        ("abc05", 6),
        ("ABC05FF", 6),
    ],
)
def test_since(since, first):
    assert days(since) == (first, 20)


@pytest.mark.parametrize("until", ["2026-03-10", "march-10", "abc10", "2026-03-10T02:00", "10d"])
def test_until_is_included(until):
    assert days("2026-03-05", until) == (5, 10)


def test_a_span_is_not_taken_for_the_beginning_of_a_commit():
    runs = [Run("a", RUNS[0].started, "180d" + "0" * 36), RUNS[1]]
    assert len(choose_window(runs, "180d", None, NOW).inside) == 2
    assert len(choose_window(runs, "180d000", None, NOW).inside) == 1


def test_a_date_is_local(zone):
    zone("EST5")
    assert days("2026-03-05") == (6, 20)


@pytest.mark.parametrize(
    ("since", "complaint"),
    [
        ("03/04/2026", "ambiguous"),
        ("15.03.26", "ambiguous"),
        ("3m", "ambiguous"),
        ("abc0", "several commits"),
        ("2026-02-30", "no time"),
        ("7", "no time"),
        ("-7d", "no time"),
        ("", "no time"),
        ("99999999999999d", "too long"),
        ("2027-01-01", "future"),
    ],
)
def test_what_cannot_be_told_is_refused(since, complaint):
    with pytest.raises(WhenError, match=complaint):
        days(since)


def test_a_window_cannot_end_before_it_begins():
    with pytest.raises(WhenError, match="later than"):
        days("march-10", "march-5")


def test_an_expiry_lies_ahead_and_includes_its_day():
    assert parse_expiry("30d", NOW) == NOW + timedelta(days=30)
    assert parse_expiry("2026-04-01", NOW) == datetime(2026, 4, 2, tzinfo=UTC)
    assert parse_expiry("Monday", NOW) == datetime(2026, 3, 24, tzinfo=UTC)
    assert parse_expiry("tomorrow", NOW) == datetime(2026, 3, 22, tzinfo=UTC)
