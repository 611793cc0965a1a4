"""A Gaussian process: a Matérn 3/2 kernel on the shape features, plus a linear one on the trend features."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.linalg import lapack
from scipy.special import ndtr

from truetune.search.features import Points, WeightMap
from truetune.search.grid import Floats

_AMPLITUDE, _NOISE = 1.0, 0.02  # variances of the standardised score, before any trial
_LEAST_NOISE = 1e-3  # keeps the covariance invertible
_PRIOR_SPREAD = 1.5  # of a weight's logarithm
_STEPS = 8  # in one fit. The next fit goes on from there, so few are enough


class Process:
    """The kernel, with weights that say how much each feature matters."""

    def __init__(self, layout: WeightMap) -> None:
        self._layout = layout
        self._prior = np.log([*layout.priors, _AMPLITUDE, _NOISE])
        self._logs = self._prior.copy()

    @property
    def noise(self) -> float:
        return math.exp(self._logs[-1]) + _LEAST_NOISE

    def fit(self, points: Points, targets: Floats, worth: float = 1.0) -> None:
        """Take a few steps from the present weights towards the most probable ones (resilient propagation).

        `targets` may have a column for each workload. Together they count as `worth` independent ones.
        """
        residuals = targets.reshape(len(targets), -1) - points.guess[:, None]
        step, last = np.full(len(self._logs), 0.3), np.zeros(len(self._logs))
        for _ in range(_STEPS):
            pull = (self._prior - self._logs) / _PRIOR_SPREAD**2
            slope = np.sign(worth * self._gradient(self.scale(points, np.float64), residuals) + pull)
            step *= np.where(slope * last < 0, 0.5, np.where(slope * last > 0, 1.2, 1))
            self._logs, last = self._logs + slope * step, slope

    def scale(self, points: Points, precision: type[np.floating[Any]] = np.float32) -> Points:
        """Return the points with the weights applied, as the methods below take them."""
        roots: Any = np.exp(self._logs / 2).astype(precision)
        return Points(points.shape * roots[self._layout.shape], points.trend * roots[self._layout.trend], points.guess)

    def covariance(self, a: Points, b: Points) -> Floats:
        distance, decay = self._matern(a, b)
        distance += 1
        distance *= decay
        distance += a.trend @ b.trend.T
        distance += 1  # the overall level is unknown too
        return distance

    def variance(self, points: Points) -> Floats:
        return np.asarray(np.einsum("ij,ij->i", points.trend, points.trend) + math.exp(self._logs[-2]) + 1)

    def whitener(self, covariance: Floats) -> Floats:
        """Return the inverse of the Cholesky factor of a covariance with noise."""
        factor = np.linalg.cholesky(covariance + self.noise * np.eye(len(covariance)))
        return np.asarray(lapack.dtrtri(factor, lower=1)[0] if len(factor) else factor)

    def _matern(self, a: Points, b: Points) -> tuple[Floats, Floats]:
        """Return r and amplitude * exp(-r). The kernel is (1 + r) times the second."""
        squares = a.shape @ (-6 * b.shape.T)
        squares += 3 * np.einsum("ij,ij->i", a.shape, a.shape)[:, None]
        squares += 3 * np.einsum("ij,ij->i", b.shape, b.shape)
        distance = np.sqrt(np.abs(squares, out=squares), out=squares)
        return distance, np.exp(float(self._logs[-2]) - distance)

    def _gradient(self, points: Points, residuals: Floats) -> Floats:
        """Return the slope of the log likelihood along each weight's logarithm."""
        shape, trend, count = points.shape, points.trend, len(self._logs)
        distance, decay = self._matern(points, points)
        matern = (1 + distance) * decay
        whitener = self.whitener(matern + trend @ trend.T + 1)
        inverse = whitener.T @ whitener
        solved = inverse @ residuals
        slope = (solved @ solved.T / solved.shape[1] - inverse) / 2  # along each entry of the covariance
        bent = -3 * slope * decay
        gradient = np.zeros(count)
        gradient += np.bincount(self._layout.shape, (shape**2).T @ bent.sum(1) - (shape * (bent @ shape)).sum(0), count)
        gradient += np.bincount(self._layout.trend, (trend * (slope @ trend)).sum(0), count)
        gradient[-2:] = (slope * matern).sum(), np.trace(slope) * math.exp(self._logs[-1])
        return gradient


