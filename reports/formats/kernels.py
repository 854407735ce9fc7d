"""The kernels behind a change in latency, as tables."""

from collections.abc import Callable, Sequence
from typing import Protocol

from reports.figures import figure
from reports.formats.document import Prose, Section
from reports.kernels import KernelChange
from reports.rows import Series

HEADER = ["change", "ms", "before", "after", "kernels", "ONNX nodes"]

_MOST_JOBS = 5
_MOST_KERNELS = 8
_MOST_NAMES = 4


class Explained(Protocol):
    @property
    def series(self) -> Series: ...

    @property
    def kernels(self) -> tuple[KernelChange, ...]: ...


def kernel_sections(changes: Sequence[Explained], label: Callable[[Series], str]) -> list[Section]:
    """A table for each of the first few changes that has kernel times."""
    sections: list[Section] = []
    explained = [change for change in changes if change.kernels]
    for change in explained[:_MOST_JOBS]:
        shown, rest = change.kernels[:_MOST_KERNELS], change.kernels[_MOST_KERNELS:]
        notes = []
        if rest:
            cost = sum(each.cost_ms for each in rest)
            notes.append(Prose(f"{len(rest):,} more add {cost:+.3g} ms; `--format json` has them."))
        if len(sections) == _MOST_JOBS - 1 and (others := len(explained) - _MOST_JOBS):
            notes.append(Prose(f"`--format json` has the kernels of {others:,} more jobs."))
        title = f"Kernels of {change.series.model}, {label(change.series)}"
        rows = [*map(kernel_cells, shown)]
        sections.append(Section(title, notes, HEADER, rows, subjects=change.kernels))
    return sections


def kernel_cells(change: KernelChange) -> list[str]:
    sides = dict.fromkeys(_some(names) for names in (change.before, change.after) if names)
    return [
        change.change,
        f"{change.cost_ms:+.3g}",
        figure(change.before_ms) if change.before else "-",
        figure(change.after_ms) if change.after else "-",
        " -> ".join(sides),
        _some(change.nodes) or "-",
    ]


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
