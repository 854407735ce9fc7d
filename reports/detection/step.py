"""A change of level in one series, which has still to be confirmed."""

from dataclasses import dataclass

from reports.detection.panel import LARGE, RUNS_TO_BE_SURE


@dataclass(frozen=True)
class Step:
    row: int
    column: int
    size: float
    error: float
    before: int
    """The number of values at the old level."""
    after: int
    """The number of values since the step that have not returned to the old level."""
    significant: bool

    @property
    def place(self) -> tuple[int, int]:
        return self.row, self.column

    @property
    def is_large(self) -> bool:
        return abs(self.size) >= LARGE

    @property
    def has_lasted(self) -> bool:
        return self.after >= RUNS_TO_BE_SURE

    @property
    def stay(self) -> int:
        """The length of the shortest excursion that would explain it. A fall may end a spike."""
        return self.after if self.size > 0 else min(self.before, self.after)
