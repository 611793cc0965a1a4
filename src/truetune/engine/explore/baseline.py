"""Finding the config that all others are scored against and, without a reference, compared with."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace

from truetune.core.config import Config
from truetune.core.notices import Kind, Notice
from truetune.core.record import Baseline
from truetune.core.trial import Failure, Round
from truetune.core.worker import WorkerGone
from truetune.engine.explore.trials import TrialLog
from truetune.engine.explore.trusted import Trusted, TrustedSearch
from truetune.engine.session.candidate import Candidate
from truetune.engine.session.device import DeviceWorker
from truetune.engine.session.engine import Engine
from truetune.engine.session.problem import Problem
from truetune.keys.digest import digest
from truetune.stats.samples import center

_MOST_TRIED = 256  # once some workloads have a baseline, the rest are dropped after so many configs have run in vain
_STRENGTH = "none", "agreement", "default", "reference"  # the ways to verify, weakest first


class BaselineStage:
    """Takes configs in order until one can be trusted. Each group of workloads has its own search."""

    def __init__(
        self, problem: Problem, engine: Engine, log: TrialLog, worker: DeviceWorker, required: Container[str] = ()
    ) -> None:
        """`required` are the workloads that may not be dropped."""
        self._problem, self._engine, self._log, self._worker = problem, engine, log, worker
        self._traits = problem.backend.traits
        self._searches = [TrustedSearch(problem, engine, worker, group, required) for group in log.goal.groups]
        self._taken: list[Candidate] = []

    async def run(self) -> None:
        log, queue = self._log, self._engine.queue
        try:
            while self._goes_on() and (candidate := await queue.next_in_order()):
                await self._consider(candidate)
            for search in self._searches:
                await search.settle()
            trusted = {label: search.found for search in self._searches if search.found for label in search.workloads}
            if trusted:
                await self._set_baseline(trusted)
        except WorkerGone as error:
            self._engine.lose(self._worker, error)
        self._end_the_failed()
        queue.put_back(each for each in self._taken if each.config not in log.trials)

    async def run_among(self, configs: Iterable[Config]) -> None:
        """Choose among these configs, with no search. Those that were not needed stay in the queue."""
        self._worker.begin_opening(self._problem.workloads[0])
        for config in configs:
            self._engine.queue.admit(config)
        await self.run()
        if self._worker.gone:
            raise WorkerGone

    def _goes_on(self) -> bool:
        """Return whether to try another config: always while no group has a baseline, and then only for a while."""
        lacking = [search for search in self._searches if not search.found]
        return len(lacking) == len(self._searches) or any(search.tried < _MOST_TRIED for search in lacking)

    async def _consider(self, candidate: Candidate) -> None:
        if self._log.has_failed(candidate.variant) and self._log.shares_a_trial(candidate):
            return
        self._taken.append(candidate)
        for search in self._searches:
            if not search.found and candidate.config not in self._log.trials:
                await search.consider(candidate)
        self._end_the_failed()

    def _end_the_failed(self) -> None:
        """End the trials of the candidates that have by now failed on every workload."""
        log, self._taken = self._log, [each for each in self._taken if each.config not in self._log.trials]
        for each in self._taken:
            if all(log.has_failed(each.variant, [workload]) for workload in self._problem.workloads):
                log.finish([each], device=self._worker.device.label)

    async def _set_baseline(self, trusted: Mapping[str, Trusted]) -> None:
        engine, worker, candidate = self._engine, self._worker, self._mixed(trusted)
        times = {label: each.samples[label] for label, each in trusted.items()}
        workloads = sorted(times, key=lambda label: center(times[label]))
        dropped = [failure for search in self._searches for failure in search.dropped.values()]
        configs = {label: each.candidate.config for label, each in trusted.items()}
        baseline = Baseline(
            candidate.config,
            candidate.variant,
            workloads,
            min((each.verified for each in trusted.values()), key=_STRENGTH.index),
            worker.tick,
            {label: trusted[label].candidate.passed[label].first_s for label in workloads},
            dropped_at_s=min((each.limit_s for each in dropped if each.limit_s), default=None),
            stand_ins={label: config for label, config in configs.items() if config != candidate.config},
        )
        baseline = replace(baseline, signature=self._problem.joint_signature(baseline.configs))
        candidate.setup_s = engine.deadlines.setup(0.0)
        worker.baseline, device = candidate, worker.device.label
        rounds = [Round(label, device, candidate.variant, {candidate.variant: times[label]}) for label in workloads]
        notices = [*self._notices(baseline, dropped), *worker.notices]
        self._log.set_baseline(replace(baseline, notices=notices), candidate, rounds, device)

    def _mixed(self, trusted: Mapping[str, Trusted]) -> Candidate:
        """Return one candidate that runs, on each workload, the config that is trusted there."""
        chosen = {label: each.candidate for label, each in trusted.items()}
        counts = Counter(chosen.values())
        main = max(counts, key=lambda each: (each.config == self._problem.default, counts[each]))
        if len(counts) == 1:
            return main
        return Candidate(
            main.config,
            main.signature,
            digest(sorted((label, each.variant) for label, each in chosen.items()))[:16],
            main.builds | {label: each.builds[label] for label, each in chosen.items()},
            {label: each.passed[label] for label, each in chosen.items()},
        )

    def _notices(self, baseline: Baseline, dropped: list[Failure]) -> list[Notice]:
        problem, checking, label = self._problem, self._traits.checking, baseline.config.label
        said = [Notice(Kind.WORKLOAD_DROPPED, detail=each.detail) for each in dropped]
        said += [
            Notice(Kind.WORKLOAD_WITHOUT_PICK, workload=search.workloads[0], tried=search.tried)
            for search in self._searches
            if not search.found
        ]
        if baseline.config != problem.default and checking.verifies:
            said.append(Notice(Kind.NO_DEFAULT if problem.default is None else Kind.DEFAULT_FAILED, config=label))
        if baseline.stand_ins:
            (first, config), *others = baseline.stand_ins.items()
            kind = Kind.STAND_INS if others else Kind.STAND_IN
            said.append(Notice(kind, config=label, workload=first, stand_in=config.label, more=len(others)))
        if baseline.verified == "agreement" and not checking.partial_writes:
            said.append(Notice(Kind.BY_AGREEMENT, config=label))
        if baseline.verified == "none" and problem.adopts:
            said.append(Notice(Kind.LONE_FAMILY if checking.launch_options else Kind.LONE_CONFIG))
        if baseline.verified == "default" and problem.job.reference:
            said.append(Notice(Kind.PARTIAL_REFERENCE))
        return said
