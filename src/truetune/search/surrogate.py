"""The performance model: a Gaussian process over a job's trials, helped by related jobs and compiler figures."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from truetune.search.features import Encoder, Points
from truetune.search.gaussian import Posterior, Process
from truetune.search.grid import Floats, Grid, Rows, keys_of
from truetune.search.history import History

TRAINED_ON = 300  # the most trials that are learned from, which bounds the cost of a proposal
REFIT = 1.15  # the weights are learned again when the trials have grown by this factor
_RANK_POWER = 1.5  # spreads out the best ranks, whose order matters most
_BY_VALUE = 0.5  # the share of the score itself in what is learned. The rest is its rank
_TRUST = 0.7  # how much of a related job's ranking is expected to carry over
# The predicted standard deviation is multiplied by the first, rising to the second after so many trials with no gain.
EXPLORATION, _MOST_EXPLORATION, _STALL = 1.4, 3.0, 40
_FIGURES = 3  # how many of the compiler's figures, such as registers, become features
_LEAST_FIGURES = 8  # builds that must have reported them first


class Surrogate:
    def __init__(self, grid: Grid, hints: Sequence[History], rng: np.random.Generator) -> None:
        self._rng = rng
        self._encode = Encoder(grid, len(hints) + _FIGURES)
        self._process = Process(self._encode.layout)
        self._fitted_at = 0
        with one_thread():
            self._related = [self._learn(hint) for hint in hints]

    def gains(
        self, history: History, running: Rows, usage: Mapping[bytes, Mapping[str, float]], candidates: Rows, count: int
    ) -> list[Floats]:
        """Return `count` arrays of expected improvement. Each assumes that the earlier arrays' best are running."""
        with one_thread():
            rows, targets = self._training(history)
            points = self._points(np.vstack([rows, running, candidates]), usage)
            if len(history) > max(self._fitted_at * REFIT, 2):
                self._process.fit(points.take(slice(len(rows))), targets)
                self._fitted_at = len(history)
            known = len(rows) + len(running)
            posterior = Posterior(self._process, points.take(slice(known)), targets)
            gains: Iterator[Floats] = posterior.gains(points.take(slice(known, None)), _exploration(history))
            return [gain for _, gain in zip(range(count), gains, strict=False)]

    def _learn(self, hint: History) -> Posterior:
        rows, targets = self._training(hint)
        process, points = Process(self._encode.layout), self._encode(rows)
        process.fit(points, targets)
        return Posterior(process, points, targets)

    def _training(self, history: History) -> tuple[Rows, Floats]:
        """Return the best trials and a sample of the rest, with the scores to learn."""
        kept = best_and_a_sample(history.merits, TRAINED_ON // 3, self._rng)
        return history.rows[kept], targets_of(history.merits[kept])

    def _points(self, rows: Rows, usage: Mapping[bytes, Mapping[str, float]]) -> Points:
        if not self._related:
            return self._encode(rows, self._figures(rows, usage))
        bare = self._encode(rows)
        predictions = np.column_stack([related.mean(bare) for related in self._related])
        points = self._encode(rows, np.hstack([predictions, self._figures(rows, usage)]))
        shares = 0.5 ** np.arange(len(self._related))
        return points._replace(guess=(1 - _TRUST) * points.guess + _TRUST * predictions @ (shares / shares.sum()))

    def _figures(self, rows: Rows, usage: Mapping[bytes, Mapping[str, float]]) -> Floats:
        """Predict the compiler's figures, such as registers, by ridge regression on their logarithms.

        They need no timing and have no noise, and speed often depends on them. With registers as a feature, one slow
        config that spills lowers the prediction for all that would spill.
        """
        figures = np.zeros((len(rows), _FIGURES))
        seen = {place: usage[key] for place, key in enumerate(keys_of(rows)) if key in usage} if usage else {}
        if len(seen) < _LEAST_FIGURES:
            return figures
        names = sorted(set.intersection(*map(set, seen.values())))
        logs = np.log1p(np.abs([[float(each[name]) for name in names] for each in seen.values()]))
        logs = logs[:, logs.std(axis=0) > 1e-9][:, :_FIGURES]
        plain = self._encode.plain(rows).astype(float)
        plain -= plain[list(seen)].mean(axis=0)
        built = plain[list(seen)]
        solved = np.linalg.solve(built @ built.T + np.eye(len(built)), (logs - logs.mean(axis=0)) / logs.std(axis=0))
        figures[:, : logs.shape[1]] = plain @ (built.T @ solved)
        return figures


def _exploration(history: History) -> float:
    """Return a factor for the model's uncertainty. It grows while nothing improves, so the search explores more."""
    merits = history.merits
    stalled = len(merits) - int((merits >= 0.98 * merits.max()).argmax()) if len(merits) else 0
    return EXPLORATION + (_MOST_EXPLORATION - EXPLORATION) * min(stalled / _STALL, 1) ** 2


def best_and_a_sample(merits: Floats, best_count: int, rng: np.random.Generator) -> Rows | slice:
    """Return an index of the trials to learn from: all if they are few, else the best and a sample of the rest."""
    if len(merits) <= TRAINED_ON:
        return slice(None)
    best, rest = np.split(np.argsort(-merits, kind="stable"), [best_count])
    return np.concatenate([best, rng.choice(rest, TRAINED_ON - best_count, replace=False)])


def targets_of(merits: Floats) -> Floats:
    """Return standardised scores, blended with ranks so that failures and very slow configs do not dominate."""
    ordered = np.sort(merits)
    ranks = (ordered.searchsorted(merits, "left") + ordered.searchsorted(merits, "right")) / max(2 * len(merits), 1)
    return (1 - _BY_VALUE) * _standard(ranks**_RANK_POWER) + _BY_VALUE * _standard(merits)


def _standard(values: Floats) -> Floats:
    return (values - values.mean()) / (values.std() + 1e-12) if len(values) else values


@cache
def _controller() -> Any:
    return ThreadpoolController()


def one_thread() -> AbstractContextManager[Any]:
    """Keep BLAS on one thread. The matrices are small, and the other cores belong to the compilers."""
    limited: AbstractContextManager[Any] = _controller().limit(limits=1, user_api="blas")
    return limited