class Posterior:
    """The process's predictions, given some trials.

    `points` past the end of `targets` are configs that are still running. They lower the uncertainty around them and
    leave the mean as it is, so new proposals keep away from them.
    """

    def __init__(self, process: Process, points: Points, targets: Floats) -> None:
        self._process, self._points, known = process, process.scale(points), len(targets)
        exact = process.scale(points, np.float64)
        covariance = process.covariance(exact, exact)
        whitener = process.whitener(covariance)
        guess = _like(targets, points.guess)
        self._weights = whitener[:known].T @ (whitener[:known, :known] @ (targets - guess[:known]))
        self._whitener = whitener.T.astype(np.float32)
        self.means = covariance @ self._weights + guess  # at its own points
        self._best = float(self.means[:known].max()) if known else None

    def mean(self, points: Points) -> Floats:
        covariance = self._process.covariance(self._process.scale(points), self._points)
        return np.asarray(covariance @ self._weights.astype(np.float32) + points.guess)

    def predict(self, candidates: Points) -> "Prediction":
        points = self._process.scale(candidates)
        covariance = self._process.covariance(points, self._points)
        mean = covariance @ self._weights.astype(np.float32) + _like(self._weights, points.guess)
        return Prediction(self._process, points, mean, covariance @ self._whitener)

    def gains(self, candidates: Points, exploration: float) -> Iterator[Floats]:
        """Yield each candidate's expected improvement, once for each config of a batch.

        After each yield, the best candidate is treated as running, so the next best lies elsewhere. `exploration`
        multiplies the predicted standard deviation.
        """
        found = self.predict(candidates)
        lead = found.mean - (found.mean.max() if self._best is None else self._best)
        while not found.taken.all():
            gain = np.where(found.taken, -np.inf, improvement(lead, exploration * found.spread))
            yield gain
            found.take(int(gain.argmax()))


class Prediction:
    """What is expected of some candidates, while they are taken one by one."""

    def __init__(self, process: Process, points: Points, mean: Floats, explained: Floats) -> None:
        self._process, self._points, self._explained, self.mean = process, points, explained, mean
        self._variance = process.variance(points) - np.einsum("ij,ij->i", explained, explained)
        self._updates, self.taken = np.zeros((0, len(mean)), np.float32), np.zeros(len(mean), bool)

    @property
    def spread(self) -> Floats:
        return np.asarray(np.sqrt(np.maximum(self._variance, 1e-6)))

    def take(self, i: int) -> None:
        """Treat a candidate as running, which lowers the uncertainty around it."""
        process, points, explained, updates = self._process, self._points, self._explained, self._updates
        shared = process.covariance(points, points.take(slice(i, i + 1)))[:, 0] - explained @ explained[i]
        update = (shared - updates[:, i] @ updates) / math.sqrt(max(self._variance[i], 0) + process.noise)
        self._updates, self._variance, self.taken[i] = np.vstack([updates, update]), self._variance - update**2, True


def improvement(lead: Floats, spread: Floats) -> Floats:
    """Return the expected gain over the best, given the mean's lead over it and the standard deviation."""
    z = lead / spread
    return np.asarray(lead * ndtr(z) + spread * np.exp(-z * z / 2) / math.sqrt(2 * math.pi))


def _like(targets: Floats, guess: Floats) -> Floats:
    """Return the guesses in a shape that fits the targets, which may have a column for each workload."""
    return guess if targets.ndim == 1 else guess[:, None]
