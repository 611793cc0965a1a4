"""Keeping every core busy, as compilers do while a tuner times."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from truetune.workers.local import usable_cores

_SPIN = "import os, sys\nwhile os.getppid() == int(sys.argv[1]): sum(range(100000))"  # it ends with its parent


@contextmanager
def busy_host(per_core: int) -> Iterator[list[subprocess.Popen[bytes]]]:
    command = [sys.executable, "-S", "-c", _SPIN, str(os.getpid())]
    spinners: list[subprocess.Popen[bytes]] = []
    try:
        spinners.extend(subprocess.Popen(command) for _ in range(per_core * usable_cores()))
        yield spinners
    finally:
        for spinner in spinners:
            spinner.kill()
        for spinner in spinners:
            spinner.wait()
