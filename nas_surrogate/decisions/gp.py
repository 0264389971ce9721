"""A Gaussian process over candidates and time. It knows nothing of trials or searches.

A candidate's score at a given age, which is the log of the full run's length over the length so
far, is the sum of the prior's mean and of four random parts:

- the error in the weight of each of the prior's terms, and a linear trend in each input;
- a smooth function of the inputs, with a Matern 5/2 kernel and a length scale for each;
- the trial's own deviation, which only its own curve can reveal;
- an offset that all trials share at that age.

Each part is correlated over age, so an early score says something of the last, but not all.
To these come the scores of any sources, such as earlier searches, each with a weight to be learned.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack
from scipy.special import log_ndtr, softmax

from nas_surrogate._internal.columns import Floats

Indices = NDArray[np.intp]

_LAST = [-1]
_LEVEL_VARIANCE = 1.0
_MAX_LOG_SHIFT = 3.0
_N_ITERATIONS = 12
# The standard deviation of a source's weight about 1 if it is the right source, and about 0 if not.
_DOUBT_IF_RIGHT, _DOUBT_IF_WRONG = 0.5, 0.1


class Points(NamedTuple):
    """Candidates as the process sees them, a row each.

    Attributes:
        inputs: Numbers from about 0 to 1, and the indices of categories.
        terms: The prior's terms, each times the standard deviation of its weight.
        mean: The prior's score at the end of a run, and at its very start.
        advice: The same two columns for each source.
        cost: The log of a run's cost by the prior: the part that is sure, and the part in doubt.
    """

    inputs: Floats
    terms: Floats
    mean: Floats
    advice: Floats
    cost: Floats

    def take(self, rows: Any) -> Points:
        """Some of the rows."""
        return Points(*(part[rows] for part in self))


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """The hyperparameters. Variances are in squared scores, and memories in units of age.

    Attributes:
        scales: For each input, its length scale.
        is_category: For each input, whether its values are merely equal or not.
        smoothness: The exponent of the correlation over age, from 1 (rough) to 2 (smooth).
        doubt: The standard deviation of the logs of the scales and variances that a study adapts.
            That of the memories is a third of it, since only the few long runs tell of them.
        shares: For each source, the chance that it is the right one. They sum to at most 1.
    """

    scales: Floats
    is_category: NDArray[np.bool_]
    shared_variance: float
    own_variance: float
    shared_memory: float
    own_memory: float
    linear_variance: float
    offset_variance: float
    noise_variance: float
    smoothness: float
    doubt: float
    shares: tuple[float, ...] = ()

    def matern(self, a: Floats, b: Floats) -> Floats:
        """The correlation of the smooth part between two sets of inputs."""
        is_number = ~self.is_category
        x, y = (inputs[:, is_number] / self.scales[is_number] for inputs in (a, b))
        squares = (x * x).sum(axis=1)[:, None] + (y * y).sum(axis=1) - 2 * x @ y.T
        for column in np.flatnonzero(self.is_category):
            squares += (a[:, column, None] != b[:, column]) * (0.5 / self.scales[column] ** 2)
        root = np.sqrt(5 * np.maximum(squares, 0))
        return np.asarray((1 + root + root * root / 3) * np.exp(-root))

    def linear(self, a: Floats, b: Floats) -> Floats:
        """The covariance of a sum of trends, in which each input has an equal share."""
        is_number = ~self.is_category
        products = 8 * (a[:, is_number] - 0.5) @ (b[:, is_number] - 0.5).T
        for column in np.flatnonzero(self.is_category):
            products += a[:, column, None] == b[:, column]
        return np.asarray(products / max(len(is_number), 1))

    def between(self, a: Points, b: Points) -> Floats:
        """The covariance of different trials' scores at one age, without the offset."""
        return self._trends(a, b) + self.shared_variance * self.matern(a.inputs, b.inputs)

    def with_itself(self, points: Points) -> Floats:
        """The diagonal of :meth:`between`."""
        numbers = points.inputs[:, ~self.is_category] - 0.5
        linear = 8 * np.square(numbers).sum(axis=1) + self.is_category.sum()
        trends = self.linear_variance * linear / max(len(self.scales), 1)
        return np.asarray(trends + np.square(points.terms).sum(axis=1) + self.shared_variance)

    def over_age(self, gaps: Floats) -> tuple[Floats, Floats, Floats]:
        """Across gaps in age: the shared parts' correlation, and the own and offset covariances."""
        return (
            np.exp(-((gaps / self.shared_memory) ** self.smoothness)),
            self.own_variance * np.exp(-((gaps / self.own_memory) ** self.smoothness)),
            _LEVEL_VARIANCE + self.offset_variance * np.exp(-gaps / 2),
        )

    def _trends(self, a: Points, b: Points) -> Floats:
        return a.terms @ b.terms.T + self.linear_variance * self.linear(a.inputs, b.inputs)


