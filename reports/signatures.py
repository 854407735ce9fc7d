"""Stable signatures: what is left of a failure once all that is particular to the model is gone.

Signatures are stored with results and known failures, so a change to these rules, or to those of
`reports.patterns`, needs a migration that calls `farm.store.signatures.update_signatures`. The
store imports both modules, so they stay free of pandas.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reports.patterns import pattern_of, skeleton

Blockers = Sequence[Mapping[str, str]]

_WITHOUT_CAUSE = frozenset({"pass", "compiled", "infra"})
_LONGEST_LINE = 4000

LOCATED = ("inaccurate", "crash")
"""The statuses for which a sweep looks for the first wrong node."""


@dataclass(frozen=True)
class Cause:
    """One reason for which a job failed. A refused model may have several."""

    stage: str
    category: str
    pattern: str
    example: str

    @property
    def title(self) -> str:
        return f"{self.category}: {self.pattern}"

    @property
    def signature(self) -> str:
        text = "\n".join((self.stage, self.category, skeleton(self.pattern)))
        return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:10]


def causes(
    model: str,
    status: str,
    stage: str | None,
    category: str | None,
    message: str | None,
    blockers: Blockers | None = None,
    operator: str | None = None,
) -> list[Cause]:
    """The distinct causes of one result; none if it did not fail.

    The message of a wrong answer or a crash says little about its cause. So `operator`, that of
    the first wrong node, is part of the cause where it is known.
    """
    if status in _WITHOUT_CAUSE:
        return []
    category = category or status
    if blockers:
        parts = [(each["category"], each["message"]) for each in blockers]
    else:
        parts = [(category, part) for part in _split_blockers(category, message or "")]
    found: dict[str, Cause] = {}
    for kind, text in parts:
        line = headline(text)
        if kind == "invalid_model":  # The broken rule is the cause, at whichever operator.
            line = re.sub(r"^\w+ node (['\"]).*?\1: ", "", line)
        pattern = pattern_of(_without_model(line, model))
        if operator and status == "inaccurate":
            pattern = f"{operator}: the first node whose output is wrong"
        elif operator and status == "crash":
            pattern = f"{operator}: {pattern or status}"
        cause = Cause(stage or "unknown", kind, pattern or status, text)
        found.setdefault(cause.signature, cause)
    return list(found.values())


def signature_key(
    model: str,
    status: str,
    stage: str | None,
    category: str | None,
    message: str | None,
    blockers: Blockers | None = None,
    operator: str | None = None,
) -> str | None:
    """The signatures of a result's causes, sorted and joined by spaces, as they are stored."""
    found = causes(model, status, stage, category, message, blockers, operator)
    return " ".join(sorted(cause.signature for cause in found)) or None


_OPERATOR = r"(?:[a-z.]+[.:]+)?[A-Z]\w*"
_LISTED = rf"""['"]?{_OPERATOR}['"]?(?: \([^()]*\))?"""
_OPERATOR_LIST = re.compile(
    rf"(?<![\w.:'\"]){_LISTED}(?:(?:, and |, ?| and |; ){_LISTED})+"
    r"(?=$|[.\])}]| (?:in|at|are|is|for|from|not)\b)"
)
_REFUSAL = re.compile("support|implement|unknown", re.IGNORECASE)


def _split_blockers(category: str, message: str) -> list[str]:
    """Blockers that come only as text, from an imported row or another engine."""
    if not category.startswith("unsupported"):
        return [message]
    line = headline(message)
    if category == "unsupported_operator" and (listed := _OPERATOR_LIST.search(line)):
        lead, rest = line[: listed.start()], line[listed.end() :]
        return [lead + name + rest for name in re.findall(_LISTED, listed[0])]
    for clauses in (_lines(message), line.split("; ")):
        if len(clauses) > 1 and all(map(_REFUSAL.search, clauses)):
            lead = re.sub(r"^[^:]*\b\d+ (?:blocker|reason|problem)[^:]*: |.*:$", "", clauses[0])
            return [*filter(None, [lead]), *clauses[1:]]
    return [message]


def _lines(message: str) -> list[str]:
    return [line.strip()[:_LONGEST_LINE] for line in message.splitlines() if line.strip()]


def headline(message: str) -> str:
    """The line that says what went wrong. The rest is context that differs from job to job."""
    first, *rest = _lines(message) or [""]
    if any(line.startswith("Traceback") for line in (first, *rest)):
        raised = [line for line in rest if re.match(r"[\w.]*(?:Error|Exception)(?::|$)", line)]
        return (raised or rest or [first])[-1]
    diagnostics = [line for line in (first, *rest) if re.search(r"(?:^| )error: ", line)]
    if diagnostics and diagnostics[0] != first:
        return f"{first} {diagnostics[0]}"
    return f"{first} {rest[0]}" if rest and first.endswith(":") else first


def _without_model(line: str, model: str) -> str:
    if not model or model not in line:
        return line
    name = re.escape(model)
    # A model may be called "shape" or "Relu": a plain word counts only where a name would stand.
    if model.isalpha():
        name = rf"(?:^{name}(?=:)|(?<=model ){name}|(?<= in ){name}|(?<= of ){name})"
    return re.sub(rf"(?<![\w-]){name}(?![\w-])", "<name>", line)
