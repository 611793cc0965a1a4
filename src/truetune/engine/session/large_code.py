"""Sending a large binary to a measuring worker once, rather than with every request that launches it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from truetune.core.backend import Runnable

_LARGE = 2**18  # bytes. A smaller binary is simply sent each time
_KEPT = 2**27  # the most bytes of binaries that a worker holds between requests


@dataclass(frozen=True)
class _WithoutCode:
    runnable: Runnable
    key: int


@dataclass(frozen=True)
class Parcel:
    """A request's arguments without their large binaries, and what the worker must add to those it holds, or drop."""

    arguments: Sequence[Any]
    added: dict[int, bytes]
    dropped: list[int]

    def opened(self, held: dict[int, bytes]) -> list[Any]:
        """Return the arguments whole, and bring the worker's binaries up to date."""

        def whole(each: _WithoutCode) -> Runnable:
            return _with_code(each.runnable, held[each.key])

        held |= self.added
        arguments = _mapped(self.arguments, _WithoutCode, whole, {})
        for key in self.dropped:
            del held[key]
        return arguments


class Sender:
    """Knows which binaries one worker process holds. That process must open every parcel, in order."""

    def __init__(self) -> None:
        self._held: dict[int, bytes] = {}  # by `id`, least recently used first. Holding them keeps each id unique

    def parcel(self, arguments: Sequence[Any]) -> Parcel:
        added, dropped = {}, []

        def lightened(runnable: Runnable) -> Runnable | _WithoutCode:
            if len(code := runnable.artifact.code) < _LARGE:
                return runnable
            if self._held.pop(id(code), None) is None:
                added[id(code)] = code
            self._held[id(code)] = code
            return _WithoutCode(_with_code(runnable, b""), id(code))

        arguments = _mapped(arguments, Runnable, lightened, {})
        while sum(map(len, self._held.values())) > _KEPT:
            dropped.append(next(iter(self._held)))
            del self._held[dropped[-1]]
        return Parcel(arguments, added, dropped)

    def clear(self) -> None:
        """Forget what the process held, since it has ended."""
        self._held.clear()


def _with_code(runnable: Runnable, code: bytes) -> Runnable:
    return replace(runnable, artifact=replace(runnable.artifact, code=code))


def _mapped(values: Sequence[Any], kind: type, change: Callable[[Any], Any], done: dict[int, Any]) -> list[Any]:
    """Change each value of a kind, also within lists. One that occurs many times is changed once."""

    def changed(value: Any) -> Any:
        if isinstance(value, kind):
            return done.get(id(value)) or done.setdefault(id(value), change(value))
        return _mapped(value, kind, change, done) if isinstance(value, list) else value

    return list(map(changed, values))
