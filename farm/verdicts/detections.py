"""Detections as sets: rounding reorders boxes of nearly equal score, and that is not an error.

Rounding also decides which of two overlapping boxes is suppressed, and whether a score near the
threshold is kept. The reference's rounded samples show which detections can come and go. One that
comes must still be among the candidates that the model computes before it suppresses any.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from farm.verdicts import comparison
from farm.verdicts.comparison import Difference
from farm.verdicts.detection_rows import Layout, Pairs, Rows, Tensors
from farm.verdicts.slices import UNSEEN_SHARE
from farm.verdicts.suppression import area, overlap, repeated, vanished
from model_zoo import Array

# To measure the noise, rows are first paired if they are within this share of a column's scale.
_LOOSE_REACH = 0.05
# A column's noise is this quantile of its changes, which leaves out rows that were paired wrongly.
_NOISE_QUANTILE = 0.9
# The median gap of a column may be about its noise, and `_REACH` times more by chance in few rows.
# One detection may be off by twice the largest change in its column, but by between these many
# times the column's noise. Where many changes were seen, the lower bound is less.
_REACH, _LONGEST_REACH = 5, 10
_MANY_CHANGES, _SHORTEST_REACH = 500, 3
# Two boxes within this many times the noise come from the same anchor or proposal.
_SAME_BOX = 2
_LEAST_OVERLAP = 0.5

# An engine is fine if the upper quartile of its errors is under this share of the samples' noise.
# It takes enough detections to show that.
_FINE_SHARE, _ENOUGH_DETECTIONS = 0.3, 20
# One of its values may be off by this many times that quartile, and always by a little more than
# the value's noise.
_OUTLIER_FACTOR, _LEAST_OUTLIER = 10, 1.2
# A change that a fine engine makes is one that about every second sample makes. So if this many
# samples lack it, rounding is not its cause. With fewer, four other values must be as they were.
_EXHAUSTIVE_SAMPLES, _NEAR_IN_A_LONE_OUTLIER = 12, 4

# One more sample lacks about 1/n as many new detections as n samples did. An engine may lack this
# many times more.
_UNSEEN_FACTOR = 4

# Fewer samples may easily have missed a kind of change. Fewer candidates show no rule.
_ENOUGH_SAMPLES, _ENOUGH_CANDIDATES = 8, 50
# A detection that fewer samples have has no noise of its own.
_FEWEST_SAMPLES = 3


@dataclass(frozen=True)
class DetectionNoise:
    samples: int
    """How many were measured."""

    sampled: Array
    """The narrow columns of the reference's detections, in the order of the arrays below."""

    columns: Array
    """How far rounding moves each column of a detection that stays."""

    reach: Array
    """How far it may move each column of one detection."""

    values: Array
    """For each of the reference's detections, how far each of its values may move.

    It is NaN where the samples do not show that.
    """

    unstable: Array
    """For each of the reference's detections, whether some sample lacked it."""

    most_changed: int
    """The most detections that one sample lacked or added."""

    most_unseen: int
    """How many detections that no sample lacked an engine may lack."""

    most_jumps: int
    """The most masks that jumped in one sample. See `_jumps`."""

    detections: int
    """How many of the reference's rows are no padding."""

    may_vanish: bool
    """Whether a detection may go for no visible reason, as when its only proposal is lost."""

    may_repeat: bool
    """Whether some sample listed a detection twice."""

    candidates: Array | None = None
    """The narrow columns of every detection that the model could select, where those are known."""

    most_unknown: int = 0
    """How many detections may be no candidate. A second stage makes new ones from new proposals."""

    most_corrupt: int = 0
    """How many of those may have a candidate's box or no area. A new proposal has neither."""

    newcomers: Array | None = None
    """The narrow columns of the samples' detections that are no candidate."""


def candidate_outputs(expected: Tensors) -> Sequence[str]:
    """The outputs to list the candidates of. There are none for a batch of images."""
    layout = Layout.of(expected)
    due = layout.rows(expected, expected) if layout and layout.leading_axes == 1 else None
    return list(due.without_wide().outputs) if due else ()


