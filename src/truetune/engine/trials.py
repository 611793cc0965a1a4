"""What a run knows. All that is learnt passes through here, to the store and to the search."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from truetune.core.config import Config
from truetune.core.record import Baseline, Record
from truetune.core.trial import Failure, Round, Status, Trial
from truetune.engine.candidate import Entry
from truetune.engine.problem import Problem
from truetune.search.strategy import Strategy
from truetune.stats.samples import center, noise
from truetune.stats.score import Scoreboard, loses_too_much, score, scoreboard
from truetune.store import StoredJob


class Ledger:
    def __init__(self, problem: Problem, stored: StoredJob, record: Record, started: float) -> None:
        self._problem, self.stored = problem, stored
        self._epoch = started - max((trial.elapsed_s for trial in record.trials), default=0.0)
        self._strategy: Strategy | None = None
        self.baseline = record.baseline
        self._board = scoreboard(record)
        self.trials: dict[Config, Trial] = {}
        self._positions = dict(zip((trial.config for trial in record.trials), stored.positions(), strict=True))
        self._next_position = max(self._positions.values(), default=-1) + 1
        self._configs: dict[str, list[Config]] = defaultdict(list)  # by variant; the first was the one measured
        self._waiting: dict[str, list[Entry]] = {}  # by variant; the first is being measured
        self.candidates: dict[str, float] = {}  # the score of each variant that may be picked
        self._best: str | None = None
        self._noise: dict[str, float] = {}
        self._drag: dict[tuple[str, str], float] = {}  # by variant and workload: its time over its fastest sample
        self._expected: set[Config] = set()
        self.measured: set[Config] = set()
        self.failed = 0
        self.by_device: Counter[str] = Counter()
        self.warnings: list[str] = []
        for trial in record.trials:
            judged = self.baseline is not None or trial.status is not Status.OK
            if judged and problem.offers(trial.config) and trial.signature == problem.signature(trial.config):
                self._enter(trial)
        for round in record.rounds:
            self._learn_drag(round)
        for round in record.rounds[-16:]:
            self._learn_noise(round)

    @property
    def board(self) -> Scoreboard:
        assert self._board is not None, "there is no baseline yet"
        return self._board

    @property
    def best(self) -> str | None:
        """The candidate variant with the highest score."""
        if self._best is None and self.candidates:
            self._best = max(self.candidates, key=self.candidates.__getitem__)
        return self._best

    @property
    def max_slowdown(self) -> float | None:
        """The limit in force: none once the config that it refers to has failed."""
        base, problem = self.baseline, self._problem
        stands = base and problem.default in (None, base.config) and not self.has_failed(base.variant)
        return problem.options.max_slowdown if stands else None

    def noise(self, workload: str) -> float:
        return self._noise.get(workload, 0.0)

    def undisturbed_score(self, variant: str, margin: float) -> float:
        """Return the score with the fastest sample in place of each time that lies more than `margin` above it."""
        speedups = dict(self.board.speedups[variant])
        for workload in speedups:
            if (drag := self._drag.get((variant, workload), 1.0)) > 1 + margin:
                speedups[workload] *= drag
        return score(speedups, self.board.weights)

    def configs_of(self, variant: str) -> Sequence[Config]:
        return self._configs[variant]

    def has_failed(self, variant: str) -> bool:
        return any(self.trials[config].status is not Status.OK for config in self._configs[variant][:1])

    def in_order(self) -> list[Trial]:
        """Return the trials in the order tried, with their scores."""
        trials = sorted(self.trials.values(), key=lambda trial: self._positions[trial.config])
        return [self._board.scored(trial) for trial in trials] if self._board else trials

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

    def shares_a_trial(self, entry: Entry) -> bool:
        """Return whether another config with the same binary and launch is, or will be, measured in its place."""
        if known := self._configs[entry.variant]:
            original = self.trials[known[0]]
            passed = original.status is Status.OK
            self.finish([entry], None if passed else Failure(original.status, original.detail, original.limit_s))
            return True
        waiting = self._waiting.setdefault(entry.variant, [entry])
        if waiting[0] is not entry:
            waiting.append(entry)
        return waiting[0] is not entry

    def is_measuring(self, entry: Entry) -> bool:
        """Return whether an entry is itself the one measured for its variant."""
        return self._waiting.get(entry.variant, [None])[0] is entry

    def is_waiting(self, entry: Entry) -> bool:
        """Return whether an entry's trial ends with that of another, which is being measured."""
        return entry in self._waiting.get(entry.variant, [])[1:]

    def finish(self, entries: Iterable[Entry], failure: Failure | None = None, device: str | None = None) -> None:
        """End the trials of these entries, and of those that wait for them."""
        outcome, trials = failure or Failure(Status.OK, ""), []
        for first in entries:
            for entry in self._waiting.pop(first.variant) if self.is_measuring(first) else [first]:
                twins = self._configs[entry.variant][:1] if entry.variant else []
                detail = outcome.detail or "".join(f"the same binary and launch as {each.label}." for each in twins)
                trial = Trial(
                    entry.config,
                    outcome.status,
                    detail,
                    usage=entry.usage,
                    limit_s=outcome.limit_s,
                    elapsed_s=time.monotonic() - self._epoch,
                    variant=entry.variant,
                    signature=entry.signature,
                )
                trials.append(trial)
                self.measured.add(entry.config)
                self._expected.discard(entry.config)
                self._enter(trial)
        if device is not None:
            self.by_device[device] += len(trials)
        self._save(trials)

    def disqualify(self, variant: str, failure: Failure) -> None:
        """Fail a variant whose trials had ended well."""
        configs = list(self._configs[variant])
        changes = {"status": failure.status, "detail": failure.detail, "limit_s": failure.limit_s}
        trials = [replace(self.trials[config], **changes) for config in configs]  # type: ignore[arg-type]
        self.forget(configs)
        for trial in trials:
            self._enter(trial)
        self._save(trials)

    def start_over(self, failure: Failure | None = None) -> None:
        """Forget the baseline and the verdicts that rested on it. A `failure` goes to it and all that agreed."""
        kept = [each for each in self.trials.values() if each.status.never_finished]
        if failure:
            for variant in {trial.variant for trial in self.trials.values() if trial.status is Status.OK}:
                self.disqualify(variant, failure)
            kept += [each for each in self.trials.values() if each.detail == failure.detail]
        self.stored.start_over((self._positions[trial.config], trial) for trial in kept)

    def set_baseline(self, baseline: Baseline, entry: Entry, rounds: Iterable[Round], device: str) -> None:
        self.baseline, self._board = baseline, Scoreboard(baseline, self._problem.info.weights)
        for round in rounds:
            self.add_round(round)
        self.finish([entry], device=device)
        self.stored.set_baseline(baseline)

    def add_round(self, round: Round) -> None:
        self.stored.add_round(round)
        self.board.add(round)
        self._learn_noise(round)
        self._learn_drag(round)
        for variant in () if round.confirms else round.samples:
            if variant != round.anchor and self._configs[variant]:
                self._rank(variant)
                for config in self._configs[variant]:
                    self._tell(self.trials[config])

    def _learn_noise(self, round: Round) -> None:
        if (seen := noise(round.samples.values())) is not None:
            self._noise[round.workload] = 0.7 * self._noise.get(round.workload, seen) + 0.3 * seen

    def _learn_drag(self, round: Round) -> None:
        for variant, samples in () if round.confirms else round.samples.items():
            self._drag[variant, round.workload] = center(samples) / center([min(samples)])

    def _enter(self, trial: Trial) -> None:
        self.trials[trial.config] = trial
        self.failed += trial.status is not Status.OK
        if trial.variant:
            self._configs[trial.variant].append(trial.config)
            lifts_the_limit = trial.status is not Status.OK and self.baseline and trial.variant == self.baseline.variant
            for variant in list(self._configs) if lifts_the_limit else [trial.variant]:
                self._rank(variant)

    def _save(self, trials: Sequence[Trial]) -> None:
        self.stored.add_trials((self._positions[trial.config], trial) for trial in trials)
        for trial in trials:
            self._tell(trial)

    def _rank(self, variant: str) -> None:
        board, merit = self._board, None
        if board and self._configs[variant] and not self.has_failed(variant) and board.is_complete(variant):
            barred = loses_too_much(board.speedups[variant], self._problem.options.max_slowdown)
            merit = None if barred and self.max_slowdown is not None else board.score(variant)
        if merit is None:
            self.candidates.pop(variant, None)
        else:
            self.candidates[variant] = merit
        if variant == self._best:
            self._best = None
        elif self._best and merit is not None and merit > self.candidates[self._best]:
            self._best = variant

    def _tell(self, trial: Trial) -> None:
        if self._strategy is None or (not trial.config and trial.config not in self._problem.job.space):
            return
        if trial.usage and hasattr(self._strategy, "observe"):
            self._strategy.observe(trial.config, trial.usage)
        passed = trial.status is Status.OK and self._board is not None
        self._strategy.tell(trial.config, self.board.score(trial.variant) if passed else None)
