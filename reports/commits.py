"""Which names stand for the same commit. An import or `--commit` may give an abbreviated hash."""

import re
from bisect import bisect_left
from collections.abc import Iterable

_HASH = re.compile(r"[0-9a-f]{7,}")


def longest_names(commits: Iterable[str | None]) -> dict[str, str]:
    """From each name to the longest that is of the same commit, which is usually itself.

    An abbreviation of two different hashes stands for neither. A number, such as that of a build,
    is no abbreviation of another number.
    """
    longest = {name: name for name in commits if name is not None}
    hashes = sorted(filter(_HASH.fullmatch, longest))
    for place, short in enumerate(hashes):
        # The hashes that begin with this one follow it, and "g" sorts after every digit.
        longer = hashes[place : bisect_left(hashes, f"{short}g")]
        if all(map(longer[-1].startswith, longer)) and not longer[-1].isdecimal():
            longest[short] = longer[-1]
    return longest


def same_commit(first: str | None, second: str | None) -> bool:
    """Whether the two are equal, or one is an abbreviation of the other."""
    if first is None or second is None:
        return first == second
    longest = longest_names([first, second])
    return longest[first] == longest[second]
