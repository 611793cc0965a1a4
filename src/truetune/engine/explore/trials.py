"""The trials of a run. Each goes from here to the store, the standings and the strategy."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from truetune.core.config import Config
from truetune.core.energy import ENERGY
from truetune.core.record import Baseline
from truetune.core.trial import Cause, Failure, Round, Status, Trial, altered
from truetune.core.units import counted
from truetune.engine.explore.standings import Standings
from truetune.engine.session.candidate import Candidate
from truetune.engine.session.goal import goal_of
from truetune.engine.session.problem import Problem
from truetune.search.strategy import Strategy
from truetune.stats.score import Scoreboard, latest_joules, with_joules
from truetune.store import StoredJob


class _Unpruned(Standings):
    """For energy: a variant that loses by time may yet win, so it is timed on every workload."""

    def is_hopeless(self, variant: str) -> bool:
        return False


class TrialLog:
    """What has become of each config, starting with the stored trials that still hold."""

    def __init__(self, problem: Problem, stored: StoredJob, started: float) -> None:
        self._problem, self._stored, self.goal = problem, stored, goal_of(problem)
        record = stored.record(with_stale=True)
        self._epoch = started - max((trial.elapsed_s for trial in record.trials), default=0.0)
        self._strategy: Strategy | None = None
        self._standings: Standings | None = None
        self._each: dict[str, Standings] = {}  # by workload, where each has its pick
        # Where each workload has its pick: the failures on single workloads, by variant and then workload.
        self._failures: dict[str, dict[str, Failure]] = defaultdict(dict)
        self.baseline = record.baseline
        self.trials: dict[Config, Trial] = {}
        self._positions = dict(zip((trial.config for trial in record.trials), stored.positions(), strict=True))
        self._next_position = max(self._positions.values(), default=-1) + 1
        self._configs: dict[str, list[Config]] = defaultdict(list)  # by variant; the first was the one measured
        self._waiting: dict[str, list[Candidate]] = {}  # by variant; the first is being measured
        self._expected: set[Config] = set()  # admitted, and not yet ended
        self._deaths = stored.unfinished_launches()
        self.joules = latest_joules(record.energy)  # by variant and then workload
        self.measured: set[Config] = set()  # the configs whose trials ended in this run
        self.failed = 0  # how many trials are failures
        # Grows with every failure, also on one workload. Stages compare it to learn whether anything failed meanwhile.
        self.setbacks = 0
        self.by_device: Counter[str] = Counter()
        if record.baseline:
            self._begin_standings(record.baseline)
            self._score(record.rounds)
        for trial in record.trials:
            judged = self.baseline is not None or trial.status is not Status.OK
            if judged and self._still_holds(trial):
                self._failures[trial.variant] |= trial.failures
                self._enter(trial)
        if record.trials:
            stored.mark_stale(trial.config for trial in record.trials if trial.config not in self.trials)
        self.stored_pick = record.pick
        if record.pick and not self.trials.keys() >= set(record.pick.configs):
            self.stored_pick = None
            stored.clear_pick()

    @property
    def standings(self) -> Standings:
        assert self._standings is not None, "there is no baseline yet"
        return self._standings

    def standings_on(self, workloads: Sequence[str]) -> Standings:
        """Return the ranking that counts for these workloads: a single one's own, where each has its pick."""
        return self._each.get(workloads[0], self.standings) if len(workloads) == 1 else self.standings

    @property
    def best(self) -> str | None:
        """The variant with the highest score, if any may be picked."""
        return self._standings.best if self._standings else None

    def leading_speedups(self) -> dict[str, float]:
        """Return the best speedup on each workload, where each has its pick."""
        labels = self.baseline.workloads if self.baseline and self._problem.job.each else []
        return {label: own.scores[own.best] for label in labels if (own := self.standings_on([label])).best}

    def launching(self, config: Config) -> AbstractContextManager[None]:
        return self._stored.launching(config)

    def deaths(self, config: Config) -> int:
        """Return how many earlier runs in a row died while launching a config."""
        return self._deaths.get(config, 0)

    def configs_of(self, variant: str) -> Sequence[Config]:
        return self._configs[variant]

    def ordered_configs(self, variants: Iterable[str]) -> list[Config]:
        """Return the configs of variants: the baseline's first, and then in space order."""
        return sorted((config for variant in variants for config in self._configs[variant]), key=self._place)

    def place(self, variant: str) -> tuple[int, ...]:
        """Return a key that sorts variants by the first of their `ordered_configs`."""
        return min(map(self._place, self._configs[variant]))

    def _place(self, config: Config) -> tuple[int, ...]:
        return (-1,) if config == self.standings.baseline.config else self._problem.job.space.position(config)

    def baseline_trial(self, workload: str) -> Trial | None:
        """Return the trial of the config that is the baseline on a workload."""
        return self.trials.get(self.standings.baseline.config_on(workload))

    def has_failed(self, variant: str, workloads: Iterable[str] = ()) -> bool:
        """Return whether a variant has failed as a whole, or on one of these workloads."""
        return self.failure(variant, workloads) is not None

    def failure(self, variant: str, workloads: Iterable[str] = ()) -> Failure | None:
        """Return a variant's failure as a whole, or else on the first of these workloads that has one."""
        if configs := self._configs[variant]:
            trial = self.trials[configs[0]]
            if trial.status is not Status.OK:
                return Failure(trial.status, trial.detail, trial.limit_s, cause=trial.cause)
        own = self._failures.get(variant)
        return next((own[each] for each in workloads if each in own), None) if own else None

    def in_order(self) -> list[Trial]:
        """Return the trials in the order tried, with their scores."""
        trials = sorted(self.trials.values(), key=lambda trial: self._positions[trial.config])
        return with_joules(map(self.standings.board.scored, trials), self.joules) if self.baseline else trials

    def work_out_metrics(self) -> None:
        """Bring the user's metrics up to date with the times. They are stored, as `analyze` has no job to ask."""
        metrics, changed = self._problem.job.metrics, []
        if not metrics and not any(each.metrics for each in self.trials.values()):
            return
        for trial in self.in_order():
            if (found := metrics.of(trial.config, trial.times, trial.joules)) != trial.metrics:
                changed.append(altered(self.trials[trial.config], metrics=found))
                self.trials[trial.config] = changed[-1]
        if changed:
            self._stored.add_trials((self._positions[trial.config], trial) for trial in changed)

    def inform(self, strategy: Strategy) -> None:
        """Tell a strategy all that is known, now and from now on."""
        self._strategy = strategy
        for trial in self.trials.values():
            self._tell(trial)

    def expect(self, config: Config) -> None:
        """Give a config its place in the order tried."""
        self._expected.add(config)
        self._positions[config] = self._next_position
        self._next_position += 1

    def knows(self, config: Config) -> bool:
        return config in self.trials or config in self._expected

    @property
    def unfinished(self) -> int:
        return len(self._expected)

    def forget(self, configs: Iterable[Config]) -> None:
        """Drop trials that are to be run again."""
        for config in configs:
            trial = self.trials.pop(config)
            self.failed -= trial.status is not Status.OK
            if trial.variant:
                self._configs[trial.variant].remove(config)
                if not self._configs[trial.variant]:
                    self._failures.pop(trial.variant, None)
                    self._rank(trial.variant)

    def shares_a_trial(self, candidate: Candidate) -> bool:
        """Return whether another config with the same binary and launch is, or will be, measured in its place.

        If so, the candidate's trial ends now, or with the other's. If not, it becomes the one measured for its variant.
        """
        if self._configs[candidate.variant]:
            self.finish([candidate], self.failure(candidate.variant))
            return True
        waiting = self._waiting.setdefault(candidate.variant, [candidate])
        if waiting[0] is not candidate:
            waiting.append(candidate)
        return waiting[0] is not candidate

    def is_measuring(self, candidate: Candidate) -> bool:
        """Return whether a candidate is itself the one measured for its variant."""
        return self._waiting.get(candidate.variant, [None])[0] is candidate

    def is_waiting(self, candidate: Candidate) -> bool:
        """Return whether a candidate's trial ends with that of another, which is being measured."""
        return candidate in self._waiting.get(candidate.variant, [])[1:]

    def finish(
        self, candidates: Iterable[Candidate], failure: Failure | None = None, device: str | None = None
    ) -> None:
        """End the trials of these candidates, and of those that wait for them."""
        trials = []
        for first in candidates:
            outcome, failures = self._outcome(first.variant, failure)
            for candidate in self._waiting.pop(first.variant) if self.is_measuring(first) else [first]:
                detail = outcome.detail
                if not detail and (same := self._configs[candidate.variant]):
                    detail = f"the same binary and launch as {same[0].label}."
                trial = Trial(
                    candidate.config,
                    outcome.status,
                    detail,
                    usage=candidate.usage,
                    limit_s=outcome.limit_s,
                    elapsed_s=time.monotonic() - self._epoch,
                    variant=candidate.variant,
                    signature=candidate.signature,
                    failures=failures,
                    cause=outcome.cause,
                )
                trials.append(trial)
                self.measured.add(candidate.config)
                self._expected.discard(candidate.config)
                self._enter(trial)
        if device is not None:
            self.by_device[device] += len(trials)
        self._save(trials)

    def fail_on(self, variant: str, workload: str, failure: Failure) -> None:
        """Record a variant's failure on one workload.

        With a pick for each workload, it stays in the running on the others, and its trials need not have ended.
        """
        if self.has_failed(variant, [workload]):
            return
        if self.goal.has_many_picks:
            self._failures[variant][workload] = failure
            self.setbacks += 1
            self.disqualify(variant)
        else:
            self.disqualify(variant, failure)

    def disqualify(self, variant: str, failure: Failure | None = None) -> None:
        """Fail a variant whose trials had ended well. Without `failure`, just add its failures on single workloads."""
        if not (configs := list(self._configs[variant])):
            return
        outcome, failures = self._outcome(variant, failure)
        known = self._failures[variant]  # `forget` drops these
        changes = {"status": outcome.status, "detail": outcome.detail, "limit_s": outcome.limit_s, "failures": failures}
        trials = [altered(self.trials[config], **changes, cause=outcome.cause) for config in configs]
        self._stored.clear_pick()
        self.forget(configs)
        self._failures[variant] = known
        for trial in trials:
            self._enter(trial)
        self._save(trials)

    def _outcome(self, variant: str, failure: Failure | None) -> tuple[Failure, dict[str, Failure]]:
        """Return a trial's status and detail, and the failures on single workloads that it must keep."""
        own = self._failures.get(variant)
        if failure or not own:
            return failure or Failure(Status.OK, ""), {}
        worst = min(own.values(), key=lambda each: (each.status.never_finished, each.status is Status.SCREENED))
        if all(each in own for each in (self.baseline or self._problem).workloads):
            return worst, {}
        count = counted(len(own), "workload")
        return Failure(Status.OK, f"it is out on {count} ({worst.status}): {worst.detail}"), dict(own)

    def start_over(self, failure: Failure | None = None) -> None:
        """Have the store forget the baseline, and the verdicts that rested on it.

        With a `failure`, the baseline and all configs that agreed with it are kept as having failed that way.
        """
        kept = [each for each in self.trials.values() if each.status.never_finished]
        if failure:
            for variant in {trial.variant for trial in self.trials.values() if trial.status is Status.OK}:
                self.disqualify(variant, replace(failure, cause=Cause.OVERRULED))
            kept += [each for each in self.trials.values() if each.cause is Cause.OVERRULED]
        self._stored.start_over((self._positions[trial.config], trial) for trial in kept)

    def set_baseline(self, baseline: Baseline, candidate: Candidate, rounds: Sequence[Round], device: str) -> None:
        self.baseline = baseline
        self._begin_standings(baseline)
        with self._stored.together():
            self.add_rounds(rounds)
            self.finish([] if baseline.stand_ins else [candidate], device=device)
            self._stored.set_baseline(baseline)

    def add_rounds(self, rounds: Sequence[Round]) -> None:
        self._stored.add_rounds(rounds)
        for variant in self._score(rounds):
            for config in self._configs[variant]:
                self._tell(self.trials[config])

    def add_energy(self, rounds: Sequence[Round]) -> None:
        self._stored.add_rounds(rounds)
        for variant, joules in latest_joules(rounds).items():
            self.joules[variant] |= joules

    def _still_holds(self, trial: Trial) -> bool:
        """Return whether a stored trial is of a config as the job now runs it."""
        problem, config = self._problem, trial.config
        if not problem.offers(config) or trial.signature != problem.signature(config):
            return False
        shared = self._configs[trial.variant][:1]  # `check_on` may have changed since they were found alike
        return all(problem.untimed_identity(each) == problem.untimed_identity(config) for each in shared)

    def _score(self, rounds: Sequence[Round]) -> Iterable[str]:
        """Return the variants that passed earlier and now have new scores."""
        for round in rounds:
            self.standings.board.add(round)
        rescored = self.standings.add(rounds)
        if self._each:
            for round in rounds:
                rescored += self._each[round.workload].add([round])
        return dict.fromkeys(rescored)

    def _begin_standings(self, baseline: Baseline) -> None:
        problem, board = self._problem, Scoreboard(baseline, self._problem.info.weights)
        limit = problem.options.max_slowdown if problem.default in (None, baseline.config) else None
        self._standings = (_Unpruned if self.goal.metric == ENERGY else Standings)(baseline, board, limit)
        if self.goal.has_many_picks:
            self._each = {label: Standings(baseline, board, only=label) for label in baseline.workloads}

    def _enter(self, trial: Trial) -> None:
        self.trials[trial.config] = trial
        self.failed += trial.status is not Status.OK
        self.setbacks += trial.status is not Status.OK
        if trial.variant:
            self._configs[trial.variant].append(trial.config)
            self._rank(trial.variant)

    def _rank(self, variant: str) -> None:
        passed = bool(self._configs[variant]) and not self.has_failed(variant)
        failures = self._failures.get(variant, {})
        if self._standings:
            self._standings.enter(variant, passed and failures.keys().isdisjoint(self._standings.workloads))
        for workload, standings in self._each.items():
            standings.enter(variant, passed and workload not in failures)

    def _save(self, trials: Sequence[Trial]) -> None:
        self._stored.add_trials((self._positions[trial.config], trial) for trial in trials)
        for trial in trials:
            self._tell(trial)

    def _tell(self, trial: Trial) -> None:
        is_outside = not trial.config and trial.config not in self._problem.job.space  # a default that sets nothing
        if self._strategy is None or is_outside:
            return
        if trial.usage and hasattr(self._strategy, "observe"):
            self._strategy.observe(trial.config, trial.usage)
        scored = self.standings.board.scored(trial) if self.baseline else trial
        if self._problem.job.each and hasattr(self._strategy, "tell_each"):
            self._strategy.tell_each(trial.config, scored.speedups)
        else:
            self._strategy.tell(trial.config, scored.score)
