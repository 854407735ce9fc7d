"""The noise model, and the evidence for a step at each place in each series.

Between two steps, a series is a random walk plus independent noise: the local level model. Its
`scale` is the standard deviation of the difference between neighbouring values, and its `wander`
is the walk's share of that variance. Neither is known, so both are integrated out, under a prior
that is fitted to all series together (empirical Bayes). A series with a long history is thus held
to its own noise, and one with a short history to the noise of the others.
"""

import math
from dataclasses import dataclass

import numpy as np

from reports.detection.panel import FEWEST_TO_POOL, Floats, Integers, Mask

WANDER = np.array([0, 0.03, 0.12, 0.4, 0.9])
_ASSUMED_WEIGHTS = np.array([0.7, 0.08, 0.07, 0.07, 0.08])
_ASSUMED_DEGREES = 4.0

_WALK = WANDER[:, None]
_WHITE = (1 - _WALK) / 2
_DIFFUSE = 1e9
"""The variance of a level about which nothing is known."""


@dataclass(frozen=True)
class Prior:
    scale: Floats
    """For each series."""
    degrees: float = _ASSUMED_DEGREES
    """How many values of a series' own the prior scale is worth."""
    weights: tuple[float, ...] = tuple(_ASSUMED_WEIGHTS)
    """The probability of each element of `WANDER`."""

    def of(self, rows: Integers) -> "Prior":
        return Prior(self.scale[rows], self.degrees, self.weights)


@dataclass(frozen=True)
class Residuals:
    """The sufficient statistics of the one-step prediction errors, by wander and by series."""

    squares: Floats
    log_determinant: Floats
    count: Integers

    def log_joint(self, prior: Prior) -> Floats:
        """The log probability of each wander together with the values."""
        density = _log_density(self.squares, self.count, prior.scale, prior.degrees)
        return np.asarray(np.log(prior.weights)[:, None] + density - self.log_determinant / 2)

    def log_likelihood(self, prior: Prior) -> Floats:
        return np.asarray(np.logaddexp.reduce(self.log_joint(prior)))


@dataclass(frozen=True)
class Scan:
    """For a step just before each value, given the series' other steps. NaN where none can be."""

    evidence: Floats
    """The log Bayes factor for a step, whose size has a flat prior of density 1."""
    size: Floats
    error: Floats
    """The standard error of `size`."""


def residuals(values: Floats, steps: Mask) -> Residuals:
    return _residuals(values.T, steps.T, *_filter(values.T, steps.T))


def scan(values: Floats, steps: Mask, prior: Prior) -> Scan:
    """Compare the level that the earlier values predict with the one that the later ones show."""
    values, steps = values.T, steps.T
    earlier, earlier_variance = _filter(values, steps)
    later, later_variance = _filter(values[::-1], np.roll(steps, -1, axis=0)[::-1])
    size = later[::-1][1:] - earlier[:-1]
    variance = later_variance[::-1][1:] + earlier_variance[:-1] + _WALK
    possible = np.isfinite(values[1:]) & (variance[:, 0] < _DIFFUSE / 2)

    # Without a step, `size` has a Student's t distribution, whose scale comes from all the rest.
    fit = _residuals(values, steps, earlier, earlier_variance)
    new = (~steps[1:] & possible)[:, None]
    squared = size**2 / variance
    rest = prior.degrees * prior.scale**2 + np.maximum(fit.squares - new * squared, 0)
    degrees = prior.degrees + fit.count - new
    error_squared = variance * rest / degrees
    surprise = np.log(2 * math.pi * error_squared) + (degrees + 1) * np.log1p(squared / rest)
    surprise /= 2

    joint = fit.log_joint(prior)
    with_step = joint + new * surprise
    weights, log_with = _normalised(with_step)
    _, log_without = _normalised(with_step - surprise)

    def by_series(result: Floats) -> Floats:
        return np.vstack([np.full(values.shape[1], np.nan), np.where(possible, result, np.nan)]).T

    return Scan(
        by_series(log_with - log_without),
        by_series((weights * size).sum(axis=1)),
        by_series(np.sqrt((weights * error_squared).sum(axis=1))),
    )


