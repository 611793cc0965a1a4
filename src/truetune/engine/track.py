"""Rounds on one device, entered in the ledger. Heats and the final both run on this."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from truetune.core.backend import Passed
from truetune.core.config import Config
from truetune.core.record import Baseline
from truetune.core.trial import Failure, Round, Status
from truetune.engine.builds import Builds
from truetune.engine.candidate import Entry
from truetune.engine.deadlines import Deadlines
from truetune.engine.device import Lane
from truetune.engine.problem import Problem
from truetune.engine.trials import Ledger
from truetune.measure import race

_DEATHS_TO_BLAME = 2  # once may be a power cut


class Overruled(Exception):
    """A config writes all that the baseline does and more, so the baseline was no fit reference."""

    def __init__(self, entry: Entry, failure: Failure) -> None:
        self.entry, self.failure = entry, failure


@dataclass
class Track:
    problem: Problem
    ledger: Ledger
    builds: Builds
    deadlines: Deadlines
    lane: Lane
    deaths: Mapping[Config, int]  # how many earlier runs died while launching a config

    @property
    def baseline(self) -> Baseline:
        assert self.ledger.baseline is not None
        return self.ledger.baseline

    def lose(self, error: Exception) -> None:
        self.lane.gone = True
        self.ledger.warnings.append(f"Device {self.lane.device.label} was lost, and its work moved: {error}")

    def placed(self, failure: Failure, workload: str) -> Failure:
        """Name the workload in a failure, where there are several."""
        several = len(self.problem.cases) > 1
        return replace(failure, detail=f"on {workload}, {failure.detail}") if several else failure

    async def first_check(self, entry: Entry, workload: str, adopt: bool = False) -> Passed | Failure:
        """Check a variant that has never run on this workload, under a mark that outlives a dead machine."""
        deaths = self.deaths.get(entry.config, 0)
        if deaths >= _DEATHS_TO_BLAME + (entry.config == self.problem.default):
            return Failure(
                Status.CRASHED, f"{deaths} runs in a row died while launching it, so it was not tried again."
            )
        if failure := await self.lane.open(workload):
            return failure
        with self.ledger.stored.launching(entry.config):
            return await self.lane.check(entry, workload, self.deadlines.first_launch(workload), adopt)

    async def recall(self, variant: str) -> Entry:
        """Return the entry of a variant whose trial has ended."""
        for entry in (self.lane.witness, self.lane.leader):
            if entry and entry.variant == variant:
                return entry
        config = self.baseline.config if variant == self.baseline.variant else self.ledger.configs_of(variant)[0]
        entry = await self.builds.entry(config)
        entry.variant = variant  # a compiler may not give the same bytes twice
        return entry

    async def join(self) -> Entry:
        """Make the device ready to compare with the baseline, and return the baseline's entry."""
        self.lane.witness = self.lane.witness or await self.recall(self.baseline.variant)
        return self.lane.witness

    def seconds(self, entry: Entry, workload: str) -> float:
        known = self.ledger.board.times.get(entry.variant, {}).get(workload)
        return known or (entry.passed[workload].seconds if workload in entry.passed else 0.0)

    def depth(self, stage: int, entry: Entry, workload: str) -> int:
        return race.depth(stage, self.problem.backend.traits.sampling.counts, self.seconds(entry, workload))

    def standing(self, entries: Iterable[Entry | None]) -> list[Entry]:
        """Return the entries that have not failed, one for each variant."""
        return list({e.variant: e for e in entries if e and not self.ledger.has_failed(e.variant)}.values())

    async def round(
        self, counts: dict[Entry, int], workload: str, anchor: str, confirms: bool = False
    ) -> dict[str, list[float]]:
        """Time and record a round. A variant that fails in it is missing from the samples, and has failed its trial."""
        slowest = max((self.seconds(entry, workload) for entry in counts), default=0.0)
        samples, failures = await self.lane.time(counts, workload, self.deadlines.later_launch(workload, slowest))
        if samples:
            self.ledger.add_round(Round(workload, self.lane.device.label, anchor, samples, confirms))
        for entry, failure in failures.items():
            self.fail(entry, self.placed(failure, workload))
        return samples

    def fail(self, entry: Entry, failure: Failure) -> None:
        if entry.config in self.ledger.trials or entry is self.lane.witness:
            self.ledger.disqualify(entry.variant, failure)
        else:
            self.ledger.finish([entry], failure, self.lane.device.label)
