"""What a search strategy is, and what it is told about a job."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from truetune.core.config import Config
from truetune.space.space import Space


class Strategy(Protocol):
    """Chooses the configs to try. Has no clock, file or device, so a recorded space can drive it.

    The loop also reads these where a strategy has them:

    - `reason: str`, a sentence on which search runs and why, and on why it stopped;
    - `status: str`, a few words for the progress bar;
    - `adaptive: bool`, False if scores do not change what is asked for, so that builds can run far ahead;
    - `observe(config, usage)`, given the compiler's figures (registers, spills) before the config is told;
    - `tell_each(config, speedups)`, called in place of `tell` where each workload gets its pick. The speedups are
      keyed by workload label, and leave out those on which the config failed.
    """

    def ask(self, count: int) -> list[Config]:
        """Return up to `count` configs not yet asked for or told. Earlier ones may still be running.

        The search ends when this returns nothing while nothing is running.
        """

    def tell(self, config: Config, score: float | None) -> None:
        """Record a score (a speedup: higher is better), or None for a failure.

        Configs arrive in any order, some never asked for (the default, a resumed run), and all lie in the
        space. A repeat replaces the old score.
        """


@dataclass(frozen=True)
class SearchContext:
    """All that a strategy is built from.

    `hints` holds the scores of related jobs (the same kernel on another device, size or source), nearest
    first. Each job has its own scale, and its configs may lie outside the space.

    `capacity()` is how many distinct configs the whole run can afford within its budget and time limit, at
    the cost measured so far. It is None with neither limit, and before a cost is known.

    `trial_cost()` is the mean wall time of the job's trials so far, in seconds, with builds and devices working
    in parallel. It is None until several have ended, and in a replay that takes no time.
    """

    space: Space
    seed: int = 0
    budget: int | None = None
    time_limit: float | None = None
    hints: Sequence[Mapping[Config, float | None]] = ()
    capacity: Callable[[], int | None] = lambda: None
    trial_cost: Callable[[], float | None] = lambda: None
    each: bool = False  # every workload gets a pick of its own


StrategyFactory = Callable[[SearchContext], Strategy]
