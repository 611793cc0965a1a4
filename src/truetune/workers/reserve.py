"""Workers that start before their job is known, and open the device meanwhile. No user's code has run in them."""

import os
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from truetune.core.errors import InputError
from truetune.core.trial import CandidateError
from truetune.workers.child import Child
from truetune.workers.pickling import pack
from truetune.workers.serve import NewState
from truetune.workers.server import START_LIMIT_S, Launch
from truetune.workers.surroundings import Surroundings


class _Early(NamedTuple):
    """The first state of such a worker."""

    warm: Callable[[], None]


class _Waiting(NamedTuple):
    child: Child
    has_frameworks: bool
    inherited: object


_lock = threading.Lock()
_waiting: list[_Waiting] = []


def fill(count: int, launch: Launch, warm: Callable[[], None]) -> None:
    """Have this many workers wait, each once it has called `warm`. They die with this process."""
    with _lock:
        while len(_waiting) < count:
            _waiting.append(_Waiting(Child(pack(_Early(warm)), launch), launch.has_frameworks, _inherited()))


def take(state: bytes, launch: Launch) -> Child | None:
    """Return a waiting worker that has been given this state, if one is as a new worker would be."""
    with _lock:
        if not _waiting or launch != Launch(launch.imports) or launch.has_frameworks != _waiting[0].has_frameworks:
            return None
        child, _, inherited = _waiting.pop(0)
        is_alike, paths = inherited == _inherited(), Surroundings.current().paths
    try:
        if is_alike:
            child.ask([pack(NewState(state, paths))], START_LIMIT_S)
            return child
    except (InputError, CandidateError, RuntimeError):  # it died as it waited, or a new worker meets the same error
        pass
    child.close()
    return None


def _inherited() -> object:
    return replace(Surroundings.current(), paths=[]), os.getcwd()
