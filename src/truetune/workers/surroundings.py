"""What a new process inherits from its parent. A worker's parent is the server, so it is sent the caller's instead."""

import os
import re
import resource
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_ALL_LIMITS = {number for name, number in vars(resource).items() if name.startswith("RLIMIT_")}
_LIMITS = sorted(_ALL_LIMITS - {resource.RLIMIT_CORE})  # each worker sets that one to 0


@dataclass(frozen=True)
class Surroundings:
    variables: Mapping[str, str]
    paths: list[str]  # `sys.path`
    limits: Mapping[int, tuple[int, int]]
    umask: int
    fixed: tuple[object, ...]  # what a fork cannot change, or what libraries read as they load

    @staticmethod
    def current() -> "Surroundings":
        """Return this thread's surroundings. Call it from one thread at a time: reading the umask may set it."""
        limits = {number: resource.getrlimit(number) for number in _LIMITS}
        fixed = (
            sys.executable,
            (os.getuid(), os.geteuid(), os.getgid(), os.getegid(), os.getgroups()),
            os.getpriority(os.PRIO_PROCESS, 0),
            os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None,  # it sizes the pools of threads
            limits[resource.RLIMIT_STACK],  # it decides the layout of memory
            [hard for _, hard in limits.values()],
        )
        return Surroundings(dict(os.environ), [os.path.abspath(path) for path in sys.path], limits, _umask(), fixed)

    def enter(self) -> None:
        """Give this process these surroundings, except for the `fixed` part."""
        os.environ.clear()
        os.environ.update(self.variables)
        sys.path[:] = self.paths
        sys.path_importer_cache.clear()  # it remembers which files each folder held
        os.umask(self.umask)
        for number, limit in self.limits.items():
            if resource.getrlimit(number) != limit:
                resource.setrlimit(number, limit)


def _umask() -> int:
    with suppress(OSError):
        if found := re.search(rb"^Umask:\s*(\d+)", Path("/proc/self/status").read_bytes(), re.MULTILINE):
            return int(found[1], 8)
    mask = os.umask(0o077)
    os.umask(mask)
    return mask
