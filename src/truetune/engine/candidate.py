"""A config on its way through the loop."""

from dataclasses import dataclass, field

from truetune.core.backend import Passed, Runnable
from truetune.core.config import Config
from truetune.core.trial import Failure


@dataclass(eq=False)
class Entry:
    """`builds` and `passed` are keyed by workload label. `variant` is equal for the same binaries and launches."""

    config: Config
    signature: str
    variant: str
    builds: dict[str, Runnable | Failure]
    passed: dict[str, Passed] = field(default_factory=dict)
    twinned: bool = False
    workers_lost: int = 0

    @property
    def usage(self) -> dict[str, int]:
        """The compiler's figures; the greatest, where workloads are built apart."""
        figures = [
            item
            for built in self.builds.values()
            if isinstance(built, Runnable)
            for item in built.artifact.usage.items()
        ]
        return {name: max(value for other, value in figures if other == name) for name, _ in figures}