def fit_prior(fit: Residuals, start: Prior, least_scale: Floats) -> Prior:
    """The prior under which the series are most likely; `start` if they are too few to tell."""
    informative = fit.count > 0
    if informative.sum() < FEWEST_TO_POOL:
        return start
    likelihoods, _ = _normalised(fit.log_joint(start)[:, informative])
    likelihoods /= np.array(start.weights)[:, None]
    weights = _ASSUMED_WEIGHTS
    for _ in range(100):  # Expectation-maximisation, with the assumed weights as one more series.
        totals = weights * (likelihoods @ (1 / (weights @ likelihoods))) + _ASSUMED_WEIGHTS
        weights = totals / totals.sum()

    posterior = weights[:, None] * likelihoods
    squares = (posterior * fit.squares[:, informative]).sum(axis=0) / posterior.sum(axis=0)
    count = fit.count[informative]
    typical = max(math.sqrt(np.median(squares / count)), least_scale.min())
    scales = typical * np.geomspace(0.6, 2, 25)
    candidates = [degrees for degrees in (2, 4, 8, 16, 40, 150) if degrees <= count.sum() / 2]
    totals = np.array(
        [_log_density(squares, count, scales[:, None], each).sum(axis=1) for each in candidates]
    )
    best_degrees, best_scale = np.unravel_index(totals.argmax(), totals.shape)
    scale = np.maximum(scales[best_scale], least_scale)
    return Prior(scale, candidates[best_degrees], tuple(weights))


def _filter(values: Floats, restarts: Mask) -> tuple[Floats, Floats]:
    """A Kalman filter at unit scale: the level and its variance, by time, wander and series."""
    present, known = np.isfinite(values), np.nan_to_num(values)
    shape = (len(values), len(WANDER), values.shape[1])
    levels, variances = np.empty(shape), np.empty(shape)
    level, variance = np.zeros(shape[1:]), np.full(shape[1:], _DIFFUSE)
    for time in range(len(values)):
        variance = np.where(restarts[time], _DIFFUSE, variance + _WALK)
        gain = present[time] * variance / (variance + _WHITE)
        levels[time] = level = level + gain * (known[time] - level)
        variances[time] = variance = variance * (1 - gain)
    return levels, variances


def _residuals(values: Floats, steps: Mask, levels: Floats, variances: Floats) -> Residuals:
    predicted = np.isfinite(values[1:]) & ~steps[1:] & (variances[:-1, 0] < _DIFFUSE / 2)
    errors = np.where(predicted[:, None], values[1:, None] - levels[:-1], 0)
    spread = np.where(predicted[:, None], variances[:-1] + _WALK + _WHITE, 1)
    squares = (errors**2 / spread).sum(axis=0)
    return Residuals(squares, np.log(spread).sum(axis=0), predicted.sum(axis=0))


def _log_density(squares: Floats, count: Integers, scale: Floats, degrees: float) -> Floats:
    """Of `count` normal values with that sum of squares, whose variance is inverse-gamma."""
    gammas = np.array([math.lgamma((degrees + each) / 2) for each in range(count.max() + 1)])
    assumed = degrees * scale**2
    return np.asarray(
        gammas[count]
        - gammas[0]
        - count / 2 * np.log(math.pi * assumed)
        - (degrees + count) / 2 * np.log1p(squares / assumed)
    )


def _normalised(logs: Floats) -> tuple[Floats, Floats]:
    """Probabilities over the wander axis, and the logarithm of what they were divided by."""
    largest = logs.max(axis=-2, keepdims=True)
    scaled = np.exp(logs - largest)
    total = scaled.sum(axis=-2, keepdims=True)
    return scaled / total, (largest + np.log(total))[..., 0, :]
