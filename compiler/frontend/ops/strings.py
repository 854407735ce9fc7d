"""Operators on text."""

import itertools
import re

from compiler.frontend.contrib import contrib
from compiler.frontend.node import Node, invalid, unsupported
from compiler.frontend.registry import operator
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.builder import Builder
from compiler.ir.dims import MAX_SIZE, Symbol
from compiler.ir.graph import Value
from compiler.ir.primitives import Op, text
from compiler.ir.types import F32, I32, I64, STRING

_MOST_SKIPS = 256


@operator("StringConcat", since=20)
def string_concat(b: Builder, node: Node) -> Value:
    first, second = node.inputs(2)
    shape = b.common_shape(first.shape, second.shape)
    return b.emit(text.Join(), b.broadcast(first, shape), b.broadcast(second, shape))


@operator("StringSplit", since=20)
def string_split(b: Builder, node: Node) -> tuple[Value, ...]:
    width = Symbol(f"the most pieces that {b.origin} finds")
    op = text.Split(node.text("delimiter", ""), node.integer("maxsplit", -1), width)
    return b.emit_all(op, node.input(0))


@operator("RegexFullMatch", since=20)
def regex_full_match(b: Builder, node: Node) -> Value:
    return b.emit(text.FullMatch(_checked(node.text("pattern", ""))), node.input(0))


def _checked(pattern: str) -> str:
    # Python would take RE2's named classes for sets of letters, and silently match something else.
    if re.search(r"\[:\^?[a-z]+:\]", pattern):
        raise unsupported(f"the pattern {pattern!r} has a POSIX character class")
    try:
        re.compile(pattern, re.ASCII)
    except (re.error, OverflowError, ValueError) as error:
        raise unsupported(f"cannot read the pattern {pattern!r}: {error}") from None
    return pattern


@contrib(
    "Tokenizer(X: string) -> Y",
    mark=int,
    mincharnum=int,
    pad_value=str,
    separators=list[str],
    tokenexp=str | None,
)
def tokenizer(b: Builder, node: Node) -> Value:
    separators, pattern = node.texts("separators", ()), node.text("tokenexp", "")
    if bool(separators) == bool(pattern):
        raise invalid("needs either separators or tokenexp")
    if separators == ("",) or pattern == ".":
        separators, pattern = (), "(?s)."
    op = text.Tokenize(
        separators=tuple(map(_checked, separators)),
        pattern=_checked(pattern),
        shortest=node.positive("mincharnum"),
        is_marked=node.flag("mark"),
        padding=node.text("pad_value"),
        width=Symbol(f"the most tokens that {b.origin} finds"),
    )
    return b.emit(op, node.input(0))


@contrib("MurmurHash3(X: T) -> Y", seed=0, positive=1)
def murmur_hash(b: Builder, node: Node) -> Value:
    hashes = b.emit(text.MurmurHash(node.integer("seed") % 2**32), node.input(0))
    return hashes if node.flag("positive") else b.emit(p.Bitcast(I32), hashes)


@operator("StringNormalizer", since=10)
def string_normalizer(b: Builder, node: Node) -> Value:
    x = node.input(0)
    if x.rank not in (1, 2):
        raise invalid(f"{x.type} is not [C] or [1, C]")
    words = b.reshape(x, x.shape[-1:])
    if stopwords := node.texts("stopwords", ()):
        compared = [words, b.constant(stopwords, STRING)]
        if not node.flag("is_case_sensitive"):
            compared = [b.emit(text.ChangeCase(upper=False), each) for each in compared]
        count = Symbol(f"the number of words that {b.origin} keeps")
        kept = b.emit(p.NonZero(count), b.less(b.emit(text.Find(), *compared), 0))
        words = b.take(words, kept)
    # Where no word is left, the result is one empty string.
    length = dims.maximum(words.size, 1)
    words = b.slice(b.concat([words, b.constant([""], STRING)], 0), 0, 0, length)
    action = node.one_of("case_change_action", "NONE", "LOWER", "UPPER")
    if action != "NONE":
        words = b.emit(text.ChangeCase(action == "UPPER"), words)
    return b.with_rank(words, x.rank)


@operator("TfIdfVectorizer", since=9)
def tf_idf_vectorizer(b: Builder, node: Node) -> Value:
    x = node.input(0)
    if x.rank not in (1, 2):
        raise invalid(f"{x.type} is not [C] or [N, C]")
    if x.dtype == STRING:
        words = b.constant(node.texts("pool_strings"), STRING)
        tokens, pool = b.emit(text.Find(), x, words), b.emit(text.Find(), words, words)
    else:
        tokens, pool = b.cast(x, I64), b.constant(node.integers("pool_int64s"), I64)
    counts = b.cast(_count_pool(b, node, b.with_rank(tokens, 2), pool), F32)
    columns = node.integers("ngram_indexes")
    if len(columns) != counts.shape[0] or not all(0 <= c < MAX_SIZE for c in columns):
        raise invalid("ngram_indexes needs a column for each n-gram of the pool")
    mode = node.one_of("mode", "TF", "IDF", "TFIDF")
    counts = b.minimum(counts, 1) if mode == "IDF" else counts
    if mode != "TF" and node.has("weights"):
        weights = b.constant(node.numbers("weights"), F32)
        weights = b.match(weights, [len(columns)], "needs a weight for each n-gram of the pool")
        counts = b.mul(counts, b.unsqueeze(weights, 1))
    zeros = b.full((max(columns, default=-1) + 1, counts.shape[1]), 0, F32)
    y = b.transpose(b.emit(p.Scatter(Op.ADD), zeros, b.constant(columns, I64), counts), (1, 0))
    return y if x.rank == 2 else b.squeeze(y, 0)


def _count_pool(b: Builder, node: Node, tokens: Value, pool: Value) -> Value:
    """[n-gram, row]: how often each n-gram of the pool occurs in each row of tokens."""
    assert isinstance(pool.size, int)
    ends = [*node.integers("ngram_counts"), pool.size]
    lengths = range(node.integer("min_gram_length"), node.integer("max_gram_length") + 1)
    skips = node.integer("max_skip_count")
    if len(ends) < 2 or ends[0] < 0 or ends != sorted(ends) or skips < 0:
        raise invalid("ngram_counts must rise within the pool, and max_skip_count not be negative")
    if skips > _MOST_SKIPS:
        raise unsupported(f"max_skip_count is {skips}, over the limit of {_MOST_SKIPS}")
    parts = []
    for n, (start, end) in enumerate(itertools.pairwise(ends), 1):
        grams = b.reshape(b.slice(pool, 0, start, end - start), ((end - start) // n, n, 1, 1))
        total = b.full((grams.shape[0], tokens.shape[0]), 0, I64)
        for gap in range(1, skips + 2 if n > 1 else 2) if n in lengths else ():
            starts = b.iota(dims.maximum(tokens.shape[1] - (n - 1) * gap, 0), 1, 2)
            places = b.add(starts, b.mul(b.iota(n, 0, 2), gap))
            found = b.equal(grams, b.move_axis(b.take(tokens, places, 1), 1, 0))
            whole = b.cast(b.reduce(Op.MIN, found, [1], keep=False), I64)
            total = b.add(total, b.reduce(Op.ADD, whole, [2], keep=False))
        parts.append(total)
    return b.concat(parts, 0)
