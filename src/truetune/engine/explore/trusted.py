"""Which config can be trusted on some workloads, so that it may be their baseline."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from truetune.core.backend import Passed
from truetune.core.trial import Failure, Status
from truetune.engine.explore.agreement import family
from truetune.engine.session.candidate import Candidate
from truetune.engine.session.device import DeviceWorker
from truetune.engine.session.engine import Engine
from truetune.engine.session.problem import Problem
from truetune.measure.race import Stage

_MOST_COMPARED = 8  # how many disagreeing configs a newcomer is compared with


class Trusted(NamedTuple):
    candidate: Candidate
    verified: str
    samples: dict[str, list[float]]  # by workload


class TrustedSearch:
    """Finds the default if it passes, else the first config that passes.

    Where no reference gives the outputs, such a config is trusted only once a config of another family agrees with it.
    """

    def __init__(
        self, problem: Problem, engine: Engine, worker: DeviceWorker, workloads: Sequence[str], required: Container[str]
    ) -> None:
        """A workload that the default cannot run is dropped, unless it is `required`. Then the default fails."""
        self._problem, self._engine, self._worker, self._required = problem, engine, worker, required
        self._traits, self._all = problem.backend.traits, workloads
        self._held: list[Candidate] = []  # they pass by themselves, but no other config agrees yet
        self._disputes: dict[Candidate, str] = {}  # each one's first disagreement, in words
        self.dropped: dict[str, Failure] = {}  # the workloads that the default cannot run
        self.tried = 0  # candidates that could be built for these workloads
        self.found: Trusted | None = None

    @property
    def workloads(self) -> list[str]:
        return [workload for workload in self._all if workload not in self.dropped]

    async def consider(self, candidate: Candidate) -> None:
        """Compare a candidate with those held so far. If none agrees, check it alone, and choose or hold it."""
        problem, checking = self._problem, self._traits.checking
        self.tried += not isinstance(candidate.builds[self._all[0]], Failure)
        for earlier in [each for each in self._distinct()[:_MOST_COMPARED] if each.variant != candidate.variant]:
            failure = await self._compare(candidate, earlier)
            if failure is None:
                await self._note_agreement(earlier, candidate)
                return
            if failure.covers_more:
                self._reject(earlier, failure)
            elif failure.status is not Status.WRONG:
                self._reject(candidate, failure)
                return
            else:
                self._disputes.setdefault(candidate, f"it disagrees with {earlier.config.label}: {failure.detail}")
                self._disputes.setdefault(earlier, f"{candidate.config.label} disagrees with it: {failure.detail}")
        if failure := await self._check_alone(candidate):
            self._reject(candidate, failure)
            return
        self._held.append(candidate)
        unreferenced = any(candidate.passed[each].has_unreferenced_return for each in self.workloads)
        if checking.returns and problem.cases.are_referenced and not unreferenced:  # it returns a time, or nothing
            await self._choose(candidate, "reference")
        elif not problem.adopts:
            await self._choose(candidate, "reference" if checking.verifies else "none")
        elif candidate.config == problem.default and not checking.partial_writes:
            await self._choose(candidate, "default")

    async def settle(self) -> None:
        """Decide without agreement, as no more configs will come."""
        if not self.found and len(distinct := self._distinct()) == 1:
            await self._choose(distinct[0], "none")
        if self.found:
            return
        for candidate in list(self._held):
            dispute = self._disputes.get(candidate, "no other config gives the same output.")
            self._reject(candidate, Failure(Status.WRONG, dispute))

    async def _note_agreement(self, earlier: Candidate, candidate: Candidate) -> None:
        options, parameters = self._traits.checking.launch_options, self._problem.info.parameters
        if family(earlier.config, options) != family(candidate.config, options):
            self._held.append(candidate)
            await self._choose(earlier, "agreement")
        elif all(name in options or len(values) == 1 for name, values in parameters.items()):  # the only family
            await self._choose(earlier, "none")

    def _distinct(self) -> list[Candidate]:
        """Return the first held candidate of each variant."""
        return list({each.variant: each for each in reversed(self._held)}.values())[::-1]

    async def _compare(self, candidate: Candidate, earlier: Candidate) -> Failure | None:
        self._worker.baseline = earlier
        for workload in self.workloads:
            if isinstance(outcome := await self._engine.first_check(self._worker, candidate, workload), Failure):
                return outcome
        return None

    async def _check_alone(self, candidate: Candidate) -> Failure | None:
        """Check a candidate with no other to compare with. Drop the workloads that the default cannot run at all."""
        self._worker.baseline = None
        unrun: dict[str, Failure] = {}
        for workload in self.workloads:
            outcome = await self._engine.first_check(self._worker, candidate, workload, adopt=True)
            if isinstance(outcome, Passed):
                continue
            unrun[workload] = outcome
            droppable = candidate.config == self._problem.default and outcome.status.never_finished
            if not droppable or workload in self._required or len(unrun) == len(self._all):
                return outcome
        self.dropped |= unrun
        return None

    def _reject(self, candidate: Candidate, failure: Failure) -> None:
        if candidate in self._held:
            self._held.remove(candidate)
        self._engine.fail(self._worker, candidate, failure, self._all[0])

    async def _choose(self, candidate: Candidate, verified: str) -> None:
        """Time a candidate on every workload, and make it the one found, unless that fails."""
        engine, times = self._engine, {}
        for workload in self.workloads:
            count = Stage.SECOND.depth(self._traits.sampling.counts, candidate.passed[workload].seconds)
            samples, failures = await engine.sample(
                self._worker, {candidate: count}, workload, engine.deadlines.longest_s
            )
            if failures:
                self.dropped.clear()
                self._reject(candidate, failures[candidate])
                return
            times[workload] = samples[candidate]
        self.found = Trusted(candidate, verified, times)
