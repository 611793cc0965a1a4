"""How long a launch may take."""

import math
from collections.abc import Sequence
from dataclasses import replace

from truetune.core.energy import ENERGY
from truetune.core.trial import Failure, Status, Trial
from truetune.core.units import duration
from truetune.engine.explore.trials import TrialLog
from truetune.engine.session.builds import Builds
from truetune.engine.session.problem import Problem

DEFAULT_TIMEOUT_S = 30.0
# A first launch may take so many times the best config's time, or the default's.
_OVER_BEST = 3  # leaves room for a cold first launch, and for a twin's looks at the clock
_OVER_BEST_FOR_ENERGY = 8  # a GPU at work draws at most about so many times its least power
_OVER_DEFAULT = 20  # with several workloads, a candidate may lose much on one and still win
_MOST_SETUP_S = 10.0  # a trial timeout from the user raises the time for set-up, up to this


class Deadlines:
    def __init__(self, problem: Problem, log: TrialLog, builds: Builds) -> None:
        self._traits, self._log, self._builds = problem.backend.traits, log, builds
        self._over_best = _OVER_BEST_FOR_ENERGY if problem.options.objective == ENERGY else _OVER_BEST
        asked_s = min(problem.options.trial_timeout or 0.0, _MOST_SETUP_S) if self._traits.cutoff.setup_s else 0.0
        self._setup_s = max(self._traits.cutoff.setup_s, asked_s)
        self.longest_s = problem.options.trial_timeout or DEFAULT_TIMEOUT_S * max(1, self._traits.cutoff.over_default)

    def first_launch(self, workload: str) -> float:
        """Return the limit of a candidate's first launch: past it, the candidate could not have won."""
        baseline, cutoff = self._log.baseline, self._traits.cutoff
        if baseline is None or cutoff.allowance_s is None or self._best_seconds(workload) is None:
            return self.longest_s
        standings, first_s = self._log.standings_on([workload]), baseline.first_s[workload]
        start_up = max(0.0, first_s - standings.board.times[baseline.variant][workload])
        patience = max(cutoff.over_default, _OVER_DEFAULT if len(baseline.workloads) > 1 else 0)
        best_s = standings.best_seconds(workload) + start_up
        limit = cutoff.allowance_s + max(self._over_best * best_s, patience * first_s)
        return min(limit, self.longest_s)

    def _best_seconds(self, workload: str) -> float | None:
        if self._log.baseline is None or workload not in self._log.baseline.first_s:
            return None
        standings = self._log.standings_on([workload])
        return standings.best_seconds(workload) if standings.best else None

    def setup(self, limit_s: float) -> float:
        """Return what a first launch in a process may add to this limit, in case it is setting itself up."""
        return max(0.0, min(self._setup_s, self.longest_s - limit_s))

    def later_launch(self, workload: str, seconds: float) -> float:
        """Return the limit for a candidate that has run in `seconds`, which only a hang should reach."""
        return min(4 * max(self.first_launch(workload), seconds) + 1, 2 * self.longest_s + 1)

    def explain(self, failure: Failure, workload: str, limit_s: float) -> Failure:
        """Give a launch's timeout its limit, and the reason for that limit."""
        if failure.status is not Status.TIMEOUT:
            return failure
        detail = f"it ran past the limit of {duration(limit_s)}"
        if limit_s < self.longest_s and (best_s := self._best_seconds(workload)):
            detail += f", where the best so far takes {duration(best_s)}."
        else:
            detail += ". If it needs longer, raise the trial timeout."
        return replace(failure, detail=detail, limit_s=limit_s)

    def was_too_tight(self, trial: Trial) -> bool:
        """Return whether a stored timeout would be given clearly more time now."""
        timeouts = {label: each for label, each in trial.failures.items() if each.status is Status.TIMEOUT}
        if any(self._is_too_tight(each.limit_s or math.inf, [label]) for label, each in timeouts.items()):
            return True
        if trial.status is not Status.TIMEOUT or trial.limit_s is None:
            return False
        if not trial.variant:  # it was the build that timed out
            return trial.limit_s < self._builds.least_limit_s
        return self._is_too_tight(trial.limit_s, self._log.baseline.workloads if self._log.baseline else [""])

    def _is_too_tight(self, limit_s: float, workloads: Sequence[str]) -> bool:
        """Return whether an old limit would now be doubled, or raised to the whole trial timeout."""
        now = min(map(self.first_launch, workloads))
        return limit_s < (now if now == self.longest_s else now / 2)
