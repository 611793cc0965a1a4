"""A C kernel with made-up times, of which every fourth is 0.8 µs too long, as a GPU's can be."""

from contextlib import contextmanager
from itertools import cycle

from jobs import KERNELS, doubling_job

import truetune as tt
from truetune.backends.c.backend import CBackend


class Backend(CBackend):
    @contextmanager
    def open(self, device, case):
        delays = cycle([800, 0, 0, 0])
        with super().open(device, case) as runner:
            runner.time = lambda order, limit_s: [(each.config["NANOS"] + next(delays)) / 1e9 for each in order]
            runner.clock.tick = 32e-9
            yield runner


class Kernel(tt.CKernel):
    def backend(self, job, cases):
        return Backend(self, job, cases)


def late_job(nanoseconds):
    """The first time is the default's."""

    def flags(NANOS):
        return ["-DMICROS=0", f"-DEXTRA=static volatile int v; v = {NANOS}"]

    return doubling_job(Kernel(KERNELS / "wait.c", "twice", flags=flags), {"NANOS": nanoseconds})