class Observations(NamedTuple):
    """Scores, each with the row of its trial among the points and the index of its age."""

    trials: Indices
    rungs: Indices
    scores: Floats


class Belief(NamedTuple):
    """Some runs' scores at some rungs, the last of which is the end: a row and a matrix each."""

    mean: Floats
    covariance: Floats

    @property
    def final(self) -> tuple[Floats, Floats]:
        """The mean and the standard deviation at the end."""
        return self.mean[:, -1], np.sqrt(np.maximum(self.covariance[:, -1, -1], 1e-9))

    def given(self, columns: Indices, scores: Floats) -> Belief:
        """The belief in one run, once it has made these scores."""
        if not len(columns):
            return self
        [mean], [covariance] = self
        gain = np.linalg.solve(covariance[columns][:, columns], covariance[columns]).T
        mean = mean + gain @ (scores - mean[columns])
        return Belief(mean[None], (covariance - gain @ covariance[columns])[None])


class GaussianProcess:
    """The posterior of scores.

    Args:
        kernel: The hyperparameters.
        points: The trials.
        ages: The age of each rung. The last is 0.
        seen: What the trials have scored.

    Attributes:
        source_weights: The expected weight of each source.
    """

    def __init__(self, kernel: Kernel, points: Points, ages: Floats, seen: Observations) -> None:
        self.kernel, self.points, self._ages, self._seen = kernel, points, ages, seen
        trials, rungs = seen.trials, seen.rungs
        self._between = kernel.between(points, points)[:, trials]
        self._over_age = np.array(kernel.over_age(np.abs(ages[:, None] - ages)))
        self._to_seen = self._over_age[:, :, rungs]
        shared, own, offset = self._to_seen[:, rungs]
        covariance = self._between[trials] * shared + own * (trials[:, None] == trials) + offset
        covariance.flat[:: len(trials) + 1] += kernel.noise_variance
        self._whitener = _whitener(covariance)
        scores = np.hstack([points.mean, points.advice])[trials]
        final, start = scores[:, ::2], scores[:, 1::2]
        expected = final + (start - final) * earliness(ages)[rungs, None]
        self._residuals = seen.scores - expected[:, 0]
        self._advice = self._whitener @ expected[:, 1:]
        self.source_weights = np.empty(0)
        if kernel.shares:
            self.source_weights, self._source_covariance = _weigh(
                self._advice, self._whitener @ self._residuals, np.array(kernel.shares)
            )
            self._residuals -= expected[:, 1:] @ self.source_weights
        self._weights = self._whitener.T @ (self._whitener @ self._residuals)

    def belief(self, points: Points, rungs: Any = _LAST) -> Belief:
        """The scores of new trials."""
        between = self.kernel.between(points, self.points)[:, self._seen.trials]
        return self._belief(points, between, rungs, None)

    def own_belief(self, rows: Indices, rungs: Any = _LAST) -> Belief:
        """The same for some of its own trials."""
        is_own = rows[:, None] == self._seen.trials
        return self._belief(self.points.take(rows), self._between[rows], rungs, is_own)

    def predict(self, points: Points) -> tuple[Floats, Floats]:
        """The mean and the standard deviation of the final scores of new trials."""
        return self.belief(points).final

    def predict_own(self, rows: Indices) -> tuple[Floats, Floats]:
        """The same for some of its own trials."""
        return self.own_belief(rows).final

    def expect(self, points: Points) -> Floats:
        """The mean scores of new trials at the last rung and at the first, as two columns."""
        between = self.kernel.between(points, self.points)[:, self._seen.trials]
        shared, _, offset = self._to_seen[:, [-1, 0]]
        prior = _at_ages(points.mean, self._ages[[-1, 0]])[:, :, 0]
        return np.asarray(prior + between @ (shared * self._weights).T + offset @ self._weights)

    def term_errors(self) -> Floats:
        """How far each term's weight is from the prior's, in its standard deviations."""
        return self.points.terms[self._seen.trials].T @ (self._to_seen[0, -1] * self._weights)

    def believing(self, rows: Indices) -> Self:
        """The process if these trials ended as expected, to send the next proposal elsewhere."""
        final = (rows, np.full(len(rows), len(self._ages) - 1), self.predict_own(rows)[0])
        seen = Observations._make(map(np.concatenate, zip(self._seen, final, strict=True)))
        return type(self)(self.kernel, self.points, self._ages, seen)

    def adapted_kernel(self) -> Kernel:
        """The most probable length scales, variances and memories, around this kernel's."""
        from scipy.optimize import minimize

        kernel, (trials, rungs, _) = self.kernel, self._seen
        points = self.points.take(trials)
        differences = points.inputs.T[:, :, None] - points.inputs.T[:, None]
        is_category = kernel.is_category[:, None, None]
        squares = np.where(is_category, 0.5 * (differences != 0), np.square(differences))
        squares = squares.reshape(len(squares), len(trials) ** 2)
        gaps = np.abs(self._ages[rungs, None] - self._ages[rungs])
        trends, is_same = kernel._trends(points, points), trials[:, None] == trials
        fixed = kernel.over_age(gaps)[2] + kernel.noise_variance * np.eye(len(trials))
        lags = gaps**kernel.smoothness
        names = ("shared_variance", "own_variance", "shared_memory", "own_memory")
        centre = np.log([*kernel.scales, *(getattr(kernel, name) for name in names)])
        doubt = kernel.doubt * np.append(np.ones(len(centre) - 2), [1 / 3, 1 / 3])

        def loss(shift: Floats) -> tuple[float, Floats]:
            values = np.exp(centre + doubt * shift)
            precisions, (shared_variance, own_variance) = values[:-4] ** -2.0, values[-4:-2]
            shared_rate, own_rate = values[-2:] ** -kernel.smoothness
            root = np.sqrt(5 * precisions @ squares).reshape(gaps.shape)
            over_age = np.exp(-shared_rate * lags)
            decay = shared_variance * over_age * np.exp(-root)
            smooth = decay * (1 + root + root * root / 3)
            shared = smooth + trends * over_age
            own = own_variance * np.exp(-own_rate * lags) * is_same
            whitener = _whitener(shared + own + fixed)
            precision = whitener.T @ whitener
            weights = precision @ self._residuals
            slope = (precision - np.outer(weights, weights)) / 2
            lagged = kernel.smoothness * slope * lags
            gradient = [
                *(5 / 3 * precisions * (squares @ (slope * decay * (1 + root)).ravel())),
                *(np.vdot(slope, smooth), np.vdot(slope, own)),
                *(shared_rate * np.vdot(lagged, shared), own_rate * np.vdot(lagged, own)),
            ]
            misfit = self._residuals @ weights + shift @ shift
            value = misfit / 2 - np.log(whitener.diagonal()).sum()
            return value, doubt * np.array(gradient) + shift

        shift = minimize(
            loss,
            np.zeros(len(centre)),
            jac=True,
            method="L-BFGS-B",
            bounds=[(-_MAX_LOG_SHIFT, _MAX_LOG_SHIFT)] * len(centre),
            options={"maxiter": _N_ITERATIONS, "ftol": 1e-3},
        ).x
        values = np.exp(centre + doubt * shift)
        adapted: dict[str, Any] = dict(zip(names, values[-4:].tolist(), strict=True))
        return dataclasses.replace(kernel, scales=values[:-4], **adapted)

    def _belief(self, points: Points, between: Floats, rungs: Any, is_own: Any) -> Belief:
        shared, own, offset = self._to_seen[:, rungs]
        with_seen = between[:, None] * shared + offset
        if is_own is not None:
            with_seen += is_own[:, None] * own
        flat = with_seen.reshape(len(between) * len(shared), len(self._weights))
        whitened = (flat @ self._whitener.T).reshape(with_seen.shape)
        expected = _at_ages(np.hstack([points.mean, points.advice]), self._ages[rungs])
        mean = expected[:, :, 0] + with_seen @ self._weights
        shared, own, offset = self._over_age[:, rungs][:, :, rungs]
        constant = own + offset + self.kernel.noise_variance * np.eye(len(own))
        covariance = self.kernel.with_itself(points)[:, None, None] * shared + constant
        covariance -= whitened @ whitened.transpose(0, 2, 1)
        if self.kernel.shares:
            mean += expected[:, :, 1:] @ self.source_weights
            unexplained = expected[:, :, 1:] - whitened @ self._advice
            covariance += unexplained @ self._source_covariance @ unexplained.transpose(0, 2, 1)
        return Belief(mean, covariance)


