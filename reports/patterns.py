"""A line of an error message, with placeholders for its numbers, shapes, paths and names.

The lines come from any engine, so these are rules of thumb. They lean towards removing a word:
the rest of a line still tells two causes apart, but one name left in splits a cause by model.
"""

import re
import signal
from functools import lru_cache

LONGEST_PATTERN = 400

_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x1f\x7f\ue000-\uf8ff]")
_SIGNAL = re.compile(
    r"\bsignal (\d+)\b|\b(?:exit(?:ed with)?|return) (?:code|status):? (-\d+|1[345]\d)\b"
)

# What the standard or the engine names tells causes apart. What the model names does not.
_OF_THE_STANDARD = r"op(?:erator|eration|_type)?s?|attributes?|d?type|\w*mode|pass|domain"
_OF_THE_MODEL = (
    r"node|tensor|input|output|initializer|value|kernel|model|graph|name|dimension|weight|layer"
)
# `Col2Im` and `MatMulBnb4` are operators. `Conv12` and `MaxPool3` are how exporters name nodes.
_OPERATOR = r"(?:If|Or|[A-Z][a-z]+(?:[A-Z][a-z]*){2,}\d\d?|[A-Z][A-Za-z]{2,}(?:\d[A-Z][A-Za-z]*)?)"
_TYPE = r"(?:(?i:u?int|b?float|fp|bf|complex)\d+\w*|[fiu](?:8|16|32|64))"
_QUOTED = re.compile(r"""(?:\b(\w+)([:=]? ?))?(?<!\w)('[^']*'|"[^"]*"|`[^`]*`|\u2018.*?\u2019)""")
_UNQUOTED_OPERATOR = re.compile(
    r"(?i:\b(ops?|operators?|op_type)([:=]? ?))\b((?:[a-z.]+/)?[A-Z][A-Za-z\d]+)(?![\w/])"
)
# What stands where only an operator can, as in "Atan2 node 'a'" and "ms:Atan2(1) is not".
_PLACED_OPERATOR = re.compile(
    r"(^|[ :])()([A-Za-z]\w*)(?= node(?: ['\"]|\. | with name)|\(-?\d+\) (?:node|is not))"
)
_NAMES_BY_PLACE = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        # ONNX Runtime prints a whole node, with all its inputs and outputs.
        (r'In Node, \(".*?", ([\w.]+), .*? -> \(.*?\) , ', r"In node '' (operator \1), "),
        (r"\b([Nn]ode|parameter|arg) \((?!domain )[^()]*\)", r"\1 ''"),
        (r"\b(Node|Output|[Nn]ame):(?!['\"]) ?[^\s,;()'\"]+", r"\1 ''"),
    ]
]
_KEPT_WORD = re.compile(rf"{_TYPE}|{_OPERATOR}|sha256")
_FIRST_STAND_IN = 0xE000
"""Private-use characters stand in for the words that are kept, out of the other rules' reach."""

_ODD_NAME = r"(?=[^\s<]*(?:[_/.][\w/]|\d))[^\s,;()]*[^\s,;:().]"
_PLAIN_NAME = (
    r"(?!(?:is|are|was|has|does|must|not|and|or|of|in|at|to|for|with|that|\w+ed|\w+ion|mismatch"
    rf"|d?type|shape|rank|size|count|index|data|file|list|channel|{_OF_THE_MODEL})s?\b)[a-z][\w-]*"
)
_AFTER_A_NAME = (
    r"[:,;)]| (?:\(|\w+=|(?:is|has|was|does|must|not|differs|exceeds|expects|contains|mismatch)\b)"
)
_NUMBER = r"(?<![\w<])[-+]?(?:\d+(?:,\d{3})*(?:\.\d+)*|\.\d+)(?:[eE][-+]?\d+)?"
_UNIT = r"(?: ?(?:[KMGT]i?B|[KMGT]|bytes?|B|[mu]?s|sec(?:ond)?s?|min(?:ute)?s?|%)(?!\w))?"
_ENDINGS = "onnx|pb|npz|bin|data|so|o|cu|cc|[ch]pp|hip|hsaco|py|c|h|mlir|ll|json|log|tar\\.gz"
_DIMENSION = r"\s*(?:<name>|\?|[\w*+/%-]+)(?: ?[-+*/%]+ ?(?:<name>|\w+))*\s*"
_SHAPE = re.compile(
    rf"[\[{{](?:{_DIMENSION},)*(?:{_DIMENSION})?[\]}}]"
    rf"|\((?:{_DIMENSION},)+(?:{_DIMENSION})?\)|(?<!\w)\(\)"
    r"|(?<=tensor)<[\w?]*>|\b\d+(?:(?:x| x | ?\u00d7 ?)(?:\d+|\?|[A-Z]\b))+"
)
_SUBSTITUTIONS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\b[a-z]+://\S*[^\s:,;.)]", "<path>"),
        (rf"(?i:\b({_OF_THE_MODEL})) {_ODD_NAME}", r"\1 <name>"),
        (r"(\(| (?:at|in|for|of) )node:? [\w-]+(?=$|[:,;.)]| \(| (?:in|of) )", r"\1node <name>"),
        (rf"\b(node[:=] ?|node ){_PLAIN_NAME}(?=$| failed|{_AFTER_A_NAME})", r"\1<name>"),
        (rf"(?i:\b(input|output|tensor)) {_PLAIN_NAME}(?={_AFTER_A_NAME})", r"\1 <name>"),
        (rf"\b(at|in|for|of|on) (input|output|tensor) {_PLAIN_NAME}$", r"\1 \2 <name>"),
        (r"(?<![\w.~/-])(?:[A-Za-z]:\\|[\w.~-]*/)[^\s:,;()\]'\"]+", "<path>"),
        (rf"(?:<name>|(?<![\w.-])[\w.-]+)\.(?:{_ENDINGS})\b", "<path>"),
        (r"\b[0-9a-f]{8}(?:-[0-9a-f]{4,}){4}\b|\(nil\)", "<n>"),
        (r"\b0x[0-9a-fA-F]+\b|\b(?=[a-f]*\d)[0-9a-f]{7,}\b", "<n>"),
        (_NUMBER + _UNIT + r"(?!\w)", "<n>"),
        (r"(?<=[ =])[-+]?(?i:nan|inf)\b(?=$|[ ,;)])(?! (?:or|and|in|values?)\b)", "<n>"),
    ]
]
_WORD_WITH_DIGIT = re.compile(r"(?<![\w.])(?=[\w.]*\d)\w+(?:(?:\.|::?)\w+)*")
_NODE = re.compile(
    r"(?: (?:at|in|for|of))?(?: ?\(node:? <name>\)| node <name>)| \(<n> (?:node|time|use)s?\)"
)
_CHAIN = re.compile(r"\b(?:\w+ )?<name>(?: -> (?:(?:\w+ )?<name>|\.\.\.))+")
_REPEATED = re.compile(r"(<\w+>)(?:(?:, | and |, and | )\1)+")


