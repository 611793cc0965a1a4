"""What is timed, and the untimed work around it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

from truetune.core.memory import Region

Step = Callable[[], object]  # one launch, several, or a call


class Op:
    """A step that needs untimed work around it. Only the call itself is timed.

    A series of launches runs inside `set_up`. Each launch follows `prepare`, and `collect` follows the last.
    """

    @property
    def waits(self) -> bool:
        """Whether it is timed by the host's clock, because it or the baseline waits for the device."""
        return False

    def set_up(self) -> AbstractContextManager[object]:
        """Make what follows from the inputs, such as repacked weights. It may wait for the device."""
        return nullcontext()

    def prepare(self) -> None:
        """Runs once the arrays have been restored."""

    def __call__(self) -> None:
        raise NotImplementedError

    def repeat(self) -> None:
        """Launch again as soon as can be, with no timer and no regard for the outputs."""
        self.prepare()
        self()

    def collect(self) -> Mapping[str, Region]:
        """Return the arrays that the latest launch returned, by name."""
        return {}


def make_ready(launch: Step, restore: Step) -> None:
    """Do all the untimed work that comes before one launch."""
    restore()
    if isinstance(launch, Op):
        launch.prepare()