def measure(
    expected: Tensors,
    samples: Sequence[Tensors],
    floor: float,
    candidates: Tensors | None = None,
    *,
    coarse: bool = False,
) -> DetectionNoise | None:
    """`floor` is the least noise, as a share of each column's scale.

    Samples that are `coarse` round far more than an engine does, so a few show all that it may do.
    """
    if (layout := Layout.of(expected)) is None:
        return None
    due = layout.rows(expected, expected)
    assert due is not None
    tables = [rows for sample in samples if (rows := layout.rows(sample, expected)) is not None]
    scales = due.scales()
    columns, reach = _column_noise(tables, due, scales, floor)
    known = _as_table(candidates, expected, due, floor) if candidates else None
    if known:
        # A detection that has come has its true partner among the candidates, and not a neighbour.
        narrow, width = [table.without_wide() for table in tables], known.narrow.shape[1]
        columns[:width], reach[:width] = _column_noise(narrow, known, scales[:width], floor)
        if due.has_long_rows:
            # Among so many values, such as the scores of all classes, a few move far more than most
            # of their column. Rows would go unpaired for that, and look as if they came and went.
            for table in narrow:
                gaps = table.pairs(known, _LOOSE_REACH * known.scales())[2]
                reach[:width] = np.maximum(reach[:width], 2 * gaps.max(axis=0, initial=0))
    pairings = [due.pairs(table, reach) for table in tables]
    unstable, most_changed = np.zeros(len(due), bool), 0
    for table, (found, _, _) in zip(tables, pairings, strict=True):
        unstable |= ~np.isin(np.arange(len(due)), found)
        most_changed = max(most_changed, max(len(due), len(table)) - len(found))
    unseen_share = max(UNSEEN_SHARE, _UNSEEN_FACTOR / max(len(tables), 1))
    unseen = math.ceil(unseen_share * unstable.sum())
    values = _value_noise(due, pairings, floor)
    jumps = max((_jumps(gaps, columns).any(axis=1).sum() for *_, gaps in pairings), default=0)
    paired = list(zip(tables, pairings, strict=True))
    noise = DetectionNoise(
        samples=len(tables),
        sampled=due.narrow,
        columns=columns,
        reach=reach,
        values=values,
        unstable=unstable,
        most_changed=most_changed,
        most_unseen=unseen,
        most_jumps=int(jumps),
        detections=int((~due.is_padding(due)).sum()),
        may_vanish=(len(tables) < _EXHAUSTIVE_SAMPLES and not coarse)
        or any(vanished(due, table, pairs, reach, layout) for table, pairs in paired),
        may_repeat=any(repeated(due, table, pairs, reach, None) for table, pairs in paired),
    )
    if not known or not most_changed:
        return noise
    with_known = replace(noise, candidates=known.narrow)
    strangers = [
        _unknown_rows(table, partners, with_known, layout) for table, (_, partners, _) in paired
    ]
    unknown, corrupt = (2 * max(map(len, rows)) for rows in zip(*strangers, strict=True))
    unknown += bool(unknown or (len(tables) < _ENOUGH_SAMPLES and not coarse))
    newcomers = np.vstack([t.narrow[rows] for t, (rows, _) in zip(tables, strangers, strict=True)])
    return replace(with_known, most_unknown=unknown, most_corrupt=corrupt, newcomers=newcomers)


def _jumps(gaps: Array, columns: Array) -> Array:
    """Which gaps are far beyond their column's noise. In paired rows, only masks can be."""
    return np.asarray(gaps > _LONGEST_REACH * columns)


def _value_noise(due: Rows, pairings: Sequence[Pairs], floor: float) -> Array:
    """The most that each value moved, and at least what most values of its column did.

    A value that never moved, such as a label, padding or a clipped corner, says nothing about an
    engine's error.
    """
    width = due.narrow.shape[1]
    largest, samples = np.zeros((len(due), len(due.column_names))), np.zeros((len(due), 1))
    for found, _, gaps in pairings:
        largest[found] = np.maximum(largest[found], gaps)
        samples[found] += 1
    typical = [np.median(column[column > 0]) if column.any() else 0 for column in largest.T]
    magnitudes = np.hstack([np.abs(due.narrow), np.ones_like(largest[:, width:])])
    noise = np.maximum(largest, np.maximum(typical, floor * magnitudes))
    # A mask jumps by an amount that depends on which edges of its box cross a whole pixel.
    noise[:, width:] *= np.where(samples >= _EXHAUSTIVE_SAMPLES, 2, np.nan)
    return np.where((largest > 0) & (samples >= _FEWEST_SAMPLES), noise, np.nan)


