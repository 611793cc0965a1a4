"""A config with its builds, on its way to a trial."""

from dataclasses import dataclass, field

from truetune.core.backend import Disagreement, Extra, Passed, Runnable
from truetune.core.config import Config
from truetune.core.trial import Failure


@dataclass(eq=False)
class Candidate:
    """`variant` is equal for the same binaries and launches. `builds` is keyed by workload, and `passed` by case."""

    config: Config
    signature: str
    variant: str
    builds: dict[str, Runnable | Failure]
    passed: dict[str, Passed] = field(default_factory=dict)
    # Of a baseline: the derived cases on which the reference found it wrong, by workload and check.
    refuted: dict[tuple[str, Extra], Disagreement] = field(default_factory=dict)
    setup_s: float = 0.0  # what its first launch in a process may spend on one-time set-up
    workers_lost: int = 0

    @property
    def usage(self) -> dict[str, int]:
        """The compiler's figures; the greatest, where workloads are built apart."""
        greatest: dict[str, int] = {}
        for built in (each for each in self.builds.values() if isinstance(each, Runnable)):
            for name, value in built.artifact.usage.items():
                greatest[name] = max(value, greatest.get(name, value))
        return greatest
