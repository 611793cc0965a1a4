"""A C kernel on a device with a made-up energy counter: the kernel itself says what power it draws."""

import ctypes
import os
import random

from jobs import KERNELS, doubling_job
from scripted import ScriptedBackend

import truetune as tt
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


class Backend(ScriptedBackend):
    def meter(self, device):
        return Meter()


class Kernel(tt.CKernel):
    def backend(self, job, cases):
        return Backend(self, job, cases)


def metered_job(draws, spread=0.0, **options):
    """`draws` gives each variant's watts and microseconds. The first is the default. One of 0 W crashes in a window."""

    def flags(V):
        watts, micros = draws[V]
        extra = f'setenv("DRAW", "{watts} {micros} {spread}", 1); static volatile int v; v = {V}'
        return [f"-DMICROS={micros}", f"-DEXTRA={extra}"]

    kernel = Kernel(KERNELS / "wait.c", "twice", flags=flags)
    return doubling_job(kernel, {"V": range(len(draws))}, **options)