def _as_table(candidates: Tensors, expected: Tensors, due: Rows, floor: float) -> Rows | None:
    """None unless the candidates line up, and include each of the reference's own detections."""
    layout, due = Layout.of({name: expected[name] for name in candidates}), due.without_wide()
    if layout is None or (known := layout.rows(candidates, expected)) is None:
        return None
    return known if len(due.pairs(known, floor * due.scales())[0]) == len(due) else None


def _column_noise(
    tables: Sequence[Rows], partners: Rows, scales: Array, floor: float
) -> tuple[Array, Array]:
    """And the reach of each column. Padding never moves, so it is left out."""

    def moves(table: Rows, reach: Array) -> Array:
        found, _, gaps = table.pairs(partners, reach)
        return np.asarray(gaps[~table.is_padding(table)[found]])

    def changes(reach: Array) -> Array:
        return np.vstack([np.zeros_like(scales), *(moves(table, reach) for table in tables)])

    columns = np.quantile(changes(_LOOSE_REACH * scales), _NOISE_QUANTILE, axis=0)
    columns = np.maximum(columns, floor * scales)
    gaps = changes(_LONGEST_REACH * columns)
    least = _SHORTEST_REACH if len(gaps) > _MANY_CHANGES else _REACH
    # A mask may jump far beyond its usual change, and its box still shows whose partner it is.
    most = _LONGEST_REACH * columns
    most[partners.narrow.shape[1] :] = np.inf
    return columns, np.clip(2 * gaps.max(axis=0), least * columns, most)


def _unknown_rows(
    table: Rows, paired: Sequence[int] | Array, noise: DetectionNoise, layout: Layout
) -> tuple[Array, Array]:
    """The rows that are no candidate, and those of them that a new proposal cannot explain."""
    assert noise.candidates is not None
    width, box = table.narrow.shape[1], table.columns_of(layout.anchor)
    has_corners = _has_corners(noise, box)
    unknown, corrupt = [], []
    for row in np.setdiff1d(np.arange(len(table)), paired):
        gaps = np.abs(noise.candidates - table.narrow[row])
        if (gaps <= noise.reach[:width]).all(axis=1).any():
            continue
        unknown.append(row)
        same_box = (gaps <= _SAME_BOX * noise.columns[:width])[:, box].all(axis=1).any()
        if same_box or (has_corners and not area(table.narrow[row, box])):
            corrupt.append(row)
    return np.array(unknown, int), np.array(corrupt, int)


def _has_corners(noise: DetectionNoise, box: Array) -> bool:
    """Whether the candidates show that these columns are a low corner and a high one."""
    if noise.candidates is None or len(noise.candidates) < _ENOUGH_CANDIDATES or box.sum() != 4:
        return False
    return bool(area(noise.candidates[:, box]).all())


