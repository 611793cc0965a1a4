"""Finding the config that all others are scored against and, without a reference, compared with."""

from dataclasses import replace

from truetune.core.backend import Passed
from truetune.core.record import Baseline
from truetune.core.trial import Failure, Round, Status
from truetune.core.worker import WorkerGone
from truetune.engine.candidate import Entry
from truetune.engine.queue import Intake
from truetune.engine.track import Track
from truetune.measure import race
from truetune.stats.samples import center

_WITNESSES = 8  # how many disagreeing configs a newcomer is compared with


class Election:
    """Takes configs in order: the default if it passes, else the first that passes or that another agrees with."""

    def __init__(self, track: Track, intake: Intake) -> None:
        self._track, self._intake, self._problem = track, intake, track.problem
        self._held: list[Entry] = []  # sound by themselves, but no other config agrees yet
        self._disputes: dict[Entry, str] = {}
        self._dropped: dict[str, Failure] = {}

    async def run(self) -> None:
        ledger, entry = self._track.ledger, None
        try:
            while ledger.baseline is None and (entry := await self._intake.next_in_order()):
                await self._consider(entry)
            if ledger.baseline is None:
                await self._settle_without_agreement()
        except WorkerGone as error:
            self._track.lose(error)
            self._held += [entry] if entry and entry.config not in ledger.trials else []
        self._intake.put_back(self._held)

    async def _consider(self, entry: Entry) -> None:
        problem, ledger = self._problem, self._track.ledger
        if ledger.has_failed(entry.variant) and ledger.shares_a_trial(entry):
            return
        trusted = not problem.adopts or (
            entry.config == problem.default and not problem.backend.traits.checking.partial_writes
        )
        for witness in [each for each in self._witnesses()[:_WITNESSES] if each.variant != entry.variant]:
            failure = await self._compare(entry, witness)
            if failure is None:
                self._held.append(entry)
                await self._crown(witness, "agreement")
                return
            if failure.covers_more:
                self._reject(witness, failure)
            elif failure.status is not Status.WRONG:
                self._reject(entry, failure)
                return
            else:
                self._disputes.setdefault(entry, f"it disagrees with {witness.config.label}: {failure.detail}")
                self._disputes.setdefault(witness, f"{entry.config.label} disagrees with it: {failure.detail}")
        if failure := await self._check_alone(entry):
            self._reject(entry, failure)
            return
        self._held.append(entry)
        if trusted:
            verified = (
                "default" if problem.adopts else "reference" if problem.backend.traits.checking.verifies else "none"
            )
            await self._crown(entry, verified)

    def _witnesses(self) -> list[Entry]:
        return list({entry.variant: entry for entry in reversed(self._held)}.values())[::-1]

    async def _compare(self, entry: Entry, witness: Entry) -> Failure | None:
        self._track.lane.witness = witness
        for workload in self._workloads():
            if isinstance(outcome := await self._track.first_check(entry, workload), Failure):
                return self._track.placed(outcome, workload)
        return None

    async def _check_alone(self, entry: Entry) -> Failure | None:
        unrun: dict[str, Failure] = {}
        for workload in self._workloads():
            outcome = await self._track.first_check(entry, workload, adopt=True)
            if isinstance(outcome, Passed):
                continue
            unrun[workload] = self._track.placed(outcome, workload)
            droppable = entry.config == self._problem.default and outcome.status.never_finished
            if not droppable or len(unrun) == len(self._problem.cases):
                return unrun[workload]
        self._dropped |= unrun
        return None

    def _workloads(self) -> list[str]:
        return [workload for workload in self._problem.cases if workload not in self._dropped]

    def _reject(self, entry: Entry, failure: Failure) -> None:
        if entry in self._held:
            self._held.remove(entry)
        self._track.ledger.finish([entry], failure, self._track.lane.device.label)

    async def _settle_without_agreement(self) -> None:
        witnesses = self._witnesses()
        if len(witnesses) == 1:
            await self._crown(witnesses[0], "none")
        if self._track.ledger.baseline is None:
            for entry in list(self._held):
                dispute = self._disputes.get(entry, "no other config gives the same output.")
                self._reject(entry, Failure(Status.WRONG, dispute))

    async def _crown(self, entry: Entry, verified: str) -> None:
        track, lane, rounds = self._track, self._track.lane, []
        for workload in self._workloads():
            count = race.depth(
                race.SECOND, self._problem.backend.traits.sampling.counts, entry.passed[workload].seconds
            )
            samples, failures = await lane.time({entry: count}, workload, track.deadlines.longest_s)
            if failures:
                self._dropped.clear()
                self._reject(entry, track.placed(failures[entry], workload))
                return
            rounds.append(Round(workload, lane.device.label, entry.variant, samples))
        rounds.sort(key=lambda round: center(round.samples[entry.variant]))
        baseline = Baseline(
            entry.config,
            entry.variant,
            [round.workload for round in rounds],
            verified,
            lane.tick,
            {workload: passed.first_s for workload, passed in entry.passed.items()},
            entry.signature,
            dropped_at_s=min((each.limit_s for each in self._dropped.values() if each.limit_s), default=None),
        )
        self._held.remove(entry)
        lane.witness = lane.leader = entry
        warnings = [*self._warnings(baseline), *lane.warnings]
        track.ledger.set_baseline(replace(baseline, warnings=warnings), entry, rounds, lane.device.label)

    def _warnings(self, baseline: Baseline) -> list[str]:
        problem, label = self._problem, baseline.config.label
        said = [
            f"A workload was dropped, as the default cannot run it: {each.detail}" for each in self._dropped.values()
        ]
        if baseline.config != problem.default and problem.backend.traits.checking.verifies:
            cause = "The space has no default" if problem.default is None else "The default failed"
            said.append(f"{cause}, so scores are speedups over {label}.")
        if baseline.verified == "agreement" and not problem.backend.traits.checking.partial_writes:
            said.append(
                f"With no reference, outputs were compared with those of {label}, which a second config matched."
            )
        if baseline.verified == "none" and problem.adopts:
            said.append("Only one config ran, and there is no reference, so its values were compared with nothing.")
        if baseline.verified == "default" and problem.job.reference:
            said.append("The reference does not give every output, so the others were compared with the default's.")
        return said
