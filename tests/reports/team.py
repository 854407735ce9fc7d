"""A team's history: two engines, two branches, reruns, and a bad last night."""

from datetime import timedelta

import numpy as np

from tests.reports.simulation import failure, night, row

NIGHTS = 12
LAST = NIGHTS - 1
CAUSES = 30
LONG_MESSAGE = "the tile is too wide\n" + "a line of the compiler's output\n" * 200 + "THE END"
_WRONG = {"status": "inaccurate", "stage": "verify", "latency_ms": 3.0, "compile_s": 2.0}


def _outcome(number, model, precision):
    if model.startswith("refused"):
        operator = "Op" + "".join(chr(ord("a") + int(digit)) for digit in model[-2:])
        message = f"{operator} node 'n': no importer"
        return failure(message, "unsupported_operator", stage="parse")
    if model == "broken" and number == LAST and precision == "fp16":
        return failure(LONG_MESSAGE, "limit", log="what the job printed")
    if model == "overflows" and precision == "fp16":
        return failure("output 'y' has NaN", "non_finite", **_WRONG)
    if model == "imprecise" and precision == "fp16":
        return failure("output 'y' differs", "mismatch", **_WRONG, rel_error=0.5)
    if model == "lost" and number == LAST:
        return failure("the node was lost", "node", status="infra", stage="run")
    return {}


def history():
    random = np.random.default_rng(0)
    models = [f"net{n}" for n in range(110)] + [f"refused{n:02}" for n in range(CAUSES)]
    models += ["slowed", "broken", "overflows", "imprecise", "skipped", "lost"]

    def sweep(number, names, hours=0, precisions=("fp32", "fp16"), **fields):
        fields = {"branch": "main", "engine": "compiler", **fields}
        fields["started"] = (night(number) + timedelta(hours=hours)).isoformat()
        for place, model in enumerate(names):
            for precision in precisions:
                half = precision == "fp16"
                latency = (150 - place) / (1 + half) * random.normal(1, 0.002)
                latency *= 1.5 if model == "slowed" and number >= 8 else 1
                figures = {"latency_ms": latency, "rel_error": 5e-4 if half else 1e-6}
                if model == "slowed":
                    kernel = {"name": "gemm_0", "kind": "gemm", "launches": 1, "nodes": ["fc1"]}
                    figures["kernel_times"] = [kernel | {"ms": latency}]
                outcome = _outcome(number, model, precision)
                yield row(number, model, precision=precision, **figures | outcome | fields)

    rows = []
    for number in range(NIGHTS):
        rows += sweep(number, models[:20], -1, ["fp32"], run=f"ort{number}", engine="onnxruntime")
        swept = sweep(number, models)
        rows += (each for each in swept if (each["model"], number) != ("skipped", LAST))
        if number in (5, LAST):
            failed = [name for name in models if name.startswith("refused")]
            rows += sweep(number, failed, 2, run=f"rerun{number}", rerun_of=f"n{number}")
    rows += sweep(9, models[:3], 5, run="pr1", branch="feature")
    return [*rows, *sweep(10, models[:3], 5, run="pr2", branch="feature", **failure())]