def compare(
    actual: Tensors,
    expected: Tensors,
    noise: DetectionNoise,
    tolerance: float,
    *,
    adapt: bool = False,
) -> dict[str, Difference]:
    """Pairs each detection with the nearest of its image and label, for the outputs with rows.

    With `adapt`, an engine that is far more exact than the samples is held to its own error.
    """
    if (layout := Layout.of(expected)) is None:
        return {}
    due, ours = layout.rows(expected, expected), layout.rows(actual, expected)
    if due is None or ours is None or len(noise.columns) != len(due.column_names):
        return {}
    least = tolerance * due.scales()
    limits = np.maximum(noise.columns, least)
    noise = replace(noise, reach=np.maximum(noise.reach, _REACH * least))
    found, partners, gaps = pairs = due.pairs(ours, noise.reach)
    differences = {
        name: replace(
            comparison.compare(ours.outputs[name][partners], rows[found], 0), problem=None
        )
        for name, rows in due.outputs.items()
    }
    where = (
        _too_many_changes(due, ours, found, noise)
        or _invented(ours, partners, noise, layout)
        or (_badly_suppressed(due, ours, pairs, noise, layout) if adapt else None)
        or (_outlier(due, ours, pairs, noise, layout) if adapt else None)
    )
    if where:
        problem = (
            f"has other detections than the reference: {len(found)} of its {len(ours)} "
            f"match one of the reference's {len(due)}"
        )
        return {name: replace(d, problem=problem, where=where) for name, d in differences.items()}
    if wrong := _wrong_mask(pairs, limits, noise):
        pair, mask = wrong
        name, where = ours.column_names[mask], _describe(ours, partners[pair])
        problem = f"differs from the reference by {gaps[pair, mask]:.2%} of a mask's mass"
        differences[name] = replace(differences[name], problem=problem, where=where)
    elif len(moves := gaps[~due.is_padding(due)[found]]):
        typical = np.median(moves, axis=0)
        for column in np.flatnonzero(typical > limits * (1 + _REACH / math.sqrt(len(moves)))):
            name = due.column_names[column]
            place = column - due.column_names.index(name)
            differences[name] = replace(
                differences[name],
                problem=f"differs from the reference by {typical[column]:.3g} in most detections",
                where=f"column {place}" if column < due.narrow.shape[1] else None,
            )
    return differences | _counts(actual, expected, due, ours, layout)


def _counts(
    actual: Tensors, expected: Tensors, due: Rows, ours: Rows, layout: Layout
) -> dict[str, Difference]:
    """An output that says how many rows of each image are no padding must do so for the engine."""
    if len(ours) == len(due) and not due.is_padding(due).any():
        return {}
    due_count, our_count = (np.bincount(t.image, ~t.is_padding(due)) for t in (due, ours))
    differences = {}
    for name in expected.keys() - set(layout.names):
        tensor = expected[name]
        if np.array_equal(tensor.ravel(), due_count) and our_count.size == tensor.size:
            own = our_count.astype(tensor.dtype).reshape(tensor.shape)
            differences[name] = comparison.compare(actual[name], own, 0)
            if differences[name].problem and actual[name].shape == own.shape:
                given = actual[name].ravel().tolist()
                problem = f"counts {given} detections, but {own.ravel().tolist()} are listed"
                differences[name] = replace(differences[name], problem=problem, where=None)
    return differences


def _too_many_changes(due: Rows, ours: Rows, found: Array, noise: DetectionNoise) -> str | None:
    """An example, if more detections have come or gone than rounding explains."""
    # Stored test data may list a few detections more or fewer than the reference that was sampled.
    unstable = np.resize(noise.unstable, len(due))
    missing = np.setdiff1d(np.arange(len(due)), found)
    unexplained = missing[~unstable[missing]]
    changed = max(len(due), len(ours)) - len(found)
    if changed <= 2 * noise.most_changed and len(unexplained) <= noise.most_unseen:
        return None
    if not (lacking := [*unexplained, *missing]):
        return f"{changed} detections that the reference lacks"
    return f"the reference's {_describe(due, lacking[0])}, which has no match"


def _invented(ours: Rows, paired: Array, noise: DetectionNoise, layout: Layout) -> str | None:
    """An example, if more of the detections are no candidate than rounding explains."""
    if noise.candidates is None:
        return None
    unknown, corrupt = _unknown_rows(ours, paired, noise, layout)
    if len(unknown) <= noise.most_unknown and len(corrupt) <= noise.most_corrupt:
        return None
    example = _describe(ours, [*corrupt, *unknown][0])
    return f"{example}, which is none of the candidates that the model computes"


def _badly_suppressed(
    due: Rows, ours: Rows, pairs: Pairs, noise: DetectionNoise, layout: Layout
) -> str | None:
    """An example, if a detection has gone or come in a way that suppression does not explain."""
    if not noise.may_repeat and (rows := repeated(due, ours, pairs, noise.reach, noise.candidates)):
        return f"{_describe(ours, rows[0])}, which is listed twice"
    if not noise.may_vanish and (rows := vanished(due, ours, pairs, noise.reach, layout)):
        return f"the reference's {_describe(due, rows[0])}, which nothing suppresses or replaces"
    return None


