"""Two runs, or two engines, side by side."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from reports.figures import counted, error_figure, figure
from reports.formats.data import Json
from reports.formats.document import Section
from reports.metrics import HEADLINE
from reports.rows import PASSING, Row, records

_TIMES = {"latency_ms": "latency", "compile_s": "compile time"}
_FIELDS = ["status", *(metric.column for metric in HEADLINE), "category", "message"]
_SETUP = ["target", "engine", "hardware"]
CSV_FIELDS = [
    "model", "precision", *(f"{side}_{name}" for side in "ab" for name in (*_SETUP, *_FIELDS)),
    "latency_ratio", "compile_ratio", "note", "batch",
]  # fmt: skip


@dataclass(frozen=True)
class Pair:
    """One model at one precision and batch size. A side that did not run it is None."""

    model: str
    precision: str
    batch: int
    a: Row | None
    b: Row | None
    setup: tuple[str, ...] = ()
    """Its target, engine and hardware, as far as they differ between the jobs of a side."""

    @property
    def unlike(self) -> str | None:
        """Why the two sides did different work, if they did."""
        for name, what in (("model_sha256", "model files"), ("shapes", "input shapes")):
            if self.a and self.b and len({self.a[name], self.b[name]} - {None}) > 1:
                return f"the {what} differ"
        return None

    def ratio(self, column: str) -> float | None:
        """B's time over A's, where both did the same work and did it right."""
        if self.unlike or not (self.a and self.b and _works(self.a) and _works(self.b)):
            return None
        return self.b[column] / self.a[column] if self.a[column] and self.b[column] else None


def _works(row: Row | None) -> bool:
    return row is not None and row["status"] in PASSING


def pair_up(a: pd.DataFrame, b: pd.DataFrame) -> list[Pair]:
    """Match prepared rows by model, precision and batch, and by whatever varies within a side."""
    varying = [name for name in _SETUP if max(a[name].nunique(), b[name].nunique()) > 1]
    keys = ["model", "precision", "series_batch", *varying]
    left, right = (
        {tuple(row[name] or "" for name in keys): row for row in records(side)} for side in (a, b)
    )
    return [
        Pair(key[0], key[1], int(key[2]), left.get(key), right.get(key), key[3:])
        for key in sorted({*left, *right})
    ]


def _mean_ratio(pairs: Sequence[Pair], column: str) -> tuple[float | None, int]:
    ratios = [ratio for pair in pairs if (ratio := pair.ratio(column))]
    return statistics.geometric_mean(ratios) if ratios else None, len(ratios)


def _summary(pairs: Sequence[Pair]) -> Json:
    shared = [
        pair for pair in pairs if pair.a and pair.b and not (pair.a["lost"] or pair.b["lost"])
    ]
    works = [(_works(pair.a), _works(pair.b)) for pair in shared]
    return {
        "shared": len(shared),
        "both_pass": works.count((True, True)),
        "only_a_passes": works.count((True, False)),
        "only_b_passes": works.count((False, True)),
        "neither_passes": works.count((False, False)),
        "latency_ratio": _mean_ratio(pairs, "latency_ms")[0],
        "compile_ratio": _mean_ratio(pairs, "compile_s")[0],
    }


def flat_rows(pairs: Sequence[Pair]) -> list[Json]:
    return [
        {
            "model": pair.model,
            "precision": pair.precision,
            **{
                f"{side}_{name}": row and row[name]
                for side, row in (("a", pair.a), ("b", pair.b))
                for name in (*_SETUP, *_FIELDS)
            },
            "latency_ratio": pair.ratio("latency_ms"),
            "compile_ratio": pair.ratio("compile_s"),
            "note": pair.unlike,
            "batch": pair.batch,
        }
        for pair in pairs
    ]


def comparison_json(a: str, b: str, pairs: Sequence[Pair]) -> Json:
    return {"a": a, "b": b, "summary": _summary(pairs), "rows": flat_rows(pairs)}


def comparison_sections(a: str, b: str, pairs: Sequence[Pair]) -> list[Section]:
    summary = _summary(pairs)
    notes = [
        f"A: {a}; {_describe([pair.a for pair in pairs if pair.a])}.",
        f"B: {b}; {_describe([pair.b for pair in pairs if pair.b])}.",
        f"Of {counted(summary['shared'], 'job')} with a verdict on both sides, both pass "
        f"{summary['both_pass']:,}, only A {summary['only_a_passes']:,}, only B "
        f"{summary['only_b_passes']:,} and neither {summary['neither_passes']:,}.",
    ]
    for column, what in _TIMES.items():
        ratio, count = _mean_ratio(pairs, column)
        if ratio:
            notes.append(f"B's {what} is {ratio:.2f}x A's (geometric mean of {count:,}).")
    header = ["model", "job", "A", "B", "A ms", "B ms", "B/A", "A compile s", "B compile s"]
    header += ["A error", "B error", "note"]
    # Where the verdicts differ comes first, then from B's worst showing to its best.
    ordered = sorted(
        pairs, key=lambda p: (_works(p.a) == _works(p.b), -(p.ratio("latency_ms") or 0))
    )
    return [Section("A beside B", notes), Section("Jobs", (), header, [*map(_cells, ordered)])]


def _describe(rows: Sequence[Row]) -> str:
    setups = {" ".join(filter(None, (row[name] for name in _SETUP))) for row in rows}
    cores = sorted({int(row["cores"]) for row in rows if row["cores"]})
    threads = f", {' or '.join(map(str, cores))} cores" if cores else ""
    return (
        f"{sum(map(_works, rows)):,} of {len(rows):,} pass ({'; '.join(sorted(setups))}{threads})"
    )


def _cells(pair: Pair) -> list[str]:
    def both(name: str) -> list[float | None]:
        return [row[name] if row else None for row in (pair.a, pair.b)]

    return [
        pair.model,
        " ".join([pair.precision, *pair.setup]) + f" batch {pair.batch}" * (pair.batch != 1),
        *(row["status"] if row else "-" for row in (pair.a, pair.b)),
        *map(figure, both("latency_ms")),
        figure(pair.ratio("latency_ms"), "x"),
        *map(figure, both("compile_s")),
        *map(error_figure, both("rel_error")),
        pair.unlike or "",
    ]
