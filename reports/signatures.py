"""Stable signatures: what is left of a failure once all that is particular to the model is gone.

Signatures are stored with results and known failures, so a change to these rules needs a
migration that computes them again. The store imports this module, so it stays free of pandas.
"""

import hashlib
import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

Blockers = Sequence[Mapping[str, str]]

_WITHOUT_CAUSE = frozenset({"pass", "compiled", "infra"})
_LONGEST_LINE = 4000
_LONGEST_PATTERN = 200


@dataclass(frozen=True)
class Cause:
    """One reason for which a job failed. A refused model may have several."""

    stage: str
    category: str
    pattern: str
    example: str

    @property
    def signature(self) -> str:
        text = "\n".join((self.stage, self.category, self.pattern))
        return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:10]


def causes(
    model: str,
    status: str,
    stage: str | None,
    category: str | None,
    message: str | None,
    blockers: Blockers | None = None,
) -> list[Cause]:
    """The distinct causes of one result; none if it did not fail."""
    if status in _WITHOUT_CAUSE:
        return []
    category = category or status
    if blockers:
        parts = [(each["category"], each["message"]) for each in blockers]
    else:
        parts = [(category, part) for part in _split_blockers(category, message or "")]
    found: dict[tuple[str, str], Cause] = {}
    for kind, text in parts:
        line = _headline(text)
        if kind == "invalid_model":  # The broken rule is the cause, at whichever operator.
            line = re.sub(r"^\w+ node (['\"]).*?\1: ", "", line)
        pattern = _pattern(_without_model(line, model))
        found.setdefault((kind, pattern), Cause(stage or "unknown", kind, pattern or status, text))
    return list(found.values())


def signature_key(
    model: str,
    status: str,
    stage: str | None,
    category: str | None,
    message: str | None,
    blockers: Blockers | None = None,
) -> str | None:
    """The signatures of a result's causes, sorted and joined by spaces, as they are stored."""
    found = causes(model, status, stage, category, message, blockers)
    return " ".join(sorted(cause.signature for cause in found)) or None


_OPERATOR = r"(?:[a-z.]+[.:]+)?[A-Z]\w*"
_OPERATOR_LIST = re.compile(
    rf"(.*\boperator)s?(:? )((?:'?{_OPERATOR}'?(?:, and |, | and ))+'?{_OPERATOR}'?)\.?"
)


def _split_blockers(category: str, message: str) -> list[str]:
    """Blockers that come only as text, from an imported row or another engine."""
    if not category.startswith("unsupported"):
        return [message]
    line = _headline(message)
    if listed := _OPERATOR_LIST.fullmatch(line):
        lead, colon, names = listed.groups()
        return [f"{lead}{colon}{name}" for name in re.split(", and |, | and ", names)]
    clauses = line.split("; ")
    if len(clauses) > 1 and all(re.search("support|implement|unknown", c, re.I) for c in clauses):
        clauses[0] = re.sub(r"^[^:]*\b\d+ (?:blocker|reason|problem)[^:]*: ", "", clauses[0])
        return clauses
    return [message]


def _headline(message: str) -> str:
    """The line that says what went wrong. The rest is context that differs from job to job."""
    lines = [line.strip() for line in message.splitlines() if line.strip()] or [""]
    if lines[0].startswith("Traceback"):
        return lines[-1][:_LONGEST_LINE]
    diagnostic = next((line for line in lines[1:] if " error: " in line), None)
    if diagnostic and " error: " not in lines[0]:
        return f"{lines[0]} {diagnostic}"[:_LONGEST_LINE]
    return lines[0][:_LONGEST_LINE]


def _without_model(line: str, model: str) -> str:
    if not model or model not in line:
        return line
    name = re.escape(model)
    # A model may be called "shape" or "Relu": a plain word counts only where a name would stand.
    if model.isalpha():
        name = rf"(?:^{name}(?=:)|(?<=model ){name}|(?<= in ){name}|(?<= of ){name})"
    return re.sub(rf"(?<![\w-]){name}(?![\w-])", "<name>", line)


