"""What a sweep shows: a line for each result, a live bar on a terminal, and a summary."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text

from farm.jobs import Job
from farm.jobs.job import Duplicate
from farm.results import Result, Status
from farm.text import one_line
from reports.figures import counted, error_figure, figure

_WIDEST_NAME = 40
_MOST_ACTIVE = 16
_OUTLOOK_S = 300.0
_MOST_FAILURES = 20
_NOT_OURS = (Status.INFRA, Status.BAD_REFERENCE)


class Display:
    """On stderr, which leaves stdout to the summary."""

    def __init__(self, jobs: Collection[Job], total: int) -> None:
        self._width = min(max((len(job.model.name) for job in jobs), default=0), _WIDEST_NAME)
        self._engines = len({job.engine for job in jobs}) > 1
        self._total = total
        self._done = total - len(jobs)
        self._console = Console(stderr=True, highlight=False, soft_wrap=True)
        self._outlook_at = time.monotonic()
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}"
        self._bar = Progress(*columns)
        self._task = self._bar.add_task("", total=total, completed=self._done)
        self._live = Live(console=self._console, transient=True, refresh_per_second=2)

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def notice(self, message: str) -> None:
        self._console.print(Text(one_line(message)))

    def outlook(self, text: str) -> None:
        """Beside the bar. A log has no bar, and gets a line now and then."""
        self._bar.update(self._task, description=text)
        if not self._console.is_terminal and time.monotonic() - self._outlook_at > _OUTLOOK_S:
            self._outlook_at = time.monotonic()
            self.notice(f"{self._done:,} of {counted(self._total, 'job')} done; {text}")

    def activity(self, lines: Sequence[str]) -> None:
        shown = (Text(one_line(line), "dim", no_wrap=True) for line in lines[:_MOST_ACTIVE])
        self._live.update(Group(self._bar, *shown))

    def result(self, result: Result, remark: str | None = None) -> None:
        """`remark` stands in place of the result's figures."""
        if isinstance(result, Duplicate):
            self._total -= 1
            self._bar.update(self._task, total=self._total)
            return
        self._done += 1
        self._bar.advance(self._task)
        colour = "green" if result.status.ok else "yellow" if result.status in _NOT_OURS else "red"
        self._console.print(
            Text.assemble(
                (f"{self._done:>{len(str(self._total))}}/{self._total} ", "dim"),
                f"{one_line(result.model):<{self._width}} {setup(vars(result), self._engines)} ",
                (f"{result.status:<10}", colour),
                f" {remark or outcome(vars(result))}",
            )
        )


def setup(row: Mapping[str, Any], with_engine: bool) -> str:
    """What tells a model's jobs apart."""
    batch = f"batch {row['series_batch']}" * (row["series_batch"] != 1)
    return " ".join(filter(None, [row["precision"], row["engine"] * with_engine, batch]))


def outcome(row: Mapping[str, Any]) -> str:
    """A result's figures, or its cause."""
    if not Status(row["status"]).ok:
        cause = [row["stage"], row["category"] != row["status"] and row["category"], row["message"]]
        located = row["operator"] and row["status"] in (Status.INACCURATE, Status.CRASH)
        place = f"first wrong at {row['operator']}" if located else None
        return one_line(": ".join(filter(None, [*cause[:2], place, cause[2]])), 160)
    measured = {
        "compile_s": f"compile {figure(row['compile_s'], ' s')}",
        "latency_ms": f"latency {figure(row['latency_ms'], ' ms')}",
        "rel_error": f"error {error_figure(row['rel_error'])}",
        "top1": f"top-1 {row['top1'] or 0:.1%}",
        "spills": f"spills {row['spills']}",
    }
    figures = [text for key, text in measured.items() if row[key] is not None]
    if row["throughput"] and row["batch"] != 1:
        figures.append(f"{figure(row['throughput'])} items/s")
    return ", ".join([*figures, *(["weak reference"] if row["weak_reference"] else [])])


def tally(counts: Mapping[Status, int]) -> str:
    return ", ".join(f"{counts[status]:,} {status}" for status in Status if counts.get(status))


def summary(run: str, total: int, counts: Counter[Status], failures: Iterable[str]) -> str:
    good = counts[Status.PASS] + counts[Status.COMPILED]
    verb = "compiled" if counts[Status.COMPILED] else "passed"
    others = tally({status: count for status, count in counts.items() if not status.ok})
    headline = f"Run {one_line(run)}: {good:,} of {counted(total, 'job')} {verb}"
    lines = [f"{headline}; {others}" if others else headline]
    listed = list(failures)
    lines += [f"  {line}" for line in listed[:_MOST_FAILURES]]
    if len(listed) > _MOST_FAILURES:
        lines.append(f"  and {len(listed) - _MOST_FAILURES:,} more; `farm triage` groups them")
    return "\n".join(lines)
