"""Histories with known answers."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd

from reports.analysis import analyse
from reports.findings import Run
from reports.known import KnownFailures
from reports.rows import Filter, prepare, records
from reports.triage import Past
from reports.when import choose_window

FIRST_NIGHT = datetime(2026, 1, 1, 2, tzinfo=UTC)


def night(number):
    return FIRST_NIGHT + timedelta(days=number)


def row(number, model="net", **fields):
    return {
        "run": f"n{number}",
        "started": night(number).isoformat(),
        "commit": f"{0xC0FFEE0 + number:07x}",
        "hardware": "test cpu",
        "model": model,
        "target": "cpu",
        "precision": "fp32",
        "status": "pass",
        "stage": None,
        "category": None,
        "message": None,
        "compile_s": 2.0,
        "latency_ms": 10.0,
        "rel_error": 1e-6,
        **fields,
    }


def later(number, **fields):
    """A second run on the same night."""
    started = (night(number) + timedelta(hours=2)).isoformat()
    return row(number, run=f"later{number}", started=started, **fields)


def failure(message="Conv node 'c1': no kernel", category="internal", **fields):
    nothing = dict.fromkeys(["compile_s", "latency_ms", "rel_error"])
    base = {"status": "error", "stage": "codegen", "category": category, "message": message}
    return nothing | base | fields


WRONG = failure("output 'y' differs", "mismatch", status="inaccurate", stage="verify")


def fleet(count, nights, slowdown=lambda night, model: 1, **fields):
    """Latencies with 2% noise. A field may be a function of the night."""
    random = np.random.default_rng(0)
    return [
        row(n, f"m{m}", latency_ms=(1 + m) * random.lognormal(0, 0.02) * slowdown(n, m))
        | {name: value(n) if callable(value) else value for name, value in fields.items()}
        for n in range(nights)
        for m in range(count)
    ]


def series(column, values, model="net", **fields):
    return [row(number, model, **{column: value}, **fields) for number, value in enumerate(values)]


def verdicts(letters, model="net"):
    """A night for each letter.

    P passes, C is only compiled, F fails to compile and G to run, I is lost and - is absent.
    """
    fields = {
        "P": {},
        "F": failure(),
        "G": failure("killed by SIGSEGV", "crash", status="crash", stage="run"),
        "C": {"status": "compiled"},
        "I": failure("the node was lost", None, status="infra", stage=None),
    }
    return [row(n, model, **fields[letter]) for n, letter in enumerate(letters) if letter != "-"]


def report_on(rows, since="n0", known=()):
    frame = prepare(pd.DataFrame(rows))
    firsts = frame.drop_duplicates("order").sort_values("order")
    runs = [Run.of(each) for each in records(firsts)]
    now = runs[-1].started + timedelta(hours=6)
    window = choose_window(runs, since, None, now)
    return analyse(frame, window, KnownFailures(known, now), Past(), Filter(), {})


def models(findings):
    return [finding["model"] for finding in findings]


def noisy_nights(seed, steps, drifts, count=600, nights=60, spikes=(0.02, 1.2, 2.0)):
    """Rows with 3% noise, one-night spikes and gaps, in latency and in compile time.

    `steps` and `drifts` map a model's number to the night from which its latency is 15% higher,
    or grows by 1% a night.
    """
    random = np.random.default_rng(seed)
    rate, smallest, largest = spikes

    def measurement():
        values = random.lognormal(1, 1, (count, 1)) * random.normal(1, 0.03, (count, nights))
        spiked = random.random(values.shape) < rate
        return values * np.where(spiked, random.uniform(smallest, largest, values.shape), 1)

    latency, compile_s = measurement(), measurement()
    for model, first in steps.items():
        latency[model, first:] *= 1.15
    for model, first in drifts.items():
        latency[model, first:] *= 1.01 ** np.arange(1, nights - first + 1)
    present = random.random((count, nights)) > 0.03
    present[:, random.choice(np.arange(1, nights - 4), 3, replace=False)] = False
    return [
        row(int(n), f"m{m}", latency_ms=latency[m, n], compile_s=compile_s[m, n])
        for m, n in zip(*np.nonzero(present), strict=True)
    ]


AWKWARD = [
    "</script><script>document.title='run'</script>",
    "<img src=x onerror=\"document.title='run'\">",
    "a|b `c` *d* _e_ [f](http://g) ~~h~~ \\| &amp;",
    "@team #12 $x$",
    "=SUM(A1)",
    "-1+2",
    "[bold]x[/bold] {{ 7 * 7 }}",
    "clear\x1b[2J\x07\r\nline\u202e\x00]]>",
    "模型",
]


def awkward_report():
    """Regressions whose names and messages would be markup in one format or another."""
    rows = [row(0, name) for name in AWKWARD]
    return report_on(rows + [row(1, name, **failure(f"{name}!", name)) for name in AWKWARD])
