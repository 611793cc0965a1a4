"""Is a stored pick still right? Only it, the default and its nearest rivals are built, checked and timed."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from truetune.core.config import Config
from truetune.core.errors import InputError, suggest
from truetune.core.record import Record
from truetune.core.trial import Failure, Status
from truetune.core.units import duration
from truetune.core.worker import Cluster
from truetune.engine.api import prepare
from truetune.engine.baseline import Election
from truetune.engine.candidate import Entry
from truetune.engine.options import Options
from truetune.engine.problem import Problem
from truetune.engine.rig import Rig
from truetune.engine.trials import Ledger
from truetune.inputs.job import Job
from truetune.measure import race
from truetune.stats.insight import score_interval
from truetune.stats.samples import center, noise
from truetune.stats.score import loses_too_much, rank, scored_trials
from truetune.stats.verdict import Gain, gain
from truetune.store import Store, StoredJob
from truetune.workers.local import LocalCluster, usable_cores

_RIVALS = 3
_LOSSES = 3  # in a row, each in a fresh worker, since where code and data land in memory changes times
_SLOWER = 1.25  # than when it was tuned. That is worth a warning only: it was not measured side by side


@dataclass(frozen=True)
class Checked:
    """`status` is ok, lost, not_in_space, or the pick's failure. Times are in seconds, by workload label."""

    job: str
    device: str
    pick: Config
    status: str
    detail: str
    changed: bool  # the source, compiler, driver or inputs differ from those it was tuned with
    verified: str = "none"
    times: Mapping[str, float] = field(default_factory=dict)
    stored_times: Mapping[str, float] = field(default_factory=dict)
    compared: Sequence[Config] = ()
    warnings: Sequence[str] = ()
    seconds: float = 0.0


def check_each(job: Job, options: Options, store: Store) -> Iterator[Checked]:
    """Check a job's last pick on each model of device. The store is only read."""
    started, cluster = time.monotonic(), LocalCluster(spares=False)
    for problem in prepare(job, options, cluster):
        record, changed = _last_tuning(problem, store)
        assert record.pick and record.pick.best is not None
        pick = record.pick.best
        checked = Checked(job.name, problem.info.device, pick, "ok", "", changed, stored_times=record.pick.times)
        if not problem.offers(pick):
            checked = replace(checked, status="not_in_space", detail="the job's space no longer holds it.")
        else:
            with Store() as scratch, scratch.tuning("check", problem.info) as stored, ExitStack() as workers:
                checked = _Recheck(problem, record, stored, cluster, workers).run(checked)
        yield replace(checked, seconds=time.monotonic() - started)
        started = time.monotonic()


def _last_tuning(problem: Problem, store: Store) -> tuple[Record, bool]:
    """Return the job's own record or else the latest of its name and device, and whether the job has changed."""
    info = problem.info
    if (own := store.find(problem.key)) and _has_pick(record := own.record()):
        return record, False
    picked = [record for each in store.jobs(info.name) if _has_pick(record := each.record())]
    here = [record for record in picked if record.info.device == info.device]
    if here:
        return min(here, key=lambda record: record.info.workloads.keys() != info.workloads.keys()), True
    if picked:
        hint = f"It has one for {picked[0].info.device}."
    elif store.jobs(info.name):
        hint = "Its tuning was cut short, or no config passed."
    else:
        hint = suggest(info.name, {each.record().info.name for each in store.jobs()})
    raise InputError(f"the store has no pick for {info.name} on {info.device}. {hint} Tune it first, or give --db.")


def _has_pick(record: Record) -> bool:
    return record.pick is not None and record.pick.best is not None


def _standings(problem: Problem, record: Record, pick: Config) -> dict[Config, float]:
    """Return the default, the pick and its nearest rivals, each with its greatest possible lead when tuned."""
    passed = [trial for trial in sorted(scored_trials(record), key=rank) if trial.score and not trial.partial]
    taken = {trial.variant for trial in passed if trial.config in (pick, problem.default)}
    rivals: list[Config] = []
    for trial in passed:
        eligible = trial.variant not in taken and not loses_too_much(trial.speedups, record.info.max_slowdown)
        if len(rivals) < _RIVALS and eligible and problem.offers(trial.config):
            taken.add(trial.variant)
            rivals.append(trial.config)
    failed_before = record.pick and record.pick.verdict == "default_failed" and problem.default == record.info.default
    default = [] if problem.default is None or failed_before else [problem.default]
    field = [*default, pick, *rivals]
    scores = {trial.config: score_interval(record, trial) for trial in passed if trial.config in field}
    return {each: scores[each].high / scores[pick].low if scores.keys() >= {each, pick} else 1.0 for each in field}


