"""Where requests run."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Literal, Protocol, TypeVar, runtime_checkable

from truetune.core.backend import Backend, Device
from truetune.core.errors import InputError
from truetune.core.notices import Notice
from truetune.core.trial import CandidateError

T = TypeVar("T")
Choice = Sequence[int] | Literal["all"] | None  # of devices; None leaves it to the cluster


def select(found: list[Device], wanted: Choice) -> list[Device]:
    """Return the wanted devices, by their place in a list. None means the first."""
    if wanted is None:
        return found[:1]
    if isinstance(wanted, str) and wanted == "all":
        return found
    if not isinstance(wanted, Sequence) or not wanted or any(index not in range(len(found)) for index in wanted):
        names = (f"{each.name}, {each.alias}" if each.alias else each.name for each in found)
        known = ", ".join(f"{index} ({name})" for index, name in enumerate(names))
        raise InputError(f'devices must be "all" or a list of these numbers: {known}. It is {wanted!r}.')
    return [found[index] for index in dict.fromkeys(map(int, wanted))]


class WorkerGone(Exception):
    """The worker's machine was lost, which says nothing about the request."""


class Retired(CandidateError):
    """A request ends its process on purpose, so that the next one gets a fresh process."""

    leaves_room = False  # the next process may begin before this one's memory is free


class Worker(Protocol):
    """Runs requests on copies of one state object, up to `size` at a time."""

    size: int

    def submit(self, function: Callable[..., T], *arguments: Any, limit_s: float | None = None) -> Future[T]:
        """Start `function(state, *arguments)`.

        If that kills its process or outlasts `limit_s`, the future raises a fatal `CandidateError`, and later
        requests get a fresh state. After `WorkerGone`, no request will ever succeed.
        """

    def close(self) -> None:
        """Stop at once, and leave no process behind."""


@runtime_checkable
class Shrinks(Protocol):
    def shrink(self) -> None:
        """End all processes but one, without waiting for that. Later requests may start others."""


class Cluster(Protocol):
    """A source of workers: this machine, or many."""

    @property
    def notices(self) -> Sequence[Notice]:
        """About the latest call of `devices`, such as a machine that was left out."""

    def devices(self, backend: Backend, wanted: Choice) -> list[Device]:
        """Return the devices to tune on. Workers for those of an earlier call must have been closed."""

    def builders(self, backend: Backend, state: Any, device: Device, count: int | None) -> Worker:
        """Return one worker that runs `count` builds for a device at a time; by default, one for each core."""

    def measurer(self, backend: Backend, state: Any, device: Device) -> Worker:
        """Return a worker of size 1 beside a device. If the state has a `warm` method, it runs first."""
