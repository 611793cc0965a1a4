"""The performance model for many workloads: one Gaussian process with an output for each, and a model of failure."""

import numpy as np
from scipy.special import expit

from truetune.search.features import Encoder
from truetune.search.gaussian import Posterior, Process, improvement
from truetune.search.grid import Floats, Grid, Mask, Rows
from truetune.search.surrogate import EXPLORATION, REFIT, TRAINED_ON, best_and_a_sample, one_thread, targets_of

_MOST_OUTPUTS = 64  # workloads that are learned from, which bounds the cost of a proposal
_WORTH = 3.0  # workloads resemble each other, so together they count as only so many
# A fast config often stands between slow ones, such as a tile that spills with fewer warps, and the model then rules it
# out. So every third proposal is one step from one of a workload's best configs, with extra weight on uncertainty.
_NEARBY_EVERY, _NEARBY_AFTER, _NEARBY_EXPLORATION, _LEADERS = 3, 16, 6.0, 3
_LEAST_STAKE = 0.03  # the weight of a workload on which little seems left to gain
_SLOPE_VARIANCE, _NEWTON_STEPS = 5.0, 8  # of the model of failure


class ShapesSurrogate:
    def __init__(self, grid: Grid, rng: np.random.Generator) -> None:
        self._rng, self._encode = rng, Encoder(grid, 0)
        self._process = Process(self._encode.layout)
        self._fitted_at = 0

    def choose(self, rows: Rows, shares: Floats, running: Rows, candidates: Rows, count: int) -> list[int]:
        """Return the places of up to `count` candidates. `shares` has a row for each trial, and is 0 for a failure."""
        with one_thread():
            passed = shares.max(axis=1) > 0
            odds = _chance_to_pass(self._encode.logarithms(rows), passed, self._encode.logarithms(candidates))
            # The fastest configs often lie just inside a limit, so those that failed must not count as slow.
            known, shares = self._training(rows[passed], shares[passed])
            targets = np.column_stack([targets_of(column) for column in shares.T])
            points = self._encode(np.vstack([known, running]))
            if len(rows) > self._fitted_at * REFIT:
                self._process.fit(points.take(slice(len(known))), targets, _WORTH)
                self._fitted_at = len(rows)
            posterior = Posterior(self._process, points, targets)
            found = posterior.predict(self._encode(candidates))
            best = np.vstack([targets, posterior.means[len(known) :]]).max(axis=0)
            # Where the best quarter of the trials are nearly alike, little is left to win.
            stakes = _LEAST_STAKE + shares.max(axis=0) - np.quantile(shares, 0.75, axis=0)
            chosen, near = [], _next_to_leaders(candidates, known, shares)
            first = len(rows) + len(running)
            for number in range(first, first + min(count, len(candidates))):
                stays_near = number > _NEARBY_AFTER and number % _NEARBY_EVERY == 0 and near[~found.taken].any()
                exploration, among = (_NEARBY_EXPLORATION, near) if stays_near else (EXPLORATION, True)
                gains = (improvement(found.mean - best, exploration * found.spread[:, None]) * among) @ stakes
                place = int(np.where(found.taken, -np.inf, gains * odds).argmax())
                chosen.append(place)
                found.take(place)
                best = np.maximum(best, found.mean[place])
            return chosen

    def _training(self, rows: Rows, shares: Floats) -> tuple[Rows, Floats]:
        """Return the trials that come near the best somewhere and a sample of the rest, on a sample of workloads."""
        if shares.shape[1] > _MOST_OUTPUTS:
            shares = shares[:, self._rng.choice(shares.shape[1], _MOST_OUTPUTS, replace=False)]
        kept = best_and_a_sample(shares.max(axis=1), TRAINED_ON // 2, self._rng)
        return rows[kept], shares[kept]


def _next_to_leaders(candidates: Rows, known: Rows, shares: Floats) -> Mask:
    """Return, for each candidate and workload, whether one step in one parameter leads to one of its best configs."""
    leaders = np.argsort(-shares, axis=0)[:_LEADERS]
    steps = {each: np.abs(candidates - known[each]).sum(axis=1) == 1 for each in np.unique(leaders)}
    return np.column_stack([np.any([steps[each] for each in column], axis=0) for column in leaders.T])


def _chance_to_pass(tried: Floats, passed: Mask, candidates: Floats) -> Floats:
    """Bayesian logistic regression on the values' logarithms, since most limits are on a product of parameters."""
    if passed.all():
        return np.ones(len(candidates))
    middle = np.vstack([tried, candidates]).mean(axis=0)
    known, asked = (np.column_stack([each - middle, np.full(len(each), 2.0)]) for each in (tried, candidates))
    slopes = np.zeros(known.shape[1])
    for _ in range(_NEWTON_STEPS):
        chance = expit(known @ slopes)
        curvature = (known.T * chance * (1 - chance)) @ known + np.eye(len(slopes)) / _SLOPE_VARIANCE
        slopes += np.linalg.solve(curvature, known.T @ (passed - chance) - slopes / _SLOPE_VARIANCE)
    variance = np.einsum("ij,ij->i", asked @ np.linalg.inv(curvature), asked)
    return np.asarray(expit(asked @ slopes / np.sqrt(1 + np.pi * variance / 8)))
