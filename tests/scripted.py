"""Times that a test gives, in place of the clock's, so that a busy machine changes no result.

The code still runs, in real workers and under real time limits. Only what the timer reads is replaced.
"""

import ctypes
import time

import truetune as tt
from truetune.backends.c import launcher
from truetune.backends.c.backend import CBackend
from truetune.core.patching import replaced
from truetune.devices import call_timer as timing
from truetune.devices.host.timer import NativeTimer

_libc = ctypes.CDLL(None)
_libc.getenv.restype = ctypes.c_char_p
_STATED = b"SCRIPTED_MICROS"
_READING_S = 1e-7  # what a scripted clock takes to be read


class ScriptedKernel(tt.CKernel):
    """A C or C++ file whose launch takes the microseconds that it puts in SCRIPTED_MICROS, as kernels/wait.c does.

    One that states none takes its thread's processor time, which does not count waiting for a core, or sleeping.
    """

    def backend(self, job, cases):
        return ScriptedBackend(self, job, cases)


class ScriptedBackend(CBackend):
    def open(self, device, case):
        with replaced(launcher, "_timer", _ScriptedTimer):
            return super().open(device, case)


class _ScriptedTimer(NativeTimer):
    def once(self, launch, limit_s):
        used_s = []

        def counted():
            start = time.thread_time()
            launch()
            used_s.append(time.thread_time() - start)

        _libc.unsetenv(_STATED)
        super().once(counted, limit_s)
        stated = _libc.getenv(_STATED)
        return float(stated) / 1e6 if stated else used_s[0]


def spend(micros):
    """Make the Python function that is being timed take this long.

    From the first call on, the clock that times functions in this worker moves only here.
    """
    if not hasattr(timing.perf_counter, "now"):  # each side of a comparison may have its own copy of this module
        timing.perf_counter = _Clock()
    timing.perf_counter.now += micros / 1e6


class _Clock:
    def __init__(self):
        self.now = time.perf_counter()  # the call that is under way was started by the real clock

    def __call__(self):
        self.now += _READING_S
        return self.now
