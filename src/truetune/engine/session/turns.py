"""Taking turns on one device. Several comparisons may check on it at once, but one that is timed has it alone."""

from collections.abc import Callable
from contextlib import ExitStack

from truetune.engine.session.tasks import until
from truetune.workers.pausing import Pause


class Turns:
    """Who is using a device. Those that want it alone go before those that want to share it."""

    def __init__(self) -> None:
        self.sharing: set[Turn] = set()
        self.waiting: set[Turn] = set()  # to have it alone
        self.owner: Turn | None = None


class Turn:
    """One comparison's use of a device. With a `pause`, others can be timed while its worker compiles."""

    def __init__(self, turns: Turns | None = None, pause: Pause | None = None) -> None:
        self._turns, self.pause = turns or Turns(), pause
        self.died_in_a_pause = False  # perhaps of a time limit, because it was held for too long
        self._held = ExitStack()  # the other workers, which must not leave their compilers

    async def share(self) -> None:
        """Wait until nobody is being timed, or waits for that."""
        self.end()
        await _when(self._try_to_share)

    async def have_alone(self) -> None:
        """Wait until nobody else uses the device. That lasts until `share` or `end`."""
        if self._turns.owner is not self:
            self.end()
            self._turns.waiting.add(self)
            await _when(self._try_to_own)

    async def after_death(self) -> None:
        """A worker may die in a compiler while another is timed. Its successor must then wait to open the device."""
        if self.pause and self.pause.reset() and self in self._turns.sharing:
            self.died_in_a_pause = True
            await self.share()

    def end(self) -> None:
        turns = self._turns
        turns.sharing.discard(self)
        turns.waiting.discard(self)
        if turns.owner is self:
            turns.owner = None
            self._held.close()

    def _try_to_share(self) -> bool:
        if self._turns.owner or self._turns.waiting:
            return False
        self._turns.sharing.add(self)
        return True

    def _try_to_own(self) -> bool:
        turns = self._turns
        if turns.owner:
            return False
        with ExitStack() as held:
            if not all(each.pause and held.enter_context(each.pause.held()) for each in turns.sharing):
                return False
            self._held = held.pop_all()
        turns.waiting.discard(self)
        turns.owner = self
        return True


async def _when(succeeds: Callable[[], bool]) -> None:
    if not succeeds():
        await until(succeeds)
