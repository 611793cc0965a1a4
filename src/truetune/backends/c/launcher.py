"""Checking and timing C kernels in this process."""

import _ctypes
import ctypes
import functools
import tempfile
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib.resources import files
from pathlib import Path

from truetune.backends.c.caller import ENTRY
from truetune.backends.c.compiler import Compiler
from truetune.backends.loaded import Loaded
from truetune.backends.scalars import scalar_bytes
from truetune.cache import BuildCache
from truetune.core.arguments import Case, Scalar
from truetune.core.backend import Artifact, Passed, Runnable
from truetune.core.digest import digest
from truetune.core.errors import InputError
from truetune.core.trial import CandidateError, Failure, Status
from truetune.devices.host.memory import HostMemory
from truetune.verify.checker import Checker
from truetune.workers.alarm import alarm

_BUSY_SHARE, _BUSY_AFTER_S = 0.2, 0.05


def _harness_code(compiler: Compiler) -> bytes:
    source = files(__package__).joinpath("harness.c").read_text()
    source = f'extern "C" {{\n{source}}}\n' if compiler.cplusplus else source
    key, cache = digest(source, compiler.fingerprint), BuildCache()
    if found := cache.get(key):
        return found.code
    library = compiler.build(source, [])
    if not library.code:
        raise InputError(f"the compiler cannot build a shared library: {library.log.strip()[:500]}")
    cache.put(key, Artifact(key, library.code))
    return library.code


def _load(artifact: Artifact) -> ctypes.CDLL:
    with tempfile.NamedTemporaryFile(prefix=artifact.digest, suffix=".so") as file:
        file.write(artifact.code)
        file.flush()
        try:
            with alarm(30):  # its constructors run here
                return ctypes.CDLL(file.name)
        except OSError as error:
            cause = str(error).removeprefix(f"{file.name}: ")
            raise CandidateError(Failure(Status.LAUNCH_FAILED, f"it cannot be loaded: {cause}.")) from None


_libraries = Loaded(_load, lambda library: _ctypes.dlclose(library._handle))


@functools.cache
def load_harness(compiler: Compiler) -> ctypes.CDLL:
    harness = _load(Artifact("harness", _harness_code(compiler)))
    harness.truetune_time.restype, harness.truetune_time.argtypes = ctypes.c_double, [ctypes.c_void_p] * 2
    harness.truetune_flush.restype, harness.truetune_flush.argtypes = None, [ctypes.c_void_p, ctypes.c_size_t]
    return harness


def _waited_s() -> float:
    """Return how long this thread has waited for a core, where the system tells."""
    with suppress(OSError, IndexError):
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return 0.0


def open_runner(compiler: Compiler, case: Case) -> AbstractContextManager["CBench"]:
    return nullcontext(CBench(load_harness(compiler), case))


class CBench:
    def __init__(self, harness: ctypes.CDLL, case: Case) -> None:
        self._harness, self._hot = harness, case.hot
        self._checker = Checker.for_case(HostMemory(), case)
        self.warnings = self._checker.warnings
        self._scalars = {
            each.name: ctypes.create_string_buffer(scalar_bytes(each, None))
            for each in case.arguments
            if isinstance(each, Scalar) and each.value is not None
        }
        addresses = {name: ctypes.addressof(value) for name, value in self._scalars.items()}
        addresses |= {name: buffer.data.address for name, buffer in self._checker.buffers.items()}
        self._arguments = (ctypes.c_void_p * len(case.arguments))(
            *(addresses.get(each.name) for each in case.arguments)
        )
        # The clock may count nanoseconds, but cannot tell apart two moments closer than its own reading.
        readings = (self._harness.truetune_time(None, None) for _ in range(200))
        self.tick = min(filter(None, readings), default=time.get_clock_info("monotonic").resolution)
        self._timed_s = self._waited_s = 0.0

    def _launch(self, library: ctypes.CDLL, limit_s: float) -> float:
        entry = getattr(library, ENTRY)
        with alarm(limit_s):
            return float(self._harness.truetune_time(entry, self._arguments))

    def check(self, variant: Runnable, limit_s: float, adopt: bool = False) -> Passed | Failure:
        (library,) = _libraries.get([variant.artifact])
        return self._checker.check(functools.partial(self._launch, library), limit_s, adopt)

    def time(self, order: Sequence[Runnable], limit_s: float) -> list[float]:
        libraries, samples = _libraries.get([variant.artifact for variant in order]), []
        start, waited = time.perf_counter(), _waited_s()
        for library in libraries:
            self._checker.restore()
            if self._hot:
                self._launch(library, limit_s)
                self._checker.restore()
            else:
                for buffer in self._checker.buffers.values():
                    self._harness.truetune_flush(buffer.data.address, buffer.data.size)
            samples.append(self._launch(library, limit_s))
        self._timed_s += time.perf_counter() - start
        self._waited_s += _waited_s() - waited
        if self._timed_s > _BUSY_AFTER_S and self._waited_s > _BUSY_SHARE * self._timed_s:
            self.warnings.append(
                "Other processes kept the CPU busy, so its times are unreliable. Tune on an idle machine."
            )
        return samples
