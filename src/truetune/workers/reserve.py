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
from truetune.workers.server import START_LIMIT_S, WorkerOptions
from truetune.workers.surroundings import Surroundings


class _FirstState(NamedTuple):
    """What a reserved worker holds until it gets a job. Workers call their state's `warm` as they start."""

    warm: Callable[[], None]


class _Reserved(NamedTuple):
    child: Child
    has_frameworks: bool
    inherited: object  # what `_inherited` gave when it started


_lock = threading.Lock()
_waiting: list[_Reserved] = []


def fill(count: int, launch: WorkerOptions, warm: Callable[[], None]) -> None:
    """Start workers until `count` are waiting. Each calls `warm` first. They die with this process."""
    with _lock:
        while len(_waiting) < count:
            _waiting.append(_Reserved(Child(pack(_FirstState(warm)), launch), launch.has_frameworks, _inherited()))


def take(state: bytes, launch: WorkerOptions) -> Child | None:
    """Give a waiting worker this state, and return it. Return None if there is none that is like a new worker."""
    with _lock:
        if (
            not _waiting
            or launch != WorkerOptions(launch.imports)
            or launch.has_frameworks != _waiting[0].has_frameworks
        ):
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
    """Return what a new worker would inherit now, but for `sys.path`, which `take` sends along."""
    return replace(Surroundings.current(), paths=[]), os.getcwd()
