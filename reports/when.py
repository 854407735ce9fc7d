"""Reading the times that people type."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta

from reports.commits import longest_names
from reports.findings import Run

_UNITS = {
    "min": timedelta(minutes=1), "minute": timedelta(minutes=1),
    "h": timedelta(hours=1), "hr": timedelta(hours=1), "hour": timedelta(hours=1),
    "d": timedelta(days=1), "day": timedelta(days=1), "night": timedelta(days=1),
    "w": timedelta(weeks=1), "wk": timedelta(weeks=1), "week": timedelta(weeks=1),
    "mo": timedelta(days=30), "month": timedelta(days=30),
    "y": timedelta(days=365), "year": timedelta(days=365),
}  # fmt: skip
_COUNTS = {
    "one": 1, "two": 2, "three": 3, "four": 4, "five": 5,
    "six": 6, "seven": 7, "eight": 8, "nine": 9, "ten": 10,
}  # fmt: skip
_SPAN = re.compile(
    rf"(?:in )?(\d+(?:\.\d+)?|(?:an?|last|{'|'.join(_COUNTS)}) )[ .]?([a-z]+?)s?(?:[ .]ago)?"
)
_DAY_AND_TIME = re.compile(r"(.*?[a-z].*?),?(?: at)? (\d\d?):(\d\d(?::\d\d)?)")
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
    gathered: bool = False
    """Whether it gathers the latest runs of different jobs. What a report on one of those runs
    alone would find, and still holds, is then found too."""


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
    text = text.removesuffix("+")  # `farm runs` marks uncommitted changes so.
    longest = longest_names(run.commit for run in runs)
    names = [text] if text in longest else _matching_hashes(longest, text.lower())
    commits = {longest[name] for name in names}
    if len(commits) > 1:
        raise WhenError(f"{text.lower()!r} begins several commits: {', '.join(sorted(commits))}")
    return [place for place, run in enumerate(runs) if longest.get(run.commit or "") in commits]


def _matching_hashes(commits: Iterable[str], text: str) -> list[str]:
    """The commits that `text` abbreviates, and those that were recorded as its abbreviation."""
    # `180d` is half a year, even if some commit begins so.
    if not re.fullmatch(r"(?!\d{3,4}d$)[0-9a-f]{4,}", text):
        return []
    return [c for c in commits if c.startswith(text) or (len(c) >= 7 and text.startswith(c))]


def is_time(text: str, now: datetime) -> bool:
    try:
        _moment(text, now)
    except WhenError:
        return False
    return True


def parse_expiry(text: str, now: datetime) -> datetime:
    """A span from now, or the end of a date. A weekday is the next of its name."""
    words = text.strip().lower()
    if "ago" not in words and (span := _span(words)) is not None:
        return now + span
    if words in _WEEKDAYS:
        return _moment(words, now + timedelta(weeks=1)).end
    return _moment(text, now, f"{text!r} is not a time: try 30d or 2027-03-01").end


def _moment(text: str, now: datetime, refusal: str | None = None) -> Moment:
    """Dates and times without a zone are local, and days begin at local midnight."""
    words = " ".join(text.lower().split())
    today = now.astimezone().date()
    if words == "now":
        return Moment(now)
    if (span := _span(words)) is not None:
        return Moment(now - span)
    local = words.removesuffix(" utc")
    if timed := _DAY_AND_TIME.fullmatch(local):
        iso = f"{_as_iso(timed[1], today)} {timed[2]:0>2}:{timed[3]}"
    else:
        iso = _as_iso(local, today)
    iso = iso.upper() + "Z" * (local != words)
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
    times = float(count) if count[0].isdigit() else _COUNTS.get(count.strip(), 1)
    if times > timedelta(days=365_000) / _UNITS[unit]:
        raise WhenError(f"{words!r} is too long a time")
    return times * _UNITS[unit]


def _as_iso(words: str, today: date) -> str:
    days_back = {"tomorrow": -1, "today": 0, "yesterday": 1, "last night": 1}
    for number, name in enumerate(_WEEKDAYS):
        days_back[name] = days_back[f"last {name}"] = (today.weekday() - number - 1) % 7 + 1
    if words in days_back:
        return (today - timedelta(days=days_back[words])).isoformat()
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
