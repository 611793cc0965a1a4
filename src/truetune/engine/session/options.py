"""How much to spend on a job, and where."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal

from truetune.core.config import Config
from truetune.core.energy import ENERGY, TIME
from truetune.core.errors import InputError, suggest
from truetune.core.result import Progress
from truetune.search.strategy import Strategy, StrategyFactory


@dataclass(frozen=True)
class Options:
    """The settings of `tune`, which documents them."""

    budget: int | None = None
    time_limit: float | None = None
    trial_timeout: float | None = None
    strategy: str | StrategyFactory | Strategy = "auto"
    seed: int | None = None
    jobs: int | None = None
    devices: Sequence[int] | Literal["all"] | None = None
    max_slowdown: float | None = None
    progress: Callable[[Progress], None] | None = None
    retry_failed: bool = False
    each: bool = False  # as if the job said so
    first: Sequence[Config] = ()  # tried right after the default
    objective: str = TIME
    explain: bool = False
    retries_hangs: bool = True  # whether a launch that has used up the whole trial timeout gets a second one

    def __post_init__(self) -> None:
        for name, least in (("budget", 1), ("jobs", 1), ("seed", 0)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and int(value) >= least):
                raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
        for name in ("time_limit", "trial_timeout"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
                raise InputError(f"{name} must be a positive number of seconds, not {value!r}.")
        if self.objective not in (TIME, ENERGY):
            advice = "Give your own figures as the job's metrics."
            if isinstance(self.objective, str):
                advice = suggest(self.objective, (TIME, ENERGY))
            raise InputError(f"objective cannot be {self.objective!r}. {advice}")
        if self.progress is not None and not callable(self.progress):
            raise InputError(f"progress must be a function that takes a Progress, not {self.progress!r}.")
        if self.max_slowdown is not None and not (isinstance(self.max_slowdown, Real) and self.max_slowdown >= 0):
            raise InputError(f"max_slowdown must be a share such as 0.05 for 5%, not {self.max_slowdown!r}.")
