"""What a tuning returns, and what it says on the way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from truetune.model.config import Config
from truetune.model.trial import Trial


@dataclass(frozen=True)
class Result:
    """The pick and the evidence for it. Times are in seconds, keyed by workload label."""

    job: str
    device: str
    best: Config | None
    verdict: str
    speedup: float | None
    interval: tuple[float, float] | None
    ties: Sequence[Config]
    verified: str
    error: float  # the pick's worst error, as a share of the tolerance
    times: Mapping[str, float]
    default_times: Mapping[str, float]
    tick: float
    search: str
    warnings: Sequence[str]
    trials: Sequence[Trial] = field(repr=False)
    measured: int = 0
    reused: int = 0
    seconds: Mapping[str, float] = field(default_factory=dict)  # where this run's time went

    def to_dict(self) -> dict[str, Any]:
        """Return the result as `--json` prints it."""
        return vars(self) | {
            "best": None if self.best is None else dict(self.best),
            "interval": self.interval and list(self.interval),
            "ties": [dict(tie) for tie in self.ties],
            "warnings": list(self.warnings),
            "trials": [trial.to_dict() for trial in self.trials],
        }


@dataclass(frozen=True)
class Progress:
    job: str
    done: int
    total: int | None
    failed: int
    best: Config | None
    score: float | None
    elapsed_s: float
    remaining_s: float | None
    status: str
    devices: Mapping[str, int]  # trials ended in this run, by device label
