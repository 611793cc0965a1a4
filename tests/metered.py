"""A C kernel on a device with a made-up energy counter: the kernel itself says what power it draws."""

import ctypes
import os
import random
from contextlib import contextmanager

from jobs import KERNELS, doubling_job

import truetune as tt
from truetune.backends.c.backend import CBackend
from truetune.core.energy import Draw

_noise = random.Random(0)


class Meter:
    def window(self, work, span_s, limit_s):
        libc = ctypes.CDLL(None)
        libc.getenv.restype = ctypes.c_char_p
        libc.unsetenv(b"DRAW")
        work()
        watts, micros, spread = map(float, (libc.getenv(b"DRAW") or b"50 1 0").split())
        if not watts:
            os.abort()
        return Draw(watts * _noise.gauss(1, spread), micros / 1e6)


class Backend(CBackend):
    def meter(self, device):
        return Meter()

    @contextmanager
    def open(self, device, case):
        """The times are made up too, so that a busy machine changes nothing."""
        with super().open(device, case) as runner:
            runner.time = lambda order, limit_s: [self.draws[each.config["V"]][1] / 1e6 for each in order]
            yield runner


class Kernel(tt.CKernel):
    def backend(self, job, cases):
        backend = Backend(self, job, cases)
        backend.draws = self.draws
        return backend


def metered_job(draws, spread=0.0, **options):
    """`draws` gives each variant's watts and microseconds. The first is the default. One of 0 W crashes in a window."""

    def flags(V):
        watts, micros = draws[V]
        extra = f'int setenv(); setenv("DRAW", "{watts} {micros} {spread}", 1); static volatile int v; v = {V}'
        return [f"-DMICROS={micros}", f"-DEXTRA={extra}"]

    kernel = Kernel(KERNELS / "wait.c", "twice", flags=flags)
    kernel.draws = draws
    return doubling_job(kernel, {"V": range(len(draws))}, **options)