class _Recheck:
    def __init__(self, problem: Problem, old: Record, stored: StoredJob, cluster: Cluster, workers: ExitStack) -> None:
        assert old.pick and old.pick.best is not None
        self._old, self._pick = old, old.pick.best
        self._standings = _standings(problem, old, self._pick)
        count, now = len(self._standings), time.monotonic()
        options = replace(problem.options, budget=count, jobs=problem.options.jobs or min(count, usable_cores()))
        problem = self._problem = replace(problem, options=options)
        self._ledger = Ledger(problem, stored, Record(problem.info), now)
        rig = self._rig = Rig(problem, self._ledger, cluster, workers, now)
        self._deadlines, self._intake, self._track = rig.deadlines, rig.intake, rig.track(problem.devices[0], {})
        self._entries: dict[Config, Entry] = {}
        self._times: dict[str, dict[str, list[float]]] = {}  # of the latest rounds, by variant and then workload

    def run(self, checked: Checked) -> Checked:
        status, detail = self._rig.scheduler.run(self._judge())
        entry, baseline = self._entries.get(self._pick), self._ledger.baseline
        times = {name: center(each) for name, each in self._times.get(entry.variant if entry else "", {}).items()}
        warnings = [*(baseline.warnings if baseline else ()), *self._track.lane.warnings]
        warnings += [
            f"{config.label} now fails ({failure.status}): {failure.detail}"
            for config in self._standings
            if config != self._pick and (failure := self._failure(config))
        ]
        warnings += [
            f"The pick takes {duration(now)}{name and ' on '}{name}, and took {duration(then)} when it was tuned."
            for name, now in times.items()
            if now > _SLOWER * (then := checked.stored_times.get(name, now)) + self._track.lane.tick
        ]
        return replace(
            checked,
            status=status,
            detail=detail,
            verified=baseline.verified if baseline else "none",
            times=times,
            compared=[config for config in self._standings if config != self._pick],
            warnings=list(dict.fromkeys(warnings)),
        )

    def _failure(self, config: Config) -> Failure | None:
        trial = self._ledger.trials.get(config)
        return Failure(trial.status, trial.detail) if trial and trial.status is not Status.OK else None

    async def _judge(self) -> tuple[str, str]:
        await self._verify_all()
        loss = None if self._failure(self._pick) else await self._lasting_loss()
        if not self._failure(self._pick):  # a race may show only now and then
            await self._verify(self._entries[self._pick])
        if failure := self._failure(self._pick) or self._dissent():
            return failure.status.value, failure.detail
        if loss is None:
            return "ok", "it passes, and no rival beats it by more than noise and one tick."
        config, found = loss
        who = f"the default ({config.label})" if config == self._problem.default else config.label
        return "lost", f"{who} is now {found.value:.3f}x as fast (interval {found.low:.3f} to {found.high:.3f})."

    async def _verify_all(self) -> None:
        self._track.lane.begin_opening(next(iter(self._problem.cases)))
        for config in self._standings:
            self._intake.admit(config)
        await Election(self._track, self._intake).run()
        if self._track.lane.gone:
            raise InputError("the device's worker was lost. Run the check again.")
        if self._ledger.baseline is None:
            return
        base = await self._track.join()
        self._entries[base.config] = base
        while entry := await self._intake.next_in_order():
            self._entries[entry.config] = entry
            if await self._verify(entry):
                self._ledger.finish([entry])

    async def _verify(self, entry: Entry) -> bool:
        track = self._track
        for workload in track.baseline.workloads:
            first = entry.config == self._pick and not entry.passed  # a pick that is merely slow must be timed
            limit_s = self._deadlines.later_launch(workload, track.seconds(entry, workload))
            outcome = await track.lane.check(entry, workload, self._deadlines.longest_s if first else limit_s)
            if isinstance(outcome, Failure):
                track.fail(entry, track.placed(outcome, workload))
                return False
        return True

    def _dissent(self) -> Failure | None:
        """A pick that stands in for the reference cannot be wrong by it. It is, if all that once agreed now differ."""
        failures = [self._failure(config) for config in self._standings if config != self._pick]
        alone = bool(failures) and all(failure and failure.status is Status.WRONG for failure in failures)
        if alone and failures[0] and self._problem.adopts and self._track.baseline.config == self._pick:
            return Failure(Status.WRONG, f"no config that once matched its output does now: {failures[0].detail}")
        return None

    async def _lasting_loss(self) -> tuple[Config, Gain] | None:
        """Return a config that beats the pick in every one of several fresh runs."""
        suspects = [config for config in self._entries if config != self._pick]
        for attempt in range(_LOSSES):
            if attempt:
                witness = self._track.lane.witness
                self._track.lane.worker.close()
                self._track = self._rig.track(self._problem.devices[0], {})
                self._track.lane.witness = witness
            await self._time([self._entries[config] for config in (*suspects, self._pick)])
            if self._failure(self._pick):
                return None
            wins = {config: found for config in suspects if (found := self._win(config))}
            if not (suspects := list(wins)):
                return None
        return max(wins.items(), key=lambda each: each[1].value)

    async def _time(self, entries: Sequence[Entry]) -> None:
        track, self._times = self._track, {}
        for workload in track.baseline.workloads:
            counts = {entry: track.depth(race.FINAL, entry, workload) for entry in track.standing(entries)}
            for variant, samples in (await track.round(counts, workload, track.baseline.variant, True)).items():
                self._times.setdefault(variant, {})[workload] = samples

    def _win(self, config: Config) -> Gain | None:
        """Return a config's gain over the pick, if beyond noise, a tick and any lead that the tuning left open."""
        board, old = self._ledger.board, self._old
        rival, pick = (self._times.get(self._entries[each].variant, {}) for each in (config, self._pick))
        if self._ledger.has_failed(self._entries[config].variant) or not rival or rival.keys() != pick.keys():
            return None
        found = gain(rival, pick, board.times[board.baseline], board.weights, self._track.baseline.tick)
        then = noise(samples for round in old.rounds[-4 * len(pick) :] for samples in round.samples.values())
        spread = max(then or 0.0, noise([*rival.values(), *pick.values()]) or 0.0)
        least = max(1.0, self._standings[config]) * (1 + self._problem.backend.traits.sampling.resolution + spread)
        return found if found.low > least else None
