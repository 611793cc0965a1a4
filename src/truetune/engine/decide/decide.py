"""Race the finalists, confirm the winner, validate it, and repeat until nothing fails.

A tuning, `compare` and `check` all end here. They differ only in their finals: the workloads and candidates of each,
and what it measures.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from truetune.engine.decide.validate_once import Validator
from truetune.engine.session.candidate import Candidate
from truetune.engine.session.engine import Engine
from truetune.ship.cover import fewest


class Final(ABC):
    """Finds the winner on one group of workloads."""

    workloads: Sequence[str]

    @property
    @abstractmethod
    def winner(self) -> Candidate | None:
        """The candidate to validate. None until one is confirmed, and again once that has failed."""

    @property
    @abstractmethod
    def is_open(self) -> bool:
        """Whether a race is still to be run."""

    def contenders(self) -> Sequence[str]:
        """Return the variants to build ahead of the race."""
        return ()

    @abstractmethod
    async def race(self) -> Mapping[str, float]:
        """Return the variants that would do equally well, ranked from 0 (best) to 1. Empty if a finalist failed."""

    @abstractmethod
    async def confirm(self, variant: str) -> None:
        """Measure afresh the variant that was chosen among those that `race` returned."""


async def decide(finals: Sequence[Final], engine: Engine, validator: Validator) -> None:
    """Give each final a validated winner, unless all its candidates fail.

    All timing comes first, since validation starts other processes. Finals on single workloads go before one on all of
    them, which is ranked by their samples.
    """
    sizes = sorted({len(final.workloads) for final in finals})
    tiers = [[final for final in finals if len(final.workloads) == size] for size in sizes]
    while _open(finals):
        for tier in tiers:
            while _open(tier):
                await _race_and_confirm(tier, engine)
        for tier in tiers:
            await _validate(tier, validator)
        if not _open(finals):
            await validator.finish()


def _open(finals: Sequence[Final]) -> list[Final]:
    return [final for final in finals if final.is_open]


async def _race_and_confirm(finals: Sequence[Final], engine: Engine) -> None:
    """Where several variants would do, choose so that the finals have as few different winners as possible."""
    pending = _open(finals)
    await engine.recall_all(variant for final in pending for variant in final.contenders())
    choices = {final: variants for final in pending if (variants := await final.race())}
    settled = [{final.winner.variant: 0.0} for final in finals if final.winner]
    for final, variant in zip(choices, fewest([*choices.values(), *settled]), strict=False):
        await final.confirm(variant)


async def _validate(finals: Sequence[Final], validator: Validator) -> None:
    """Validate each winner once, on all that it has won. If it fails on one workload, it may still pass on the rest."""
    by_winner: dict[str, tuple[Candidate, list[Final]]] = {}
    for final in finals:
        if winner := final.winner:
            by_winner.setdefault(winner.variant, (winner, []))[1].append(final)
    for winner, won in by_winner.values():
        while workloads := [label for final in won if final.winner for label in final.workloads]:
            if await validator.passes(winner, workloads, on_all=len(won) > 1):
                break