def _at_ages(scores: Floats, ages: Floats) -> Floats:
    """From pairs of columns, for the end and the start, to an array by row, age and pair."""
    final, start = scores[:, None, ::2], scores[:, None, 1::2]
    return np.asarray(final + (start - final) * earliness(ages)[:, None])


def _weigh(advice: Floats, residuals: Floats, shares: Floats) -> tuple[Floats, Floats]:
    """The mean and the covariance of the sources' weights, from whitened scores.

    Each source's share is first updated by how well it alone explains the scores. That makes a
    spike-and-slab prior, under which unrelated sources lose their weight as the trials come in.
    """
    gram, fit, slab = advice.T @ advice, advice.T @ residuals, _DOUBT_IF_RIGHT**2
    precision = gram.diagonal() + 1 / slab
    evidence = ((fit + 1 / slab) ** 2 / precision - 1 / slab - np.log(precision * slab)) / 2
    # A source that runs against the scores is wrong, not right with a negative weight.
    evidence += log_ndtr((fit + 1 / slab) / np.sqrt(precision))
    with np.errstate(divide="ignore"):
        odds = np.log([*shares, max(1 - shares.sum(), 0)]) + np.append(evidence, 0)
    chances = softmax(odds)[:-1]
    variances = chances * (slab + 1 - chances) + _DOUBT_IF_WRONG**2
    covariance = np.linalg.inv(gram + np.diag(1 / variances))
    return covariance @ (fit + chances / variances), covariance


