"""`check`: is a stored pick still right and fast? Only it, the default and its nearest rivals are built and timed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from truetune.core.checked import Checked, together
from truetune.core.config import Config
from truetune.core.energy import TIME
from truetune.core.notices import Kind, Notice, sentences
from truetune.core.record import Record
from truetune.core.trial import Failure, Status
from truetune.core.units import duration
from truetune.core.worker import Cluster
from truetune.engine.decide.decide import Final, decide
from truetune.engine.decide.refuted import fail_refuted_baseline
from truetune.engine.decide.stored_picks import StoredPick, stored_picks
from truetune.engine.decide.validate import Validation
from truetune.engine.decide.validate_once import Validator
from truetune.engine.explore.agreement import Splits
from truetune.engine.explore.baseline import BaselineStage
from truetune.engine.explore.earlier import doubts
from truetune.engine.explore.trials import TrialLog
from truetune.engine.session.candidate import Candidate
from truetune.engine.session.engine import Engine, unstored_engine
from truetune.engine.session.problem import Problem
from truetune.measure.race import Stage
from truetune.stats.samples import center, noise
from truetune.stats.score import geometric_mean
from truetune.stats.verdict import Gain, gain
from truetune.workers.local import usable_cores

_FRESH_RACES = 2  # further races that a pick must lose, each in a new process, since times depend on addresses
_SLOWER = 1.25  # a pick this much slower than when it was tuned gets a notice. Times from two runs cannot fail it


def check_tuning(problem: Problem, record: Record, changed: bool, cluster: Cluster) -> Checked:
    """Judge the picks in the record of a tuning. `changed` says that the job is no longer as it was then."""
    picks = stored_picks(problem, record, changed)
    found = [each.checked for each in picks]
    if configs := list(dict.fromkeys(config for each in picks for config in each.leads)):
        jobs = problem.options.jobs or min(len(configs), usable_cores())
        problem = replace(problem, options=replace(problem.options, budget=len(configs), jobs=jobs))
        with unstored_engine(problem, cluster) as (engine, log):
            found = engine.run(_judge(problem, engine, log, record, picks, configs))
    checked = found[0]
    if record.info.each:
        checked = together({str(pick.workload): each for pick, each in zip(picks, found, strict=True)})
    return replace(checked, warnings=[*checked.warnings, *sentences(doubts(record.info, problem.info))])


async def _judge(
    problem: Problem,
    engine: Engine,
    log: TrialLog,
    record: Record,
    picks: Sequence[StoredPick],
    configs: Sequence[Config],
) -> list[Checked]:
    worker = engine.live_workers(1)[0]
    tuned = record.baseline.workloads if record.baseline else ()
    await BaselineStage(problem, engine, log, worker, required=tuned).run_among(configs)
    validator = Validator(problem, engine, log, worker, fresh=False)
    finals = [_Rematch(problem, engine, log, validator, record, each) for each in picks]
    if log.baseline:
        base = await engine.baseline_on(worker)
        for final in finals:
            final.field[base.config] = base
        while candidate := await engine.queue.next_in_order():
            candidate.setup_s = engine.deadlines.setup(0.0)
            for final in finals:
                await final.enter(candidate)
            if candidate.config not in log.trials:
                log.finish([candidate])
        await Splits(problem, engine, log).fail(worker)
        await decide(finals, engine, validator)
        fail_refuted_baseline(engine, log)
    return [final.judged(validator.found) for final in finals]


class _Rematch(Final):
    """The final of a stored pick against its old rivals. The pick is the one that is validated, even if it loses."""

    def __init__(
        self, problem: Problem, engine: Engine, log: TrialLog, validator: Validator, record: Record, stored: StoredPick
    ) -> None:
        self._problem, self._engine, self._log, self._worker = problem, engine, log, engine.live_workers(1)[0]
        self._validator, self._record, self._stored, self._pick = validator, record, stored, stored.checked.pick
        self._rivals = [config for config in stored.leads if config != self._pick]
        self._is_by_time = bool(record.pick and record.pick.objective == TIME)
        self._is_raced = False
        self._times: dict[str, dict[str, list[float]]] = {}  # of the latest race, by variant and then workload
        self._losses: dict[Config, Gain] = {}  # to the rivals that have won every race so far
        every = log.baseline.workloads if log.baseline else []
        self.workloads = every if stored.workload is None else [stored.workload]
        self.field: dict[Config, Candidate] = {}

    async def enter(self, candidate: Candidate) -> None:
        """Check a candidate, if it is the pick or one of its rivals."""
        engine, log = self._engine, self._log
        if candidate.config not in self._stored.leads:
            return
        self.field[candidate.config] = candidate
        limit_s = engine.deadlines.longest_s if candidate.config == self._pick else None  # a slow pick must be timed
        for label in self.workloads:
            if candidate.config in log.trials or log.has_failed(candidate.variant, [label]):
                return
            if isinstance(outcome := await engine.check(self._worker, candidate, label, limit_s), Failure):
                engine.fail(self._worker, candidate, outcome, label)

    @property
    def winner(self) -> Candidate | None:
        return self.field[self._pick] if self._is_raced and not self._failure(self._pick) else None

    @property
    def is_open(self) -> bool:
        return bool(self._stored.leads) and not self._is_raced and not self._failure(self._pick)

    async def race(self) -> Mapping[str, float]:
        self._is_raced = True
        rivals = self._rivals if self._is_by_time else []  # a pick by energy may well be the slower
        await self._race_against([each for each in rivals if each in self.field])
        return {self.field[self._pick].variant: 0.0}

    async def confirm(self, variant: str) -> None:
        for _ in range(_FRESH_RACES):
            if self._losses and self.winner:
                await self._worker.restart()
                await self._race_against(list(self._losses))
        if self._problem.backend.traits.checking.validates and not self._problem.adopts:
            # On derived cases, only another config can show a fault that the pick shares with the baseline.
            base = self._log.standings.baseline.config_on(self.workloads[0])
            others = [each for each in self._rivals if each in self.field and each != base and not self._failure(each)]
            if others:
                await self._validator.check_alternative(self.field[others[0]], self.workloads[0])

    async def _race_against(self, rivals: Sequence[Config]) -> None:
        field, pick = [self.field[each] for each in rivals], self.field[self._pick]
        times = await self._engine.race(self._worker, field, pick, self.workloads, [Stage.FINAL])
        self._times = {candidate.variant: samples for candidate, samples in times.items()}
        self._losses = {each: found for each in rivals if self.winner and (found := self._loss_to(each))}

    def _loss_to(self, rival: Config) -> Gain | None:
        """Return a rival's gain over the pick, if it exceeds noise, a tick, and any lead that it may once have had."""
        board = self._log.standings.board
        theirs, ours = (self._times.get(self.field[each].variant, {}) for each in (rival, self._pick))
        if self._failure(rival) or not theirs:
            return None
        compared = theirs, ours, board.times[board.baseline], board.weights, self._worker.tick
        found, geometric = gain(*compared), gain(*compared, geometric_mean)
        rounds = [each for each in self._record.rounds if each.workload in ours][-4 * len(ours) :]  # the latest
        noise_then = noise(samples for round in rounds for samples in round.samples.values())
        noise_now = noise([*theirs.values(), *ours.values()])
        spread = max(noise_then or 0.0, noise_now or 0.0)
        least = 1 + self._problem.backend.traits.sampling.resolution + spread
        wins_by_score = found.low > least * max(1.0, self._stored.leads[rival])
        return found if wins_by_score and geometric.low > least else None

    def _failure(self, config: Config) -> Failure | None:
        if not (trial := self._log.trials.get(config)):
            return None
        if trial.status is not Status.OK:
            return Failure(trial.status, trial.detail)
        return self._log.failure(trial.variant, self.workloads)

    def judged(self, validated: Mapping[str, Validation]) -> Checked:
        checked, baseline = self._stored.checked, self._log.baseline
        if not self._stored.leads:  # it has left the space
            return checked
        variant = self.field[self._pick].variant if self._pick in self.field else ""
        validation = validated.get(variant, Validation())
        times = {label: center(samples) for label, samples in self._times.get(variant, {}).items()}
        notices = [*(baseline.notices if baseline else ()), *self._worker.notices, *validation.notices]
        for config in self._rivals:
            if failure := self._failure(config):
                notices.append(
                    Notice(Kind.RIVAL_FAILS, config=config.label, status=failure.status, detail=failure.detail)
                )
        for label, now in times.items():
            then = checked.stored_times.get(label, now)
            if now > _SLOWER * then + self._worker.tick:
                kind = Kind.PICK_SLOWER_ON if label else Kind.PICK_SLOWER
                notices.append(Notice(kind, workload=label, now=duration(now), then=duration(then)))
        status, detail = self._verdict()
        return replace(
            checked,
            status=status,
            detail=detail,
            verified=baseline.verified if baseline and not validation.is_blind else "none",
            times=times,
            compared=self._rivals,
            warnings=sentences(notices),
        )

    def _verdict(self) -> tuple[str, str]:
        if failure := self._failure(self._pick) or self._disagreement():
            return failure.status.value, failure.detail
        if not self._is_by_time:
            return "ok", "it passes. It was picked by energy, which is not measured again."
        if not (losses := {rival: found for rival, found in self._losses.items() if not self._failure(rival)}):
            return "ok", "it passes, and no rival beats it by more than noise and one tick."
        config, found = max(losses.items(), key=lambda each: each[1].value)
        who = f"the default ({config.label})" if config == self._problem.default else config.label
        return "lost", f"{who} is now {found.value:.3f}x as fast (interval {found.low:.3f} to {found.high:.3f})."

    def _disagreement(self) -> Failure | None:
        """Return a failure of the pick if its own output stands in for a reference, and every rival now differs."""
        wrong = [each for each in map(self._failure, self._rivals) if each and each.status is Status.WRONG]
        gives_the_output = self._log.standings.baseline.config_on(str(self._stored.workload)) == self._pick
        if self._problem.adopts and gives_the_output and wrong and len(wrong) == len(self._rivals):
            return Failure(Status.WRONG, f"no config that once matched its output does now: {wrong[0].detail}")
        return None
