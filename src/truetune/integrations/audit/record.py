"""What an audit finds."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import mean
from typing import Any

from truetune.core.units import duration
from truetune.stats.samples import regret

_open: list["Audit"] = []


@dataclass(frozen=True)
class AuditedPick:
    """`times` holds each candidate's seconds as the audit measured them. The tuner spent `seconds` on its timing."""

    kind: str
    name: str
    pick: str
    times: Mapping[str, float] = field(repr=False)
    tick: float
    seconds: float

    @property
    def candidates(self) -> int:
        return len(self.times)

    @property
    def best(self) -> str:
        return min(self.times, key=self.times.__getitem__)

    @property
    def regret(self) -> float:
        return regret(self.times[self.pick], self.times[self.best], self.tick)

    def __str__(self) -> str:
        said = f"{self.regret:.3f}  {self.kind:9}  {self.name}, of {self.candidates}: "
        said += f"{self.pick} takes {duration(self.times[self.pick])}"
        return said if self.regret == 1 else f"{said}, and {self.best} {duration(self.times[self.best])}"


class Audit:
    """The picks made so far, in order. With none, the regrets are 1 and `fastest_ticks` is None."""

    def __init__(self) -> None:
        self.picks: list[AuditedPick] = []

    @property
    def worst_regret(self) -> float:
        return max((each.regret for each in self.picks), default=1.0)

    @property
    def mean_regret(self) -> float:
        return mean([each.regret for each in self.picks] or [1.0])

    @property
    def fastest_ticks(self) -> float | None:
        """The fastest kernel's time in ticks. A regret forgives one tick, so it says little where this is small."""
        return min((each.times[each.best] / each.tick for each in self.picks if each.tick), default=None)

    def __str__(self) -> str:
        if not self.picks:
            return "no picks were made"
        summary = f"{len(self.picks)} picks: worst regret {self.worst_regret:.3f}, mean {self.mean_regret:.3f}"
        if self.fastest_ticks is not None:
            summary += f"; the fastest kernel takes {self.fastest_ticks:,.0f} ticks"
        return "\n".join([summary, *map(str, sorted(self.picks, key=lambda each: -each.regret))])


@contextmanager
def recording() -> Iterator[Audit]:
    audit = Audit()
    _open.append(audit)
    try:
        yield audit
    finally:
        _open.remove(audit)


def is_auditing() -> bool:
    return bool(_open)


@dataclass(frozen=True)
class Retiming:
    """The audit's own time for each candidate of one pick, in seconds."""

    times: Mapping[Any, float]
    tick: float
    label: Callable[[Any], str]

    def enter(self, kind: str, name: str, pick: Any, seconds: float) -> None:
        """Tell the open audits which candidate was picked."""
        if pick not in self.times or len(self.times) < 2:
            return
        labels: dict[Any, str] = {}
        for position, key in enumerate(self.times):
            label = self.label(key)
            labels[key] = f"{label} #{position}" if label in labels.values() else label
        times = {labels[key]: each for key, each in self.times.items()}
        for audit in _open:
            audit.picks.append(AuditedPick(kind, name, labels[pick], times, self.tick, seconds))
