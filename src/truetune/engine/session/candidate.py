"""A config with its builds, on its way to a trial."""

from dataclasses import dataclass, field

from truetune.core.backend import Passed, Runnable
from truetune.core.config import Config
from truetune.core.trial import Failure


@dataclass(eq=False)
class Candidate:
    """Its dictionaries are keyed by workload label. `variant` is equal for the same binaries and launches."""

    config: Config
    signature: str
    variant: str
    builds: dict[str, Runnable | Failure]
    passed: dict[str, Passed] = field(default_factory=dict)
    refuted: dict[str, Failure] = field(default_factory=dict)  # a baseline's faults that checks of others showed
    setup_s: float = 0.0  # what its first launch in a process may spend on one-time set-up
    workers_lost: int = 0

    @property
    def usage(self) -> dict[str, int]:
        """The compiler's figures; the greatest, where workloads are built apart."""
        greatest: dict[str, int] = {}
        for built in self.builds.values():
            for name, value in built.artifact.usage.items() if isinstance(built, Runnable) else ():
                greatest[name] = max(value, greatest.get(name, value))
        return greatest