_SIGNAL = re.compile(r"\b(?:signal (\d+)|(?:exit (?:code|status)|return code) -(\d+))\b")
_QUOTED = re.compile(r"""(?:\b(\w+)([:=]? ?))?(?<!\w)('[^']*'|"[^"]*"|`[^`]*`|\u2018.*?\u2019)""")
_OF_THE_STANDARD = frozenset(
    {"operator", "op", "op_type", "attribute", "type", "dtype", "mode", "pass", "domain"}
)
_OF_THE_MODEL = "node|tensor|input|output|initializer|value|kernel|model|graph|name|dimension"
_KEPT_WORD = re.compile(
    r"(?i:u?int|b?float|fp|bf|complex)\d+\w*|[A-Z][A-Za-z]+\d[A-Z][A-Za-z]*|sha256"
)
_NUMBER = r"(?<![\w<])[-+]?(?:\d+(?:,\d{3})*(?:\.\d+)*|\.\d+)(?:[eE][-+]?\d+)?"
_UNIT = r"(?: ?(?:[KMGT]i?B|[KMGT]|bytes?|B|ms|s|min|%)(?!\w))?"
_SUBSTITUTIONS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x1f\x7f]", " "),
        (r"\b[a-z]+://\S*[^\s:,;.)]", "<path>"),
        (rf"(?i:\b({_OF_THE_MODEL})) (?=\S*[\d_/.][\w/]|\S*\d)[^\s,;()]*[^\s,;:().]", r"\1 <name>"),
        (r"(?<![\w.~/-])(?:[A-Za-z]:\\|[\w.~-]*/)[^\s:,;()'\"]+", "<path>"),
        (
            r"(?:<name>|(?<![\w.-])[\w.-]+)\.(?:onnx|pb|npz|bin|data|so|cu|cpp|hip|py|c|h|tar\.gz)\b",
            "<path>",
        ),
        (r"\b0x[0-9a-fA-F]+\b(?!x)|\b(?=[a-f]*\d)[0-9a-f]{7,}(?:-[0-9a-f]{4,})*\b", "<n>"),
        (r"\b\d+(?:x(?:\d+|\?|[A-Z]\b))+", "<shape>"),
        (_NUMBER + _UNIT + r"(?!\w)", "<n>"),
        (r"(?<=[ =])[-+]?(?:nan|inf)\b", "<n>"),
    ]
]
_WORD_WITH_DIGIT = re.compile(r"(?<![\w.])(?=[\w.]*\d)\w+(?:(?:\.|::?)\w+)*")
_DIMENSION = r"\s*(?:<n>|<name>|\?|[\w*+/%-]+)(?: ?[-+*/%]+ ?(?:<n>|<name>|\w+))*\s*"
_SHAPE = re.compile(
    rf"[\[{{](?:{_DIMENSION},)*(?:{_DIMENSION})?[\]}}]"
    rf"|\((?:{_DIMENSION},)+(?:{_DIMENSION})?\)|(?<!\w)\(\)"
)
_NODE = re.compile(r"(?: (?:at|in|for|of))? ?\(node:? <name>\)|(?: (?:at|in|for|of))? node <name>")
_CHAIN = re.compile(r"\b(?:\w+ )?<name>(?: -> (?:(?:\w+ )?<name>|\.\.\.))+")
_REPEATED = re.compile(r"(<\w+>)(?:(?:, | and |, and | )\1)+")


@lru_cache(maxsize=4096)
def _pattern(line: str) -> str:
    line = _SIGNAL.sub(_signal_name, line)
    line = _QUOTED.sub(_quoted, line)
    for expression, replacement in _SUBSTITUTIONS:
        line = expression.sub(replacement, line)
    line = _WORD_WITH_DIGIT.sub(_word_with_digit, line)
    line = _SHAPE.sub("<shape>", line)
    # One fault hits named and unnamed nodes alike, and any number of outputs.
    line = _CHAIN.sub("<nodes>", _NODE.sub("", line))
    line = _REPEATED.sub(r"\1", " ".join(line.split()))
    return "; ".join(dict.fromkeys(line.split("; ")))[:_LONGEST_PATTERN]


def _signal_name(match: re.Match[str]) -> str:
    try:
        return signal.Signals(int(match[1] or match[2])).name
    except ValueError:
        return match[0]


def _quoted(match: re.Match[str]) -> str:
    """Quotes hold names from the model, which go, or from the standard, which tell causes apart."""
    word, gap, inner = match[1] or "", match[2] or "", match[3][1:-1]
    standard = word.lower() in _OF_THE_STANDARD or (
        re.fullmatch(r"[A-Z][A-Za-z]{2,}", inner)
        and not re.fullmatch(rf"(?:{_OF_THE_MODEL})s?", word.lower())
    )
    return f"{word}{gap}{inner if standard else '<name>'}"


def _word_with_digit(match: re.Match[str]) -> str:
    return match[0] if _KEPT_WORD.fullmatch(match[0]) else "<name>"