def earliness(ages: Floats) -> Floats:
    """From 0 at the end of a run towards 1 at its very start."""
    return 1 - np.exp(-ages / 2)


def expected_improvement(mean: Floats, deviation: Floats, best: Any) -> Floats:
    """How far above ``best`` a score is expected to end, counting less as no change.

    Its error is logistic, since real curves surprise more often than normal tails allow.
    """
    scale = deviation / 2
    return np.asarray(scale * np.logaddexp(0, (mean - best) / scale) + 1e-300)


def chance_above(mean: Floats, deviation: Floats, goal: Any) -> Floats:
    """The chance to tell people. Real curves surprise more often than normal tails allow.

    It is Student's t with two degrees of freedom, scaled to how often stopped trials would win.
    """
    t = 1.6 * (mean - goal) / deviation
    return np.asarray(0.5 + t / (2 * np.sqrt(2 + t * t)))


def _whitener(covariance: Floats) -> Floats:
    """The inverse of the Cholesky factor. SciPy's wrappers would take longer than the work."""
    if not len(covariance):
        return covariance
    factor, problem = lapack.dpotrf(covariance, lower=True)
    if problem:
        raise np.linalg.LinAlgError("The covariance is not positive definite.")
    return np.asarray(lapack.dtrtri(factor, lower=True, overwrite_c=True)[0])
