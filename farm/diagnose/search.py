"""Searches over lists, for tests that are expensive and cost more the longer the list."""

from collections.abc import Callable, Iterator, Sequence

Fails = Callable[[Sequence[int]], bool]


def minimize(items: Sequence[int], fails: Fails) -> Sequence[int]:
    """A part of `items` that fails, and from which no single item can be taken. `items` fails.

    This is delta debugging (Zeller and Hildebrandt, 2002), but it tries overlapping halves
    first. Most faults lie in a few neighbouring nodes, and these tests soon become cheap.
    """
    while smaller := next(filter(fails, _smaller(items)), None):
        items = smaller
    return items


def _smaller(items: Sequence[int]) -> Iterator[Sequence[int]]:
    count = len(items)
    half = (count + 1) // 2
    if count > 1:
        for start in (0, count - half, (count - half) // 2):
            yield items[start : start + half]
    size = count // 3 or count // 2
    while size:
        for start in range(0, count, size):
            yield [*items[:start], *items[start + size :]]
        size //= 2


def shortest(count: int, fails: Callable[[int], bool]) -> int:
    """A length that fails while the next shorter one passes, given that `count` fails.

    Short lengths are tried first, because they are cheaper to test.
    """
    good, bad = 0, count
    while bad - good > 1:
        length = min(max(2 * good, 1), (good + bad) // 2)
        good, bad = (good, length) if fails(length) else (length, bad)
    return bad
