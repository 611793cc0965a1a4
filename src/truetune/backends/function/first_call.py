"""A first call may compile for minutes, and is still stopped within seconds if it hangs."""

import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack

from truetune.backends.function.compilers import pausing_allowed
from truetune.workers.alarm import alarm, reset_alarm

_COMPILE_LIMIT_S = 600.0
_POLL_S = 0.01
_WAITS = "synchronize", "finish"  # functions that wait for the device, as an autotuner does between its builds
_COMPILERS = re.compile(  # files that are on the stack while something is imported or compiled, and not while it runs
    r"<frozen importlib|/(triton/(compiler|backends/\w+/compiler|runtime/(build|autotuner|cache))"
    r"|helion/(_compiler|autotuner)|numba(_cuda)?|llvmlite"
    r"|cupy/cuda/compiler|jax/_src/(compiler|compilation_cache|interpreters|pallas|xla_bridge)"
    r"|torch/(_dynamo/convert_frame|_inductor/(runtime/triton_heuristics|codecache)|utils/(cpp_extension|file_baton))"
    r"|cutlass|tilelang|subprocess|truetune/workers/pausing)[/.]"
)


@contextmanager
def limited_unless_compiling(limit_s: float) -> Iterator[None]:
    """End the worker once the block has spent `limit_s` outside compilers and imports, or in one wait for a GPU."""
    caller, done = threading.get_ident(), threading.Event()

    def watch() -> None:
        left = {False: limit_s, True: _COMPILE_LIMIT_S}  # by whether it is compiling
        compiling, then = False, time.monotonic()
        waits_since = then
        while not done.wait(_POLL_S):
            now = time.monotonic()
            left[compiling] -= now - then
            codes = [frame.f_code for frame, _ in walk_stack(sys._current_frames()[caller])]
            compiling, then = any(_COMPILERS.search(each.co_filename) for each in codes), now
            if codes[0].co_name not in _WAITS:
                waits_since = now
            if left[compiling] <= 0 or now - waits_since > limit_s:
                reset_alarm(0)
                return
            reset_alarm(left[compiling])

    with alarm(limit_s):
        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            with pausing_allowed():
                yield
        finally:
            done.set()
            watcher.join()
