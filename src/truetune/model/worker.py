"""Where requests run."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

from truetune.model.backend import Backend, Device

T = TypeVar("T")


class WorkerGone(Exception):
    """The worker's machine was lost, which says nothing about the request."""


class Worker(Protocol):
    """Runs requests on copies of one state object, up to `size` at a time."""

    size: int

    def submit(self, function: Callable[..., T], *arguments: Any, limit_s: float | None = None) -> Future[T]:
        """Start `function(state, *arguments)`.

        If that kills its process or outlasts `limit_s`, the future raises a fatal `VariantError`, and later
        requests get a fresh state. After `WorkerGone`, no request will ever succeed.
        """

    def close(self) -> None:
        """Stop at once, and leave no process behind."""


class Cluster(Protocol):
    """A source of workers: this machine, or many."""

    def devices(self, backend: Backend) -> list[Device]: ...

    def builders(self, backend: Backend, state: Any, count: int | None) -> Worker:
        """Return one worker that runs `count` builds at a time; by default, one for each core."""

    def measurer(self, backend: Backend, state: Any, device: Device) -> Worker:
        """Return a worker of size 1 beside a device. If the state has a `warm` method, it runs first."""
