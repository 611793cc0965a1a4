"""Taking turns on one device. Several comparisons may check on it at once, but one that is timed has it alone."""

from collections.abc import Callable
from contextlib import ExitStack

from truetune.engine.session.tasks import until
from truetune.workers.pausing import Pause


class DeviceUsers:
    """Who is using a device. Those that want it alone go before those that want to share it."""

    def __init__(self) -> None:
        self.sharing: set[Turn] = set()
        self.waiting: set[Turn] = set()  # to have it alone
        self.owner: Turn | None = None


class Turn:
    """One comparison's use of a device. With a `pause`, others can be timed while its worker compiles."""

    def __init__(self, users: DeviceUsers | None = None, pause: Pause | None = None) -> None:
        self._users, self.pause = users or DeviceUsers(), pause
        self.died_in_a_pause = False  # perhaps of a time limit, because it was held for too long
        self._held = ExitStack()  # the other workers, which must not leave their compilers

    async def share(self) -> None:
        """Wait until nobody is being timed, or waits for that."""
        self.end()
        await _when(self._try_to_share)

    async def have_alone(self) -> None:
        """Wait until nobody else uses the device. That lasts until `share` or `end`."""
        if self._users.owner is not self:
            self.end()
            self._users.waiting.add(self)
            await _when(self._try_to_own)

    async def after_death(self) -> None:
        """If the worker died in a compiler, another may be being timed. Wait, so that no new worker disturbs that."""
        if self.pause and self.pause.reset() and self in self._users.sharing:
            self.died_in_a_pause = True
            await self.share()

    def end(self) -> None:
        users = self._users
        users.sharing.discard(self)
        users.waiting.discard(self)
        if users.owner is self:
            users.owner = None
            self._held.close()

    def _try_to_share(self) -> bool:
        if self._users.owner or self._users.waiting:
            return False
        self._users.sharing.add(self)
        return True

    def _try_to_own(self) -> bool:
        """Take the device if every worker that shares it is in a compiler, and can be held there."""
        users = self._users
        if users.owner:
            return False
        with ExitStack() as held:
            if not all(each.pause and held.enter_context(each.pause.held()) for each in users.sharing):
                return False
            self._held = held.pop_all()
        users.waiting.discard(self)
        users.owner = self
        return True


async def _when(succeeds: Callable[[], bool]) -> None:
    if not succeeds():
        await until(succeeds)
