"""The effect of the host on timings, where jobs move between hosts of the same hardware.

The arguments are laid out as in a `Panel`. `hosts` numbers the hosts, and is -1 if unknown.
"""

import math

import numpy as np
import pandas as pd

from reports.detection.panel import FEWEST_TO_POOL, Floats, Integers, Mask, median

_RETURNS = 2
"""A host is in rotation once jobs have come back to it in so many runs.

A move for good is thus reported as a change of environment, and a new host for every run cannot
absorb a slowdown of that run.
"""

_SLOW = math.log(1.1)


def host_offsets(values: Floats, hosts: Integers, runs: Integers) -> Floats:
    """How much slower each value's host always is than the average host in rotation.

    The offsets are the least-squares fit to the median change of the jobs that moved between each
    pair of hosts. Only neighbouring runs are compared, so a step elsewhere does not affect them.
    """
    moved = _moves(hosts)
    old, new, run = hosts[:, :-1][moved], hosts[:, 1:][moved], runs[:, 1:][moved]
    change = np.diff(values, axis=1)[moved]
    moves = pd.DataFrame({"row": moved.nonzero()[0], "old": old, "new": new, "change": change})
    is_return = moves.duplicated(["row", "new"])
    returns = pd.Series(run)[is_return].groupby(new[is_return]).nunique()
    rotating = returns.index[returns >= _RETURNS]
    moves = pd.concat([moves, moves.assign(old=new, new=old, change=-change)], ignore_index=True)
    moves = moves[moves["old"].isin(rotating) & moves["new"].isin(rotating)]
    if moves.empty:
        return np.zeros(values.shape)

    pairs = moves.groupby(["old", "new"], as_index=False)["change"].agg(["median", "size"])
    cells = np.searchsorted(rotating, pairs["old"]), np.searchsorted(rotating, pairs["new"])
    counts, changes = np.zeros((2, len(rotating), len(rotating)))
    counts[cells], changes[cells] = pairs["size"], pairs["median"]
    laplacian = np.diag(counts.sum(axis=0)) - counts
    offsets = np.zeros(hosts.max() + 2)  # The last one is that of an unknown host.
    offsets[rotating] = np.linalg.lstsq(laplacian, (counts * changes).sum(axis=0), rcond=None)[0]
    return np.asarray(offsets[hosts])


def on_slow_host(values: Floats, hosts: Integers, runs: Integers) -> Mask:
    """The values from a host on which nearly all jobs were slow, when those on others were not.

    A job that keeps to one host says nothing about that host, since a commit may have slowed it.
    """
    used = (hosts >= 0) & (_moves(hosts).sum(axis=1) > _RETURNS)[:, None]
    excess = pd.Series((values - median(values)[:, None])[used])
    on_host = excess.groupby([runs[used], hosts[used]])
    lead = on_host.transform("quantile", 0.1) - excess.groupby(runs[used]).transform("median")
    slow = np.zeros(values.shape, bool)
    slow[used] = (lead > _SLOW) & (on_host.transform("size") >= FEWEST_TO_POOL)
    return slow


def _moves(hosts: Integers) -> Mask:
    """Whether each value after the first is known to come from another host than the one before."""
    old, new = hosts[:, :-1], hosts[:, 1:]
    return np.asarray((old != new) & (old >= 0) & (new >= 0))