def _wrong_mask(pairs: Pairs, limits: Array, noise: DetectionNoise) -> tuple[int, int] | None:
    """A pair and a column, if a mask is out of reach, or far more masks jump than in any sample."""
    *_, gaps = pairs
    wrong, jumps = gaps > noise.reach, _jumps(gaps, limits)
    if jumps.any(axis=1).sum() > 2 * noise.most_jumps + 1:
        wrong |= jumps
    return next(((int(pair), int(column)) for pair, column in np.argwhere(wrong)), None)


def _outlier(
    due: Rows, ours: Rows, pairs: Pairs, noise: DetectionNoise, layout: Layout
) -> str | None:
    """An example, if values are too far off for their own noise and for the engine's own error.

    Rounding can change a detection by much, as when another proposal wins. But it does so in few
    detections, it changes the box and the score together, and the samples show such a change more
    often than an engine that is much finer than they are.
    """
    found, partners, _ = pairs
    if not (ratios := _shares_of_noise(due, pairs, noise)).size:
        return None
    median, own_error = np.nanquantile(ratios, [0.5, 0.75], axis=0).max(axis=1)
    is_exhaustive = noise.samples >= _EXHAUSTIVE_SAMPLES
    if own_error <= _FINE_SHARE:
        limit = max(_LEAST_OUTLIER, _OUTLIER_FACTOR * own_error)
        near = (ratios < limit / 2).sum(axis=1)
        fewest_near = 1 if is_exhaustive else _NEAR_IN_A_LONE_OUTLIER
        wrong = (ratios > limit).any(axis=1) & (near >= fewest_near)
        if not wrong.any():
            return _displaced(due, ours, pairs, noise, layout)
        pair = wrong.argmax()
    elif is_exhaustive and median > _LEAST_OUTLIER:
        pair = np.nan_to_num(ratios).max(axis=1).argmax()
    else:
        return None
    example, partner = _describe(ours, partners[pair]), _describe(due, found[pair])
    return f"{example}, which is too far from the reference's {partner}"


def _shares_of_noise(due: Rows, pairs: Pairs, noise: DetectionNoise) -> Array:
    """Each pair's gaps over their noise, or NaN, in the columns where enough of it is known."""
    found, _, gaps = pairs
    # Stored test data may list other detections than the sampled reference, or in another order.
    if noise.sampled.shape != due.narrow.shape:
        return np.empty((len(found), 0))
    differs = np.abs(due.narrow - noise.sampled) > noise.values[:, : due.narrow.shape[1]] / 2
    ratios = gaps / np.where(differs.any(axis=1, keepdims=True), np.nan, noise.values)[found]
    return np.asarray(ratios[:, np.isfinite(ratios).sum(axis=0) >= _ENOUGH_DETECTIONS])


def _displaced(
    due: Rows, ours: Rows, pairs: Pairs, noise: DetectionNoise, layout: Layout
) -> str | None:
    """An example, if a lost detection's score and label turn up in a place that no sample has.

    A new proposal elsewhere has another score. One that overlaps the lost box may have the same, so
    only many samples rule that out.
    """
    found, partners, gaps = pairs
    box = due.columns_of(layout.anchor)
    if noise.newcomers is None or not _has_corners(noise, box) or box.all():
        return None
    own_error = np.quantile(gaps[:, : len(box)], _NOISE_QUANTILE, axis=0)
    lost = np.delete(due.narrow, found, axis=0)
    for row in _unknown_rows(ours, partners, noise, layout)[0]:
        values = ours.narrow[row]
        if (np.abs(noise.newcomers - values) <= noise.reach[: len(box)]).all(axis=1).any():
            continue
        twins = lost[(np.abs(lost - values) <= 2 * own_error)[:, ~box].all(axis=1)]
        elsewhere = overlap(twins[:, box], values[box]) < _LEAST_OVERLAP
        if (elsewhere | (noise.samples >= _EXHAUSTIVE_SAMPLES)).any():
            return f"{_describe(ours, row)}, which the reference has in another place"
    return None


def _describe(table: Rows, row: int) -> str:
    return f"detection {row} ({', '.join(f'{value:.5g}' for value in table.narrow[row])})"