@lru_cache(maxsize=4096)
def pattern_of(line: str) -> str:
    kept: list[str] = []

    def keep(match: re.Match[str], text: str) -> str:
        kept.append(text)
        return f"{match[1] or ''}{match[2] or ''}{chr(_FIRST_STAND_IN + len(kept) - 1)}"

    def operator(match: re.Match[str]) -> str:
        return keep(match, match[3]) if re.search(r"\d", match[3]) else match[0]

    def quoted(match: re.Match[str]) -> str:
        if _is_standard(match):
            return keep(match, match[3][1:-1])
        return f"{match[1] or ''}{match[2] or ''}<name>"

    line = _SIGNAL.sub(_signal_name, _CONTROL.sub(" ", line))
    for expression, replacement in _NAMES_BY_PLACE:
        line = expression.sub(replacement, line)
    line = _PLACED_OPERATOR.sub(operator, line)
    line = _QUOTED.sub(quoted, line)
    line = _UNQUOTED_OPERATOR.sub(lambda match: keep(match, match[3]), line)
    line = _SHAPE.sub(_shape, line)
    for expression, replacement in _SUBSTITUTIONS:
        line = expression.sub(replacement, line)
    line = _WORD_WITH_DIGIT.sub(lambda m: m[0] if _KEPT_WORD.fullmatch(m[0]) else "<name>", line)
    line = line.translate(dict(enumerate(kept, _FIRST_STAND_IN)))
    # One fault hits named and unnamed nodes alike, and any number of outputs.
    line = _CHAIN.sub("<nodes>", _NODE.sub("", line))
    line = _REPEATED.sub(r"\1", " ".join(line.split()))
    return "; ".join(dict.fromkeys(line.split("; ")))[:LONGEST_PATTERN]


@lru_cache(maxsize=4096)
def skeleton(pattern: str) -> str:
    """A pattern without what is there only for its reader.

    One model's tensor is called `417`, another's `/a/b` or `x_1`, so all placeholders are alike
    here. So are one operator and several.
    """
    pattern = re.sub(r"<\w+>(?:(?:[-:,./ ]|and )*<\w+>)*", "<>", pattern)
    pattern = re.sub(r"\b(op|operator)(?:s\b|\(s\))", r"\1", pattern)
    return pattern.replace(" are ", " is ").rstrip(".")


def _signal_name(match: re.Match[str]) -> str:
    try:
        return signal.Signals(abs(int(match[1] or match[2])) % 128).name
    except ValueError:
        return match[0]


def _is_standard(quoted: re.Match[str]) -> bool:
    """Whether quotes hold an operator, an attribute, a type or the like, and not a model's name."""
    before, inner = (quoted[1] or "").lower(), quoted[3][1:-1]
    if re.fullmatch(rf"(?:{_OF_THE_MODEL})s?", before):
        return False
    return bool(
        re.fullmatch(rf"{_OF_THE_STANDARD}|unsupported|assertion", before)
        or re.fullmatch(rf"{_OPERATOR}|{_TYPE}", inner)
        or quoted.string.startswith(" op ", quoted.end())
    )


def _shape(match: re.Match[str]) -> str:
    """Brackets hold a shape, unless they hold operators or a tag. `0x10` is a number."""
    others = rf"[\[{{(]{_OPERATOR}(?:, ?{_OPERATOR})*[\]}})]|0x\d+"
    return match[0] if re.fullmatch(others, match[0]) else "<shape>"
