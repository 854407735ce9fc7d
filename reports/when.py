"""Reading the times that people type."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from reports.findings import Run

_UNITS = {
    "min": timedelta(minutes=1), "minute": timedelta(minutes=1),
    "h": timedelta(hours=1), "hr": timedelta(hours=1), "hour": timedelta(hours=1),
    "d": timedelta(days=1), "day": timedelta(days=1), "night": timedelta(days=1),
    "w": timedelta(weeks=1), "wk": timedelta(weeks=1), "week": timedelta(weeks=1),
    "mo": timedelta(days=30), "month": timedelta(days=30),
    "y": timedelta(days=365), "year": timedelta(days=365),
}  # fmt: skip
_SPAN = re.compile(r"(?:in )?(\d+(?:\.\d+)?|an? |last |one )[ .]?([a-z]+?)s?(?:[ .]ago)?")
_WEEKDAYS = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
_NUMERIC_DATE = re.compile(r"(\d{1,2})[/.-](\d{1,2})[/.-](\d{4}|\d\d)(?!\d)(.*)")
_YEAR_FIRST = re.compile(r"(\d{4})[/.-](\d{1,2})[/.-](\d{1,2})(?!\d)(.*)")
_SPELLED = ["%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d-%b-%Y"]
_FORMS = "yesterday, 7d, 36h, '2 weeks ago', 2026-03-01 or 2026-03-01T22:00"


class WhenError(ValueError):
    """A time, run or commit that cannot be told for sure."""


@dataclass(frozen=True)
class Moment:
    time: datetime
    whole_day: bool = False

    @property
    def end(self) -> datetime:
        """The first instant after it, so that a date as an upper bound includes its day."""
        return self.time + (timedelta(days=1) if self.whole_day else timedelta(microseconds=1))


@dataclass(frozen=True)
class Window:
    """The runs under review, oldest first, and those before them, which are the baseline."""

    inside: Sequence[Run]
    before: Sequence[Run]
    label: str


def choose_window(
    runs: Sequence[Run], since: str | None, until: str | None, now: datetime
) -> Window:
    """Split `runs`, which are in order of time. Without `since`, the window is the last run.

    As in git, a run or commit given as `since` is the baseline, and lies outside the window.
    """
    end = len(runs)
    if until is not None:
        if named := find_runs(runs, until):
            end = named[-1] + 1
        else:
            limit = _moment(until, now).end
            end = sum(run.started < limit for run in runs)
    if since is None:
        start, label = max(end - 1, 0), "in the latest run"
    elif named := find_runs(runs, since):
        start, label = named[0] + 1, f"since run {runs[named[0]].name}"
    else:
        time = _moment(since, now).time
        if time > now and not any(run.started >= time for run in runs):
            raise WhenError(f"{since!r} is in the future")
        start = sum(run.started < time for run in runs)
        label = f"since {time.astimezone(UTC):%Y-%m-%d %H:%M} UTC"
    if start > end:
        raise WhenError(f"--since {since!r} is later than --until {until!r}")
    if until is not None and end:
        label += f", up to run {runs[end - 1].name}"
    return Window(runs[start:end], runs[:start], label)


def find_runs(runs: Sequence[Run], text: str) -> list[int]:
    """The places of the run of that name, or else of the runs of that commit."""
    text = text.strip()
    if named := [place for place, run in enumerate(runs) if run.name == text]:
        return named
    if exact := [place for place, run in enumerate(runs) if run.commit == text]:
        return exact
    if not re.fullmatch(r"[0-9a-f]{4,}", text := text.lower()):
        return []
    commits = {
        run.commit
        for run in runs
        if run.commit
        and (run.commit.startswith(text) or (len(run.commit) >= 7 and text.startswith(run.commit)))
    }
    if len(commits) > 1:
        raise WhenError(f"{text!r} begins several commits: {', '.join(sorted(commits))}")
    return [place for place, run in enumerate(runs) if run.commit in commits]


def is_time(text: str, now: datetime) -> bool:
    try:
        _moment(text, now)
    except WhenError:
        return False
    return True


def parse_expiry(text: str, now: datetime) -> datetime:
    """A span from now, or the end of a date."""
    if "ago" not in text and (span := _span(text.strip().lower())) is not None:
        return now + span
    return _moment(text, now, f"{text!r} is not a time: try 30d or 2027-03-01").end


def _moment(text: str, now: datetime, refusal: str | None = None) -> Moment:
    """Dates and times without a zone are local, and days begin at local midnight."""
    words = " ".join(text.lower().split())
    today = now.astimezone().replace(hour=0, minute=0, second=0, microsecond=0, tzinfo=None)
    days_back = {"today": 0, "yesterday": 1, "last night": 1}
    for number, day in enumerate(_WEEKDAYS):
        days_back[day] = days_back[f"last {day}"] = (today.weekday() - number - 1) % 7 + 1
    if words == "now":
        return Moment(now)
    if words in days_back:
        return Moment((today - timedelta(days=days_back[words])).astimezone(), whole_day=True)
    if (span := _span(words)) is not None:
        return Moment(now - span)
    iso = _as_iso(words).upper().removesuffix(" UTC") + ("Z" if words.endswith(" utc") else "")
    try:
        return Moment(datetime.fromisoformat(iso).astimezone(), whole_day=len(iso) <= 10)
    except (ValueError, OverflowError):
        raise WhenError(
            refusal or f"{text!r} is no run, no swept commit and no time: try {_FORMS}"
        ) from None


def _span(words: str) -> timedelta | None:
    match = _SPAN.fullmatch(words)
    if match is None:
        return None
    count, unit = match.groups()
    if unit == "m":
        raise WhenError(f"{words!r} is ambiguous: write {count}min or {count}mo")
    if unit not in _UNITS:
        return None
    times = float(count) if count[0].isdigit() else 1
    if times > timedelta(days=365_000) / _UNITS[unit]:
        raise WhenError(f"{words!r} is too long a time")
    return times * _UNITS[unit]


def _as_iso(words: str) -> str:
    if match := _YEAR_FIRST.fullmatch(words):
        return f"{match[1]}-{match[2]:0>2}-{match[3]:0>2}{match[4]}"
    if match := _NUMERIC_DATE.fullmatch(words):
        month, day = sorted(map(int, match.group(1, 2)))
        if len(match[3]) == 2 or (day <= 12 and day != month):
            raise WhenError(f"{words!r} is ambiguous: write the date as YYYY-MM-DD")
        return f"{match[3]}-{month:02}-{day:02}{match[4]}"
    for form in _SPELLED:
        try:
            return datetime.strptime(words.replace(",", ""), form).date().isoformat()
        except ValueError:
            continue
    return words
